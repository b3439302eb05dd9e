"""Match a question's labels, which are file names and quotes, to the passages of an index."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from outrider.core.errors import OutriderError
from outrider.corpus import Document, Index
from outrider.corpus.questions import Question

_QUOTES = re.compile('["`‘’‚‛“”„‟«»′]')
_DASHES = re.compile("[‐‑‒–—―−]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufeff]")


@dataclass(frozen=True)
class Evidence:
    """The ids of the passages that hold a question's evidence in one document."""

    document: Document
    passages: frozenset[str]


def fold(text: str) -> str:
    """Drop what copying changes: white space, letter case, Unicode form, and styles of quote and dash."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold()
    return " ".join(_DASHES.sub("-", _QUOTES.sub("'", text)).split())


class EvidenceLocator:
    """Finds evidence in an index, and remembers it. Threads may share one."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._found: dict[tuple[tuple[str, ...], tuple[str, ...]], tuple[Evidence, ...]] = {}
        self._text_of = lru_cache(maxsize=16)(lambda document: _FoldedText(index, document))

    def check(self, questions: Sequence[Question]) -> None:
        """Locate the evidence of every question, folding each document's text about once."""
        for question in sorted(questions, key=lambda question: question.documents):
            self.locate(question)

    def locate(self, question: Question) -> tuple[Evidence, ...]:
        """Return the evidence in each of a question's documents. Where none is quoted, all passages count."""
        key = (question.documents, question.evidence)
        if key not in self._found:
            self._found[key] = self._search(question)
        return self._found[key]

    def _search(self, question: Question) -> tuple[Evidence, ...]:
        documents = {
            found.id: found for found in (self._named(name, question) for name in question.documents)
        }
        texts = {id: self._text_of(id) for id in documents}
        quoted: dict[str, set[str]] = {id: set() for id in documents}
        for quote in question.evidence:
            overlaps = {id: set(text.overlapping(fold(quote))) for id, text in texts.items()}
            if not any(overlaps.values()):
                raise OutriderError(
                    f"{question.source}: the evidence {' '.join(quote.split())[:60]!r} is not in "
                    f"{' or '.join(question.documents)}: quote the document exactly"
                )
            for id, passages in overlaps.items():
                quoted[id] |= passages
        return tuple(Evidence(documents[id], frozenset(quoted[id] or texts[id].ids)) for id in documents)

    def _named(self, name: str, question: Question) -> Document:
        found = self._index.find_documents(name)
        if not found:
            raise OutriderError(
                f"{question.source}: the index has no document {name!r}: give its file's name"
            )
        if len(found) > 1:
            raise OutriderError(
                f"{question.source}: {name!r} fits {len(found)} documents, such as {found[0].path} and "
                f"{found[1].path}: give more of its path"
            )
        return found[0]


class _FoldedText:
    """A document as one string, so that a quote may run across passages."""

    def __init__(self, index: Index, document: str) -> None:
        folded = {passage.id: text for passage in index.passages(document) if (text := fold(passage.text))}
        self.ids = list(folded)
        self._text = " ".join(folded.values())
        self._starts = list(accumulate((len(text) + 1 for text in folded.values()), initial=0))

    def overlapping(self, quote: str) -> Iterator[str]:
        start = self._text.find(quote) if quote else -1
        while start >= 0:
            first, last = (bisect_right(self._starts, at) - 1 for at in (start, start + len(quote) - 1))
            yield from self.ids[first : last + 1]
            start = self._text.find(quote, start + 1)
