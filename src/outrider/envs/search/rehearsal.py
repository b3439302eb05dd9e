"""Choose search terms by trying them on an estimate of BM25, which is far cheaper than searching."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from math import log

import numpy as np
from numpy.typing import NDArray

from outrider.corpus import Index
from outrider.corpus.evidence import Evidence

MOST_CHOICES = 7
_LEAST_GAIN = 0.005
_SOFTNESS = 1.5
_K1, _B = 1.2, 0.75


@dataclass(frozen=True)
class Target:
    """The passages that a search of one document should put first, and the names in its question."""

    evidence: Evidence
    names: list[str]


class Rehearsal:
    def __init__(self, index: Index) -> None:
        self._index = index
        self.rarity = cache(
            lambda term: log((index.passage_count + 1) / (index.passage_frequency(term) + 0.5))
        )
        self._document = lru_cache(maxsize=1024)(lambda id: _TermCounts(index, id))

    def choose(
        self, terms: Sequence[str], targets: Sequence[Target], most: int = MOST_CHOICES
    ) -> tuple[list[str], bool]:
        """Add, one at a time, what most often lifts evidence to the top: a term, or each question's names.

        Returns the terms in the order chosen, and whether the names were among the choices.
        """
        if not terms:
            return [], False
        tables = [self._scores(terms, target) for target in targets]
        starts = np.cumsum([0, *(table.shape[1] for table in tables[:-1])])
        scores = np.concatenate(tables, axis=1)
        holds = [
            id in target.evidence.passages
            for target in targets
            for id in self._document(target.evidence.document.id).ids
        ]
        chosen: list[int] = []
        best = 0.0
        for _ in range(most):
            # A softmax over each document's passages, since a count of outright wins fits noise.
            odds = np.exp(np.minimum((scores + scores[chosen].sum(axis=0)) / _SOFTNESS, 500))
            wins = (np.add.reduceat(odds * holds, starts, 1) / np.add.reduceat(odds, starts, 1)).mean(axis=1)
            wins[chosen] = 0
            if wins.max() < best + _LEAST_GAIN:
                break
            best = wins.max()
            chosen.append(int(wins.round(9).argmax()))
        return [terms[row] for row in chosen if row < len(terms)], len(terms) in chosen

    def _scores(self, terms: Sequence[str], target: Target) -> NDArray[np.float64]:
        """Return a column for each passage, with a row for each term and a last one for the names."""
        document = self._document(target.evidence.document.id)
        every = [*terms, *dict.fromkeys(self._index.terms(" ".join(target.names)))]
        counts = np.zeros((len(every), len(document.ids)))
        for row, term in enumerate(every):
            if places := document.places.get(term):
                counts[row] = np.bincount(places, minlength=len(document.ids))
        rarities = np.array([[self.rarity(term)] for term in every])
        scores = rarities * (_K1 + 1) * counts / (counts + _K1 * (1 - _B + _B * document.relative_lengths))
        return np.vstack([scores[: len(terms)], scores[len(terms) :].sum(axis=0)])


class _TermCounts:
    """`places` lists, for each use of a term in a document, the number of its passage."""

    def __init__(self, index: Index, document: str) -> None:
        passages = {p.id: index.terms(f"{p.section} {p.text}") for p in index.passages(document)}
        lengths = np.array([len(terms) + 1 for terms in passages.values()])
        self.ids = list(passages)
        self.relative_lengths = lengths / lengths.mean()
        self.places: dict[str, list[int]] = defaultdict(list)
        for at, terms in enumerate(passages.values()):
            for term in terms:
                self.places[term].append(at)
