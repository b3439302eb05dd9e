"""What a run records about its environment, tasks and model."""

import os.path
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import task_digest


def required_tasks(environment: OpenEnvironment, split: str, limit: int | None = None) -> list[Task]:
    tasks = environment.tasks(split, limit)
    if not tasks:
        raise OutriderError(f"{environment.name} has no {split} tasks: add some, or choose another split")
    return tasks


def identify(
    environment: OpenEnvironment, splits: Mapping[str, Sequence[Task]], model: str
) -> dict[str, Any]:
    """Return the part of a run's identity that evaluations and trainings share."""
    tasks = {
        f"{split} tasks": digest([(task.id, task_digest(task)) for task in tasks])
        for split, tasks in splits.items()
    }
    return {
        "environment": environment.name,
        "options": environment.recorded_options(),
        **({"judge": environment.judge.endpoint.name} if environment.judge else {}),
        "fingerprints": {**environment.fingerprints(), **tasks, "model": model},
    }


def locate(paths: Mapping[str, str | Path], run: Path) -> dict[str, list[str]]:
    """Record each path as seen from the run, which holds if they move together, and then in full."""
    places = {}
    for name, given in paths.items():
        path = Path(given).resolve()
        relative = os.path.relpath(path, run.resolve())
        places[name] = [relative] if path.is_relative_to(run.resolve()) else [relative, str(path)]
    return places
