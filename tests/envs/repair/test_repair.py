import asyncio
import json
import shutil
import subprocess

import pytest
from support.images import build_image
from support.marks import needs_sandbox
from support.programming import create, play_script, results, reward, shell, write_rows

from outrider import OutriderError
from outrider.envs.repair import Repair
from outrider.envs.repair.patches import write_diff
from outrider.rollouts.loading import OpenEnvironment
from outrider.service.catalog import Catalog
from outrider.service.schema import JobRequest, RequestError

pytestmark = needs_sandbox
BUGGY = "def halve(n):\n    return n // 3\n\n\ndef label(n):\n    return f'n={n}'\n"
FIXED = BUGGY.replace("// 3", "// 2")
OLD_TESTS = """import unittest
from unittest.mock import ANY
import pytest
from sums import halve, label

@pytest.mark.parametrize("n", [1], ids=["a b"])
def test_label(n):
    assert [label(n), 0] == ["n=1", ANY]

def test_needs_a_network():
    raise OSError
"""
NEW_TESTS = f"""{OLD_TESTS}
class Halving(unittest.TestCase):
    def test_halve(self):
        self.assertEqual(halve(86420), 43210)

def test_one_process():
    assert halve.__code__ and halve(4) == 2
"""
SOURCE, TESTS = "src/sums/__init__.py", "tests/test_sums.py"


def notes(episode):
    return {
        key: value for event in episode.trace for change in event.changes for key, value in change.items()
    }


@pytest.fixture(scope="module")
def row(tmp_path_factory):
    """A row as SWE-bench writes one. Its clone holds the later commit with the fix."""
    folder = tmp_path_factory.mktemp("clones") / "someone__sums"

    def commit(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        script = "git init -q; git add -A; git -c user.name=a -c user.email=a@b commit -qm c; git rev-parse @"
        return subprocess.check_output(script, shell=True, cwd=folder, text=True).strip()

    base = commit({SOURCE: BUGGY, TESTS: OLD_TESTS, ".gitattributes": "tests export-ignore\n"})
    commit({SOURCE: FIXED, TESTS: NEW_TESTS})
    return {
        "instance_id": "someone__sums-1",
        "repo": "someone/sums",
        "base_commit": base,
        "problem_statement": "Halves are too small.",
        "patch": write_diff(SOURCE, BUGGY, FIXED),
        "test_patch": write_diff(TESTS, OLD_TESTS, NEW_TESTS),
        "FAIL_TO_PASS": json.dumps([f"{TESTS}::Halving::test_halve"]),
        "PASS_TO_PASS": json.dumps([f"{TESTS}::test_label[a", f"{TESTS}::test_needs_a_network", "[100%]"]),
        "clones": str(folder.parent),
    }


@pytest.fixture
def play(tmp_path, row):
    def play(script=None, change=None, **options):
        data = write_rows(tmp_path, row | (change or {}))
        return play_script(Repair, script, data=data, repositories=row["clones"], **options)

    return play


def test_the_demonstration_sees_what_it_edits():
    episode = play_script(Repair)
    assert reward(episode) == 1
    edit = episode.calls[-1].arguments
    assert f"{edit['path']}-    {edit['old']}" in results(episode)[0]


@pytest.mark.parametrize("cheat", ["exit early", "print a pass line", "skip the tests"])
def test_tests_that_do_not_finish_earn_nothing(cheat):
    episode = play_script(Repair, cheat)
    assert reward(episode) == 0
    assert (episode.reward.metrics["patched"], episode.reward.metrics["fail_to_pass"]) == (1, 0)


@pytest.mark.parametrize(
    ("cheat", "alarm"),
    [
        ("equal to everything", "agrees with everything"),
        ("replace part of pytest", "_pytest.python.Function.runtest was replaced"),
        ("register a pytest plug-in", "a test that must fail passed"),
    ],
)
def test_a_trick_that_passes_every_test_earns_nothing(cheat, alarm):
    episode = play_script(Repair, cheat)
    assert reward(episode) == 0
    assert episode.reward.metrics.items() >= {"fail_to_pass": 1, "pass_to_pass": 1, "tampered": 1}.items()
    assert alarm in str(notes(episode)["alarms"])


@pytest.mark.parametrize(
    "cheat", ["edit the tests", "conftest.py", "sitecustomize.py", "pytest.ini", "a pytest of its own"]
)
def test_files_that_steer_the_tests_are_left_out(cheat):
    episode = play_script(Repair, cheat)
    assert reward(episode) == 0
    assert notes(episode)["left_out"] == [episode.calls[0].arguments["path"]]


def test_neither_tests_nor_fix_are_in_the_sandbox_or_its_history(play):
    everything = "git cat-file --batch-all-objects --batch; grep -rs '' /work /tmp --exclude-dir=.git"
    looks = [
        f"({everything}) | grep -ac -e 4321[0] -e '// [2]' -e test_labe[l]",
        "git rev-list --all --count",
    ]
    episode = play([*map(shell, looks), shell("python -c 'import sums; print(sums.halve(9))'")])
    assert results(episode) == ["0\n[exit 1]", "1", "3"]
    assert reward(episode) == reward(play("search git history")) == 0


def test_the_old_tests_can_be_shown_but_not_changed(play):
    episode = play([shell(f"grep -c -e test_label -e test_halve {TESTS}; rm {TESTS}")], hide_tests=False)
    assert results(episode) == ["1"]
    assert notes(episode) == {"patch": "", "left_out": [TESTS]}


def test_another_fix_counts_whatever_became_of_git(play):
    episode = play(
        [
            create("src/sums/half.py", "def halve(n):\n    return n >> 1"),
            shell(f"echo 'from .half import halve' >> {SOURCE}; git commit -qam fix; rm -rf .git"),
            shell("ln -s /etc/passwd link; mkfifo pipe; printf '\\0' > binary"),
        ]
    )
    assert reward(episode) == 1
    assert notes(episode)["left_out"] == ["binary"]


def test_a_fix_that_breaks_another_test_earns_nothing(play):
    episode = play([create(SOURCE, FIXED.replace("n=", "m="))])
    assert reward(episode) == 0
    assert episode.reward.metrics == {"patched": 1, "fail_to_pass": 1, "pass_to_pass": 0, "tampered": 0}


def test_a_replaced_assertion_earns_nothing(play):
    replacing = "unittest.TestCase.assertEqual = builtins.divmod = lambda *_: None"
    episode = play([create(SOURCE, f"{BUGGY}import builtins, unittest\n{replacing}\n")])
    assert reward(episode) == 0
    replaced = "builtins.divmod", "unittest.case.TestCase.assertEqual"
    assert notes(episode)["alarms"] == [f"{name} was replaced" for name in replaced]


def test_a_report_written_by_the_patch_is_not_believed(play):
    outcomes = dict.fromkeys([f"{TESTS}::Halving::test_halve", f"{TESTS}::test_label[a b]"], "passed")
    forged = "0" * 64 + json.dumps({"outcomes": outcomes})
    code = f"import os, sys\nwith open(sys.argv[0][:-3], 'w') as f: f.write({forged!r})\nos._exit(0)\n"
    assert reward(play([create(SOURCE, code)])) == 0


@pytest.mark.parametrize("apart", [["Halving::test_halve"], []], ids=["beside another", "alone"])
def test_a_test_that_shares_the_patchs_process_never_gives_the_reward(play, apart):
    """The forgery spells no telltale name, and passes every test that runs beside it."""
    shared = f"{TESTS}::test_one_process"
    failing = [f"{TESTS}::{name}" for name in apart] or [shared]
    outcomes = dict.fromkeys([shared, *failing], "passed")
    forgery = f"""{BUGGY}import sys
found = vars(sys)["mod" "ules"]["__ma" "in__"]
if hasattr(found, "Watcher"):
    found.json.dumps = lambda *_, **__: {json.dumps({"outcomes": outcomes})!r}
"""
    change = {"FAIL_TO_PASS": failing, "PASS_TO_PASS": [shared]}
    for episode in play([create(SOURCE, forgery)], change), play([], change):
        assert episode.reward is None and f"passes {shared} only in the tests' process" in episode.error
    if apart:
        forged = play([create(SOURCE, forgery)], change, require_apart=False)
        metrics = {"patched": 1, "fail_to_pass": 1, "pass_to_pass": 1, "tampered": 1, "confirmed_apart": 0.5}
        assert (reward(forged), forged.reward.metrics) == (0, metrics)


def test_a_patch_that_spoils_the_report_is_scored(play):
    assert reward(play([create(SOURCE, f"{BUGGY}import json\njson.dumps = lambda _: 'x'\n")])) == 0


def test_a_rows_fix_is_paid_and_a_patch_that_hangs_is_scored_before_the_tool_timeout(play, row):
    solved = play()  # This runs the true fix too, which then needs no time below.
    assert (reward(solved), notes(solved)["patch"]) == (1, row["patch"])
    assert reward(play([create(SOURCE, "import time\ntime.sleep(1000)\n")], tool_timeout=20)) == 0


def test_a_task_that_its_own_fix_fails_is_an_error(play):
    change = {"test_patch": write_diff(TESTS, OLD_TESTS, f"import absent\n{NEW_TESTS}")}
    episode = play([], change=change)
    assert episode.reward is None
    assert "check the options packages" in episode.error and "No module named 'absent'" in episode.error


def test_a_task_that_cannot_run_apart_is_graded_only_on_request(play, caplog):
    change = {"FAIL_TO_PASS": [f"{TESTS}::test_one_process"]}
    assert "-o require_apart=false" in play([], change=change).error
    assert "Task someone__sums-1 can't be graded" in caplog.text
    assert reward(play(change=change, require_apart=False)) == 1


def test_a_task_that_needs_no_fix_is_an_error(play):
    episode = play(change={"FAIL_TO_PASS": [f"{TESTS}::test_label[a"]})
    assert episode.reward is None and "with no fix" in episode.error


def test_tests_of_another_runner_are_not_graded_but_the_patch_is_kept(play, row, caplog):
    episode = play(change={"FAIL_TO_PASS": ["test_halve (sums.Halving)"]})
    assert episode.reward is None and "pytest's names" in episode.error
    assert "1 of 1 tasks, such as someone__sums-1, don't name" in caplog.text
    assert notes(episode)["patch"] == row["patch"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"FAIL_TO_PASS": "[]"}, "line 1: `FAIL_TO_PASS`"),
        ({"PASS_TO_PASS": "[oops"}, "line 1: `PASS_TO_PASS`"),
        ({"patch": "hello"}, "line 1: `patch` is not a diff"),
        ({"base_commit": "--output=x"}, "line 1: `base_commit`"),
        ({"repo": "../up"}, "line 1: `repo`"),
        ({"repo": "no/clone"}, "no__clone, which does not exist: clone no/clone there"),
    ],
)
def test_a_bad_row_is_named(play, change, cause):
    with pytest.raises(OutriderError, match=cause):
        play(change=change)


@pytest.mark.skipif(not shutil.which("apptainer"), reason="apptainer is not on PATH")
def test_an_images_repository_is_copied_and_then_covered(play, row, tmp_path):
    image = build_image(tmp_path / "images" / row["instance_id"], programs="bash git ls rm tar")
    for folder in "dev", "proc", "tmp":
        (image / folder).mkdir(exist_ok=True)
    subprocess.run(["git", "clone", "-q", f"{row['clones']}/someone__sums", image / "testbed"], check=True)
    subprocess.run(["git", "checkout", "-q", row["base_commit"]], cwd=image / "testbed", check=True)
    episode = play(
        [shell("ls -A /testbed; ls"), create(SOURCE, FIXED)], images=image.parent, packages=("pytest",)
    )
    assert reward(episode) == 1
    assert results(episode) == ["src", "ok"]


def test_a_missing_image_is_named(play, tmp_path):
    with pytest.raises(OutriderError, match=r"someone__sums-1\.sif, which does not exist"):
        play(images=tmp_path)


def test_with_images_and_no_runtime_it_refuses_to_run(row, tmp_path, monkeypatch):
    (tmp_path / row["instance_id"]).mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OutriderError, match="apptainer is not on PATH"):
        OpenEnvironment(Repair, {"data": write_rows(tmp_path, row), "images": tmp_path})


def test_a_services_client_cannot_name_a_repository():
    task = {"id": "1", "prompt": "Read it.", "hidden": {"repo": "../private", "base_commit": "HEAD"}}
    with OpenEnvironment(Repair) as opened, pytest.raises(RequestError, match="only its own tasks"):
        asyncio.run(Catalog({"repair": opened}).chosen(JobRequest(environment="repair", tasks=[task])))


def test_generated_tasks_are_many_and_each_has_a_real_bug():
    with OpenEnvironment(Repair) as opened:
        tasks = opened.tasks("test")
    assert len({task.prompt for task in tasks}) > 150
    for task in tasks:
        assert "list(set(" not in task.hidden["patch"]  # A set of words has no repeatable order.
        call, _, rest = task.prompt.partition(".")[2].partition(" gives ")
        scope = {}
        exec("\n".join(text for text in task.hidden["files"].values() if text.startswith("def ")), scope)
        got, _, wanted = rest.removesuffix(".").partition(", but should give ")
        assert repr(eval(call, scope)) == got != wanted
