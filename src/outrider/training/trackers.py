"""Copying a run's metrics to TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers.

The run store is the record. Each tracker is sent the steps that it lacks, so one that is named late, or
was out of reach for a while, catches up.
"""

import logging
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from outrider.core.errors import OutriderError, explain, suggest
from outrider.core.settings import flattened
from outrider.runs.store import Run
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)
TrackerName = Literal["tensorboard", "wandb", "mlflow"]
FOLDER = "trackers"
_PROJECT = "outrider"
_PHASES = ("warm_start", "validation", "rl", "dev")
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class _Position(BaseModel):
    """The tracker's name for this run, and the last step of each phase that it has been sent."""

    id: str | None = None
    sent: dict[str, int] = {}


def check_trackers(names: Sequence[str]) -> None:
    """Refuse a tracker that is unknown or not installed. It imports nothing, so call it before slow work."""
    for name in names:
        if name not in _STARTERS:
            raise OutriderError(f"there is no tracker {name!r}: {suggest(name, _STARTERS)}")
        if find_spec(name) is None:
            raise OutriderError(
                f"the tracker {name} is not installed: run `pip install '.[{name}]'` in a clone"
            )


@contextmanager
def tracking(run: Run, names: Sequence[str]) -> Iterator[Callable[[], None]]:
    """Yield a function that sends the run's new metrics to the named trackers. Leaving sends the rest."""
    check_trackers(names)
    mirrors: list[_Mirror] = []

    def publish() -> None:
        for mirror in mirrors:
            mirror.catch_up()

    try:
        mirrors.extend(_Mirror(run, name) for name in dict.fromkeys(names))
        yield publish
    finally:
        for mirror in mirrors:
            mirror.catch_up()
            mirror.finish()


class _Mirror:
    def __init__(self, run: Run, name: str) -> None:
        from accelerate import PartialState  # type: ignore[import-untyped]

        self._run, self._name, self._has_warned = run, name, False
        self._file = run.folder / FOLDER / f"{name}.json"
        self._file.parent.mkdir(exist_ok=True)
        try:
            self._position = _Position.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, ValidationError):
            self._position = _Position()
        for variable, value in _NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        PartialState()  # Accelerate's logging refuses to work without it.
        try:
            self._tracker, self._position.id = _STARTERS[name](run, self._position.id)
        except Exception as error:
            raise OutriderError(
                f"{name} failed to start: {explain(error)}. Mend this, or leave it out of `trackers`"
            ) from error
        self._save()

    def catch_up(self) -> None:
        sent = self._position.sent
        with self._tolerating_failure():
            for phase in _PHASES:
                for metrics in self._run.metrics(phase):
                    if (step := metrics["step"]) > sent.get(phase, -1):
                        self._send(phase, step, metrics)
                        sent[phase] = step
                        self._save()

    def finish(self) -> None:
        with self._tolerating_failure():
            self._tracker.finish()

    def _send(self, phase: str, step: int, metrics: Mapping[str, Any]) -> None:
        kept = {name: value for name, value in metrics.items() if name not in ("by_topic", "error_causes")}
        values = {
            name: float(value)
            for name, value in flattened(kept, f"{phase}/", "/").items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        if self._name == "wandb":
            # Its own step may only grow, so each phase is plotted against its `step` metric.
            self._tracker.log(values)
        else:
            del values[f"{phase}/step"]
            self._tracker.log(values, step=step)

    def _save(self) -> None:
        write_atomically(self._file, self._position.model_dump_json())

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                logger.warning("%s failed, and training goes on without it: %s", self._name, explain(error))
            self._has_warned = True


def _start_tensorboard(run: Run, _: str | None) -> tuple[Any, None]:
    from accelerate.tracking import TensorBoardTracker  # type: ignore[import-untyped]

    tracker = TensorBoardTracker("tensorboard", run.folder / FOLDER)
    tracker.start()
    return tracker, None


def _start_wandb(run: Run, known_as: str | None) -> tuple[Any, str]:
    from accelerate.tracking import WandBTracker

    # Left alone, it would also upload the console, the command line, the git state and the host's details.
    private = {"console": "off", "disable_git": True, "disable_code": True, "save_code": False}
    private |= {"x_disable_meta": True, "x_disable_stats": True, "x_save_requirements": False}
    tracker = WandBTracker(
        os.environ.get("WANDB_PROJECT", _PROJECT),
        id=known_as or uuid.uuid4().hex,
        resume="allow",
        name=os.environ.get("WANDB_NAME", run.folder.resolve().name),
        dir=run.folder / FOLDER,
        settings=private,
    )
    tracker.start()
    tracker.store_init_configuration(_settings(run))
    for phase in _PHASES:
        tracker.run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")
    return tracker, tracker.run.id


def _start_mlflow(run: Run, known_as: str | None) -> tuple[Any, str]:
    from importlib import import_module

    from accelerate.tracking import MLflowTracker

    folder = run.folder.resolve() / FOLDER
    uri = os.environ.get("MLFLOW_TRACKING_URI")
    import_module("mlflow").set_tracking_uri(uri or f"sqlite:///{folder / 'mlflow.db'}")
    artifacts = None if uri else str(folder / "mlflow-artifacts")
    tracker = MLflowTracker(_PROJECT, artifacts, run_id=known_as, run_name=folder.parent.name)
    tracker.start()
    if known_as is None:  # MLflow refuses to change a parameter, and a resumed run may change its budget.
        tracker.store_init_configuration(_settings(run))
    return tracker, tracker.active_run.info.run_id


_STARTERS: dict[str, Callable[[Run, str | None], tuple[Any, str | None]]] = {
    "tensorboard": _start_tensorboard,
    "wandb": _start_wandb,
    "mlflow": _start_mlflow,
}


def _settings(run: Run) -> dict[str, Any]:
    """An environment's options, and where servers are, are left out: they may hold addresses and keys."""
    config = {key: value for key, value in run.manifest["config"].items() if key not in ("sampler", "ray")}
    named = {"environment": run.manifest["identity"]["environment"], "model": run.manifest["model"]}
    return named | flattened(config)
