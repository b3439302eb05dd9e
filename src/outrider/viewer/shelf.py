"""All that the viewer was given: runs, indexes and questions. An address names one of these, never a path."""

import re
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from outrider.core.errors import OutriderError
from outrider.corpus.store import IndexManifest
from outrider.runs.store import DATABASE, RUN
from outrider.viewer.background import Background
from outrider.viewer.runs import ShownRun

_DEEPEST = 3
_SECONDS_BETWEEN_LOOKS = 1.0


class Shelf:
    """A folder that is not a run stands for the runs under it, those that start later too."""

    def __init__(
        self,
        folders: Sequence[Path],
        indexes: Sequence[Path] = (),
        questions: Sequence[Path] = (),
        background: Background | None = None,
    ) -> None:
        for path in (*folders, *questions):
            if not path.exists():
                raise OutriderError(f"{path} does not exist")
        for index in indexes:
            IndexManifest.read(index)
        self._folders, self.indexes, self.questions = (
            list(dict.fromkeys(path.resolve() for path in paths)) for paths in (folders, indexes, questions)
        )
        self.background = background or Background()
        self.runs: dict[str, ShownRun] = {}
        self._closing, self._looking = threading.Event(), threading.Lock()
        self._follower: threading.Thread | None = None
        self.look_for_runs()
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
            run.catalogue.close()

    def allows(self, path: Path) -> bool:
        """Say whether a path lies in what was given, once links are followed."""
        return any(map(path.resolve().is_relative_to, (*self._folders, *self.indexes, *self.questions)))

    def look_for_runs(self) -> None:
        with self._looking:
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

    def read_all(self) -> None:
        """Catalogue every run. They take turns, so that a long one holds up no other."""
        behind = list(self.runs.values())
        while behind and not self._closing.is_set():
            behind = [run for run in behind if self._read_more(run)]

    def follow(self) -> None:
        """Keep up with the runs from now on, on a thread."""

        def keep_up() -> None:
            while not self._closing.is_set():
                self.read_all()
                self._closing.wait(_SECONDS_BETWEEN_LOOKS)
                self.look_for_runs()

        self._follower = threading.Thread(target=keep_up, daemon=True)
        self._follower.start()

    def _name(self, folder: Path, root: Path) -> str:
        """Use as little of a run's path as tells it from those in the other folders given."""
        if folder != root and len(self._folders) == 1:
            return folder.relative_to(root).as_posix()
        has_namesake = sum(other.name == root.name for other in self._folders) > 1
        return folder.relative_to(root.parent.parent if has_namesake else root.parent).as_posix()

    def _read_more(self, run: ShownRun) -> bool:
        self.background.give_way()
        # A run that is busy writing is tried again at the next look.
        with suppress(OutriderError):
            run.contents  # noqa: B018  Read now, so that no page has to.
            return run.catalogue.read_more()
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
