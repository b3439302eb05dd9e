"""Match a question's labels, which are file names and quotes, to the passages of an index."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise

from outrider.core.errors import OutriderError
from outrider.corpus.language import close_up, gap_between
from outrider.corpus.questions import Question
from outrider.corpus.retrieval.index import Index
from outrider.corpus.store import Document

_QUOTES = re.compile('["`‘’‚‛“”„‟«»′]')
_DASHES = re.compile("[‐‑‒–—―−]")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200d\u2060\ufeff]|\\[\\^[\\w*†‡]{1,4}\\]")
"""Also the marks that the readers write for footnotes."""


@dataclass(frozen=True)
class Evidence:
    """The ids of the passages that hold a question's evidence in one document, or in its exact copies."""

    document: Document
    passages: frozenset[str]


def fold(text: str) -> str:
    """Drop what copying changes: white space, letter case, Unicode form, and styles of quote and dash."""
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold()
    words = _DASHES.sub("-", _QUOTES.sub("'", text)).split()
    # A table's cells are copied without the bars that the readers put between them.
    return close_up(" ".join(word for word in words if word != "|"))


class EvidenceLocator:
    """Finds evidence in an index, and remembers it. Threads may share one."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._found: dict[tuple[tuple[str, ...], tuple[str, ...]], tuple[Evidence, ...]] = {}
        self._text_of = lru_cache(maxsize=16)(lambda document: FoldedText(index, document))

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
            overlaps = {id: set().union(*text.places(fold(quote))) for id, text in texts.items()}
            if not any(overlaps.values()):
                raise OutriderError(
                    f"{question.source}: the evidence {' '.join(quote.split())[:60]!r} is not in "
                    f"{' or '.join(question.documents)}: quote the document exactly"
                )
            for id, passages in overlaps.items():
                quoted[id] |= passages
        return tuple(self._with_copies(documents[id], quoted[id] or texts[id].ids) for id in documents)

    def _with_copies(self, document: Document, passages: Collection[str]) -> Evidence:
        owners = [document, *self._index.copies(document.id)]
        ids = (owner.id + id.removeprefix(document.id) for owner in owners for id in passages)
        return Evidence(document, frozenset(ids))

    def _named(self, name: str, question: Question) -> Document:
        found = self._index.find_documents(name) or _documents_under(self._index, name)
        if not found:
            raise OutriderError(
                f"{question.source}: the index has no document {name!r}: give its file's name"
            )
        if rivals := [other for other in found[1:] if other not in self._index.copies(found[0].id)]:
            labels = [self._index.label(document) for document in (found[0], rivals[0])]
            advice = "write " + " or ".join(labels) if all(labels) else "rename one and index again"
            raise OutriderError(f"{question.source}: {name!r} fits {len(found)} documents: {advice}")
        return found[0]


class FoldedText:
    """A document as one string, so that a quote may run across passages."""

    def __init__(self, index: Index, document: str) -> None:
        folded = {passage.id: text for passage in index.passages(document) if (text := fold(passage.text))}
        self.ids = list(folded)
        texts = [text + gap_between(text, after) for text, after in pairwise([*folded.values(), ""])]
        self._text = "".join(texts)
        self._starts = list(accumulate(map(len, texts), initial=0))

    def places(self, quote: str) -> Iterator[dict[str, int]]:
        """For each occurrence, count the characters of it that each passage holds."""
        starts, start = self._starts, self._text.find(quote) if quote else -1
        while start >= 0:
            end = start + len(quote)
            first, last = (bisect_right(starts, at) - 1 for at in (start, end - 1))
            yield {
                self.ids[at]: min(end, starts[at + 1]) - max(start, starts[at])
                for at in range(first, last + 1)
            }
            start = self._text.find(quote, start + 1)


def _documents_under(index: Index, path: str) -> list[Document]:
    """Find the documents at the end of a longer path, such as another tool has recorded."""
    path = "/" + path.replace("\\", "/")
    found = [each for each in index.find_documents(path.rpartition("/")[2]) if path.endswith(f"/{each.path}")]
    return [each for each in found if len(each.path) == max(len(other.path) for other in found)]
