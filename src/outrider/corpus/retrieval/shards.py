"""Keyword tables in shards, so that an update writes only the shards whose documents have changed.

Tantivy's own deletion leaves a document's words on disk and in BM25's counts. So each shard is written as an
index of its own, and a table lists the segments of all. It then scores exactly as one written in one go.
"""

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus.readers import READING
from outrider.corpus.store import Record
from outrider.storage import write_atomically

_USUAL_SHARDS, _MOST_SHARDS = 16, 32
"""A query looks up each of its terms in each shard."""
_FEWEST_PASSAGES = 2000
_OFFSET_BITS = 32
_LIST, _META = "shards.json", "meta.json"


class Shard(BaseModel):
    """The documents that follow the shard before, up to the number `last`."""

    last: int
    digest: str
    first: int
    """The position of its first passage, which falls when earlier documents are dropped."""
    segments: list[str] = []

    def key(self, position: int) -> int:
        """Give what a table stores for a passage. It holds when the shard's place changes."""
        return self.last << _OFFSET_BITS | position - self.first


_SHARDS = TypeAdapter(list[Shard])


class Positions:
    """Turns a table's keys into positions. In an index of an earlier version, they are the same."""

    def __init__(self, folder: Path) -> None:
        self._firsts = {shard.last: shard.first for shard in read_shards(folder)} or {0: 0}

    def __getitem__(self, key: int) -> int:
        last, offset = divmod(key, 1 << _OFFSET_BITS)
        return self._firsts[last] + offset


def read_shards(folder: Path) -> list[Shard]:
    try:
        return _SHARDS.validate_json((folder / _LIST).read_bytes()) if (folder / _LIST).exists() else []
    except ValidationError:
        raise OutriderError(f"{folder / _LIST} is damaged: index into a new folder") from None


def write_shards(folder: Path, shards: list[Shard]) -> None:
    write_atomically(folder / _LIST, _SHARDS.dump_json(shards))


def plan_shards(
    records: Sequence[Record], old: Sequence[Shard], language: str
) -> Iterator[tuple[Shard, list[Record]]]:
    """Divide the documents, keeping the old shards that still hold. Those with no segments need writing."""
    total, lasts = records[-1].positions.stop, [shard.last for shard in old]
    size = max(_FEWEST_PASSAGES, total // _USUAL_SHARDS)
    pending: list[Record] = []
    for at, run in groupby(records, lambda record: bisect_right(lasts, record.number - 1)):
        group = list(run)
        shard = _shard(group, language)
        # New documents come last, and would otherwise get a shard for each update.
        has_room = at == len(old) - 1 and total - shard.first < size / 2
        if at < len(old) < _MOST_SHARDS and old[at].digest == shard.digest and not has_room:
            yield from _cut(pending, size, language)
            yield old[at].model_copy(update={"first": shard.first}), group
            pending = []
        else:
            pending += group
    yield from _cut(pending, size, language)


def list_segments(table: Path) -> list[str]:
    return [segment["segment_id"] for segment in json.loads((table / _META).read_bytes())["segments"]]


def gather_segments(table: Path, sources: Sequence[tuple[Path, Sequence[str]]]) -> None:
    """Make a table of some segments of others. Those just written are moved, and older ones linked."""
    table.mkdir()
    segments = []
    for source, ids in sources:
        meta = json.loads((source / _META).read_bytes())
        for segment in (each for each in meta["segments"] if each["segment_id"] in ids):
            segments.append(segment)
            for file in source.glob(f"{segment['segment_id'].replace('-', '')}.*"):
                if file.is_relative_to(table.parent):
                    file.rename(table / file.name)
                else:
                    _link(file, table / file.name)
    write_atomically(table / _META, json.dumps(meta | {"segments": segments}))


def _link(file: Path, link: Path) -> None:
    """A segment never changes, so two editions can share it, on a file system that has hard links."""
    try:
        link.hardlink_to(file)
    except OSError:
        write_atomically(link, file.read_bytes())


def _cut(records: list[Record], size: int, language: str) -> Iterator[tuple[Shard, list[Record]]]:
    if records:
        start, length = records[0].first, records[-1].positions.stop - records[0].first
        count = max(1, round(length / size))
        for _, run in groupby(records, lambda record: (record.first - start) * count // length):
            group = list(run)
            yield _shard(group, language), group


def _shard(records: list[Record], language: str) -> Shard:
    # A number never names different text, but its file may be renamed.
    content = digest([language, READING, [(record.number, record.name) for record in records]])
    return Shard(last=records[-1].number, digest=content, first=records[0].first)
