"""The folders that an environment's options name. A run refuses to resume once one of them has changed.

Their contents are no part of the run's identity, since a folder may be the environment's work space. One that
changes while the run is going is taken for that, and is not checked again.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.runs.store import RUN, Run, has_work
from outrider.storage import write_atomically

RECORD = "folders.json"
MAX_FILES = 100_000
MAX_BYTES = 256 << 20
"""Past this much of a folder, a file is known by its name and size alone."""


@contextmanager
def watching(run: Run, folders: Mapping[str, Path]) -> Iterator[None]:
    """Go round the work of a run. `folders` are by the name of their option."""
    record = run.folder / RECORD
    earlier = json.loads(record.read_bytes()) if record.exists() and has_work(run.folder) else {}
    watched = {
        name: _contents(folder)
        for name, folder in folders.items()
        if earlier.get(name, True) and not _belongs_to_a_run(folder, run)
    }
    for name in watched:
        if earlier.get(name, watched[name]) != watched[name]:
            raise OutriderError(
                f"{run.folder} holds another run (different files in option {name}): restore them, or choose "
                f"another --out. If the environment itself wrote them, delete {record}"
            )
    known = earlier | watched
    if watched:
        write_atomically(record, json.dumps(known))

    def note_work_spaces() -> None:
        if changed := [name for name in watched if known[name] and _contents(folders[name]) != known[name]]:
            known.update(dict.fromkeys(changed))
            write_atomically(record, json.dumps(known))

    # Not only at the end, which a killed run never reaches.
    run.before_first_work.append(note_work_spaces)
    try:
        yield
    finally:
        note_work_spaces()


def _belongs_to_a_run(folder: Path, run: Run) -> bool:
    """A run's files change whenever its command is repeated, even with nothing left to do."""
    return RUN.holds(folder) or folder.resolve().is_relative_to(run.folder.resolve())


def _contents(folder: Path) -> str:
    found, left = [], MAX_BYTES
    for file in islice(_files(folder), MAX_FILES):
        with suppress(OSError):
            left -= (size := file.stat().st_size)
            content = hashlib.sha256(file.read_bytes()).hexdigest() if left >= 0 else size
            found.append((file.relative_to(folder).as_posix(), content))
    return digest(found)


def _files(folder: Path) -> Iterator[Path]:
    """Leave out runs, caches and what is hidden, which come and go beside a user's data."""
    for parent, children, names in os.walk(folder):
        kept = (name for name in children if not name.startswith((".", "__pycache__")))
        children[:] = sorted(name for name in kept if not RUN.holds(Path(parent, name)))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(names) if name[0] != "."))
