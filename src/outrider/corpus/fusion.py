"""One ranking from keyword scores and cosines."""

import numpy as np
from numpy.typing import NDArray

from outrider.corpus.keywords import Scored

KEYWORD_CANDIDATES = 50
VECTOR_SHARE = 0.7
"""The middle of the best range on SciFact's training queries."""


def fuse(
    by_keyword: list[Scored],
    cosines: NDArray[np.float32],
    among: range,
    k: int,
    vector_share: float = VECTOR_SHARE,
) -> list[Scored]:
    """Add each passage's cosine to its keyword score, taken as a share of the best. Ranks alone would
    forget how far ahead a clear winner is."""
    scores = vector_share * cosines
    for position, score in by_keyword:
        scores[position - among.start] += (1 - vector_share) * score / (by_keyword[0][1] or 1)
    return best_of(scores, among, k)


def best_of(scores: NDArray[np.float32], among: range, k: int) -> list[Scored]:
    return [(among[at], round(float(scores[at]), 4)) for at in np.argsort(-scores, kind="stable")[:k]]
