"""What stops a run from resuming, and what does not."""

from pathlib import Path

import pytest
from support.playing import Echo, call

from outrider import OutriderError, ScriptedPolicy, evaluate, tool
from outrider.core.episode import Episode
from outrider.runs import migrations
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
