"""The folders that an environment's options name. A run refuses to resume once their files have changed.

Their contents are no part of the run's identity, since a folder may be the environment's work space. A file
that changes while the environment is open is taken for its own, and so is any new file beside such a one.
"""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from outrider.core.errors import OutriderError
from outrider.runs.store import RUN, Run, has_work
from outrider.storage import write_atomically

RECORD, HEARTBEAT = "folders.json", "folders.heartbeat"
MAX_FILES = 100_000
MAX_BYTES = 1 << 30
"""Past this much of a folder, a file is known by its size and its time of change."""
_BEAT_SECONDS, _KERNEL_TICK = 0.5, 0.01
_CLUTTER = ".*", "__pycache__", "*~", "~$*", "Thumbs.db", "desktop.ini"


class DataFolders:
    """An environment's options that are paths. Make it before the environment opens, and `close` it after."""

    def __init__(self, options: Mapping[str, object]) -> None:
        self._paths = {name: path for name, path in options.items() if isinstance(path, Path)}
        self.opened_at = time.time()
        self.on_close: list[Callable[[], None]] = []
        if self.by_option():
            time.sleep(_KERNEL_TICK)  # A file's time of change is rounded down.

    def by_option(self) -> dict[str, Path]:
        return {name: path for name, path in self._paths.items() if path.is_dir()}

    def close(self) -> None:
        while self.on_close:
            self.on_close.pop()()


class _File(NamedTuple):
    size: int
    changed_at: float
    sha256: str | None = None


class _Folder(BaseModel):
    files: dict[str, _File] = {}
    """Those that the environment has left alone."""
    is_work_space: bool = False

    def disown(self, names: Collection[str]) -> None:
        self.files = {name: file for name, file in self.files.items() if name not in names}
        self.is_work_space |= bool(names)

    def differing(self, now: Mapping[str, _File]) -> set[str]:
        """Name the files that are gone or have changed, and the new ones if they count."""
        names = self.files if self.is_work_space else self.files.keys() | now.keys()
        return {name for name in names if self.files.get(name, ())[:2] != now.get(name, ())[:2]}


def check_folders(run_folder: Path, folders: DataFolders) -> None:
    """Refuse a run whose folders have changed. This writes nothing."""
    _checked(run_folder, folders)


@contextmanager
def watching(run: Run, folders: DataFolders) -> Iterator[None]:
    """Go round the work of a run."""
    paths = {name: path for name, path in folders.by_option().items() if not _belongs_to_a_run(path, run)}
    if not paths:
        yield
        return
    known, began = _checked(run.folder, folders), folders.opened_at
    for option in paths.keys() - known.keys():
        known[option] = _Folder(files=_hashed(paths[option]))
        known[option].disown(_changed_in(known[option].files, began, time.time()))

    def save() -> None:
        write_atomically(run.folder / RECORD, json.dumps({key: it.model_dump() for key, it in known.items()}))

    def note_own_files() -> None:
        own = {option: known[option].differing(_listing(path)) for option, path in paths.items()}
        for option, names in own.items():
            known[option].disown(names)
        if any(own.values()) and RUN.holds(run.folder):
            save()

    save()
    run.before_first_work.append(note_own_files)
    folders.on_close.append(note_own_files)
    with _beating(run.folder / HEARTBEAT, began):
        try:
            yield
        finally:
            note_own_files()


def _checked(run_folder: Path, folders: DataFolders) -> dict[str, _Folder]:
    """Return what the run knows of its folders, with each file as it now lies."""
    record = run_folder / RECORD
    stored = json.loads(record.read_bytes()) if record.exists() and has_work(run_folder) else {}
    paths, known = folders.by_option(), {}
    for option in (option for option in paths if isinstance(stored.get(option), dict)):
        path, folder = paths[option], _Folder.model_validate(stored[option])
        now = _listing(path)
        for name, file in folder.files.items():
            if file.sha256 and name in now:
                # The content decides, since a copy has another time and an edit may keep the old one.
                is_same = _sha256(path / name) == file.sha256
                folder.files[name] = file._replace(changed_at=now[name].changed_at if is_same else -1)
        changed = folder.differing(now)
        present = {name: now[name] for name in changed & now.keys()}
        gone = {name: _File(0, _emptied_at(path / name)) for name in changed - now.keys()}
        own = _changed_in(present, folders.opened_at, time.time())
        folder.disown(own | _changed_in(present | gone, *_killed_period(run_folder)))
        if changed := folder.differing(now):
            raise OutriderError(
                f"{run_folder} holds another run (different files in option {option}, such as "
                f"{path / min(changed)}): restore them, or choose another --out. If the change can't matter, "
                f"delete {record}"
            )
        known[option] = folder
    return known


@contextmanager
def _beating(file: Path, began: float) -> Iterator[None]:
    """Keep the run's period in a file. Only a kill leaves it behind, to tell which changes were the run's."""
    stop = threading.Event()

    def beat() -> None:
        while not stop.wait(_BEAT_SECONDS):
            with suppress(OSError):
                os.pwrite(out.fileno(), f"{began:.6f} {time.time():.6f}".encode(), 0)

    with file.open("wb") as out:
        (thread := threading.Thread(target=beat, name="outrider-folders", daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            file.unlink(missing_ok=True)


def _killed_period(run_folder: Path) -> tuple[float, float]:
    with suppress(OSError, ValueError):
        began, ended = map(float, (run_folder / HEARTBEAT).read_bytes().split())
        return began, ended
    return 0, 0


def _changed_in(files: Mapping[str, _File], began: float, ended: float) -> set[str]:
    return {name for name, file in files.items() if began < file.changed_at <= ended}


def _emptied_at(deleted: Path) -> float:
    return next(parent for parent in deleted.parents if parent.exists()).stat().st_mtime


def _belongs_to_a_run(folder: Path, run: Run) -> bool:
    """A run's files change whenever its command is repeated, even with nothing left to do."""
    return RUN.holds(folder) or folder.resolve().is_relative_to(run.folder.resolve())


def _hashed(folder: Path) -> dict[str, _File]:
    files, left = _listing(folder), MAX_BYTES
    for name, file in sorted(files.items(), key=lambda item: item[1].size):
        if (left := left - file.size) >= 0:
            files[name] = file._replace(sha256=_sha256(folder / name))
    return files


def _sha256(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return None


def _listing(folder: Path) -> dict[str, _File]:
    found = {}
    for file in islice(_files(folder), MAX_FILES):
        with suppress(OSError):
            status = file.stat()
            found[file.relative_to(folder).as_posix()] = _File(status.st_size, status.st_mtime)
    return found


def _files(folder: Path) -> Iterator[Path]:
    """Leave out runs and clutter, which come and go beside a user's data."""
    seen: set[Path] = set()
    for parent, children, names in os.walk(folder, followlinks=True):
        # A link may lead back to a folder above it.
        if (real := Path(parent).resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = [name for name in _without_clutter(children) if not RUN.holds(Path(parent, name))]
        yield from filter(Path.is_file, (Path(parent, name) for name in _without_clutter(names)))


def _without_clutter(names: Collection[str]) -> list[str]:
    return sorted(name for name in names if not any(fnmatch(name, pattern) for pattern in _CLUTTER))
