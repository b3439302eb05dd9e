"""Which documents a question names, and what it asks once the names are taken out.

A name is a run of the question's words that a document's title, file name or opening also has. The document's
own spelling shows that it is a name, so the question needs no capital letters.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import groupby, pairwise
from math import log
from typing import NamedTuple

from outrider.corpus.answering.identity import (
    MOST_NAMED,
    CorpusWords,
    Terms,
    Word,
)
from outrider.corpus.answering.uncased import UncasedNames
from outrider.corpus.language import ENGLISH
from outrider.corpus.retrieval.index import Index
from outrider.corpus.store import Record

_MOST_WORDS = 200
"""Names are sought among a question's first words."""
_NAME_END = re.compile(r"""(?:[.&-]\w+)*[."”)]*(?:,? (?:(?:\w\.){2,}|[A-Z]{2,4}\b)\.?)?""")
"""What trails a name and is no word of its own, such as ".com" or "S.A." does."""
_LONGEST_GAP, _PARTY_GAP, _SUFFIX_LETTERS = 3, 8, 3
_RIVAL_MARGIN, _FEW_WORDS = 1.0, 3
_FEW_MENTIONS, _MOST_SHARING, _REPEATED = 12, 2, 3
_CAPITALISES_NOUNS = "german"
_LACKING_SHARE = 0.25


@dataclass(frozen=True)
class Naming:
    documents: tuple[Record, ...]
    """Those that the question names, the surest first."""
    query: str
    """The question without the names that only choose a document."""
    names: tuple[str, ...] = ()
    missing: str = ""
    """A name that no document has."""
    subject: str = ""
    """If names were taken out, the query without the word that stands in for them, which would match."""
    is_guess: bool = False
    """Whether only its rarity marks `missing` as a name, so that it may be any word, such as a verb."""


class _Fit(NamedTuple):
    """How well a document fits. `words` are the question's that it explains, and `anchors` its rare names."""

    record: Record
    score: float
    words: frozenset[int]
    anchors: frozenset[int]
    title: frozenset[int]
    """The words that spell its whole title, if any do."""
    is_vague: bool
    """Whether its names are only words that others use too, such as "Supply Agreement", or a passing one."""


class Names:
    """`in_dictionary` says whether a lower-case word is a common one. Threads may share one of these."""

    def __init__(self, index: Index, in_dictionary: Callable[[str], bool] = lambda word: False) -> None:
        self._corpus = CorpusWords(index, in_dictionary)
        self.mentioned = lru_cache(maxsize=4096)(self._mentioned)

    def find(self, question: str, hidden: Collection[str] = ()) -> Naming:
        """Match a question's names. Documents whose ids are `hidden` count as absent."""
        corpus = self._corpus
        words = corpus.words(question)[:_MOST_WORDS]
        records = [record for record in corpus.likely_documents(words) if record.id not in hidden]
        fits = [fit for record in records if (fit := _Match(corpus, words, record).fit())]
        chosen = _choose(fits)
        named = {at for fit in chosen for at in fit.words}
        typed = self._typed_names(question, words)
        query, subject = self._query(question, words, chosen, typed)
        uncased = UncasedNames(corpus, question, words)
        missing = next(self._missing(words, chosen, typed, uncased, hidden), ())
        guess = missing or next(self._guesses(words, chosen, uncased, hidden), ())
        return Naming(
            tuple(fit.record for fit in chosen),
            query,
            tuple(dict.fromkeys(_text(question, words, run) for run in _runs(named))),
            _text(question, words, guess) if guess else "",
            subject,
            is_guess=not missing and len(guess) == 1,
        )

    def _mentioned(self, text: str) -> list[tuple[str, Record]]:
        """List the documents that a passage calls by their titles, each with the name as it is spelled."""
        words = self._corpus.words(text)
        found = []
        for run, record in self._corpus.titles_in(words):
            name, terms = _text(text, words, run), tuple(words[at].term for at in run)
            is_common = name.islower() or (len(run) == 1 and self._corpus.is_ordinary(words[run[0]]))
            if not is_common and self._corpus.holders(terms, "name", "opening") <= self._corpus.few:
                found.append((name, record))
        return found

    def _typed_names(self, question: str, words: Sequence[Word]) -> set[int]:
        """Find the words that the asker has capitalised, where that says anything."""
        if self._corpus.index.language == _CAPITALISES_NOUNS or not any(
            word.text.islower() for word in words
        ):
            return set()
        return {
            at
            for at, word in enumerate(words)
            if word.text != word.text.lower()
            and word.text != "I"
            and question[max(0, word.start - 4) : word.start].strip(" \"“'")[-1:] not in ("", "?", "!", ":")
            and not (question[: word.start].endswith(". ") and self._corpus.is_ordinary(word))
        }

    def _query(
        self, question: str, words: Sequence[Word], chosen: Sequence[_Fit], typed: set[int]
    ) -> tuple[str, str]:
        """Return the query and the subject of a `Naming`."""
        if not chosen:
            return question, ""
        fit, identity = chosen[0], self._corpus.identity(chosen[0].record.first)
        is_of_a_kind = not identity.label.isdisjoint(self._corpus.kinds)
        if fit.record.is_entry and (len(chosen) > 1 or not is_of_a_kind):
            return question, ""
        # In "the Acme lease", the title says what the document is, and the name whose.
        is_of_a_kind |= any(words[at].term in identity.label for at in fit.words - fit.anchors)
        if not is_of_a_kind and identity.is_about([words[at].term for at in fit.anchors]):
            return question, ""
        dropped = self._whole_name(question, words, fit, typed)
        if len(dropped) == len(words):
            return question, ""
        pieces, end = [], 0
        for run in _runs(dropped):
            pieces.append(question[end : words[run[0]].start])
            end = words[run[-1]].end
            if trailing := _NAME_END.match(question.lower() if question.isupper() else question, end):
                end = trailing.end()
        stand_in = "document" if self._corpus.index.language == ENGLISH else "…"
        rest = " ".join([*pieces[1:], question[end:]])
        # The stop words before a name, such as "in the", go with it.
        before = question[: words[first - 1].end] if (first := min(dropped)) else ""
        subject = f"{before}{rest.lstrip(',')}"
        return " ".join(f"{pieces[0]}{stand_in}{rest}".split()), " ".join(subject.split())

    def _whole_name(self, question: str, words: Sequence[Word], fit: _Fit, typed: set[int]) -> set[int]:
        """Add the words that chose nothing, yet belong to the name: a title, a common word, "plc"."""
        identity, name = self._corpus.identity(fit.record.first), set(fit.words)
        for run in _runs(typed | name):
            if inside := name.intersection(run):
                # In "the Term of the Supply Agreement of Acme", the name begins with the title.
                heads = inside | {at for at in run if words[at].term in self._corpus.kinds}
                title = next(part for part in _runs(run, words) if heads.intersection(part))
                name.update(range(min(inside) if inside.intersection(title) else title[0], max(inside)))
        for at, (before, word) in enumerate(pairwise(words), start=1):
            is_suffix = (
                at - 1 in name and word.place == before.place + 1 and len(word.text) <= _SUFFIX_LETTERS
            )
            if (
                is_suffix
                and identity.introduces((word.term,))
                and identity.has_phrase((before.term, word.term))
            ):
                name.add(at)
        for at in [*range(len(words)), *reversed(range(len(words)))]:
            beside = (other for other in (at - 1, at + 1) if other in name)
            if at in typed and any(_is_joined(question, words[at], words[other]) for other in beside):
                name.add(at)
        return name

    def _missing(
        self,
        words: Sequence[Word],
        chosen: Sequence[_Fit],
        typed: set[int],
        uncased: UncasedNames,
        hidden: Collection[str],
    ) -> Iterator[Sequence[int]]:
        """Yield the names that the corpus lacks, the surest first."""
        named = {at for fit in chosen for at in fit.words}
        unmatched, is_vague = _runs(typed - named, words), all(fit.is_vague for fit in chosen)
        for run in unmatched if is_vague else ():
            if not self._corpus.is_anywhere(tuple(words[at].term for at in run), hidden):
                yield run
        if chosen and not chosen[0].record.is_entry:
            # Away from the name, capitals mark what is asked about.
            beside = [run for run in unmatched if any(_gap(words, run, at) <= 1 for at in named)]
            yield from self._unknown_party(words, beside, chosen[0])
        # In lower case, a word passes for a name only where documents are of a kind, and told apart by names.
        if is_vague:
            yield from (run for run in uncased.by_place(hidden) if not named.issuperset(run[:2]))
        elif not chosen[0].record.is_entry:
            # A rare title may fit one document by chance, so the party that follows it must fit too.
            yield from (run for run in uncased.parties(hidden) if named.isdisjoint(run))

    def _guesses(
        self, words: Sequence[Word], chosen: Sequence[_Fit], uncased: UncasedNames, hidden: Collection[str]
    ) -> Iterator[Sequence[int]]:
        """Yield the names that the corpus lacks, and that only their spelling marks."""
        named = {at for fit in chosen for at in fit.anchors if not fit.is_vague}
        if not named:
            yield from uncased.by_spelling(hidden)
        elif not chosen[0].record.is_entry:
            # A name that begins otherwise is another's. What follows a name is mostly what is asked.
            spelled = uncased.by_spelling(hidden)
            runs = (run for run in spelled if named & {run[0], run[0] + 1, run[-1] + 1} == {run[0] + 1})
            yield from self._unknown_party(words, [*map(list, runs)], chosen[0])

    def _unknown_party(self, words: Sequence[Word], beside: list[list[int]], fit: _Fit) -> list[list[int]]:
        """One party may be known and the other not. Give the other, if it weighs enough against the fit."""
        identity = self._corpus.identity(fit.record.first)
        terms = ([words[at].term for at in run] for run in beside)
        lacking = [sum(self._corpus.weight(t) for t in each if not identity.has_near(t)) for each in terms]
        return (
            [max(zip(lacking, beside, strict=True))[1]] if sum(lacking) > _LACKING_SHARE * fit.score else []
        )


class _Run(NamedTuple):
    """Neighbouring words of the question that a document has too."""

    places: range
    words: Sequence[Word]
    terms: Terms

    @property
    def is_lower(self) -> bool:
        return all(word.text.islower() for word in self.words)


class _Match:
    """A question against one document: its shared runs, those that are names, and the whole name's score.

    An anchor is a run that picks out the document by itself. A party is an anchor that is no common word.
    """

    def __init__(self, corpus: CorpusWords, words: Sequence[Word], record: Record) -> None:
        self._corpus, self._words, self._record = corpus, words, record
        self._identity = identity = corpus.identity(record.first)
        # A page or an entry has a subject of its own, and a lease is one of a kind.
        self._has_subject = identity.has_own_title and identity.label.isdisjoint(corpus.kinds)
        self._is_article = self._has_subject and not identity.is_entry
        self._runs = [
            _Run(run, words[run.start : run.stop], tuple(words[at].term for at in run))
            for run in identity.runs(words)
        ]
        self._anchors = [run for run in self._runs if self._is_anchor(run)]
        self._parties = [run for run in self._anchors if not self._is_common(run)]

    def fit(self) -> _Fit | None:
        if not self._anchors:
            return None
        name, title = self._name(), self._identity.title
        terms = {self._words[at].term for at in name}
        pairs = {pair for run in self._runs if run.places.start in name for pair in pairwise(run.terms)}
        is_titled = bool(title) and terms.issuperset(title)
        # A name that fits both a document and its short annex usually means the document.
        score = sum(map(self._weight, terms)) + len(pairs) + 2 * is_titled + 0.2 * log(self._record.size)
        anchors = [run for run in self._anchors if run.places.start in name]
        return _Fit(
            self._record,
            score,
            frozenset(name),
            frozenset(at for run in anchors for at in run.places),
            frozenset(at for at in name if is_titled and self._words[at].term in title),
            all(map(self._is_vague, anchors)),
        )

    def _name(self) -> set[int]:
        """Start from the weightiest sure anchor, and take in the runs around it, both ways."""
        sure = [run for run in self._anchors if self._is_label(run) or run in self._parties] or self._anchors
        name = set(max(sure, key=lambda run: sum(map(self._weight, run.terms))).places)
        # A kind of document, such as "lease", belongs to the name beside it. A defined term does not.
        others = [run for run in self._runs if run in self._anchors or self._identity.heads_with(run.terms)]
        for run in [*others, *reversed(others)]:
            if min(_gap(self._words, run.places, at) for at in name) <= self._reach(run, min(name)):
                name.update(run.places)
        return name

    def _reach(self, run: _Run, name_start: int) -> int:
        """Give the most words that may part a run from the name. Further off, it is part of what is asked."""
        if run in self._parties and self._identity.introduces(run.terms[:1]):
            return _PARTY_GAP
        if self._is_label(run):
            return _LONGEST_GAP
        has_kind = any(term in self._corpus.kinds or term in self._identity.label for term in run.terms)
        return int(has_kind or run in self._anchors or run.places.start > name_start)

    def _is_anchor(self, run: _Run) -> bool:
        if not self._is_spelled_as_name(run):
            return False
        if (
            run.terms == self._identity.title
            and len(run.terms) > 1
            and not (self._is_article and run.is_lower)
        ):
            return self._corpus.holders(run.terms, "name") <= self._corpus.few
        return not self._is_in_passing(run) and self._is_rare(run)

    def _is_spelled_as_name(self, run: _Run) -> bool:
        """One word alone must also be in the title or the file's name, or else be no common word."""
        proper = [word for word in run.words if self._identity.is_proper(word)]
        if len(run.words) > 1 or not proper:
            return bool(proper)
        return len(proper[0].text) > 1 and (self._is_label(run) or not self._is_common(run))

    def _is_in_passing(self, run: _Run) -> bool:
        """Any page may mention a country or another's subject, or have a common word for its title."""
        identity, index = self._identity, self._corpus.index
        if self._is_aside(run) and index.language == _CAPITALISES_NOUNS:
            return True
        if self._is_article and len(run.terms) == 1 and run.is_lower and self._is_common(run):
            return True
        if identity.is_entry or identity.introduces(run.terms):
            return False
        rarest = min(run.terms, key=index.passage_frequency)
        own = identity.passages_with(rarest)
        return own < _REPEATED or (self._has_subject and index.passage_frequency(rarest) - own > own)

    def _is_rare(self, run: _Run) -> bool:
        """A doubtful name must be rare in all text. Any other need only be rare in titles and openings."""
        holders, few, size = (
            partial(self._corpus.holders, run.terms, "name"),
            self._corpus.few,
            len(run.terms),
        )
        is_casual = (run.is_lower and size < _FEW_WORDS) or (size == 1 and run.terms != self._identity.title)
        if self._is_aside(run) or self._is_article or (is_casual and self._is_common(run)):
            return holders("text") <= min(few, _FEW_MENTIONS)
        # A table of contents may put the names past what the index counts as the opening.
        return (holders("opening") or holders("text")) <= few

    def _is_vague(self, run: _Run) -> bool:
        if self._identity.is_entry:
            return False
        if len(run.terms) == 1 and not self._identity.introduces(run.terms):
            return True
        field = "opening" if len(run.terms) > 1 else "text"
        return run not in self._parties and self._corpus.holders(run.terms, "name", field) > _MOST_SHARING

    def _is_label(self, run: _Run) -> bool:
        return self._identity.label.issuperset(run.terms)

    def _is_aside(self, run: _Run) -> bool:
        return self._has_subject and self._identity.label.isdisjoint(run.terms)

    def _is_common(self, run: _Run) -> bool:
        return all(map(self._corpus.is_ordinary, run.words))

    def _weight(self, term: str) -> float:
        return self._corpus.weight(term) * self._identity.standing(term)


def _choose(fits: Sequence[_Fit]) -> list[_Fit]:
    """Take the best fit and its close rivals, and then documents that other words call by their titles."""
    chosen: list[_Fit] = []
    for fit in sorted(fits, key=lambda fit: (-fit.score / (1 + fit.is_vague), fit.record.number)):
        sharing = [other for other in chosen if _are_rivals(other, fit)]
        # A few words may fit several documents. A full name that fits one a little better means that one.
        margin = _RIVAL_MARGIN if len(fit.words) <= _FEW_WORDS else _RIVAL_MARGIN / 10
        if not chosen or (
            fit.score >= sharing[0].score - margin if sharing else fit.title and not fit.is_vague
        ):
            chosen.append(fit)
    return chosen[:MOST_NAMED]


def _are_rivals(best: _Fit, other: _Fit) -> bool:
    """Say whether the same words name both. A short document's text names others, which are no rivals."""
    if best.title and other.title and best.record.is_entry:
        return best.title >= other.title or other.title >= best.title
    return bool(best.anchors & other.anchors) or best.words >= other.anchors


def _runs(numbers: Collection[int], words: Sequence[Word] = ()) -> list[list[int]]:
    """Group neighbours. Given the words, a stop word between two of them parts them."""
    groups = groupby(
        enumerate(sorted(numbers)), lambda pair: (words[pair[1]].place if words else pair[1]) - pair[0]
    )
    return [[number for _, number in group] for _, group in groups]


def _text(text: str, words: Sequence[Word], run: Sequence[int]) -> str:
    return text[words[run[0]].start : words[run[-1]].end]


def _gap(words: Sequence[Word], run: Sequence[int], other: int) -> int:
    return min(abs(words[at].place - words[other].place) for at in (run[0], run[-1])) - 1


def _is_joined(text: str, word: Word, name: Word) -> bool:
    """Say whether a word continues a name. In "the Effective Date of the Acme lease", the date does not."""
    between = text[min(word.end, name.end) : max(word.start, name.start)].split()
    joints = {"and", "&"} if word.start < name.start else {"and", "&", "of", "the", "for"}
    is_listed = word.start > name.start or "," not in "".join(between)
    return (
        is_listed
        and all(len(bare := each.strip(".,-/'’()\"“”")) < 2 or bare.lower() in joints for each in between)
        and not set("".join(between)) & set("?!:;")
    )
