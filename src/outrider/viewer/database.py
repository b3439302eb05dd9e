"""A run's database, opened read-only, and read as far as it goes. The store's own reader stops at damage."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from outrider.core.errors import OutriderError
from outrider.storage.database import has_locks

Stamp = tuple[int, int] | None
_LOCK_SECONDS = 5


class Rows(NamedTuple):
    """The rows that came before any damage, and SQLite's word for the damage."""

    rows: list[Any]
    damage: str = ""


def stamp_of(path: Path) -> Stamp:
    """Return what changes whenever a file does, or None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class RunDatabase:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.interrupted = False
        """A writer died in a transaction. Only a writer can roll that back."""

    def stamp(self) -> Stamp:
        # A link could lead out of the run.
        return None if self.path.is_symlink() else stamp_of(self.path)

    def select(self, query: str, *values: object) -> Rows:
        """Keep each query short: while it runs, a training can't write."""
        if self.stamp() is None:
            return Rows([])
        rows, error = self._attempt(f"mode=ro&nolock={int(not has_locks(self.path.parent))}", query, values)
        self.interrupted = _name(error) == "SQLITE_READONLY_ROLLBACK"
        if self.interrupted:
            rows, error = self._attempt("immutable=1", query, values)
        if _name(error) == "SQLITE_BUSY":
            raise OutriderError(f"another process is holding {self.path.name}: try again in a moment")
        # A run makes its tables a moment after its file.
        return Rows(rows, "" if error is None or "no such table" in str(error) else str(error))

    def _attempt(
        self, mode: str, query: str, values: tuple[object, ...]
    ) -> tuple[list[Any], sqlite3.Error | None]:
        rows: list[Any] = []
        address = f"{self.path.absolute().as_uri()}?{mode}"
        try:
            with closing(sqlite3.connect(address, uri=True, timeout=_LOCK_SECONDS)) as database:
                database.text_factory = lambda data: data.decode(errors="replace")
                # It writes nothing here, and lets SQLite open a file that has lost its end.
                database.execute("PRAGMA writable_schema = ON")
                rows.extend(database.execute(query, values))
        except sqlite3.Error as error:
            return rows, error
        return rows, None


def _name(error: sqlite3.Error | None) -> str:
    return getattr(error, "sqlite_errorname", "")
