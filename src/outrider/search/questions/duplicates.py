"""Find documents that are near-copies of each other, so that none is trained on while its twin is tested."""

import re
from collections import Counter, defaultdict
from itertools import combinations
from zlib import crc32

import numpy as np

from outrider.core.digest import digest
from outrider.corpus import Index
from outrider.corpus.questions.split import link_groups

_RUN = 5
_KEEP_ONE_IN = 4
_BOILERPLATE = 20
"""A run of words in more documents than this belongs to a form, and does not make them copies."""
_SHARED = 0.6


def duplicate_groups(index: Index) -> dict[str, str]:
    """Give each document's id its group's. Two are joined when most of the shorter one is in the other."""
    ids = [document.id for document in index.documents()]
    exact: dict[str, list[str]] = defaultdict(list)
    runs = []
    for id in ids:
        words = re.findall(r"\w+", index.read(id).casefold())
        copies = exact[digest(" ".join(words))]
        copies.append(id)
        runs.append(_sampled_runs(words if len(copies) == 1 else []))
    links = [*exact.values(), *([ids[a], ids[b]] for a, b in _overlapping(runs))]
    return {id: group for row, group in zip(links, link_groups(links), strict=True) for id in row}


def _sampled_runs(words: list[str]) -> np.ndarray:
    """Hash every run of words, and keep a share that is the same in every document."""
    codes = np.array([crc32(word.encode()) for word in words], dtype=np.uint64)
    hashes = np.zeros(max(0, len(codes) - _RUN + 1), dtype=np.uint64)
    for offset in range(_RUN):
        hashes = hashes * np.uint64(1_000_003) + codes[offset : offset + len(hashes)]
    return np.unique(hashes[hashes % _KEEP_ONE_IN == 0])


def _overlapping(runs: list[np.ndarray]) -> list[tuple[int, int]]:
    hashes = np.concatenate(runs)
    order = hashes.argsort(kind="stable")
    owners = np.repeat(np.arange(len(runs)), list(map(len, runs)))[order]
    _, starts, counts = np.unique(hashes[order], return_index=True, return_counts=True)
    sizes = np.bincount(owners[np.repeat(counts <= _BOILERPLATE, counts)], minlength=len(runs))
    telling = (counts > 1) & (counts <= _BOILERPLATE)
    shared: Counter[tuple[int, int]] = Counter()
    for start, count in zip(starts[telling], counts[telling], strict=True):
        shared.update(combinations(owners[start : start + count].tolist(), 2))
    return [(a, b) for (a, b), count in shared.items() if count >= _SHARED * min(sizes[a], sizes[b])]
