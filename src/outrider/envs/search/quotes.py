"""Turn another system's quote into a citation. A quote is one guess, however much text it holds."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from outrider.corpus import Document, Index
from outrider.corpus.language import gap_between
from outrider.corpus.questions.evidence import Evidence, fold

LONGEST_QUOTE = 2000
SHORTEST_REPEATED_QUOTE = 30
"""A shorter one that stands in several passages, such as "New York", points at none of them."""
_SEARCHED_HITS = 10


class QuoteReader:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._folded = lru_cache(maxsize=64)(
            lambda document: {p.id: text for p in index.passages(document) if (text := fold(p.text))}
        )

    def documents(self, name: str) -> list[Document]:
        """Another system has its own folders, so drop them one by one, down to the base name."""
        parts = name.replace("\\", "/").split("/")
        endings = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
        return next(filter(None, map(self._index.find_documents, endings)), [])

    def cite(
        self, quote: str, names: Sequence[str], evidence: Sequence[Evidence], labels: Sequence[str]
    ) -> str | None:
        """Return the passage of the named documents, or of any, that holds a quote. Evidence wins a tie.

        One of the `labels`, which are the question's own quotes, is never too long or too short.
        """
        is_label = (quote := _bare(quote)) in map(_bare, labels)
        if not quote or (len(quote) > LONGEST_QUOTE and not is_label):
            return None
        if names:
            documents = [found.id for name in names for found in self.documents(name)]
        else:
            hits = self._index.keyword_search(quote, k=_SEARCHED_HITS)
            documents = [*(e.document.id for e in evidence), *(hit.id.partition(":")[0] for hit in hits)]
        wanted = {id for e in evidence for id in e.passages}
        places = [place for document in dict.fromkeys(documents) for place in self._places(quote, document)]
        ids = dict.fromkeys(id for place in places if (id := _holder(place, wanted)))
        is_vague = len(quote) < SHORTEST_REPEATED_QUOTE and not (is_label or wanted.issuperset(ids))
        if is_vague and len(set(map(self._index.read, ids))) > 1:
            return None
        return min(ids, key=lambda id: id not in wanted, default=None)

    def _places(self, quote: str, document: str) -> Iterator[dict[str, int]]:
        """For each occurrence, count the characters of it that each passage holds."""
        passages = self._folded(document)
        texts = [text + gap_between(text, after) for text, after in pairwise([*passages.values(), ""])]
        text, bounds = "".join(texts), list(pairwise(accumulate(map(len, texts), initial=0)))
        start = text.find(quote)
        while start >= 0:
            end = start + len(quote)
            shares = (min(end, stop) - max(start, begin) for begin, stop in bounds)
            yield {id: share for id, share in zip(passages, shares, strict=True) if share > 0}
            start = text.find(quote, end)


def _bare(quote: str) -> str:
    return fold(quote).strip("' .…")


def _holder(shares: dict[str, int], wanted: set[str]) -> str | None:
    """Choose the passage with over half of a quote. Evidence that runs across passages counts as one."""
    half = sum(shares.values()) / 2
    if sum(share for id, share in shares.items() if id in wanted) > half:
        return next(id for id in shares if id in wanted)
    return next((id for id, share in shares.items() if share > half), None)
