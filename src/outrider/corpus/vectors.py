"""Passage vectors: one file of float32 rows in passage order, searched exactly.

The file only grows, so its length is the progress of embedding. New documents come last, so what an
update keeps of it is again a beginning.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from outrider.core.progress import Progress
from outrider.corpus.store import Passage, Store

DIMENSIONS = 384
PASSAGES_PER_SAVE = 256
_NUMBER = np.dtype("<f4")
_ROW_BYTES = DIMENSIONS * _NUMBER.itemsize


def count_vectors(path: Path) -> int:
    return path.stat().st_size // _ROW_BYTES if path.exists() else 0


def embed_missing(path: Path, store: Store, total: int, language: str, progress: Progress) -> None:
    if (done := count_vectors(path)) >= total:
        return
    from outrider.corpus.embedder import shared_embedder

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
