"""What identifies a document: the words of its title, its file name and its opening, as it spells them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from itertools import groupby, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from outrider.corpus.language import LETTER
from outrider.corpus.retrieval.index import Index
from outrider.corpus.retrieval.keywords import spaced_name
from outrider.corpus.retrieval.terms import word_terms
from outrider.corpus.store import Record

LONGEST_TITLE = 16
_WORD = re.compile(rf"{LETTER}|(?:(?!{LETTER})[^\W_])+")
_QUALIFIER = re.compile(r"\s*\([^()]*\)$")
_FIRST_LINE_CHARS, _HEAD_CHARS, _PREAMBLE_CHARS = 80, 400, 1500
_OPENING_CHARS, _SPELLING_CHARS = 8000, 30_000

Terms = tuple[str, ...]


class Word(NamedTuple):
    term: str
    text: str
    start: int
    end: int
    place: int
    """Its number among all the words, stop words too."""


def words_of(text: str, language: str) -> list[Word]:
    """List a text's words, less its stop words."""
    return [
        Word(terms[0], match[0], *match.span(), place)
        for place, match in enumerate(_WORD.finditer(text))
        if (terms := word_terms(match[0], language))
    ]


def bare_title(record: Record) -> str:
    """Drop a closing qualifier, as in "Rain (film)"."""
    return _QUALIFIER.sub("", record.document().title)


class DocumentIdentity:
    def __init__(self, index: Index, record: Record) -> None:
        self._index, self._record, self.is_entry = index, record, record.is_entry
        title = record.document().title
        self.title = tuple(word.term for word in words_of(bare_title(record), index.language))
        name = PurePosixPath(record.name).stem if record.path.endswith(record.name) else ""
        self._labels = [
            tuple(w.term for w in words_of(text, index.language)) for text in (title, spaced_name(name))
        ]
        self.label = {term for label in self._labels for term in label}
        self._texts = [p.text for p in index.store.passages(record.positions[: _SPELLING_CHARS // 500])]
        self._text = " ".join(self._texts)[:_SPELLING_CHARS]
        self.has_own_title = bool(record.title)
        opening = words_of(self._text[:_OPENING_CHARS], index.language)
        self._head = self.label | {word.term for word in opening if word.start < _HEAD_CHARS}
        self._preamble = self.label | {word.term for word in opening if word.start < _PREAMBLE_CHARS}
        self._first_line = self.label | {word.term for word in opening if word.start < _FIRST_LINE_CHARS}
        self._spellings: dict[str, set[str]] = defaultdict(set)
        for word in opening:
            self._spellings[word.term].add(word.text)
        stretches = groupby(opening, lambda word: not word.text.islower())
        self._phrases = [
            *self._labels,
            *(tuple(w.term for w in run) for is_name, run in stretches if is_name),
        ]
        self._starts: dict[str, list[Terms]] = defaultdict(list)
        for phrase in self._phrases:
            for at, term in enumerate(phrase):
                self._starts[term].append(phrase[at : at + LONGEST_TITLE])

    def runs(self, words: Sequence[Word]) -> list[range]:
        """Find the longest runs of words that the document has too. A repeated word names it only once."""
        terms, runs, start = tuple(word.term for word in words), [], 0
        breaks = [at for at in range(1, len(words)) if words[at].place - words[at - 1].place > 2]
        while start < len(terms):
            rest = terms[start : next((at for at in breaks if at > start), None)]
            length = len(self.title) if terms[start : start + len(self.title)] == self.title else 0
            length = max([length, *(_shared(rest, phrase) for phrase in self._starts.get(terms[start], ()))])
            runs += [range(start, start + length)] if length else []
            start += length or 1
        in_phrases = {terms[at] for run in runs if len(run) > 1 for at in run}
        return [run for run in runs if len(run) > 1 or terms[run.start] not in in_phrases]

    def heads_with(self, terms: Terms) -> bool:
        return (self._head if len(terms) > 1 else self._first_line).issuperset(terms)

    def introduces(self, terms: Terms) -> bool:
        """Say whether a name stands where a document says what, or whose, it is."""
        return self._preamble.issuperset(terms)

    def standing(self, term: str) -> float:
        """A name in the first line says whose a document is. One further down may only be cited."""
        return 1.3 if term in self._first_line else 1.0 if term in self._preamble else 0.6

    def passages_with(self, term: str) -> int:
        return len(self._index.keywords.passages({term: 1.0}, self._record.id, self._record.size))

    def is_proper(self, word: Word) -> bool:
        """Say whether the document has this very word, and seldom writes it in lower case."""
        if word.text.lower() == word.text.upper() and not word.text.isdigit():
            return word.term in self.label  # This script has no capitals.
        spellings = self._spellings.get(word.term, ())
        if not spellings:
            return word.term not in self._everything
        if all(abs(len(each) - len(word.text)) > 1 for each in spellings):
            return False  # "Imperialism" has the stem of "Imperial".
        lower = {each.lower() for each in spellings if each.lower() != each.upper()}
        capitals = sum(map(self._text.count, {*spellings, *(each.title() for each in lower)} - lower))
        return 2 * sum(self._text.count(f" {each}") for each in lower) <= capitals

    def is_about(self, terms: Sequence[str]) -> bool:
        """Say whether a name is the document's subject, or one of them, and not just whose it is."""
        if self.has_own_title and not self.label.intersection(terms):
            return True
        holding = sum(bool(set(self._index.terms(text)).intersection(terms)) for text in self._texts)
        return self.has_own_title and 2 * holding > len(self._texts)

    def has_phrase(self, terms: Terms) -> bool:
        return self.label.issuperset(terms) or set(pairwise(terms)) <= self._pairs

    def has_near(self, term: str) -> bool:
        """Allow for a slip in a long name."""
        is_near = len(term) > 4 and get_close_matches(term, self._spellings, 1, 0.75)
        return term in self.label or term in self._everything or bool(is_near)

    @cached_property
    def _everything(self) -> set[str]:
        return set(self._terms)

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return set(pairwise(self._terms))

    @property
    def _terms(self) -> list[str]:
        return self._index.terms(self._index.read(self._record.id))


def _shared(one: Terms, other: Terms) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
