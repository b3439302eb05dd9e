"""The real trackers, each writing to files of the test's own."""

import logging
import os
from unittest.mock import patch

import pytest

from outrider import OutriderError
from outrider.runs.store import Run
from outrider.training import trackers
from outrider.training.trackers import check_trackers, tracking


@pytest.fixture
def run(tmp_path):
    others = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "MLFLOW"))}
    homes = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path))
    details = {"model": "tiny", "config": {"rl": {"kl": 0.5}}}
    with (
        patch.dict(os.environ, others | homes | {"WANDB_MODE": "offline"}, clear=True),
        Run.writing(tmp_path / "run", "train", {"environment": "math"}, details) as run,
    ):
        yield run


def train_twice(run, name):
    """Step 1 is from before the tracker was asked for, and step 3 is after a resume."""
    run.add("rl", 1, [], {"reward": 0.25, "gap": None, "grad_norm": float("inf")})
    with tracking(run, [name]) as publish:
        run.add("rl", 2, [], {"reward": 0.5})
        publish()
        run.add("dev", 2, [], {"success_rate": 0.75, "parts": {"band": 1}, "error_causes": {"secret": 1}})
    first = (run.folder / "trackers" / f"{name}.json").read_text()
    with tracking(run, [name]):
        run.add("rl", 3, [], {"reward": 1.0})
    return trackers._Position.model_validate_json(first).id


def test_tensorboard_gets_each_step_once_across_a_resume(run):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train_twice(run, "tensorboard")
    events = reader.EventAccumulator(str(run.folder / "trackers" / "tensorboard")).Reload()
    found = {tag: [(it.step, it.value) for it in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert found == {
        "rl/reward": [(1, 0.25), (2, 0.5), (3, 1.0)],
        "dev/success_rate": [(2, 0.75)],
        "dev/parts/band": [(2, 1.0)],
    }


@pytest.mark.skipif(not trackers.find_spec("mlflow"), reason="MLflow is not installed")
def test_mlflow_resumes_one_run_in_the_runs_own_folder(run):
    first = train_twice(run, "mlflow")
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{run.folder}/trackers/mlflow.db")
    [stored] = client.search_runs([client.get_experiment_by_name("outrider").experiment_id])
    assert (stored.info.run_id, stored.data.params["rl.kl"]) == (first, "0.5")
    history = client.get_metric_history(first, "rl/reward")
    assert sorted((it.step, it.value) for it in history) == [(1, 0.25), (2, 0.5), (3, 1.0)]
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"


@pytest.mark.skipif(not trackers.find_spec("wandb"), reason="Weights & Biases is not installed")
def test_wandb_resumes_under_one_id(run):
    first = train_twice(run, "wandb")
    logs = list((run.folder / "trackers" / "wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{first}.wandb"}
    written = b"".join(log.read_bytes() for log in logs)
    assert b"dev/success_rate" in written
    assert b"secret" not in written
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"


def test_a_tracker_that_fails_for_a_while_stops_nothing_and_catches_up(run, monkeypatch, caplog):
    pytest.importorskip("tensorboard")
    from accelerate.tracking import TensorBoardTracker

    outcomes, sent = iter([False, False, True, True]), []

    def log(_, values, step):
        if not next(outcomes):
            raise ConnectionError("out of reach")
        sent.append(step)

    monkeypatch.setattr(TensorBoardTracker, "log", log)
    with caplog.at_level(logging.WARNING), tracking(run, ["tensorboard"]) as publish:
        for step in 1, 2:
            run.add("rl", step, [], {"reward": 1})
            publish()
    assert sent == [1, 2]
    assert caplog.text.count("out of reach") == 1


def test_nothing_is_written_unless_asked(run):
    with tracking(run, []) as publish:
        run.add("rl", 1, [], {"reward": 1})
        publish()
    assert not (run.folder / "trackers").exists()


def test_an_unknown_or_missing_tracker_is_named_with_its_mend(monkeypatch):
    with pytest.raises(OutriderError, match="did you mean 'wandb'"):
        check_trackers(["wand"])
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(OutriderError, match=r"pip install '\.\[mlflow\]'"):
        check_trackers(["mlflow"])
