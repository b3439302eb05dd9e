"""What stops a run from resuming, and what does not."""

import shutil
from pathlib import Path
from typing import ClassVar

import pytest
from support.playing import Echo, call

from outrider import OutriderError, ScriptedPolicy, evaluate, tool
from outrider.core.episode import Episode
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs import migrations
from outrider.runs.folders import watching
from outrider.runs.store import RUN, Run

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


def test_a_folder_that_the_environment_writes_to_is_its_work_space(tmp_path):
    assert evaluated(tmp_path, call("save")) == 1
    (tmp_path / "log.txt").unlink()
    (tmp_path / "other.txt").write_text("new")
    assert evaluated(tmp_path, call("save")) == 1


def test_a_run_that_was_killed_after_writing_to_its_work_space_resumes(tmp_path):
    (space := tmp_path / "space").mkdir()
    with Run.writing(tmp_path / "run", "train", OLD, {}) as run, watching(run, {"data": space}):
        run.add("spent", 0, [], {"tokens": 1})
        (space / "log.txt").write_text("saved")
        run.add("rl", 1, [Episode(task_id="a")])
        killed = Run(shutil.copytree(run.folder, tmp_path / "as a kill leaves it"))
    with watching(killed, {"data": space}):
        assert killed.count("rl") == (1, 0)


def test_an_option_that_names_another_run_or_a_part_of_this_one_is_not_watched(old_run, tmp_path_factory):
    with Run.writing(tmp_path_factory.mktemp("later"), "train", OLD, {}) as run:
        (prepared := run.folder / "prepared").mkdir()
        for start in 1, 2:
            Run(old_run).update_manifest(start=start)
            (prepared / "notes.txt").write_text(str(start))
            with watching(run, {"focus": old_run, "data": prepared}):
                run.add("rl", start, [Episode(task_id="a")])
        assert run.count("rl") == (2, 0)


class Weighted(Echo):
    weights: tuple[float, ...] = (1.0, 0.0)
    added_options: ClassVar = {"weights": (1.0, 0.0)}


def test_an_added_option_is_recorded_only_when_it_differs_from_the_old_behaviour():
    assert "weights" not in OpenEnvironment(Weighted).recorded_options()
    assert OpenEnvironment(Weighted, {"weights": "[1, 2]"}).recorded_options()["weights"] == [1.0, 2.0]
