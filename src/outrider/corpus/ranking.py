"""Ranking the whole corpus: a passage earns its own score and its document's."""

from collections.abc import Mapping

from outrider.corpus.keywords import Keywords, Scored
from outrider.corpus.store import Store

_SPARE_DOCUMENTS = 7
_PASSAGE_SHARE = 0.5
_REPEAT_DISCOUNT = 0.85
"""Each further passage of one document counts for less, so that a close rival is shown too."""


def rank_corpus(keywords: Keywords, store: Store, rarities: Mapping[str, float], k: int) -> list[Scored]:
    ranked: list[Scored] = []
    for first, document_score in keywords.documents(rarities, k + _SPARE_DOCUMENTS):
        # A document that matches by its file name alone is shown by its opening.
        passages = keywords.passages(rarities, store.record_at(first).id, k) or [(first, 0.0)]
        for repeat, (position, score) in enumerate(passages):
            total = (document_score + _PASSAGE_SHARE * score) * _REPEAT_DISCOUNT**repeat
            ranked.append((position, round(total, 3)))
    return sorted(ranked, key=lambda hit: (-hit[1], hit[0]))[:k]
