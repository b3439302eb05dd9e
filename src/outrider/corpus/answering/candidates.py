"""The passages worth ranking for a query, by keywords and vectors, within the documents that it names."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from heapq import nlargest
from math import log

import numpy as np
from numpy.typing import NDArray

from outrider.corpus.answering.names import Naming
from outrider.corpus.retrieval.index import Index, best_of
from outrider.corpus.store import Passage, Record, cosines, with_headings

_WHOLE = 600
"""A scope of up to this many passages is taken whole."""
_EACH_WAY = 40
_KEYWORD_WEIGHT, _VECTOR_WEIGHT, _FEEDBACK_WEIGHT = 4.0, 8.0, 8.0
_NAMED_WEIGHT, _LEAD_WEIGHT = 2.0, 1.0

_FEEDBACK_PASSAGES, _FEWEST_PASSAGES, _FEEDBACK_TERMS = 20, 3, 20
_FEEDBACK_LEAD = -0.1, 0.05
"""By how much in cosine the others must lead the document's own best passage, to count at all and in full."""
_FEEDBACK_SEARCHED = 200_000
"""The most passages in which to look. So many show every wording that recurs."""


@dataclass(frozen=True)
class Candidate:
    passage: Passage
    record: Record
    ordinal: int
    """Its place in its document."""
    is_named: bool

    @property
    def is_confined(self) -> bool:
        """Whether it is in a long document that the question names, to which the search then keeps."""
        return self.is_named and not self.record.is_entry

    def text(self) -> str:
        """Return what the ranker reads. A passage seldom says which document it is in."""
        text, title = with_headings(self.passage), self.record.document().title
        return text if self.is_confined or title in text else f"{title[:120]}: {text}"

    def lines(self) -> str:
        """Return what the reader reads: the passage, with a line break after any opening heading."""
        text, heading = self.passage.text, self.passage.section.rpartition(" > ")[2]
        end = text.find(" ", len(heading)) if heading and text.startswith(heading) else -1
        return f"{text[:end]}\n{text[end + 1 :]}" if end > 0 else text


@dataclass(frozen=True)
class CandidatePool:
    candidates: list[Candidate]
    scores: NDArray[np.float32]

    def chances(self) -> NDArray[np.float32]:
        odds: NDArray[np.float32] = np.exp(self.scores - self.scores.max(initial=0))
        return odds / (odds.sum() or 1)

    def without(self, ids: Collection[str]) -> "CandidatePool":
        kept = [at for at, each in enumerate(self.candidates) if each.passage.id not in ids]
        return CandidatePool([self.candidates[at] for at in kept], self.scores[kept])


class Feedback:
    """Pseudo-relevance feedback: how the other documents word what a question asks of one.

    "Can we walk away?" shares no word with its clause. Among hundreds of contracts some clauses do come close
    to it, and their words lead to the same clause in the contract that was named. It needs no labels.
    """

    def __init__(self, index: Index) -> None:
        self._index, self._count = index, min(_FEEDBACK_PASSAGES, index.store.count_documents() // 2)
        self._nearest = lru_cache(maxsize=1024)(self._find_nearest)
        self._terms = lru_cache(maxsize=20_000)(lambda each: frozenset(index.terms(with_headings(each))))

    def scores(self, subject: str, record: Record, passages: Sequence[Passage]) -> NDArray[np.float32]:
        """Score some of a document's passages from 0 to 1. All get 0 if no other has the subject."""
        index, count, scores = self._index, self._count, np.zeros(len(passages), np.float32)
        if index.vectors is None or count < _FEWEST_PASSAGES:
            return scores
        others = [each for each in self._nearest(subject) if each[0] not in record.positions][:count]
        if len(others) < count:
            return scores
        own = cosines(index.vectors, index.embed(subject), record.positions).max()
        if not (
            trust := np.interp(sum(cosine for _, cosine, _ in others) / count - own, _FEEDBACK_LEAD, (0, 1))
        ):
            return scores
        held = [self._terms(passage) for passage in passages]
        here = Counter(term for terms in held for term in terms)
        there = Counter(term for _, _, passage in others for term in self._terms(passage))
        weights = {
            term: times * log(times / count * (len(held) + 1) / (here[term] + 0.5))
            for term, times in there.items()
            if times > 1 and here[term]
        }
        best = nlargest(_FEEDBACK_TERMS, ((weight, term) for term, weight in weights.items() if weight > 0))
        # A long passage has more chances to match.
        scores += [sum(w for w, term in best if term in terms) / (len(terms) + 40) ** 0.5 for terms in held]
        return scores * np.float32(trust / (scores.max(initial=0) or 1))

    def _find_nearest(self, subject: str) -> list[tuple[int, float, Passage]]:
        index = self._index
        assert index.vectors is not None
        near = cosines(
            index.vectors, index.embed(subject), range(min(index.passage_count, _FEEDBACK_SEARCHED))
        )
        best = np.argsort(-near, kind="stable")[: 2 * _FEEDBACK_PASSAGES].tolist()
        return [(at, float(near[at]), index.store.passage_at(at)) for at in best]


def gather(
    index: Index,
    feedback: Feedback,
    naming: Naming,
    within: str | None = None,
    hidden: Collection[str] = (),
    keywords: bool = True,
) -> CandidatePool:
    """Search under the id `within`, or else in the named documents. Short ones have rivals from anywhere."""
    named = [record.id for record in naming.documents]
    scopes: Sequence[str | None] = [within] if within else named
    if not (within or naming.subject) and all(record.is_entry for record in naming.documents):
        scopes = [*named, None]
    subject = naming.subject or naming.query
    query = index.embed(subject) if index.vectors is not None else None
    by_keyword: dict[int, float] = {}
    positions: set[int] = set()
    for scope in scopes:
        among = index.store.positions(scope) if scope else range(index.passage_count)
        if keywords and not (scope and None in scopes):
            by_keyword |= _keyword_scores(index, subject, scope)
        if scope and len(among) <= _WHOLE:
            positions.update(among)
        elif index.vectors is not None and query is not None:
            positions.update(at for at, _ in best_of(cosines(index.vectors, query, among), among, _EACH_WAY))
    found = _candidates(index, sorted(positions.union(by_keyword)), set(named), bool(within))
    found = {at: each for at, each in found.items() if each.record.id not in hidden}
    best = max((by_keyword.get(at, 0) for at in found), default=0) or 1
    scores = np.array([_KEYWORD_WEIGHT * by_keyword.get(at, 0) / best for at in found], np.float32)
    if index.vectors is not None and query is not None and found:
        scores += _VECTOR_WEIGHT * (index.vectors[list(found)] @ query)
    scores += [_NAMED_WEIGHT * each.is_named for each in found.values()]
    # A short document's first passage says the most.
    scores += [_LEAD_WEIGHT * (c.record.is_entry and not c.ordinal) for c in found.values()]
    candidates = list(found.values())
    for record in {each.record for each in candidates if each.is_confined}:
        own = [at for at, each in enumerate(candidates) if each.record == record]
        scores[own] += _FEEDBACK_WEIGHT * feedback.scores(
            subject, record, [candidates[at].passage for at in own]
        )
    return CandidatePool(candidates, scores)


def _keyword_scores(index: Index, query: str, within: str | None) -> dict[int, float]:
    if not (rarities := index.rarities(query, within)):
        return {}
    scores = dict(index.keywords.passages(rarities, within, _EACH_WAY))
    if within is None:
        # A passage may match only together with its document's name or opening.
        best = max(scores.values(), default=1.0)
        documents = index.keywords.documents(rarities, 3)
        for first, score in documents:
            for at, own in index.keywords.passages(rarities, index.store.record_at(first).id, 3) or [
                (first, 0)
            ]:
                scores[at] = own + 0.25 * best * score / (documents[0][1] or 1)
    return scores


def _candidates(index: Index, positions: list[int], named: set[str], is_scoped: bool) -> dict[int, Candidate]:
    found: dict[int, Candidate] = {}
    wanted = set(positions)
    for start in positions:
        if start not in found:
            record = index.store.record_at(start)
            stop = next(
                at
                for at in range(start, record.positions.stop + 1)
                if at not in wanted or at == record.positions.stop
            )
            for at, passage in enumerate(index.store.passages(range(start, stop)), start):
                found[at] = Candidate(passage, record, at - record.first, is_scoped or record.id in named)
    return found
