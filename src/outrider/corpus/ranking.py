"""Ranking the whole corpus: a passage earns its own score and its document's."""

from outrider.corpus.keywords import Keywords, Scored
from outrider.corpus.store import Store

_SPARE_DOCUMENTS = 7
_PASSAGE_SHARE = 0.5
_REPEAT_DISCOUNT = 0.85
"""Each further passage of one document counts for less, so that a close rival is shown too."""


def rank_corpus(keywords: Keywords, store: Store, terms: list[str], k: int) -> list[Scored]:
    ranked: list[Scored] = []
    for first, document_score in keywords.documents(terms, k + _SPARE_DOCUMENTS):
        # A document that matches by its file name alone is shown by its opening.
        passages = keywords.passages(terms, k, store.record_at(first).id) or [(first, 0.0)]
        for repeat, (position, score) in enumerate(passages):
            total = (document_score + _PASSAGE_SHARE * score) * _REPEAT_DISCOUNT**repeat
            ranked.append((position, round(total, 3)))
    return sorted(ranked, key=lambda hit: (-hit[1], hit[0]))[:k]
