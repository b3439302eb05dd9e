"""Keeping up with an index that another process updates."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from outrider.core.errors import OutriderError
from outrider.corpus.store import INDEX_FORMAT, Edition, IndexManifest, count_vectors

Opened = TypeVar("Opened")


def index_stamp(index: Path | None) -> object:
    """Return a value that changes when the index is updated, rebuilt, removed, or gets its last vector."""
    if index is None:
        return None
    try:
        written = INDEX_FORMAT.manifest_path(index).stat().st_mtime_ns
        manifest = IndexManifest.read(index)
        return written, manifest, count_vectors(Edition(index, manifest.edition).vectors) >= manifest.passages
    except (OSError, OutriderError):
        return None


@dataclass
class _Version(Generic[Opened]):
    value: Opened
    stamp: object
    resources: ExitStack
    users: int = 1
    """Being the newest counts as one."""


class Following(Generic[Opened]):
    """Something made from an index, and made again when the index has changed. Threads may share it.

    A replaced one is closed when its last user is done, so work in progress sees one whole edition.
    """

    def __init__(self, index: Path | None, opener: Callable[[], AbstractContextManager[Opened]]) -> None:
        self._index, self._opener = index, opener
        self._opening, self._counting = threading.Lock(), threading.Lock()
        self._newest = self._open()

    @contextmanager
    def current(self) -> Iterator[Opened]:
        """Where the changed index can't be opened, this raises: the old one may hold what was withdrawn."""
        with self._opening:
            if index_stamp(self._index) != self._newest.stamp:
                replaced, self._newest = self._newest, self._open()
                self._count(replaced, -1)
            self._count(version := self._newest, +1)
        try:
            yield version.value
        finally:
            self._count(version, -1)

    def close(self) -> None:
        self._newest.resources.close()

    def _open(self) -> _Version[Opened]:
        while True:
            stamp, resources = index_stamp(self._index), ExitStack()
            try:
                return _Version(resources.enter_context(self._opener()), stamp, resources)
            except Exception:
                # An update may have removed the edition while it was being opened.
                if index_stamp(self._index) == stamp:
                    raise

    def _count(self, version: _Version[Opened], change: int) -> None:
        with self._counting:
            version.users += change
            is_unused = not version.users
        if is_unused:
            version.resources.close()
