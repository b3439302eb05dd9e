"""Finding the documents under the user's paths, and naming those that can't be read."""

import codecs
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outrider.core.errors import OutriderError
from outrider.corpus.readers import FORMAT_NAMES, ISOLATED_FORMATS, READERS, ROW_FORMATS, size_limit
from outrider.corpus.readers.content import SCANNED, Content, UnreadableError, decode
from outrider.corpus.readers.isolation import IsolatedReader
from outrider.corpus.readers.linked_styles import page_with_styles
from outrider.corpus.readers.text import read_row

MAX_ROW_BYTES = size_limit(".jsonl")
_MOST_NAMED_ROWS = 10


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class FileWarning:
    """Something to know about a file that was indexed."""

    path: str
    reason: str


@dataclass(frozen=True)
class SourceFile:
    location: Path
    path: str
    """Relative to the folder that the user gave."""
    folder: Path
    """That folder, or the file's own."""


@dataclass(frozen=True)
class Source:
    """A document that is not parsed yet: its digest tells whether it needs to be."""

    name: str
    path: str
    digest: str
    parse: Callable[[], Content]


def check_sources(paths: Sequence[Path | str], *, ocr: bool = False) -> None:
    """Refuse a missing path, or a folder with no readable file, before any long work starts."""
    if not paths:
        raise OutriderError("there is nothing to index: name a file or a folder of documents")
    for path in map(Path, paths):
        if not path.exists():
            raise OutriderError(f"{path} does not exist: name a file or a folder of documents")
    # Each folder must hold a document. A bad file among several is only skipped, as it would be in one.
    for group in [[path] for path in paths if Path(path).is_dir()] or [list(paths)]:
        skipped: list[Skipped] = []
        with closing(IsolatedReader()) as reader:
            sources = (source for file in list_files(group) for source in read_sources(file, reader, skipped))
            # A scan is taken on trust, since OCR is long work.
            if not any(parse_or_skip(s, skipped) or (ocr and skipped[-1].reason == SCANNED) for s in sources):
                raise nothing_readable(group[0], skipped)


def nothing_readable(path: Path | str, skipped: list[Skipped]) -> OutriderError:
    cause = f"{skipped[0].path}: {skipped[0].reason}" if skipped else "it is empty, or outrider wrote it"
    return OutriderError(f"{path} has no readable document ({cause}): give {FORMAT_NAMES}")


def list_files(paths: Sequence[Path | str]) -> list[SourceFile]:
    """List each file once, in an order that is the same on every machine."""
    files: dict[str, SourceFile] = {}
    for root in map(full_path, paths):
        folder = root if root.is_dir() else root.parent
        # With several folders, their names keep equal paths apart.
        base = folder if len(paths) == 1 else root.parent
        for location in _walk(root, set()):
            path = tail(location, len(location.parts) - len(base.parts))
            files.setdefault(os.path.realpath(location), SourceFile(location, path, folder))
    return list(files.values())


def full_path(path: Path | str) -> Path:
    """Links are not followed, so that one which is pointed at a new version stays the same place."""
    return Path(os.path.normpath(Path(path).absolute()))


def read_sources(file: SourceFile, reader: IsolatedReader, skipped: list[Skipped]) -> Iterator[Source]:
    """Yield a file's documents, and add to `skipped` what can't be read."""
    suffix = file.location.suffix.lower()
    limit = size_limit(suffix)
    try:
        if not file.location.is_file():
            raise UnreadableError("it is not a file or folder that can be opened")
        if suffix in ROW_FORMATS:
            yield from _rows(file, skipped)
        elif suffix not in READERS and suffix not in ISOLATED_FORMATS:
            raise UnreadableError(f"its format is not one of {FORMAT_NAMES}")
        elif file.location.stat().st_size > limit:
            raise _too_large(limit)
        else:
            is_page = ISOLATED_FORMATS.get(suffix) == ISOLATED_FORMATS[".html"]
            data = page_with_styles(file.location, file.folder) if is_page else file.location.read_bytes()
            name = file.path.rpartition("/")[2]
            parse = READERS.get(suffix) or partial(reader.read, ISOLATED_FORMATS[suffix])
            yield Source(name, file.path, _digest(suffix, data), partial(parse, data))
    except UnreadableError as error:
        skipped.append(Skipped(file.path, str(error)))
    except OSError as error:
        skipped.append(Skipped(file.path, f"it can't be read: {error.strerror}"))


def parse_or_skip(source: Source, skipped: list[Skipped]) -> Content | None:
    try:
        return source.parse()
    except UnreadableError as error:
        skipped.append(Skipped(source.path, str(error)))
        return None


def _too_large(limit: int) -> UnreadableError:
    return UnreadableError(f"it is larger than {limit // 1_000_000} MB: split it")


def _rows(file: SourceFile, skipped: list[Skipped]) -> Iterator[Source]:
    row_of_id: dict[str, int] = {}
    bad_rows = 0
    for number, line in enumerate(_lines(file.location), start=1):
        try:
            if len(line) > MAX_ROW_BYTES:
                raise _too_large(MAX_ROW_BYTES)
            if (row := read_row(line)) is None:
                continue
            row.content()  # An empty row is refused here, where its number is known.
            if (first := row_of_id.setdefault(row.id, number)) != number:
                raise UnreadableError(f"row {first} has the same id, {row.id!r}")
        except UnreadableError as error:
            bad_rows += 1
            if bad_rows <= _MOST_NAMED_ROWS:
                skipped.append(Skipped(file.path, f"row {number}: {error}"))
        else:
            yield Source(row.id, file.path, _digest("row", row.model_dump_json().encode()), row.content)
    if bad_rows > _MOST_NAMED_ROWS:
        raise UnreadableError(f"{bad_rows - _MOST_NAMED_ROWS} more rows can't be read")
    if not bad_rows and not row_of_id:
        raise UnreadableError("it has no text")


def _lines(location: Path) -> Iterator[bytes]:
    """Yield lines, holding no more of an oversized one than shows that it is."""
    with location.open("rb") as raw:
        # PowerShell writes UTF-16, in which a line's end is not one byte.
        is_wide = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file = io.BytesIO(decode(raw.read()).encode()) if is_wide else raw
        while line := file.readline(MAX_ROW_BYTES + 1):
            yield line
            while line and not line.endswith(b"\n"):
                line = file.readline(MAX_ROW_BYTES)


def _walk(location: Path, visited: set[str]) -> Iterator[Path]:
    try:
        entries = sorted(location.iterdir())
    except OSError:
        # A file, or a folder that can't be listed and will be reported as such.
        yield location
        return
    # Links can lead back to a folder above.
    if (real := os.path.realpath(location)) in visited or any(map(_is_manifest, entries)):
        return
    visited.add(real)
    # A browser saves a page's scripts and advertisements in a folder beside it.
    saved = {f"{entry.stem}_files" for entry in entries if entry.suffix.lower() in (".html", ".htm")}
    for entry in entries:
        # Word keeps a `~$` file beside each document that is open.
        if not entry.name.startswith((".", "~$")) and entry.name not in saved:
            yield from _walk(entry, visited)


def _is_manifest(path: Path) -> bool:
    """Recognise an index or a run: what outrider wrote is no source, and a run holds the answers."""
    try:
        if path.suffix == ".json" and path.is_file():
            with path.open("rb") as file:
                return f'"format": "outrider-{path.stem}"'.encode() in file.read(100)
    except OSError:
        pass
    return False


def tail(location: Path, count: int) -> str:
    """Join the last names of a path."""
    # A name that isn't UTF-8 could be neither stored nor printed.
    return os.fsencode("/".join(location.parts[-count:])).decode(errors="replace")


def _digest(kind: str, data: bytes) -> str:
    return hashlib.sha256(kind.encode() + b"\0" + data).hexdigest()
