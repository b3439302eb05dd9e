"""What every page shares: the runs that were given, and the panels. An address never names a path."""

import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

from fastapi import HTTPException
from fastapi.responses import HTMLResponse
from jinja2 import Environment

from outrider.core.errors import OutriderError
from outrider.runs.store import DATABASE, RUN
from outrider.viewer.background import Background
from outrider.viewer.panel import Panel, installed_panels
from outrider.viewer.rendering import STATIC, load_templates
from outrider.viewer.runs import ShownRun

_DEEPEST = 3
_SECONDS_BETWEEN_LOOKS = 1.0


class Viewer:
    """A folder that is not a run stands for the runs under it, those that start later too.

    `paths` holds what else the user named, by its option. Those are for panels to open.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        paths: Mapping[str, Sequence[Path]] | None = None,
        background: Background | None = None,
    ) -> None:
        for folder in folders:
            if not folder.exists():
                raise OutriderError(f"{folder} does not exist")
        self.paths, self.background = paths or {}, background or Background()
        self._folders = list(dict.fromkeys(map(Path.resolve, folders)))
        self._allowed = [*self._folders, *map(Path.resolve, chain(*self.paths.values()))]
        self.runs: dict[str, ShownRun] = {}
        self.panels = {name: cls(self) for name, cls in installed_panels()}
        self.panel_folders = {name: panel.folder for name, panel in self.panels.items() if panel.folder}
        self._closing = threading.Event()
        self._follower: threading.Thread | None = None
        self._look_for_runs()
        for given, folder in zip(folders, map(Path.resolve, folders), strict=True):
            if not any(run.folder.is_relative_to(folder) for run in self.runs.values()):
                raise OutriderError(f"{given} holds no run: name a folder that learn, train or eval wrote")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._closing.set()
        if self._follower:
            self._follower.join()
        for run in self.runs.values():
            run.episodes.close()
        for panel in self.panels.values():
            panel.close()

    @cached_property
    def templates(self) -> Environment:
        return load_templates(tuple(self.panel_folders.items()))

    @cached_property
    def stylesheets(self) -> dict[str, Path]:
        """By their addresses."""
        sheets = {
            f"/static/{name}/panel.css": folder / "static/panel.css"
            for name, folder in self.panel_folders.items()
        }
        return {"/static/viewer.css": STATIC / "viewer.css"} | {
            address: path for address, path in sheets.items() if path.exists()
        }

    def render(self, template: str, **values: Any) -> str:
        page = self.templates.get_template(template).render({"viewer": self, "run": None} | values)
        # A JSON file may spell a lone surrogate, which UTF-8 can't.
        return page.encode(errors="replace").decode()

    def page(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        return HTMLResponse(self.render(template, **values), status)

    def run(self, slug: str) -> ShownRun:
        """Return the run that an address names."""
        if (run := self.runs.get(slug)) is None:
            raise HTTPException(404, "There is no such run.")
        # Take in a little for the page, unless a long backlog is being read anyway.
        if not run.episodes.has_backlog:
            self.read_more(run)
        return run

    def panel_of(self, run: ShownRun) -> Panel:
        """A run that no panel wants gets one that adds nothing."""
        claiming = (panel for panel in self.panels.values() if panel.claims(run))
        return self.panels.get(run.manifest.identity.environment) or next(claiming, Panel(self))

    def allows(self, path: Path) -> bool:
        """Say whether a path lies in what was given, once links are followed."""
        return any(map(path.resolve().is_relative_to, self._allowed))

    def read_more(self, run: ShownRun) -> bool:
        """Index one batch of a run's episodes, and say whether there may be more."""
        return run.episodes.read_more(self.panel_of(run))

    def read_all(self) -> None:
        """Index every run. They take turns, so that a long one holds up no other."""
        behind = list(self.runs.values())
        while behind and not self._closing.is_set():
            behind = [run for run in behind if self._take_turn(run)]

    def follow(self) -> None:
        """Keep up with the runs from now on, on a thread."""

        def keep_up() -> None:
            while not self._closing.is_set():
                self.read_all()
                self._closing.wait(_SECONDS_BETWEEN_LOOKS)
                self._look_for_runs()

        self._follower = threading.Thread(target=keep_up, daemon=True)
        self._follower.start()

    def _look_for_runs(self) -> None:
        # Pages may be reading the old table.
        runs = {slug: run for slug, run in self.runs.items() if run.folder.exists()}
        for run in runs.values():
            run.evaluations = {path: each for path, each in run.evaluations.items() if each.slug in runs}
        by_folder = {run.folder: run for run in runs.values()}
        for root in self._folders:
            for folder in _runs_under(root, _DEEPEST):
                if folder not in by_folder:
                    is_inner = folder.parent.name == "evaluations"
                    parent = by_folder.get(folder.parent.parent) if is_inner else None
                    name = f"{parent.name}/{folder.name}" if parent else self._name(folder, root)
                    run = ShownRun(folder, name, free_slug(name, runs), parent)
                    runs[run.slug] = by_folder[folder] = run
                    if parent:
                        parent.evaluations = parent.evaluations | {f"evaluations/{folder.name}": run}
        self.runs = runs

    def _name(self, folder: Path, root: Path) -> str:
        """Use as little of a run's path as tells it from those in the other folders given."""
        if folder != root and len(self._folders) == 1:
            return folder.relative_to(root).as_posix()
        has_namesake = sum(other.name == root.name for other in self._folders) > 1
        return folder.relative_to(root.parent.parent if has_namesake else root.parent).as_posix()

    def _take_turn(self, run: ShownRun) -> bool:
        self.background.give_way()
        # A run that is busy writing, or can't be read, is tried again at the next look.
        with suppress(OutriderError, OSError):
            return self.read_more(run)
        return False


def free_slug(name: str, taken: Collection[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-") or "run"
    return next(slug for n in range(1, len(taken) + 2) if (slug := stem + f"-{n}" * (n > 1)) not in taken)


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        if RUN.holds(folder) or (folder / DATABASE).is_file():
            yield folder
            folder, depth = folder / "evaluations", 1
        if depth and folder.is_dir() and not folder.is_symlink():
            for child in sorted(folder.iterdir()):
                if not child.name.startswith(".") and not child.is_symlink():
                    yield from _runs_under(child, depth - 1)
