"""What identifies each document, and how rare a word is among them: the facts that `names` goes by."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property, lru_cache, partial
from itertools import groupby, pairwise
from math import log
from pathlib import PurePosixPath
from typing import NamedTuple

from outrider.corpus.language import LETTER
from outrider.corpus.retrieval.index import Index
from outrider.corpus.retrieval.keywords import spaced_name
from outrider.corpus.retrieval.terms import word_terms
from outrider.corpus.store import Passage, Record

MOST_NAMED = 4
_LONGEST_TITLE, _CANDIDATES = 16, 12
_RARE_SHARE, _KIND_SHARE = 0.04, 0.2
_NEARLY_ALWAYS = 0.8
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


def bare_title(record: Record) -> str:
    """Drop a closing qualifier, as in "Rain (film)"."""
    return _QUALIFIER.sub("", record.document().title)


class DocumentIdentity:
    """The words of a document's title, its file name and its opening, as it spells them."""

    def __init__(self, index: Index, record: Record) -> None:
        self._index, self._record, self.is_entry = index, record, record.is_entry
        title = record.document().title
        self.title = tuple(word.term for word in _words_of(bare_title(record), index.language))
        name = PurePosixPath(record.name).stem if record.path.endswith(record.name) else ""
        self._labels = [
            tuple(w.term for w in _words_of(text, index.language)) for text in (title, spaced_name(name))
        ]
        self.label = {term for label in self._labels for term in label}
        self._texts = [p.text for p in index.store.passages(record.positions[: _SPELLING_CHARS // 500])]
        self._text = " ".join(self._texts)[:_SPELLING_CHARS]
        self.has_own_title = bool(record.title)
        opening = _words_of(self._text[:_OPENING_CHARS], index.language)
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
                self._starts[term].append(phrase[at : at + _LONGEST_TITLE])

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


class CorpusWords:
    """What the corpus as a whole says of a word: whether it is common, and which documents have it."""

    def __init__(self, index: Index, in_dictionary: Callable[[str], bool]) -> None:
        self.index, self._records = index, {record.first: record for record in index.store.records()}
        self.words = partial(_words_of, language=index.language)
        self.few = max(min(3, len(self._records) // 2), 1, _RARE_SHARE * len(self._records))
        """The most documents that a name may fit."""
        self.identity = lru_cache(maxsize=512)(lambda first: DocumentIdentity(index, self._records[first]))
        self._is_ordinary = lru_cache(maxsize=16_384)(
            lambda word: in_dictionary(word) or self._is_lower(word)
        )
        self._holders = lru_cache(maxsize=16_384)(partial(index.keywords.documents_with, limit=0))

    def is_ordinary(self, word: Word) -> bool:
        return self._is_ordinary(word.text.lower())

    def ends_names(self, word: Word) -> bool:
        """Say whether a word hardly stands but after a capitalised one, in several names and documents."""
        pattern = re.compile(rf"(\w*)\W{{0,2}}\b{re.escape(word.text)}\b", re.IGNORECASE)
        uses = [(p.document, before) for p in self._uses(word.text) for before in pattern.findall(p.text)]
        tails = [(document, before.lower()) for document, before in uses if before[:1].isupper()]
        is_shared = all(len(set(each)) > 2 for each in zip(*tails, strict=True))
        return is_shared and len(tails) > _NEARLY_ALWAYS * len(uses)

    def holders(self, terms: Terms, *fields: str) -> int:
        """Count the documents that have every term in one of these fields."""
        return self._holders(terms, fields)[0]

    def weight(self, term: str) -> float:
        return 0.3 + log((len(self._records) + 1) / (self.holders((term,), "name", "opening") + 1))

    def likely_documents(self, words: Sequence[Word]) -> list[Record]:
        """List those that match the words best, and those whose whole titles are among them."""
        firsts = [first for first, _ in self.index.keywords.documents({w.term for w in words}, _CANDIDATES)]
        firsts += [record.first for _, record in self.titles_in(words)]
        return [self._records[first] for first in dict.fromkeys(firsts)]

    def titles_in(self, words: Sequence[Word]) -> Iterator[tuple[range, Record]]:
        """Find whole titles, the longest first, with no overlap."""
        terms, start = tuple(word.term for word in words), 0
        while start < len(terms):
            ends = range(min(start + _LONGEST_TITLE, len(terms)), start, -1)
            end = next((end for end in ends if terms[start:end] in self._titles), start + 1)
            yield from ((range(start, end), record) for record in self._titles.get(terms[start:end], ()))
            start = end

    def is_anywhere(self, terms: Terms, hidden: Collection[str]) -> bool:
        """Say whether a document has these words in a row, allowing for a slip in a long one."""
        unknown = [term for term in terms if not self.holders((term,), "name", "text")]
        if unknown:
            return all(len(term) > 5 and self.index.keywords.has_near(term) for term in unknown)
        count, firsts = self.index.keywords.documents_with(terms, ("name", "text"), _CANDIDATES)
        identities = (self.identity(first) for first in firsts if self._records[first].id not in hidden)
        return count > _CANDIDATES or any(identity.has_phrase(terms) for identity in identities)

    @cached_property
    def kinds(self) -> dict[str, float]:
        """The words of titles and file names that say what a share of the documents are, such as "lease"."""
        records = list(self._records.values())
        sample = records[:: 1 + len(records) // 200]
        counts = Counter(term for record in sample for term in self._kind_terms(record))
        return {
            term: count / len(sample)
            for term, count in counts.items()
            if len(term) > 2 and count >= max(2, _KIND_SHARE * len(sample))
        }

    def _kind_terms(self, record: Record) -> set[str]:
        """A file name's words count only if the document begins with them too: some merely sort the files."""
        named = {word.term for word in self.words(spaced_name(PurePosixPath(record.name).stem))}
        begun = {t for p in self.index.store.passages(record.positions[:2]) for t in self.index.terms(p.text)}
        titled = {word.term for word in self.words(record.title)}
        return set(filter(str.isalpha, titled | (named & begun if record.title else named)))

    @cached_property
    def _titles(self) -> dict[Terms, list[Record]]:
        titles = defaultdict(list)
        for record in self._records.values():
            title = bare_title(record)
            # "Averill Park, New York" is also "Averill Park".
            short = title.partition(", ")[0]
            for name in {title, short if " " in short else title}:
                titles[tuple(word.term for word in self.words(name))].append(record)
        return {terms: records for terms, records in titles.items() if terms and len(records) <= MOST_NAMED}

    def _is_lower(self, word: str) -> bool:
        """Say whether several documents write a word in lower case, so that it is no name."""
        pattern = re.compile(rf" {re.escape(word)}[,.;:]? ")
        return word.islower() and len({p.document for p in self._uses(word) if pattern.search(p.text)}) > 1

    def _uses(self, word: str) -> Iterator[Passage]:
        found = self.index.keywords.passages(dict.fromkeys(self.index.terms(word), 1.0), None, _CANDIDATES)
        return (self.index.store.passage_at(at) for at, _ in found)


def _words_of(text: str, language: str) -> list[Word]:
    """List a text's words, less its stop words."""
    return [
        Word(terms[0], match[0], *match.span(), place)
        for place, match in enumerate(_WORD.finditer(text))
        if (terms := word_terms(match[0], language))
    ]


def _shared(one: Terms, other: Terms) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
