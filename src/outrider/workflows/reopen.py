"""Opening an environment as a stored run had it."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from outrider.core.errors import OutriderError
from outrider.core.options import option_types
from outrider.rollouts.finding import ENTRY_POINTS, EnvironmentSource, find_environment
from outrider.rollouts.judge import EndpointJudge
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import RUN, Run, has_work
from outrider.storage import FolderFormat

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
