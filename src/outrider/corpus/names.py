"""Which documents a question names, and what it asks once the names are taken out.

A name is a run of the question's words that a document's title, file name or opening also has. The document's
own spelling shows that it is a name, so the question needs no capital letters.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache
from itertools import chain, groupby, pairwise
from math import log
from pathlib import PurePosixPath
from typing import NamedTuple

from outrider.corpus.analyser import word_terms
from outrider.corpus.index import Index
from outrider.corpus.keywords import spaced_name
from outrider.corpus.language import ENGLISH
from outrider.corpus.store import Record
from outrider.corpus.unspaced import LETTER

MOST_WORDS = 200
"""Names are sought among a question's first words."""
SHORT_DOCUMENT = 3
"""Passages. Such a document is an entry about its name, so the name stays in the question."""
_WORD = re.compile(rf"{LETTER}|(?:(?!{LETTER})[^\W_])+")
_QUALIFIER = re.compile(r"\s*\([^()]*\)$")
_NAME_END = re.compile(r"""(?:[.&-]\w+)*[."”)]*(?:,? (?:(?:\w\.){2,}|[A-Z]{2,4}\b)\.?)?""")
"""What trails a name and is no word of its own, such as ".com" or "S.A." does."""
_CANDIDATES, _MOST_NAMED = 12, 4
_FIRST_LINE_CHARS, _HEAD_CHARS, _OPENING_CHARS, _SPELLING_CHARS = 80, 400, 8000, 30_000
_LONGEST_TITLE, _LONGEST_GAP = 16, 3
_RARE_SHARE = 0.04
_RIVAL_MARGIN, _FEW_WORDS = 1.0, 3
_FEW_MENTIONS = 12
_CAPITALISES_NOUNS = "german"
_KIND_SHARE = 0.2
_LACKING_SHARE = 0.25

Terms = tuple[str, ...]


@dataclass(frozen=True)
class Naming:
    documents: tuple[Record, ...]
    """Those that the question names, the surest first."""
    query: str
    """The question without the names that only choose a document."""
    names: tuple[str, ...] = ()
    missing: str = ""
    """A name that no document has."""


class _Word(NamedTuple):
    term: str
    text: str
    start: int
    end: int
    place: int
    """Its number among all the words, stop words too."""


class _Fit(NamedTuple):
    """How well a document fits. `words` are the question's that it explains, and `anchors` its rare names."""

    record: Record
    score: float
    words: frozenset[int]
    anchors: frozenset[int]
    title: frozenset[int]
    """The words that spell its whole title, if any do."""


class Names:
    """`is_ordinary` says whether a lower-case word is in a dictionary. Threads may share one of these."""

    def __init__(self, index: Index, is_ordinary: Callable[[str], bool] = lambda word: False) -> None:
        self._index, self._keywords, self._is_ordinary = index, index.keywords, is_ordinary
        self._records = {record.first: record for record in index.store.records()}
        self._few = max(min(3, len(self._records) // 2), 1, _RARE_SHARE * len(self._records))
        self._card = lru_cache(maxsize=512)(lambda first: _Card(index, self._records[first], self._words))
        self.mentioned = lru_cache(maxsize=4096)(self._mentioned)
        self._holders = lru_cache(maxsize=16_384)(
            lambda terms, *fields: index.keywords.documents_with(terms, fields, 0)[0]
        )

    def find(self, question: str, hidden: Collection[str] = ()) -> Naming:
        """Match a question's names. Documents whose ids are `hidden` count as absent."""
        words = self._words(question)[:MOST_WORDS]
        firsts = [first for first, _ in self._keywords.documents({w.term for w in words}, _CANDIDATES)]
        firsts += [record.first for _, record in self._titles_in(words)]
        records = [self._records[first] for first in dict.fromkeys(firsts)]
        fits = [fit for r in records if r.id not in hidden and (fit := self._fit(words, r)).anchors]
        chosen = _choose(fits)
        named = {at for fit in chosen for at in fit.words}
        typed = self._typed_names(question, words)
        return Naming(
            tuple(fit.record for fit in chosen),
            self._query(question, words, chosen, typed),
            tuple(dict.fromkeys(_text(question, words, run) for run in _runs(named))),
            next((_text(question, words, run) for run in self._missing(words, chosen, typed, hidden)), ""),
        )

    def _mentioned(self, text: str) -> list[tuple[str, Record]]:
        """List the documents that a passage calls by their titles, each with the name as it is spelled."""
        words = self._words(text)
        found = []
        for run, record in self._titles_in(words):
            name, terms = _text(text, words, run), tuple(words[at].term for at in run)
            is_common = name.islower() or (len(run) == 1 and self._is_ordinary(name.lower()))
            if not is_common and self._holders(terms, "name", "opening") <= self._few:
                found.append((name, record))
        return found

    def _words(self, text: str) -> list[_Word]:
        return [
            _Word(terms[0], match[0], *match.span(), place)
            for place, match in enumerate(_WORD.finditer(text))
            if (terms := word_terms(match[0], self._index.language))
        ]

    @cached_property
    def _titles(self) -> dict[Terms, list[Record]]:
        titles = defaultdict(list)
        for record in self._records.values():
            title = _QUALIFIER.sub("", record.document().title)
            # "Averill Park, New York" is also "Averill Park".
            short = title.partition(", ")[0]
            for name in {title, short if " " in short else title}:
                titles[tuple(word.term for word in self._words(name))].append(record)
        return {terms: records for terms, records in titles.items() if terms and len(records) <= _MOST_NAMED}

    def _titles_in(self, words: Sequence[_Word]) -> Iterator[tuple[range, Record]]:
        """Find whole titles, the longest first, with no overlap."""
        terms, start = tuple(word.term for word in words), 0
        while start < len(terms):
            ends = range(min(start + _LONGEST_TITLE, len(terms)), start, -1)
            end = next((end for end in ends if terms[start:end] in self._titles), start + 1)
            yield from ((range(start, end), record) for record in self._titles.get(terms[start:end], ()))
            start = end

    def _fit(self, words: Sequence[_Word], record: Record) -> _Fit:
        card, terms = self._card(record.first), tuple(word.term for word in words)
        runs = card.runs(words)
        anchors = [run for run in runs if self._is_anchor(words[run.start : run.stop], card)]
        labels = [run for run in runs if card.label.issuperset(terms[run.start : run.stop])]
        parties = [run for run in anchors if not all(self._is_ordinary(words[at].text.lower()) for at in run)]
        surest = [run for run in anchors if run in labels or run in parties] or anchors
        kept = set(max(surest, key=lambda run: sum(self._weight(terms[at]) for at in run), default=()))
        # A kind of document, such as "lease", belongs to the name beside it. A defined term does not.
        others = [run for run in runs if run in anchors or card.heads_with(terms[run.start : run.stop])]
        for run in [*others, *reversed(others)] if kept else ():
            gap = min(_gap(words, run, at) for at in kept)
            has_kind = any(terms[at] in self._kinds or terms[at] in card.label for at in run)
            is_beside = gap <= (1 if has_kind or run in anchors or run.start > min(kept) else 0)
            if run in parties or is_beside or (run in labels and gap <= _LONGEST_GAP):
                kept.update(run)
        weights = {
            terms[at]: self._weight(terms[at]) * (1.3 if terms[at] in card.label else 1) for at in kept
        }
        pairs = {terms[at : at + 2] for run in runs for at in run[:-1] if at in kept}
        is_titled = bool(card.title) and {terms[at] for at in kept} >= set(card.title)
        # A name that fits both a document and its short annex usually means the document.
        score = sum(weights.values()) + len(pairs) + 2 * is_titled + 0.2 * log(record.size)
        title = frozenset(at for at in kept if is_titled and terms[at] in card.title)
        return _Fit(record, score, frozenset(kept), frozenset(kept.intersection(chain(*anchors))), title)

    def _is_anchor(self, run: Sequence[_Word], card: "_Card") -> bool:
        """Say whether a run is spelled as a name in the document, and picks out a few documents."""
        terms = tuple(word.term for word in run)
        proper = [word for word in run if card.is_proper(word)]
        is_name = any(word.term in card.label or not self._is_ordinary(word.text.lower()) for word in proper)
        if not (is_name or (proper and len(run) > 1)) or (len(run) == 1 and len(run[0].text) == 1):
            return False
        is_lower = all(word.text.islower() for word in run)
        has_subject = card.has_own_title and self._kinds.isdisjoint(card.label)
        is_article = has_subject and card.size > SHORT_DOCUMENT
        if terms == card.title and len(run) > 1 and not (is_article and is_lower):
            return self._holders(terms, "name") <= self._few
        is_aside = has_subject and card.label.isdisjoint(terms)
        if is_aside and self._index.language == _CAPITALISES_NOUNS:
            return False
        # Any page may mention a country or another's subject, or have common words for its title.
        is_common = all(self._is_ordinary(word.text.lower()) for word in run)
        if is_aside or is_article or (is_common and (is_lower or (len(run) == 1 and terms != card.title))):
            return self._holders(terms, "name", "text") <= min(self._few, _FEW_MENTIONS)
        # A table of contents may put the names past what the index counts as the opening.
        return (self._holders(terms, "name", "opening") or self._holders(terms, "name", "text")) <= self._few

    def _weight(self, term: str) -> float:
        return 0.3 + log((len(self._records) + 1) / (self._holders((term,), "name", "opening") + 1))

    def _typed_names(self, question: str, words: Sequence[_Word]) -> set[int]:
        """Find the words that the asker has capitalised, where that says anything."""
        if self._index.language == _CAPITALISES_NOUNS or not any(word.text.islower() for word in words):
            return set()
        return {
            at
            for at, word in enumerate(words)
            if word.text != word.text.lower()
            and word.text != "I"
            and question[max(0, word.start - 4) : word.start].strip(" \"“'")[-1:] not in ("", "?", "!", ":")
            and not (question[: word.start].endswith(". ") and self._is_ordinary(word.text.lower()))
        }

    def _query(self, question: str, words: Sequence[_Word], chosen: Sequence[_Fit], typed: set[int]) -> str:
        if not chosen or chosen[0].record.size <= SHORT_DOCUMENT:
            return question
        fit, card = chosen[0], self._card(chosen[0].record.first)
        is_of_a_kind = not self._kinds.isdisjoint(card.label)
        # In "the Acme lease", the title says what the document is, and the name whose.
        is_of_a_kind |= any(words[at].term in card.label for at in fit.words - fit.anchors)
        if not is_of_a_kind and card.is_about([words[at].term for at in fit.anchors]):
            return question
        dropped = set(fit.words)
        for at in [*range(len(words)), *reversed(range(len(words)))]:
            beside = (other for other in (at - 1, at + 1) if other in dropped)
            if at in typed and any(_is_joined(question, words[at], words[other]) for other in beside):
                dropped.add(at)
        if len(dropped) == len(words):
            return question
        pieces, end = [], 0
        for run in _runs(dropped):
            pieces.append(question[end : words[run[0]].start])
            end = _NAME_END.match(
                question.lower() if question.isupper() else question, words[run[-1]].end
            ).end()  # type: ignore[union-attr]
        stand_in = "document" if self._index.language == ENGLISH else "…"
        rest = " ".join([*pieces[1:], question[end:]])
        return " ".join(f"{pieces[0]}{stand_in}{rest}".split())

    def _missing(
        self, words: Sequence[_Word], chosen: Sequence[_Fit], typed: set[int], hidden: Collection[str]
    ) -> Iterator[Sequence[int]]:
        named = {at for fit in chosen for at in fit.words}
        runs = _runs(typed - named, words)
        if not chosen:
            yield from (
                run for run in runs if not self._is_anywhere(tuple(words[at].term for at in run), hidden)
            )
        elif chosen[0].record.size > SHORT_DOCUMENT:
            # One party may be known and the other not. Elsewhere, a name is what is asked about.
            card = self._card(chosen[0].record.first)
            beside = [run for run in runs if any(_gap(words, run, at) <= 1 for at in named)]
            lacking = [
                (sum(self._weight(words[at].term) for at in run if not card.has_near(words[at].term)), run)
                for run in beside
            ]
            if sum(weight for weight, _ in lacking) > _LACKING_SHARE * chosen[0].score:
                yield max(lacking)[1]
        # In lower case, a word passes for a name only where documents are of a kind, and told apart by names.
        if self._kinds and not any(self._is_distinct(words, fit) for fit in chosen):
            for at, word in enumerate(words):
                if len(word.text) > 2 and word.text.isalpha() and not self._is_anywhere((word.term,), hidden):
                    is_kind = at + 1 < len(words) and words[at + 1].term in self._kinds
                    # "The birch lease" has an article, which is a stop word. "Renew lease" has none.
                    follows_stop_word = word.place - (words[at - 1].place if at else -1) > 1
                    qualifies = is_kind and follows_stop_word and words[at + 1].place == word.place + 1
                    is_inflected = len(word.text) - len(word.term) > 1
                    if qualifies or not (is_inflected or self._is_ordinary(word.text.lower())):
                        yield [at]

    def _is_distinct(self, words: Sequence[_Word], fit: _Fit) -> bool:
        ordinary = [self._is_ordinary(words[at].text.lower()) for at in fit.anchors]
        return not all(ordinary) or any(words[at].term not in self._kinds for at in fit.words)

    @cached_property
    def _kinds(self) -> set[str]:
        """The words of titles and file names that say what many documents are, such as "lease"."""
        records = list(self._records.values())
        sample = records[:: 1 + len(records) // 200]
        titles = (
            self._words(f"{each.document().title} {spaced_name(PurePosixPath(each.name).stem)}")
            for each in sample
        )
        counts = Counter(term for title in titles for term in {w.term for w in title if w.text.isalpha()})
        return {
            term
            for term, count in counts.items()
            if len(term) > 2 and count >= max(2, _KIND_SHARE * len(sample))
        }

    def _is_anywhere(self, terms: Terms, hidden: Collection[str]) -> bool:
        """Say whether a document has these words in a row, allowing for a slip in a long one."""
        unknown = [term for term in terms if not self._holders((term,), "name", "text")]
        if unknown:
            return all(len(term) > 5 and self._keywords.has_near(term) for term in unknown)
        count, firsts = self._keywords.documents_with(terms, ("name", "text"), _CANDIDATES)
        cards = (self._card(first) for first in firsts if self._records[first].id not in hidden)
        return count > _CANDIDATES or any(card.has_phrase(terms) for card in cards)


class _Card:
    """What identifies one document."""

    def __init__(self, index: Index, record: Record, words_of: Callable[[str], list[_Word]]) -> None:
        self._index, self._record, self.size = index, record, record.size
        title = record.document().title
        self.title = tuple(word.term for word in words_of(_QUALIFIER.sub("", title)))
        name = PurePosixPath(record.name).stem if record.path.endswith(record.name) else ""
        self._labels = [tuple(w.term for w in words_of(text)) for text in (title, spaced_name(name))]
        self.label = {term for label in self._labels for term in label}
        self._texts = [p.text for p in index.store.passages(record.positions[: _SPELLING_CHARS // 500])]
        self._text = " ".join(self._texts)[:_SPELLING_CHARS]
        self.has_own_title = bool(record.title)
        opening = words_of(self._text[:_OPENING_CHARS])
        self._head = self.label | {word.term for word in opening if word.start < _HEAD_CHARS}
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

    def runs(self, words: Sequence[_Word]) -> list[range]:
        """Find the longest runs of words that the card has too. A repeated word names it only once."""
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

    def is_proper(self, word: _Word) -> bool:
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


def _choose(fits: Sequence[_Fit]) -> list[_Fit]:
    """Take the best fit and its close rivals, and then documents that other words call by their titles."""
    chosen: list[_Fit] = []
    for fit in sorted(fits, key=lambda fit: (-fit.score, fit.record.number)):
        sharing = [other for other in chosen if _are_rivals(other, fit)]
        # A few words may fit several documents. A full name that fits one a little better means that one.
        margin = _RIVAL_MARGIN if len(fit.words) <= _FEW_WORDS else _RIVAL_MARGIN / 10
        if not chosen or (fit.score >= sharing[0].score - margin if sharing else fit.title):
            chosen.append(fit)
    return chosen[:_MOST_NAMED]


def _are_rivals(best: _Fit, other: _Fit) -> bool:
    """Say whether the same words name both. A short document's text names others, which are no rivals."""
    if best.title and other.title and best.record.size <= SHORT_DOCUMENT:
        return best.title >= other.title or other.title >= best.title
    return bool(best.anchors & other.anchors) or best.words >= other.anchors


def _runs(numbers: Collection[int], words: Sequence[_Word] = ()) -> list[list[int]]:
    """Group neighbours. Given the words, a stop word between two of them parts them."""
    groups = groupby(
        enumerate(sorted(numbers)), lambda pair: (words[pair[1]].place if words else pair[1]) - pair[0]
    )
    return [[number for _, number in group] for _, group in groups]


def _text(text: str, words: Sequence[_Word], run: Sequence[int]) -> str:
    return text[words[run[0]].start : words[run[-1]].end]


def _gap(words: Sequence[_Word], run: Sequence[int], other: int) -> int:
    return min(abs(words[at].place - words[other].place) for at in (run[0], run[-1])) - 1


def _is_joined(text: str, word: _Word, name: _Word) -> bool:
    """Say whether a word continues a name. In "the Effective Date of the Acme lease", the date does not."""
    between = text[min(word.end, name.end) : max(word.start, name.start)].split()
    joints = {"and", "&"} if word.start < name.start else {"and", "&", "of", "the", "for"}
    is_listed = word.start > name.start or "," not in "".join(between)
    return (
        is_listed
        and all(len(bare := each.strip(".,-/'’()\"“”")) < 2 or bare.lower() in joints for each in between)
        and not set("".join(between)) & set("?!:;")
    )


def _shared(one: Terms, other: Terms) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )
