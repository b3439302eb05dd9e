"""Where each indexed file came from, and so what an update does with it: read it again, drop it or keep it.

An index holds no absolute path. A folder is stored as seen from the index, which holds when the two move
together, and with a digest of its full path, which holds when the index moves alone. A folder that has moved
by itself is known by what the file system keeps of it, or by its name and most of its files. Any other may be
another client's with the same forms, so only its unchanged files are followed there.
"""

import json
import logging
import os
import time
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from operator import ne
from pathlib import Path
from typing import Self

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus.indexing.sources import SourceFile, tail
from outrider.corpus.readers import READING
from outrider.corpus.store import Edition
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)
_FILE = "origins.json"
_MIXED, _TOGETHER = "", "together"
"""The marks of files whose folder was never recorded. Those that one command indexed share one."""
_MOST_GUESSES = 8
_HALF = 0.5


@dataclass(frozen=True)
class FileOrigin:
    folder: Path
    inner: str
    mark: str
    """The digest of the folder's full path, when it was last found."""
    reading: int = 1
    stamp: Sequence[int] = field(default=(), compare=False)
    """The folder's inode and time of change, and the file's time. Moving the folder alters none of them."""

    @classmethod
    def of(cls, file: SourceFile) -> Self:
        inner = file.location.relative_to(file.folder).as_posix()
        return cls(file.folder, inner, _mark(file.folder), READING, _stamp(file.folder, inner))

    def has_moved_to(self, folder: Path) -> bool:
        """An inode is given out again once its folder is deleted, so one of the times must agree too."""
        now = _stamp(folder, self.inner)
        return (
            bool(self.stamp)
            and self.stamp[:1] == now[:1]
            and (self.stamp[1] == now[1] or self.stamp[2] == now[2])
        )

    @property
    def was_recorded(self) -> bool:
        return self.mark not in (_MIXED, _TOGETHER)

    @property
    def location(self) -> Path | None:
        return self.folder / self.inner if self.mark == _mark(self.folder) else None


Origins = dict[str, FileOrigin]
"""By the path that the file has in the index."""


def read_origins(edition: Edition, paths: Collection[str]) -> Origins:
    file, home = edition.folder / _FILE, edition.index.resolve()
    origins = {path: FileOrigin(home, path, _TOGETHER if edition.number == 1 else _MIXED) for path in paths}
    try:
        for entry in json.loads(file.read_bytes()) if file.exists() else ():
            folder = Path(os.path.normpath(home / entry["folder"]))
            for path, (inner, reading, *stamp) in entry["files"].items():
                origins[path] = FileOrigin(folder, inner, entry["mark"], reading, stamp)
    except (ValueError, LookupError, TypeError):
        raise OutriderError(f"{file} is damaged: remove it, and index again") from None
    return origins


def write_origins(edition: Edition, origins: Origins) -> None:
    home = edition.index.resolve()
    entries = [
        {
            # Windows has no way from one drive to another.
            "folder": os.path.relpath(folder, home) if folder.drive == home.drive else str(folder),
            "mark": mark,
            "files": {path: [o.inner, o.reading, *o.stamp] for path, o in group.items()},
        }
        for (folder, mark), group in _by_folder(dict(sorted(origins.items()))).items()
    ]
    if read_origins(edition, ()) != origins:
        write_atomically(edition.folder / _FILE, json.dumps(entries))


def find_folders(
    origins: Origins,
    files: Sequence[SourceFile],
    unchanged_share: Callable[[str, Path], float],
    takes_copies: bool,
) -> Origins:
    """Say where each file's folder is now. With `takes_copies`, a copy of a folder stands for it.

    `unchanged_share` says how many of an indexed path's documents a file still holds, from 0 to 1.
    """
    parents = {file.location.parent for file in files}
    around = {_mark(folder): folder for parent in parents for folder in (parent, *parent.parents)}
    by_inode = {_stamp(folder, "")[0]: folder for folder in around.values()}
    placed, sought = Origins(), []
    for (folder, mark), group in _by_folder(origins).items():
        if mark in around:
            placed |= _moved(group, around[mark])
            continue
        same = ((o, by_inode.get(o.stamp[0])) for o in group.values() if o.stamp)
        if moved := next((now for origin, now in same if now and origin.has_moved_to(now)), None):
            placed |= _moved(group, moved)
            continue
        is_there = any(o.was_recorded and os.access(folder / o.inner, os.F_OK) for o in group.values())
        if is_there:
            placed |= _moved(group, folder)
        if not is_there or (takes_copies and _mark(folder) not in around):
            sought.append(group)
    unchanged_share = cache(unchanged_share)
    taken = {origin.folder / origin.inner for origin in placed.values()}

    def likeness(group: Origins) -> tuple[bool, float]:
        guess = _recognise(group, files, unchanged_share, taken).items()
        same = sum(bool(unchanged_share(path, origin.folder / origin.inner)) for path, origin in guess)
        return any(origin.folder.name == group[path].folder.name for path, origin in guess), same / len(group)

    def may_follow(path: str, now: FileOrigin, is_like: bool) -> bool:
        """A wrong guess must cost no document."""
        was = origins[path]
        is_copy = was.folder.name == now.folder.name and (
            takes_copies or not _is_beside(was.folder, now.folder)
        )
        is_sure = not was.was_recorded or (is_like and is_copy)
        return is_sure or unchanged_share(path, now.folder / now.inner) == 1

    # Two clients' folders may hold the same forms, so a file stands for one document, and the likest chooses.
    for group in sorted(sought, key=likeness, reverse=True):
        # A resumed run vouches for a folder of the same name, however much of it has changed.
        is_like = takes_copies or likeness(group)[1] >= _HALF
        guess = _recognise(group, files, unchanged_share, taken)
        guess = {path: now for path, now in guess.items() if may_follow(path, now, is_like)}
        placed |= guess
        taken |= {origin.folder / origin.inner for origin in guess.values()}
        for old, new in {(group[p].folder, o.folder) for p, o in guess.items() if group[p].was_recorded}:
            logger.info("%s has files that were indexed in %s, and they keep their ids.", new, old.name)
    return origins | placed


def left_behind(before: Origins, now: Origins) -> set[str]:
    """Find the files that were not followed to where others of their folder went."""
    moved = {was.mark for path, was in before.items() if was.was_recorded and now[path].mark != was.mark}
    return {path for path, origin in now.items() if origin.mark in moved}


@dataclass(frozen=True)
class UpdatePlan:
    """Files are known by their paths in the index: `paths` maps the old ones to the new."""

    files: list[SourceFile]
    paths: dict[str, str]
    origins: Origins
    """By the new paths."""
    read_again: set[str]
    unopened: set[str]
    """Given, but closed to us just now, and so perhaps unchanged."""
    deleted: set[str]
    """Gone from under a given path."""
    astray: set[str]
    """Not where they were, or of unknown origin. An identical file of the same name is the same document."""
    rivalled: dict[str, Path]
    """Astray, while a given file has the same path: that file's folder."""


def make_plan(known: Origins, files: Sequence[SourceFile], roots: Sequence[Path], fresh: bool) -> UpdatePlan:
    """With `fresh`, nothing else stays, so the files get the paths that they would in a new index."""
    listed = {os.path.realpath(file.location): file for file in files}
    find_listed = _finder(listed)
    find_given = _finder({place for root in roots for place in (str(root), os.path.realpath(root))})
    again: dict[str, str] = {}
    deleted, astray = set[str](), set[str]()
    for path, origin in known.items():
        if (location := origin.location) is None:
            astray.add(path)
        elif real := find_listed(os.path.realpath(location)):
            again[path] = real
            # Naming one file of a folder must not cost it its place in that folder.
            if not fresh and path.count("/") > listed[real].path.count("/"):
                listed[real] = SourceFile(location, path, origin.folder)
        elif _is_gone(location):
            folders = {*location.parents, *Path(os.path.realpath(location)).parents}
            (deleted if any(find_given(str(folder)) for folder in folders) else astray).add(path)
    others = {} if fresh else {p: o for p, o in known.items() if p not in again and p not in deleted}
    rivalled = {file.path: file.folder for file in listed.values() if file.path in astray}
    paths = {path: path for path in known} | _keep_apart(listed, others)
    paths |= {path: listed[real].path for path, real in again.items()}
    origins = {paths[path]: origin for path, origin in known.items()}
    origins |= {file.path: FileOrigin.of(file) for file in listed.values()}
    unopened = {path for path, real in again.items() if not _opens(Path(real))}
    origins |= {paths[path]: known[path] for path in unopened}
    read_again = again.keys() - unopened
    return UpdatePlan([*listed.values()], paths, origins, read_again, unopened, deleted, astray, rivalled)


def _recognise(
    group: Origins,
    files: Sequence[SourceFile],
    unchanged_share: Callable[[str, Path], float],
    taken: Collection[Path],
) -> Origins:
    """Guess where a folder's files are. Folders that merely share a few files stay apart."""
    inners = {Path(origin.inner).parts for origin in group.values()}
    depths = set(map(len, inners))
    votes = Counter(
        file.location.parents[depth - 1]
        for file in files
        for depth in depths
        if file.location.parts[-depth:] in inners and file.location not in taken
    )
    before, found = next(iter(group.values())), Origins()
    likeliest = sorted(votes, key=lambda f: (-votes[f], f.name != before.folder.name, len(f.parts), f))
    for folder in likeliest[:_MOST_GUESSES]:
        free = {p: o for p, o in group.items() if p not in found and folder / o.inner not in taken}
        there = {p: o for p, o in free.items() if os.access(folder / o.inner, os.F_OK)}
        same = sum(bool(unchanged_share(path, folder / origin.inner)) for path, origin in there.items())
        is_renamed = before.was_recorded and before.folder.name != folder.name
        if not same or 2 * same < len(there) or (is_renamed and 2 * same <= len(group)):
            continue
        if before.mark != _MIXED and not found and 2 * len(there) >= len(group):
            return _moved(free, folder)
        found |= _moved(there, folder)
    return found


def _is_beside(one: Path, other: Path) -> bool:
    """`acme/legal` and `zeta/legal` are more likely two clients' folders than a folder and its copy."""
    return len(one.parts) == len(other.parts) and sum(map(ne, one.parts, other.parts)) == 1


def _moved(group: Origins, folder: Path) -> Origins:
    return {path: replace(origin, folder=folder, mark=_mark(folder)) for path, origin in group.items()}


def _by_folder(origins: Mapping[str, FileOrigin]) -> dict[tuple[Path, str], Origins]:
    groups: dict[tuple[Path, str], Origins] = defaultdict(dict)
    for path, origin in origins.items():
        groups[origin.folder, origin.mark][path] = origin
    return groups


def _stamp(folder: Path, inner: str) -> list[int]:
    """What can't be looked at gets figures that match nothing."""
    stamp = [-1, -1, time.time_ns()]
    with suppress(OSError):
        status = folder.stat()
        stamp[:2] = status.st_ino, status.st_mtime_ns
        stamp[2] = (folder / inner).stat().st_ctime_ns
    return stamp


@lru_cache(maxsize=4096)
def _mark(folder: Path) -> str:
    return digest(os.fsencode(folder).hex())


def _finder(places: Collection[str]) -> Callable[[str], str | None]:
    """Look a place up by any spelling that leads to it, as most file systems of macOS and Windows allow."""

    def folded(place: str) -> str:
        return unicodedata.normalize("NFC", place).casefold()

    spellings = {folded(place): place for place in places}

    def find(place: str) -> str | None:
        if place in places:
            return place
        with suppress(KeyError, OSError):
            if Path(place).samefile(other := spellings[folded(place)]):
                return other
        return None

    return find


def _keep_apart(listed: dict[str, SourceFile], others: Origins) -> dict[str, str]:
    """Put folders' names before equal paths, in `listed` itself. Return the others' paths.

    Of the others only a bare name changes, since question files may spell a longer path.
    """
    paths = {path: path for path in others}
    while True:
        counts = Counter([*paths.values(), *(file.path for file in listed.values())])
        longer = {
            real: replace(file, path=path)
            for real, file in listed.items()
            if counts[file.path] > 1 and (path := _lengthened(file.path, file.location)) != file.path
        }
        if not longer:
            return paths
        listed |= longer
        for path, origin in others.items():
            is_free_to = counts[paths[path]] > 1 and "/" not in path and origin.location
            if (
                is_free_to
                and (wanted := _lengthened(paths[path], origin.folder / origin.inner)) not in counts
            ):
                paths[path], counts[wanted] = wanted, 1


def _lengthened(path: str, location: Path) -> str:
    return tail(location, min(path.count("/") + 2, len(location.parts) - 1))


def _opens(location: Path) -> bool:
    """Permissions don't tell of another program's lock, or of a cloud drive that is offline."""
    try:
        if not location.is_file():
            return False
        with location.open("rb") as file:
            file.read(1)
    except OSError:
        return False
    return True


def _is_gone(location: Path) -> bool:
    """A file in a folder that can't be entered is not gone."""
    try:
        location.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
