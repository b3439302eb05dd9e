"""What an index keeps on disk: a manifest that points at one whole edition of the corpus.

An update writes the next edition beside the current one and then replaces the manifest, so a reader or a kill
finds one or the other, and never a mixture. An edition has its passages in an SQLite file that never changes,
their keywords, and their vectors.

Passages have positions from 0, by document number and then reading order, and every id covers one range of
them. The vectors are one file of float32 rows in that order. It only grows, so its length is the progress of
embedding, and new documents come last, so what an update keeps of it is again a beginning.
"""

import hashlib
import os
import re
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from operator import attrgetter
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from outrider.core.errors import OutriderError, explain
from outrider.core.progress import Progress
from outrider.storage import FolderFormat

INDEX_FORMAT = FolderFormat("index", 1)
EDITION_PREFIX = "edition-"

ENTRY_PASSAGES = 3
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE documents (
    number INTEGER PRIMARY KEY, name, path, title, digest, first, size, warnings, needs_ocr
);
CREATE INDEX documents_by_position ON documents (first);
CREATE TABLE passages (document, ordinal, id, text, section, page, PRIMARY KEY (document, ordinal));
"""
_ID = re.compile(r"d([1-9][0-9]{0,11})(?::[0-9]{1,9}){0,9}")
_NEW_DOCUMENT = "INSERT INTO documents VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
_DOCUMENTS = "SELECT * FROM documents"
_PASSAGES = "SELECT id, 'd' || document, text, section, page FROM passages"

DIMENSIONS = 384
PASSAGES_PER_SAVE = 256
_NUMBER = np.dtype("<f4")
_ROW_BYTES = DIMENSIONS * _NUMBER.itemsize


class IndexManifest(BaseModel):
    edition: int = 0
    """0 until the first indexing ends."""
    fingerprint: str = ""
    documents: int = 0
    passages: int = 0
    language: str = "english"
    """It decides the stemmer and the embedder."""
    last_number: int = 0
    """The highest document number ever given, so that none is given twice."""

    @classmethod
    def read(cls, folder: Path) -> "IndexManifest":
        try:
            return cls.model_validate(INDEX_FORMAT.read(folder))
        except ValidationError as error:
            raise OutriderError(f"{folder} is damaged ({explain(error)}): index into a new folder") from None

    def write(self, folder: Path) -> None:
        INDEX_FORMAT.write(folder, self.model_dump())


@dataclass(frozen=True)
class Edition:
    index: Path
    number: int

    @property
    def folder(self) -> Path:
        return self.index / f"{EDITION_PREFIX}{self.number}"

    @property
    def store(self) -> Path:
        return self.folder / "passages.sqlite"

    @property
    def keywords(self) -> Path:
        return self.folder / "keywords"

    @property
    def vectors(self) -> Path:
        return self.folder / "vectors.f32"

    def check_whole(self) -> None:
        for part in (self.store, self.keywords):
            if not part.exists():
                raise OutriderError(f"{part} is missing: copy the whole index, or index into a new folder")


class UnknownIdError(OutriderError):
    """No document, section or passage has this id."""


@dataclass(frozen=True)
class Document:
    id: str
    name: str
    """The source file's name, or the id in a JSON Lines file."""
    path: str
    title: str


@dataclass(frozen=True)
class Passage:
    id: str
    document: str
    """The document's id."""
    text: str
    section: str
    """The headings above it, outermost first, joined by ` > `."""
    page: int | None = None


@dataclass(frozen=True)
class Record:
    """A document as it is stored."""

    number: int
    name: str
    path: str
    title: str
    digest: str
    first: int
    size: int
    warnings: str = ""
    """One to a line."""
    needs_ocr: bool = False

    @property
    def id(self) -> str:
        return f"d{self.number}"

    @property
    def positions(self) -> range:
        return range(self.first, self.first + self.size)

    @property
    def is_entry(self) -> bool:
        """Whether it is so short that all of it is about its name, as an encyclopedia's entry is."""
        return self.size <= ENTRY_PASSAGES

    def document(self) -> Document:
        untitled = PurePosixPath(self.name).stem if self.path.endswith(self.name) else self.name
        return Document(self.id, self.name, self.path, self.title or untitled)


_columns = attrgetter(*(field.name for field in fields(Record)))


class PassageStore:
    """Read access, from any thread."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # An immutable file needs no locks, which shared file systems may lack.
        self.address = f"{path.absolute().as_uri()}?mode=ro&immutable=1"
        self._connection = sqlite3.connect(self.address, uri=True, check_same_thread=False)
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def records(self) -> list[Record]:
        return [Record(*row) for row in self._rows(f"{_DOCUMENTS} ORDER BY number")]

    def count_documents(self) -> int:
        return int(self._rows("SELECT count(*) FROM documents")[0][0])

    def record_at(self, position: int) -> Record:
        return Record(*self._rows(f"{_DOCUMENTS} WHERE first <= ? ORDER BY first DESC LIMIT 1", position)[0])

    def record_of(self, id: str) -> Record:
        return self.record_at(self.positions(id).start)

    def passage_at(self, position: int) -> Passage:
        return self.passages(range(position, position + 1))[0]

    def passages(self, positions: range) -> list[Passage]:
        found: list[Passage] = []
        while (position := positions.start + len(found)) < positions.stop:
            record = self.record_at(position)
            query = f"{_PASSAGES} WHERE document = ? AND ordinal >= ? AND ordinal < ? ORDER BY ordinal"
            rows = self._rows(query, record.number, position - record.first, positions.stop - record.first)
            found += [Passage(*row) for row in rows]
        return found

    def positions(self, id: str) -> range:
        """Find the passages under a document, section or passage id."""
        if match := _ID.fullmatch(id):
            [(first, count)] = self._rows(
                "SELECT min(first + ordinal), count(*) FROM passages JOIN documents ON number = document"
                " WHERE document = ? AND id || ':' LIKE ?",
                int(match[1]),
                f"{id}:%",
            )
            if count:
                return range(first, first + count)
        raise UnknownIdError(f"the index has no id {id[:60]!r}: use one that a search shows")

    def openings(self) -> dict[str, tuple[int, int]]:
        """Give each document its length and a hash of its first passage, which its copies share."""
        query = "SELECT number, size, text FROM documents JOIN passages ON document = number AND ordinal = 0"
        return {f"d{number}": (size, hash(text)) for number, size, text in self._rows(query)}

    def fingerprint(self) -> str:
        state = hashlib.sha256()
        query = "SELECT id, section, text FROM passages WHERE document = ? ORDER BY ordinal"
        for record in self.records():
            parts = chain.from_iterable(self._rows(query, record.number))
            state.update("\0".join([record.name, record.title, *parts, ""]).encode())
        return state.hexdigest()[:16]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            try:
                return self._connection.execute(query, values).fetchall()
            except sqlite3.ProgrammingError:
                raise
            except sqlite3.DatabaseError as error:
                raise OutriderError(f"{self._path} is damaged ({error}): index into a new folder") from None


class StoreWriter:
    """Fills a new file. It needs no journal, since nothing refers to the file until it is whole."""

    def __init__(self, path: Path) -> None:
        self._connection = sqlite3.connect(path.absolute().as_uri(), uri=True)
        self._connection.executescript(_SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def add(self, record: Record, passages: list[Passage]) -> None:
        """Add a document, in any order. `finish` gives it its positions."""
        self._connection.execute(_NEW_DOCUMENT, _columns(replace(record, size=len(passages))))
        self._connection.executemany(
            "INSERT INTO passages VALUES (?, ?, ?, ?, ?, ?)",
            ((record.number, at, p.id, p.text, p.section, p.page) for at, p in enumerate(passages)),
        )

    def copy(self, records: Sequence[Record], source: PassageStore) -> None:
        """Add documents with the passages that another store has under their numbers."""
        self._connection.commit()
        self._connection.execute("ATTACH ? AS old", [source.address])
        self._connection.executemany(_NEW_DOCUMENT, map(_columns, records))
        self._connection.executemany(
            "INSERT INTO passages SELECT * FROM old.passages WHERE document = ?",
            ([record.number] for record in records),
        )

    def finish(self) -> None:
        first = 0
        sizes = self._connection.execute("SELECT number, size FROM documents ORDER BY number").fetchall()
        for number, size in sizes:
            self._connection.execute("UPDATE documents SET first = ? WHERE number = ?", (first, number))
            first += size
        self._connection.commit()


def count_vectors(path: Path) -> int:
    return path.stat().st_size // _ROW_BYTES if path.exists() else 0


def embed_missing(path: Path, store: PassageStore, total: int, language: str, progress: Progress) -> None:
    if (done := count_vectors(path)) >= total:
        return
    from outrider.corpus.encoders import shared_embedder

    embedder = shared_embedder(language)
    with path.open("ab") as file:
        file.truncate(done * _ROW_BYTES)  # A kill may have left part of a row.
        for start in range(done, total, PASSAGES_PER_SAVE):
            progress("Embedding passages", start, total)
            passages = store.passages(range(start, min(start + PASSAGES_PER_SAVE, total)))
            file.write(embedder.embed(list(map(with_headings, passages))).astype(_NUMBER).tobytes())
            file.flush()
            os.fsync(file.fileno())
    progress("Embedding passages", total, total)


def copy_vectors(source: Path, target: Path, kept: Iterable[range]) -> None:
    """Carry over what has been embedded of the kept documents, which are given in order."""
    if not (available := count_vectors(source)):
        return
    with source.open("rb") as old, target.open("wb") as new:
        for positions in kept:
            old.seek(positions.start * _ROW_BYTES)
            new.write(old.read(max(0, min(positions.stop, available) - positions.start) * _ROW_BYTES))
        new.flush()
        os.fsync(new.fileno())


def map_vectors(path: Path, count: int) -> NDArray[np.float32]:
    return np.memmap(path, _NUMBER, "r", shape=(count, DIMENSIONS))


def cosines(
    vectors: NDArray[np.float32], direction: NDArray[np.float32], among: range
) -> NDArray[np.float32]:
    # Unlike a BLAS product, einsum sums every row alike, so equal passages tie exactly.
    scores: NDArray[np.float32] = np.einsum("pd,d->p", vectors[among.start : among.stop], direction)
    return scores


def with_headings(passage: Passage) -> str:
    """Tell a passage from the middle of a section what the section is about."""
    missing = [label for label in passage.section.split(" > ") if label not in passage.text]
    return " ".join([*missing[-2:], passage.text])
