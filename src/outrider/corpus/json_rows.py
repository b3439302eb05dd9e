"""A user's file of JSON objects: one a line or an array, gzipped or not."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from outrider.core.errors import OutriderError
from outrider.corpus.readers.content import UnreadableError, decode

MAX_BYTES = 2**30
"""After unpacking."""
_SPACE = re.compile(r"\s*")
_MEND = "write one JSON object on each line, or one array of objects"


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object after its place, such as "f.jsonl, line 3". The content decides the format."""
    text = read_text(path)
    found = False
    for place, row in _values(text, path):
        if not isinstance(row, dict):
            raise OutriderError(f"{place}: not a JSON object: {_MEND}")
        found = True
        yield place, row
    if not found:
        raise OutriderError(f"{path} has no rows: {_MEND}")


def describe(error: ValueError) -> str:
    """Name a row's first fault, with its field."""
    if not isinstance(error, ValidationError):
        return str(error)
    first = error.errors()[0]
    field = ".".join(map(str, first["loc"]))
    return (f"`{field}`: " if field else "") + first["msg"].removeprefix("Value error, ")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = bytearray()
            while len(data) <= MAX_BYTES and (chunk := stream.read(2**20)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise OutriderError(f"{path} is a damaged gzip file: copy it again") from None
    except OSError as error:
        raise OutriderError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise OutriderError(f"{path} holds over {MAX_BYTES:,} bytes: keep fewer rows")
    try:
        text = decode(bytes(data))
    except UnreadableError as error:
        raise OutriderError(f"cannot read {path}: {error}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Read values one after another, so that an object may span lines, as `jq` prints it."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while (space := _SPACE.match(text, position)) and (start := space.end()) < len(text):
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            # An object that lacks its end fails on the next row's line, so its own is named.
            at = getattr(error, "lineno", line) if text.startswith(("[", "{\n"), start) else line
            cause = getattr(error, "msg", "too large or too deeply nested")
            raise OutriderError(f"{path}, line {at}: not JSON ({cause}): {_MEND}") from None
        if isinstance(value, list):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(value, start=1))
        else:
            yield f"{path}, line {line}", value
        line += text.count("\n", start, position)
