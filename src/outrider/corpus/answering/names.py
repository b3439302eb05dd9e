"""Which documents a question names, and what it asks once the names are taken out.

A name is a run of the question's words that a document's title, file name or opening also has. The document's
own spelling shows that it is a name, so the question needs no capital letters.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, groupby, pairwise
from math import log
from pathlib import PurePosixPath
from typing import NamedTuple

from outrider.corpus.answering.identity import (
    LONGEST_TITLE,
    DocumentIdentity,
    Terms,
    Word,
    bare_title,
    words_of,
)
from outrider.corpus.language import ENGLISH
from outrider.corpus.retrieval.index import Index
from outrider.corpus.retrieval.keywords import spaced_name
from outrider.corpus.store import Record

MOST_WORDS = 200
"""Names are sought among a question's first words."""
_NAME_END = re.compile(r"""(?:[.&-]\w+)*[."”)]*(?:,? (?:(?:\w\.){2,}|[A-Z]{2,4}\b)\.?)?""")
"""What trails a name and is no word of its own, such as ".com" or "S.A." does."""
_CANDIDATES, _MOST_NAMED = 12, 4
_LONGEST_GAP, _PARTY_GAP, _SUFFIX_LETTERS = 3, 8, 3
_RARE_SHARE = 0.04
_RIVAL_MARGIN, _FEW_WORDS = 1.0, 3
_FEW_MENTIONS, _MOST_SHARING, _REPEATED = 12, 2, 3
_CAPITALISES_NOUNS = "german"
_KIND_SHARE, _MOSTLY = 0.2, 0.5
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
        self._index, self._keywords = index, index.keywords
        self._is_ordinary = lru_cache(maxsize=16_384)(
            lambda word: in_dictionary(word) or self._is_lower(word)
        )
        self._records = {record.first: record for record in index.store.records()}
        self._words = partial(words_of, language=index.language)
        self._few = max(min(3, len(self._records) // 2), 1, _RARE_SHARE * len(self._records))
        self._identity = lru_cache(maxsize=512)(lambda first: DocumentIdentity(index, self._records[first]))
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
        query, subject = self._query(question, words, chosen, typed)
        return Naming(
            tuple(fit.record for fit in chosen),
            query,
            tuple(dict.fromkeys(_text(question, words, run) for run in _runs(named))),
            next((_text(question, words, run) for run in self._missing(words, chosen, typed, hidden)), ""),
            subject,
        )

    def _is_lower(self, word: str) -> bool:
        """Say whether several documents write a word in lower case, so that it is no name."""
        pattern, index = re.compile(rf" {re.escape(word)}[,.;:]? "), self._index
        found = self._keywords.passages(dict.fromkeys(index.terms(word), 1.0), None, _CANDIDATES)
        passages = (index.store.passage_at(at) for at, _ in found)
        return word.islower() and len({each.document for each in passages if pattern.search(each.text)}) > 1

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

    @cached_property
    def _titles(self) -> dict[Terms, list[Record]]:
        titles = defaultdict(list)
        for record in self._records.values():
            title = bare_title(record)
            # "Averill Park, New York" is also "Averill Park".
            short = title.partition(", ")[0]
            for name in {title, short if " " in short else title}:
                titles[tuple(word.term for word in self._words(name))].append(record)
        return {terms: records for terms, records in titles.items() if terms and len(records) <= _MOST_NAMED}

    def _titles_in(self, words: Sequence[Word]) -> Iterator[tuple[range, Record]]:
        """Find whole titles, the longest first, with no overlap."""
        terms, start = tuple(word.term for word in words), 0
        while start < len(terms):
            ends = range(min(start + LONGEST_TITLE, len(terms)), start, -1)
            end = next((end for end in ends if terms[start:end] in self._titles), start + 1)
            yield from ((range(start, end), record) for record in self._titles.get(terms[start:end], ()))
            start = end

    def _fit(self, words: Sequence[Word], record: Record) -> _Fit:
        identity, terms = self._identity(record.first), tuple(word.term for word in words)
        runs = identity.runs(words)
        anchors = [run for run in runs if self._is_anchor(words[run.start : run.stop], identity)]
        labels = [run for run in runs if identity.label.issuperset(terms[run.start : run.stop])]
        parties = [run for run in anchors if not all(self._is_ordinary(words[at].text.lower()) for at in run)]
        surest = [run for run in anchors if run in labels or run in parties] or anchors
        weights = {terms[at]: self._weight(terms[at]) * identity.standing(terms[at]) for at in chain(*runs)}
        kept = set(max(surest, key=lambda run: sum(weights[terms[at]] for at in run), default=()))
        # A kind of document, such as "lease", belongs to the name beside it. A defined term does not.
        others = [run for run in runs if run in anchors or identity.heads_with(terms[run.start : run.stop])]
        for run in [*others, *reversed(others)] if kept else ():
            gap = min(_gap(words, run, at) for at in kept)
            has_kind = any(terms[at] in self._kinds or terms[at] in identity.label for at in run)
            is_beside = gap <= (1 if has_kind or run in anchors or run.start > min(kept) else 0)
            # Far from the rest, a name is part of what is asked.
            is_party = (
                run in parties and gap <= _PARTY_GAP and identity.introduces(terms[run.start : run.start + 1])
            )
            if is_party or is_beside or (run in labels and gap <= _LONGEST_GAP):
                kept.update(run)
        pairs = {terms[at : at + 2] for run in runs for at in run[:-1] if at in kept}
        is_titled = bool(identity.title) and {terms[at] for at in kept} >= set(identity.title)
        # A name that fits both a document and its short annex usually means the document.
        score = (
            sum(map(weights.__getitem__, {terms[at] for at in kept}))
            + len(pairs)
            + 2 * is_titled
            + 0.2 * log(record.size)
        )
        title = frozenset(at for at in kept if is_titled and terms[at] in identity.title)
        anchors = [run for run in anchors if run.start in kept]
        is_vague = all(
            self._is_vague(terms[run.start : run.stop], run in parties, identity) for run in anchors
        )
        return _Fit(record, score, frozenset(kept), frozenset(chain(*anchors)), title, is_vague)

    def _is_vague(self, terms: Terms, is_odd: bool, identity: DocumentIdentity) -> bool:
        if identity.is_entry:
            return False
        if len(terms) == 1 and not identity.introduces(terms):
            return True
        return not is_odd and self._holders(terms, "name", "opening" if terms[1:] else "text") > _MOST_SHARING

    def _is_anchor(self, run: Sequence[Word], identity: DocumentIdentity) -> bool:
        """Say whether a run is spelled as a name in the document, and picks out a few documents."""
        terms = tuple(word.term for word in run)
        proper = [word for word in run if identity.is_proper(word)]
        is_name = any(
            word.term in identity.label or not self._is_ordinary(word.text.lower()) for word in proper
        )
        if not (is_name or (proper and len(run) > 1)) or (len(run) == 1 and len(run[0].text) == 1):
            return False
        is_lower = all(word.text.islower() for word in run)
        has_subject = identity.has_own_title and identity.label.isdisjoint(self._kinds)
        is_article = has_subject and not identity.is_entry
        if terms == identity.title and len(run) > 1 and not (is_article and is_lower):
            return self._holders(terms, "name") <= self._few
        is_aside = has_subject and identity.label.isdisjoint(terms)
        if is_aside and self._index.language == _CAPITALISES_NOUNS:
            return False
        # Any page may mention a country or another's subject, or have common words for its title.
        is_common = all(self._is_ordinary(word.text.lower()) for word in run)
        if is_article and is_common and is_lower and len(run) == 1:
            return False
        if not identity.is_entry and not identity.introduces(terms):
            rarest = min(terms, key=self._index.passage_frequency)
            own = identity.passages_with(rarest)
            others = self._index.passage_frequency(rarest) - own
            if own < _REPEATED or (has_subject and others > own):
                return False
        is_casual = (is_lower and len(run) < _FEW_WORDS) or (len(run) == 1 and terms != identity.title)
        if is_aside or is_article or (is_common and is_casual):
            return self._holders(terms, "name", "text") <= min(self._few, _FEW_MENTIONS)
        # A table of contents may put the names past what the index counts as the opening.
        return (self._holders(terms, "name", "opening") or self._holders(terms, "name", "text")) <= self._few

    def _weight(self, term: str) -> float:
        return 0.3 + log((len(self._records) + 1) / (self._holders((term,), "name", "opening") + 1))

    def _typed_names(self, question: str, words: Sequence[Word]) -> set[int]:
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

    def _query(
        self, question: str, words: Sequence[Word], chosen: Sequence[_Fit], typed: set[int]
    ) -> tuple[str, str]:
        """Return the query and the subject of a `Naming`."""
        if not chosen:
            return question, ""
        fit, identity = chosen[0], self._identity(chosen[0].record.first)
        is_of_a_kind = not identity.label.isdisjoint(self._kinds)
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
        stand_in = "document" if self._index.language == ENGLISH else "…"
        rest = " ".join([*pieces[1:], question[end:]])
        # The stop words before a name, such as "in the", go with it.
        before = question[: words[first - 1].end] if (first := min(dropped)) else ""
        subject = f"{before}{rest.lstrip(',')}"
        return " ".join(f"{pieces[0]}{stand_in}{rest}".split()), " ".join(subject.split())

    def _whole_name(self, question: str, words: Sequence[Word], fit: _Fit, typed: set[int]) -> set[int]:
        """Add the words that chose nothing, yet belong to the name: a title, a common word, "plc"."""
        identity, name = self._identity(fit.record.first), set(fit.words)
        for run in _runs(typed | name):
            if inside := name.intersection(run):
                # In "the Term of the Supply Agreement of Acme", the name begins with the title.
                heads = inside | {at for at in run if words[at].term in self._kinds}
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
        self, words: Sequence[Word], chosen: Sequence[_Fit], typed: set[int], hidden: Collection[str]
    ) -> Iterator[Sequence[int]]:
        named = {at for fit in chosen for at in fit.words}
        runs = _runs(typed - named, words)
        is_vague = all(fit.is_vague for fit in chosen)
        if is_vague:
            yield from (
                run for run in runs if not self._is_anywhere(tuple(words[at].term for at in run), hidden)
            )
        if chosen and not chosen[0].record.is_entry:
            # One party may be known and the other not. Elsewhere, a name is what is asked about.
            identity = self._identity(chosen[0].record.first)
            beside = [run for run in runs if any(_gap(words, run, at) <= 1 for at in named)]
            lacking = [
                (
                    sum(self._weight(words[at].term) for at in run if not identity.has_near(words[at].term)),
                    run,
                )
                for run in beside
            ]
            if sum(weight for weight, _ in lacking) > _LACKING_SHARE * chosen[0].score:
                yield max(lacking)[1]
        # In lower case, a word passes for a name only where documents are of a kind, and told apart by names.
        if self._kinds and is_vague:
            for at, word in enumerate(words):
                if len(word.text) > 2 and word.text.isalpha() and not self._is_anywhere((word.term,), hidden):
                    is_kind = at + 1 < len(words) and words[at + 1].term in self._kinds
                    # "The birch lease" has an article, which is a stop word. "Renew lease" has none.
                    follows_stop_word = word.place - (words[at - 1].place if at else -1) > 1
                    qualifies = is_kind and follows_stop_word and words[at + 1].place == word.place + 1
                    is_inflected = len(word.text) - len(word.term) > 1
                    is_odd = not (is_inflected or self._is_ordinary(word.text.lower()))
                    if qualifies or (is_odd and sum(self._kinds.values()) >= _MOSTLY):
                        yield [at]

    @cached_property
    def _kinds(self) -> dict[str, float]:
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
        named = {word.term for word in self._words(spaced_name(PurePosixPath(record.name).stem))}
        begun = {
            t for p in self._index.store.passages(record.positions[:2]) for t in self._index.terms(p.text)
        }
        titled = {word.term for word in self._words(record.title)}
        return set(filter(str.isalpha, titled | (named & begun if record.title else named)))

    def _is_anywhere(self, terms: Terms, hidden: Collection[str]) -> bool:
        """Say whether a document has these words in a row, allowing for a slip in a long one."""
        unknown = [term for term in terms if not self._holders((term,), "name", "text")]
        if unknown:
            return all(len(term) > 5 and self._keywords.has_near(term) for term in unknown)
        count, firsts = self._keywords.documents_with(terms, ("name", "text"), _CANDIDATES)
        identities = (self._identity(first) for first in firsts if self._records[first].id not in hidden)
        return count > _CANDIDATES or any(identity.has_phrase(terms) for identity in identities)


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
    return chosen[:_MOST_NAMED]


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
