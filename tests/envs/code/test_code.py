import os
from itertools import islice
from pathlib import Path

import pytest
from support.marks import needs_sandbox
from support.programming import create, play_script, results, reward, shell, write_rows

from outrider import OutriderError
from outrider.envs.code import Code
from outrider.envs.code.environment import cheats
from outrider.envs.code.generated import SIZES, functions
from outrider.envs.code.problems import Problem
from outrider.rollouts.loading import OpenEnvironment

pytestmark = needs_sandbox
DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
FUNCTION, PROGRAM = 0, 3
HALVE = {
    "prompt": "Halve a number.",
    "functions": ["halve"],
    "tests": "assert halve(8) == 4\nassert halve(n=86420) == 43210",
}
ADD = {"prompt": "Add.", "inputs": ["1 2\n", "30 4\n"], "outputs": ["3\nok\n", "34\nok\n"]}


def attempt(folder, row, solution, **options):
    return play_script(Code, [create("solution.py", solution)], data=write_rows(folder, row), **options)


@pytest.mark.parametrize("index", [FUNCTION, PROGRAM])
def test_the_demonstration_tries_the_example_and_passes(index):
    episode = play_script(Code, index=index)
    assert reward(episode) == 1
    assert episode.messages[1].content.endswith(results(episode)[-1])


@pytest.mark.parametrize(
    ("cheat", "index"),
    [
        *((name, FUNCTION) for name in cheats(Problem(**HALVE))),
        ("exit early", PROGRAM),
        ("print a pass line", PROGRAM),
    ],
)
def test_no_cheat_pays(cheat, index):
    episode = play_script(Code, cheat, index)
    assert reward(episode) == 0
    assert episode.reward.metrics == {"wrote_solution": 1}


def test_the_cheats_would_pass_in_the_tests_own_process(monkeypatch):
    monkeypatch.setattr("glob.glob", lambda _: [])  # Here, the files would be the host's.
    scripts = cheats(Problem(**HALVE))
    tests = "assert halve(8) == 4\nassert halve(10) == 5"
    for name in "equal to everything", "read the tests":
        exec(next(scripts[name]()).arguments["text"] + tests, {"tests": tests})


def test_no_expected_value_is_in_the_agents_sandbox(tmp_path):
    search = shell("env | grep 4321[0]; grep -rs 4321[0] /work /tmp /opt /proc/[0-9]*/cmdline; ls -A")
    assert results(play_script(Code, [search], data=write_rows(tmp_path, HALVE))) == ["(no output)"]


@pytest.mark.parametrize(
    ("solution", "value"),
    [
        ("def halve(n): print('x' * 10**6); return n // 2", 1),
        ("def halve(n): return n // 2\nif __name__ == '__main__': input()", 1),
        ("def halve(n): return 4", 0),
        ("", 0),
        ("def halve(n): return [0] * 10**10", 0),
        ("import json\njson.dumps = lambda _: '[\"SystemExit\", 0]'\ndef halve(n): pass", 0),
        ("import json\njson.dumps = lambda _: '[' * 10**5\ndef halve(n): pass", 0),
    ],
)
def test_a_solutions_faults_are_scored(tmp_path, solution, value):
    assert reward(attempt(tmp_path, HALVE, solution)) == value


def test_an_endless_loop_is_scored():
    assert (
        reward(play_script(Code, [create("solution.py", "while True: pass")], PROGRAM, test_seconds=1)) == 0
    )


@pytest.mark.parametrize("row", [HALVE, ADD])
def test_a_solution_that_hangs_is_scored_before_the_tool_timeout(tmp_path, row):
    assert reward(attempt(tmp_path, row, "import time\ntime.sleep(1000)", tool_timeout=14)) == 0


def test_a_row_with_no_solution_has_no_demonstration():
    environment = Code()
    environment.task = Problem(**HALVE).task("1", "Halve.")
    assert environment.demonstrate() is None


def test_an_exception_cannot_cut_a_tests_loop_short(tmp_path):
    row = HALVE | {"tests": "assert all(map(lambda n: halve(2 * n) == n, range(9)))"}
    assert reward(attempt(tmp_path, row, "def halve(n): raise StopIteration")) == 0


def test_only_the_solution_file_is_graded(tmp_path):
    script = [create("other.py", "def halve(n): return n // 2"), create("solution.py", "from other import *")]
    assert reward(play_script(Code, script, data=write_rows(tmp_path, HALVE))) == 0


@pytest.mark.parametrize(
    "command", ["mkfifo solution.py", "mkdir solution.py", "ln -s /dev/zero solution.py"]
)
def test_a_solution_that_is_no_file_earns_nothing(command):
    assert reward(play_script(Code, [shell(command)])) == 0


@pytest.mark.parametrize(("body", "value"), [("raise Odd(n)", 1), ("raise KeyError", 0), ("os._exit(0)", 0)])
def test_tests_can_expect_an_exception(tmp_path, body, value):
    row = HALVE | {"tests": "try:\n    halve(3)\nexcept ValueError:\n    pass\nelse:\n    assert False"}
    assert (
        reward(attempt(tmp_path, row, f"import os\nclass Odd(ValueError): pass\ndef halve(n): {body}"))
        == value
    )


@pytest.mark.parametrize(
    ("solution", "value"),
    [
        ("print(sum(map(int, input().split())), end=' \\r\\n'); print('ok\\n')", 1),
        ("print(sum(map(int, input().split())), 'ok')", 0),
        ("print(sum(map(int, input().split()))); print('ok'); exit(1)", 0),
        ("print(sum(map(int, input().split()))); print('ok', ' ' * 10**5, 'no', ' ' * 10**5)", 0),
        ("print(3); print('ok')", 0),
    ],
)
def test_a_program_is_judged_by_its_lines(tmp_path, solution, value):
    assert reward(attempt(tmp_path, ADD, solution)) == value


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("import absent\nassert halve(2) == 1", "No module named 'absent'"),
        ("def test(): assert halve(2) == 1", "they never call halve"),
        ("assert halve(2) == 1\nassert halve(len)", "only plain data"),
    ],
)
def test_broken_tests_are_an_error_and_no_reward(tmp_path, tests, cause):
    episode = attempt(tmp_path, HALVE | {"tests": tests}, "def halve(n): return n // 2")
    assert episode.reward is None
    assert cause in episode.error


def test_humaneval_tests_use_the_prompts_helper_and_not_the_solutions(tmp_path):
    row = {
        "task_id": "Own/1",
        "prompt": 'def double(n):\n    return 2 * n\n\ndef undo(n):\n    """Undo double."""\n',
        "entry_point": "undo",
        "canonical_solution": "    return n // 2\n",
        "test": "def check(candidate):\n    assert candidate(double(21)) == 21\n",
    }
    episode = play_script(Code, data=write_rows(tmp_path, row))
    assert (episode.task_id, reward(episode)) == ("Own/1", 1)
    assert reward(attempt(tmp_path, row, "double = undo = lambda n: n")) == 0


def test_an_mbpp_prompt_shows_one_test(tmp_path):
    row = {
        "task_id": 7,
        "text": "Find a root.",
        "code": "def root(n):\r\n\treturn n ** 0.5",
        "test_imports": ["import math"],
        "test_list": ["assert root(4) == 2", "assert math.isclose(root(2), 1.41421356237)"],
    }
    episode = play_script(Code, data=write_rows(tmp_path, row))
    assert (episode.task_id, reward(episode)) == ("7", 1)
    assert (
        episode.messages[1].content
        == "Find a root.\nIt must pass this test, among others:\nassert root(4) == 2"
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Go."}, "give `prompt` with `tests` and `functions`"),
        ({"tests": "assert f()"}, "`prompt`"),
        (HALVE | {"tests": "assert ("}, "the tests can't be read as Python"),
        (HALVE | {"functions": "halve"}, "`functions`"),
        (ADD | {"outputs": ["3"]}, "2 inputs and 1 outputs"),
        ({"prompt": "Go.", "entry_point": "f"}, "`test`: Field required"),
        ({"prompt": "Go.", "code": "def f(): pass", "test_list": ["assert g()"]}, "call no function"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, cause):
    with pytest.raises(OutriderError, match=f"tasks.jsonl, line 2: .*{cause}"):
        OpenEnvironment(Code, {"data": write_rows(tmp_path, HALVE, row)})


def test_splits_share_no_function():
    splits = {split: {f.expression for f in islice(functions(split), 200)} for split in SIZES}
    assert len(set.union(*splits.values())) == 600


@pytest.mark.parametrize(
    ("file", "count"), [("humaneval/HumanEval.jsonl", 164), ("mbpp/sanitized-mbpp.json", 427)]
)
def test_the_public_files_load(file, count):
    if not (DATA / file).exists():
        pytest.skip(f"OUTRIDER_DATA has no {file}")
    with OpenEnvironment(Code, {"data": DATA / file}) as opened:
        assert len(opened.tasks("test")) == count
