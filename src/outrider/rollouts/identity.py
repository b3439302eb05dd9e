"""What a run records of its environment, tasks and model, and opening the environment as a run had it."""

import os.path
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.options import option_types
from outrider.core.task import Task
from outrider.inference.judge import EndpointJudge
from outrider.rollouts.loading import ENTRY_POINTS, EnvironmentSource, OpenEnvironment, find_environment
from outrider.runs.store import RUN, Run, has_work, task_digest
from outrider.storage import FolderFormat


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


EXPORT = FolderFormat("export", 1)


def reopen(
    run: Run, source: EnvironmentSource | None, options: Mapping[str, Any] | None, judge: EndpointJudge | None
) -> OpenEnvironment:
    """`source` and `options` replace the run's own. Options that the class no longer has are dropped."""
    identity, given = run.manifest["identity"], dict(options or {})
    own: str = identity["environment"]
    if source is None and own not in entry_points(group=ENTRY_POINTS).names:
        raise OutriderError(f"{own} is not an installed environment: name it with --env FILE.py:{own}")
    source = source or own
    known = option_types(find_environment(source)).keys() - given.keys()
    earlier = {**find_environment(source).added_options, **identity["options"]}
    stored = {name: value for name, value in earlier.items() if name in known}
    paths = run.manifest.get("paths", {})
    found = {name: _find(run, name, places) for name, places in paths.items() if name in known}
    return OpenEnvironment(source, stored | found | given, judge)


def inherited_options(
    source: EnvironmentSource, options: Mapping[str, Any] | None, out: Path | None, model: object = None
) -> dict[str, Any]:
    """Add the environment's `added_options`: as the `model` was trained, or as the run `out` had them."""
    cls, inherited = find_environment(source), {}
    if not cls.added_options:
        return dict(options or {})
    if isinstance(model, str | Path) and EXPORT.holds(Path(model)):
        stored = {**cls.added_options, **EXPORT.read(Path(model)).get("options", {})}
        # An option that was a path is a folder of its name.
        inherited = {
            name: path if (path := Path(model, name)).is_dir() else stored[name] for name in cls.added_options
        }
    elif isinstance(model, str | Path) and (run := _run_around(Path(model))):
        identity, paths = run.manifest["identity"], run.manifest.get("paths", {})
        if identity["environment"] == source:
            for name, before in cls.added_options.items():
                stored = identity["options"].get(name, before)
                inherited[name] = _find(run, name, paths[name]) if name in paths else stored
    if out and has_work(out):
        manifest = RUN.read(out)
        recorded = {*manifest["identity"]["options"], *manifest.get("paths", ())}
        inherited |= {name: before for name, before in cls.added_options.items() if name not in recorded}
    return inherited | dict(options or {})


def _run_around(model: Path) -> Run | None:
    """A model may be a run, or one of its checkpoints."""
    folders = [model, *model.parents[:2]] if model.is_dir() else []
    return next((Run(each) for each in folders if RUN.holds(each) and RUN.read(each)["identity"]), None)


def _find(run: Run, option: str, places: list[str]) -> Path:
    for place in places:
        if (path := run.folder / place).exists():
            return path
    raise OutriderError(f"the run's {option} is no longer at {places[-1]}: give it with -o {option}=PATH")
