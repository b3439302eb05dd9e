"""The names that no document has, in a question whose capitals don't show them."""

import re
from collections.abc import Collection, Iterator, Sequence

from outrider.corpus.answering.identity import CorpusWords, Word
from outrider.corpus.language import ENGLISH

_MOSTLY, _ROLE_SHARE = 0.5, 0.1
_LONGEST = 3
"""The words of a name that are looked up."""
_OPENS_NAME = re.compile(r"(?i)\b(?:the|our|my)\s+$")
_OPENS_PARTY = re.compile(r"(?i)\s+(?:with|between)\s+")


class UncasedNames:
    """A name shows by its place, by a word that no document has, or by one that ends names, as "Ltd" does."""

    def __init__(self, corpus: CorpusWords, question: str, words: Sequence[Word]) -> None:
        self._corpus, self._question, self._words = corpus, question, words

    def by_spelling(self, hidden: Collection[str]) -> Iterator[range]:
        if sum(self._corpus.kinds.values()) < _MOSTLY:
            return
        words = self._words
        rare = [
            at for at, word in enumerate(words) if self._is_word(at) and not self._corpus.is_ordinary(word)
        ]
        # A long ending, as in "subletting", shows a common word.
        singles = [range(at, at + 1) for at in rare if len(words[at].text) - len(words[at].term) < 2]
        yield from (run for run in singles if self._is_unknown(run, hidden))
        pairs = [
            range(at - 1, at + 1) for at in rare if at and self._is_word(at - 1) and self._adjoin(at - 1, at)
        ]
        yield from (
            run for run in pairs if self._corpus.ends_names(words[run[-1]]) and self._is_unknown(run, hidden)
        )

    def by_place(self, hidden: Collection[str]) -> Iterator[range]:
        """Yield what begins a name in "the blue harbor lease" or "the lease with blue harbor"."""
        words = self._words
        for at in range(len(words)):
            if self._precedes_kind(at) or self._follows_kind(at):
                for end in range(at, min(at + _LONGEST, len(words))):
                    if self._begins_kind(end) or not (self._is_word(end) and self._adjoin(at, end)):
                        break
                    if self._is_unknown(run := range(at, end + 1), hidden):
                        yield run

    def parties(self, hidden: Collection[str]) -> Iterator[range]:
        """Yield the surest of them: a rare word that no document has, as in "the lease with vexmoor"."""
        return (run for run in self.by_spelling(hidden) if self._follows_kind(run[0]))

    def _is_word(self, at: int) -> bool:
        return len(self._words[at].text) > 2 and self._words[at].text.isalpha()

    def _begins_kind(self, at: int) -> bool:
        """In "the old reseller agreement", "reseller" is no name if several titles have it so."""
        terms, kinds = tuple(word.term for word in self._words[at : at + 2]), self._corpus.kinds
        return terms[0] in kinds or (terms[-1] in kinds and self._corpus.holders(terms, "name") > 1)

    def _is_unknown(self, run: range, hidden: Collection[str]) -> bool:
        return not self._corpus.is_anywhere(tuple(self._words[at].term for at in run), hidden)

    def _precedes_kind(self, at: int) -> bool:
        # "The birch lease" has an article, and "renew lease" has none.
        words, kinds = self._words, self._corpus.kinds
        head = next((end for end in range(at, len(words)) if words[end].term in kinds), at)
        # In "can the tenant assign lease", the first word is a party's role, which many passages speak of.
        index = self._corpus.index
        if head == at or index.passage_frequency(words[at].term) > _ROLE_SHARE * index.passage_count:
            return False
        if index.language != ENGLISH:
            return head == at + 1 and words[at].place - (words[at - 1].place if at else -1) > 1
        return self._adjoin(at, head) and bool(_OPENS_NAME.search(self._question[: words[at].start]))

    def _follows_kind(self, at: int) -> bool:
        kinds = (word for word in self._words[max(0, at - 2) : at] if word.term in self._corpus.kinds)
        return any(_OPENS_PARTY.fullmatch(self._question, word.end, self._words[at].start) for word in kinds)

    def _adjoin(self, first: int, last: int) -> bool:
        start, end = self._words[first], self._words[last]
        return end.place - start.place == last - first and not re.search(
            "[?!:;]", self._question[start.end : end.start]
        )
