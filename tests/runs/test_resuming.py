"""What stops a run from resuming, and what does not."""

import shutil
import time
from pathlib import Path
from typing import ClassVar

import pytest
from support.playing import Echo, call

from outrider import OutriderError, ScriptedPolicy, evaluate, tool
from outrider.core.episode import Episode
from outrider.rollouts.identity import inherited_options
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs import folders, migrations
from outrider.runs.folders import DataFolders, check_folders, watching
from outrider.runs.store import RUN, Run
from outrider.training.dry_run import dry_run

OLD = {"seed": 0, "rl": {"kl": 0.1}}
DEFAULTS = {"seed": 0, "rl": {"kl": 0.0, "bonus": 2}, "teacher": {"model": None}}
NEW = {"seed": 0, "rl": {"kl": 0.1, "bonus": 2}, "teacher": {"model": None}}


def resume(folder, identity):
    with Run.writing(folder, "train", identity, {}, DEFAULTS) as run:
        return run.count("rl")[0]


@pytest.fixture
def old_run(tmp_path):
    with Run.writing(tmp_path, "train", OLD, {}) as run:
        run.add("rl", 1, [Episode(task_id="a")])
    return tmp_path


def test_a_run_resumes_under_later_settings_at_their_defaults_and_keeps_its_identity(old_run):
    assert resume(old_run, NEW) == 1
    assert RUN.read(old_run)["identity"] == OLD
    with pytest.raises(OutriderError, match=r"rl\.bonus: 2, then 3"):
        resume(old_run, NEW | {"rl": {"kl": 0.1, "bonus": 3}})


def test_a_later_default_that_behaves_otherwise_is_not_taken_for_the_old_behaviour(old_run, monkeypatch):
    monkeypatch.setitem(migrations.BEFORE, "rl.bonus", 0)
    with pytest.raises(OutriderError, match=r"rl\.bonus: 0, then 2"):
        resume(old_run, NEW)
    assert resume(old_run, NEW | {"rl": {"kl": 0.1, "bonus": 0}}) == 1


class Filing(Echo):
    data: Path = Path()

    @tool
    def save(self) -> str:
        with (self.data / "log.txt").open("a") as log:
            return str(log.write("saved"))


def evaluated(folder, *script):
    return evaluate(Filing, ScriptedPolicy([*script, "7"]), folder / "run", options={"data": folder}).episodes


def test_a_run_refuses_to_resume_once_a_file_in_a_folder_option_has_changed(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("tea,3")
    assert evaluated(tmp_path) == 1
    prices.write_text("tea,4")
    with pytest.raises(OutriderError, match="different files in option data"):
        evaluated(tmp_path)
    prices.write_text("tea,3")
    (tmp_path / ".DS_Store").write_text("clutter")
    assert evaluated(tmp_path) == 1


def test_a_linked_folder_is_checked_too_and_a_loop_of_links_ends(tmp_path):
    for name in "data", "elsewhere":
        (tmp_path / name).mkdir()
        (tmp_path / name / "prices.csv").write_text("tea,3")
    (tmp_path / "data/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "data")
    assert evaluated(tmp_path / "data") == 1
    (tmp_path / "elsewhere/prices.csv").write_text("tea,4")
    with pytest.raises(OutriderError, match=r"such as .*more/prices\.csv"):
        evaluated(tmp_path / "data")


def test_the_environments_own_files_may_change_and_those_beside_them_may_not(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("tea,3")
    assert evaluated(tmp_path, call("save")) == 1
    (tmp_path / "log.txt").unlink()
    (tmp_path / "other.txt").write_text("new")
    assert evaluated(tmp_path, call("save")) == 1
    prices.write_text("tea,4")
    with pytest.raises(OutriderError, match=r"such as .*prices\.csv"):
        evaluated(tmp_path, call("save"))


@pytest.mark.parametrize("hook", ["open_resources", "close_resources"])
def test_what_the_environment_writes_as_it_opens_or_closes_stops_no_run(tmp_path, hook):
    def write(self):
        (self.data / f"{len([*self.data.iterdir()])}.log").write_text("started")

    logging = type("Logging", (Filing,), {hook: write})
    for _ in range(3):
        assert evaluate(logging, ScriptedPolicy(["7"]), tmp_path / "run", options={"data": tmp_path}).episodes


def test_a_copied_folder_is_the_same_and_a_large_file_that_keeps_its_size_is_not(tmp_path, monkeypatch):
    (data := tmp_path / "a/data").mkdir(parents=True)
    (data / "prices.csv").write_text("tea,3")
    evaluated(data)
    assert evaluated(shutil.copytree(data, tmp_path / "b/data", copy_function=shutil.copy)) == 1
    monkeypatch.setattr(folders, "MAX_BYTES", 1)
    shutil.rmtree(data / "run")
    assert evaluated(data) == evaluated(data) == 1
    (data / "prices.csv").write_text("tea,4")
    with pytest.raises(OutriderError, match="different files"):
        evaluated(data)


def test_after_a_kill_only_what_changed_later_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_BEAT_SECONDS", 0.01)
    (space := tmp_path / "space").mkdir()
    for name in "prices.csv", "scratch.txt":
        (space / name).write_text("tea,3")
    with Run.writing(tmp_path / "run", "train", OLD, {}) as run, watching(run, DataFolders({"data": space})):
        run.add("rl", 1, [Episode(task_id="a")])
        (space / "scratch.txt").unlink()
        (space / "log.txt").write_text("first written long after the first episode")
        written = time.time()
        while folders._killed_period(run.folder)[1] < written:
            time.sleep(0.01)
        killed = shutil.copytree(run.folder, tmp_path / "as a kill leaves it")
    check_folders(killed, DataFolders({"data": space}))
    (space / "prices.csv").write_text("tea,4")
    with pytest.raises(OutriderError, match=r"prices\.csv"):
        check_folders(killed, DataFolders({"data": space}))


def test_a_dry_run_checks_the_folders(tmp_path):
    (prices := tmp_path / "prices.csv").write_text("tea,3")
    evaluated(tmp_path)
    prices.write_text("tea,4")
    with pytest.raises(OutriderError, match="different files in option data"):
        dry_run(Filing, out=tmp_path / "run", options={"data": tmp_path})


def test_an_option_that_names_another_run_or_a_part_of_this_one_is_not_watched(old_run, tmp_path_factory):
    with Run.writing(tmp_path_factory.mktemp("later"), "train", OLD, {}) as run:
        (prepared := run.folder / "prepared").mkdir()
        for start in 1, 2:
            Run(old_run).update_manifest(start=start)
            (prepared / "notes.txt").write_text(str(start))
            with watching(run, DataFolders({"focus": old_run, "data": prepared})):
                run.add("rl", start, [Episode(task_id="a")])
        assert run.count("rl") == (2, 0)


class Weighted(Echo):
    weights: tuple[float, ...] = (1.0, 0.0)
    added_options: ClassVar = {"weights": (1.0, 0.0)}


def test_an_added_option_is_recorded_only_when_it_differs_from_the_old_behaviour():
    assert "weights" not in OpenEnvironment(Weighted).recorded_options()
    assert OpenEnvironment(Weighted, {"weights": "[1, 2]"}).recorded_options()["weights"] == [1.0, 2.0]


def test_a_safeguard_stays_off_in_its_own_run_and_does_not_come_with_that_runs_model(tmp_path):
    identity = {"environment": "mcp", "options": {}}
    with Run.writing(tmp_path, "train", identity, {}) as run:
        run.add("rl", 1, [Episode(task_id="a")])
    assert inherited_options("mcp", {}, tmp_path) == {"isolate": False}
    assert inherited_options("mcp", {}, None, tmp_path) == {}
