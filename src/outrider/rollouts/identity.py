"""What a run records of its environment, tasks and model, and opening the environment as a run had it."""

import os.path
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, suggest
from outrider.core.options import is_on_hub, option_types
from outrider.core.task import Task
from outrider.inference.judge import EndpointJudge
from outrider.rollouts.loading import ENTRY_POINTS, EnvironmentSource, OpenEnvironment, find_environment
from outrider.runs.store import RUN, Run, has_work, task_digest
from outrider.storage import FolderFormat

EXPORT = FolderFormat("export", 1)
MIXED = " + "
"""A mixture's name is its environments' names, joined by this. Its options are spelt `NAME.key`."""


def name_of(source: EnvironmentSource) -> str:
    return source.rpartition(":")[2] if isinstance(source, str) else source.__name__


def share_options(sources: Sequence[EnvironmentSource], options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """`NAME.key` is for one environment, and wins over `key`, which is for each that has the option."""
    known = [(name_of(source), option_types(find_environment(source))) for source in sources]
    spellings = {each for name, keys in known for key in keys for each in (key, f"{name}.{key}")}
    if unknown := sorted(options.keys() - spellings):
        raise OutriderError(f"no environment has the option {unknown[0]!r}: {suggest(unknown[0], spellings)}")
    return [
        {key: options[each] for key in keys for each in (key, f"{name}.{key}") if each in options}
        for name, keys in known
    ]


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
        if is_on_hub(Path(given)):
            places[name] = [str(given)]
            continue
        path = Path(given).resolve()
        relative = os.path.relpath(path, run.resolve())
        places[name] = [relative] if path.is_relative_to(run.resolve()) else [relative, str(path)]
    return places


def source_of(cls: type) -> str | None:
    """Spell a user's class as `file.py:Class`. A script's own has none, since importing it would run it."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_apart = (
        cls.__module__.partition(".")[0] not in ("__main__", "outrider") and "." not in cls.__qualname__
    )
    return f"{Path(file).resolve()}:{cls.__name__}" if file and is_apart else None


def trained_source(run: Run) -> str:
    """Name the environment that a run was trained in: an installed one, or a file that has not moved.

    Only a full path counts, so that a run from elsewhere can't bring code of its own to be imported.
    """
    name, source = run.manifest["identity"]["environment"], run.manifest.get("source") or ""
    if name in entry_points(group=ENTRY_POINTS).names:
        return str(name)
    if (file := Path(source.rpartition(":")[0])).is_file() and file == file.resolve():
        return source
    if run.manifest["kind"] == "sft":
        raise OutriderError(f"{run.folder} was trained on chats: name an environment with --env")
    if MIXED in name:
        raise OutriderError(f"{run.folder} was trained on {name}: name one of them with --env")
    lost = f"{file} is gone" if source else f"the run does not say where {name} is"
    raise OutriderError(f"{lost}: name it with --env FILE.py:{name}, or in Python with environment={name}")


def migrated_options(source: EnvironmentSource, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Bring stored options up to date: each of `added_options` that they lack gets its old behaviour.

    This is the one migration of options, for runs, exports and a service's state alike.
    """
    return {**find_environment(source).added_options, **stored}


def run_options(run: Run, source: EnvironmentSource, names: Collection[str]) -> dict[str, Any]:
    """Return some options as a run had them, with each path where it now is."""
    recorded, paths = _recorded(run.manifest, source)
    stored = migrated_options(source, recorded)
    found = {name: _find(run, name, places) for name, places in paths.items() if name in names}
    return {name: value for name, value in stored.items() if name in names} | found


def _recorded(manifest: Mapping[str, Any], source: EnvironmentSource) -> list[dict[str, Any]]:
    """Return an environment's plain options and its paths, from a run that may be a mixture's."""
    prefix = f"{name_of(source)}." if MIXED in manifest["identity"]["environment"] else ""
    return [
        {key.removeprefix(prefix): value for key, value in table.items() if key.startswith(prefix)}
        for table in (manifest["identity"]["options"], manifest.get("paths", {}))
    ]


def reopen(
    run: Run, source: EnvironmentSource | None, options: Mapping[str, Any] | None, judge: EndpointJudge | None
) -> OpenEnvironment:
    """`source` and `options` replace the run's own. Options that the class no longer has are dropped."""
    own, given = run.manifest["identity"]["environment"], dict(options or {})
    if source is None and own not in entry_points(group=ENTRY_POINTS).names:
        raise OutriderError(f"{own} is not an installed environment: name it with --env FILE.py:{own}")
    source = source or str(own)
    wanted = option_types(find_environment(source)).keys() - given.keys()
    return OpenEnvironment(source, run_options(run, source, wanted) | given, judge)


def inherited_options(
    source: EnvironmentSource, options: Mapping[str, Any] | None, out: Path | None, model: object = None
) -> dict[str, Any]:
    """Fill in the environment's `added_options`: as the `model` was trained, or as the run `out` had them."""
    cls, inherited = find_environment(source), {}
    added = cls.added_options
    if added and isinstance(model, str | Path):
        inherited = _trained_with(Path(model), source, added.keys() - set(cls.safeguards))
    if added and out and has_work(out):
        # What the run recorded must be given again, as any other option must.
        recorded = {key for table in _recorded(RUN.read(out), source) for key in table}
        inherited |= run_options(Run(out), source, added.keys() - recorded)
    return inherited | dict(options or {})


def _trained_with(model: Path, source: EnvironmentSource, names: Collection[str]) -> dict[str, Any]:
    if EXPORT.holds(model):
        stored = migrated_options(source, EXPORT.read(model).get("options", {}))
        # An option that was a path is a folder of its name.
        return {name: model / name if (model / name).is_dir() else stored[name] for name in names}
    run = run_around(model)
    trained_in = run.manifest["identity"]["environment"].split(MIXED) if run else []
    return run_options(run, source, names) if run and source in trained_in else {}


def run_around(model: Path) -> Run | None:
    """A model may be a run, or one of its checkpoints."""
    folders = [model, *model.parents[:2]] if model.is_dir() else []
    return next((Run(each) for each in folders if RUN.holds(each) and RUN.read(each)["identity"]), None)


def _find(run: Run, option: str, places: list[str]) -> Path:
    for place in places:
        if is_on_hub(Path(place)):
            return Path(place)
        if (path := run.folder / place).exists():
            return path
    raise OutriderError(f"the run's {option} is no longer at {places[-1]}: give it with -o {option}=PATH")
