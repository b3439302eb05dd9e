"""What the documents of a corpus are, such as leases, in whatever word a question has for that."""

from collections import Counter
from functools import cached_property, lru_cache
from pathlib import PurePosixPath

from outrider.corpus.answering.identity import CorpusWords
from outrider.corpus.retrieval.index import Index
from outrider.corpus.retrieval.keywords import spaced_name
from outrider.corpus.store import Record

_SYNONYM = 0.5
"""The least cosine of two words for the same kind of thing."""
_SAMPLE = 200
_MOSTLY = 0.5


class Kinds:
    """Threads may share one."""

    def __init__(self, index: Index) -> None:
        self._index, self.corpus = index, CorpusWords(index, lambda word: False)
        self.has = lru_cache(maxsize=4096)(self._has)

    @property
    def prevail(self) -> bool:
        """Whether most documents are one of many alike, so that a question could be put to any of them."""
        return sum(self.corpus.kinds.values()) >= _MOSTLY

    def include(self, record: Record) -> bool:
        return self.prevail or not self.corpus.kinds.keys().isdisjoint(self._index.terms(_label(record)))

    def _has(self, word: str) -> bool:
        """Say whether a word means a main kind, as "contracts" does where the titles say "Agreement"."""
        if not self._main.keys().isdisjoint(self._index.terms(word)):
            return True
        embed = self._index.embed
        return any(embed(word.lower()) @ embed(kind) >= _SYNONYM for kind in self._main.values())

    @cached_property
    def _main(self) -> dict[str, str]:
        """Their terms, each with its usual spelling. In "Services Agreement", the services are no kind."""
        shares, records = self.corpus.kinds, self._index.store.records()
        main = {term for term, share in shares.items() if 2 * share > max(shares.values())}
        labels = " ".join(map(_label, records[:: 1 + len(records) // _SAMPLE]))
        counts = Counter((w.term, w.text) for w in self.corpus.words(labels.lower()) if w.term in main)
        return dict(pair for pair, _ in reversed(counts.most_common()))


def _label(record: Record) -> str:
    return f"{record.title} {spaced_name(PurePosixPath(record.name).stem)}"
