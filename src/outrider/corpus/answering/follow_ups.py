"""A question that follows others, made whole from what they named and asked.

A follow-up leaves out either its document ("And when was it signed?") or its question ("What about the Birch
lease?"). Which one, if either, is judged by how near its words come to the documents' own.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from outrider.corpus.answering.conditions import values_in, wants_a_list
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.names import Names, Naming
from outrider.corpus.retrieval.index import Index
from outrider.corpus.store import Record, UnknownIdError, cosines, with_headings

_WORD = re.compile(r"\w+")
_CITED = re.compile(r"^[ *-]{0,4}\[(d\d{1,9})(?::\d{1,9}){1,9}\]", re.MULTILINE)
_PRONOUN = re.compile(
    r"\b(?:it|its|they|them|their|he|him|his|she|her|this|these|those|that)\b", re.IGNORECASE
)
_WHICH = re.compile(r"\b(?:which|what) (\w+)", re.IGNORECASE)
_ASKS_ITSELF = re.compile(r"\b(?:who|whom|whose|when|where|why|how (?:much|many|long))\b", re.IGNORECASE)
_POINTS = re.compile(r"\b(?:about|and|also|too|same|now|next|for|instead|meant?)\b", re.IGNORECASE)
_POINTING = ("what about", "and this one?", "the same again for that one", "now the other one, please")
"""Texts that ask nothing themselves. Their mean embedding stands for all such, in any language."""
_POINTING_LEAD = 0.05
_RIVALS = 8
"""What so many documents come near to is a question that any of them might be asked."""
_KEYWORD_HITS = 12
_OFF_SUBJECT, _BETTER_ELSEWHERE = 0.4, 0.08
"""In cosine: the least nearness that keeps to a document, and the lead by which another takes over."""
_OWN_ALLOWANCE, _PRONOUN_ALLOWANCE = 0.1, 0.08
_MOST_BEFORE_PRONOUN, _MOST_TERMS = 3, 200

Span = tuple[int, int]


@dataclass(frozen=True)
class WholeQuestion:
    """`within` is the id of the document that it is about, where its words alone might not find that."""

    text: str
    within: str | None = None
    is_list: bool = False


@dataclass(frozen=True)
class _Topic:
    """What a conversation is about: its last question, where in that the names are, and their document."""

    question: str
    spans: Sequence[Span] = ()
    documents: Sequence[Record] = ()
    within: str | None = None
    is_list: bool = False
    """The spans are then the values that the listed documents have."""

    @property
    def name(self) -> str:
        return " ".join(self.question[start:end] for start, end in self.spans)

    @property
    def is_name_alone(self) -> bool:
        return _WORD.findall(self.name) == _WORD.findall(self.question)

    def asked(self, question: str) -> "_Topic":
        """Put another question to the same documents."""
        within = self.documents[0].id if len(self.documents) == 1 else None
        if not self.spans:
            return _Topic(question, (), self.documents, within)
        return _Topic(f"{self.name}: {question}", [(0, len(self.name))], self.documents, within)

    def about(self, other: "_Topic") -> "_Topic":
        """Put the same question to the documents of another."""
        name = other.question[other.spans[0][0] : other.spans[-1][1]]
        if not self.spans:
            return replace(other, question=f"{name}: {self.question}", spans=[(0, len(name))])
        start, starts = self.spans[0][0], [start for start, _ in self.spans[1:]]
        rest = [self.question[end:stop] for (_, end), stop in zip(self.spans, [*starts, None], strict=True)]
        question = self.question[:start] + name + "".join(rest)
        return replace(other, question=question, spans=[(start, start + len(name))])


class _Nearness(NamedTuple):
    """A text's best cosine with certain documents, one that several documents reach, and the best."""

    own: float
    usual: float
    best: float


class FollowUps:
    """Threads may share one."""

    def __init__(self, index: Index, names: Names, kinds: Kinds) -> None:
        self._index, self._names, self._kinds = index, names, kinds

    def make_whole(self, question: str, earlier: Iterable[tuple[str, str]]) -> WholeQuestion:
        """`earlier` has each question and its reply, in which a cited id opens a line, in square brackets."""
        topic: _Topic | None = None
        for asked, reply in earlier:
            topic = self._after(topic, self._read(asked, topic), reply)
        if topic is None:
            return WholeQuestion(question, is_list=wants_a_list(question, self._kinds))
        found = self._read(question, topic)
        # Held to a document, an agent could not follow a name out of it.
        is_plain = found.within and [d.id for d in self._names.find(found.question).documents] == [
            found.within
        ]
        return WholeQuestion(found.question, None if is_plain else found.within, found.is_list)

    def _after(self, before: _Topic | None, topic: _Topic, reply: str) -> _Topic | None:
        """Hear a reply. It tells which document was meant, if the question did not."""
        cited = list(filter(None, map(self._record, dict.fromkeys(_CITED.findall(reply)))))
        if topic.is_list:
            return replace(topic, documents=cited if len(cited) == 1 else ())
        if topic.spans:
            return replace(topic, documents=[d for d in cited if d in topic.documents][:1] or topic.documents)
        # An aside, such as thanks, leaves the conversation where it was.
        return replace(topic, documents=cited[:1]) if cited else before or topic

    def _read(self, question: str, before: _Topic | None) -> _Topic:
        if wants_a_list(question, self._kinds):
            return _Topic(question, self._value_spans(question), is_list=True)
        if before and before.is_list:
            other = _Topic(question, self._value_spans(question), is_list=True)
            if len(before.spans) == 1 and other.spans and self._only_points(other, is_named=False):
                return before.about(other)
            before = _Topic(before.question, documents=before.documents)
        naming = self._names.find(question)
        own = _Topic(question, _name_spans(question, naming), () if naming.missing else naming.documents)
        if before is None:
            return own
        has_kind = naming.missing and any(map(self._kinds.has, _WORD.findall(question)))
        if own.spans and not self._is_no_name(naming):
            may_point = not naming.missing or has_kind or _POINTS.search(question) or own.is_name_alone
            if may_point and self._only_points(own):
                return before.about(own)
            if same := self._same_document(naming, before):
                return replace(own, documents=[same], within=same.id)
            if not naming.is_guess:
                return own
            # A word that no document has may be a name, but "boil" in "How do I boil an egg?" is none.
            if not has_kind and self._nearness(question, ()).best < _OFF_SUBJECT:
                own = _Topic(question)
        seeks_one = (sought := _WHICH.search(question)) and self._kinds.has(sought[1])
        if seeks_one or not (before.spans or before.documents):
            return own
        if not before.documents or self._kinds.include(before.documents[0]):
            return before.asked(question) if self._keeps_to(question, before.documents) else own
        if not (_pronoun(question, self._index) and self._keeps_to(question, before.documents)):
            return own
        return before.asked(question) if before.spans else self._with_subject(question, before) or own

    def _value_spans(self, question: str) -> list[Span]:
        return [(group[0][0].start, group[-1][-1].end) for group in values_in(question, self._kinds)]

    def _is_no_name(self, naming: Naming) -> bool:
        """A phrase that most documents use, such as "Governing Law", may happen to stand in one's title."""
        terms, corpus = tuple(self._index.terms(" ".join(naming.names))), self._kinds.corpus
        is_common = terms and corpus.holders(terms, "text") > max(corpus.few, len(self._firsts) / 2)
        return bool(is_common and not naming.missing and not any(map(self._kinds.has, terms)))

    def _same_document(self, naming: Naming, before: _Topic) -> Record | None:
        """One party, or a title that many share, goes on meaning the document that was being discussed."""
        terms, identity = self._index.terms(" ".join(naming.names)), self._kinds.corpus.identity
        same = [each for each in before.documents if not each.is_entry or each in naming.documents]
        same = [
            each
            for each in same
            if self._kinds.include(each) and identity(each.first).introduces(tuple(terms))
        ]
        return same[0] if len(same) == 1 and not naming.missing else None

    def _only_points(self, topic: _Topic, is_named: bool = True) -> bool:
        """Say whether a question, less its names, is more like "what about" than like any passage."""
        question, (start, _), (_, end) = topic.question, topic.spans[0], topic.spans[-1]
        # Between two parts of a name may be a word of it that has no capital, or else the question's verb.
        between = [word for a, b in pairwise(topic.spans) for word in _WORD.findall(question[a[1] : b[0]])]
        words = [
            *_WORD.findall(question[:start]),
            *between * (len(between) > 1),
            *_WORD.findall(question[end:]),
        ]
        if _ASKS_ITSELF.search(" ".join(words)) or (not is_named and any(map(self._kinds.has, words))):
            return False
        if not self._index.terms(rest := " ".join(word for word in words if not self._kinds.has(word))):
            return True
        lead = self._index.embed(rest) @ self._pointing - self._nearness(rest, topic.documents).usual
        return bool(lead > _POINTING_LEAD)

    def _keeps_to(self, question: str, documents: Sequence[Record]) -> bool:
        """It does, unless a rare word that they lack takes it off the subject, or to another document."""
        corpus = self._kinds.corpus
        rare = [
            t for t in self._index.terms(question)[:_MOST_TERMS] if corpus.holders((t,), "text") <= corpus.few
        ]
        if all(any(corpus.identity(each.first).passages_with(term) for each in documents) for term in rare):
            return True
        near = self._nearness(question, documents)
        here = max(near.own + _OWN_ALLOWANCE, near.usual * all(map(self._kinds.include, documents)))
        if pronoun := _pronoun(question, self._index):
            # "Does it allow pets?" is about this lease, even if only another one speaks of pets.
            is_firm = pronoun != "that" and documents and all(map(self._kinds.include, documents))
            here = max(here, near.best * bool(is_firm)) + _PRONOUN_ALLOWANCE
        return here >= _OFF_SUBJECT and near.best - here <= _BETTER_ELSEWHERE

    def _with_subject(self, question: str, before: _Topic) -> _Topic | None:
        """Where each document has a subject of its own, "it" is the rarest word of the last question."""
        index, page = self._index, self._kinds.corpus.identity(before.documents[0].first)
        words = [word for word in _WORD.findall(before.question) if index.terms(word)]
        words = [word for word in words if all(map(page.passages_with, index.terms(word)))]
        if not words:
            return None
        subject = min(reversed(words), key=lambda word: min(map(index.passage_frequency, index.terms(word))))
        return _Topic(f"{subject}: {question}")

    def _nearness(self, text: str, documents: Sequence[Record]) -> _Nearness:
        best = self._nearest_passages(text, documents)
        own = max((best.get(record.first, 0.0) for record in documents), default=0.0)
        ranked = sorted(best.values(), reverse=True) or [0.0]
        rivals = min(_RIVALS, max(2, len(self._firsts) // 4), len(ranked))
        return _Nearness(own, max(own, ranked[rivals - 1]), ranked[0])

    def _nearest_passages(self, text: str, documents: Sequence[Record]) -> dict[int, float]:
        """Give documents' best cosines, by first position. With no vectors, only keywords' hits count."""
        index, query = self._index, self._index.embed(text)
        if index.vectors is not None:
            near = cosines(index.vectors, query, range(index.passage_count))
            return dict(zip(self._firsts, np.maximum.reduceat(near, self._firsts).tolist(), strict=True))
        best: dict[int, float] = {}
        rarities = index.rarities(text, None)
        for scope in [None, *(record.id for record in documents)] if rarities else ():
            for at, _ in index.keywords.passages(rarities, scope, _KEYWORD_HITS // (1 + 3 * bool(scope))):
                first = index.store.record_at(at).first
                cosine = float(index.embed(with_headings(index.store.passage_at(at))) @ query)
                best[first] = max(cosine, best.get(first, 0.0))
        return best

    def _record(self, id: str) -> Record | None:
        try:
            return self._index.store.record_at(self._index.store.positions(id).start)
        except UnknownIdError:
            return None

    @cached_property
    def _firsts(self) -> list[int]:
        return sorted(record.first for record in self._index.store.records() if record.size)

    @cached_property
    def _pointing(self) -> NDArray[np.float32]:
        total: NDArray[np.float32] = np.sum([self._index.embed(text) for text in _POINTING], axis=0)
        return total / np.float32(np.linalg.norm(total))


def _pronoun(question: str, index: Index) -> str:
    """One that comes late may stand for something in its own question."""
    found = _PRONOUN.search(question)
    is_early = found and len(index.terms(question[: found.start()])) <= _MOST_BEFORE_PRONOUN
    return found[0].lower() if found and is_early else ""


def _name_spans(question: str, naming: Naming) -> list[Span]:
    """Find where a question has its names: the words that its query drops, or else the names themselves."""
    words = list(_WORD.finditer(question))
    changes = SequenceMatcher(None, [each[0] for each in words], _WORD.findall(naming.query), False)
    spans = [
        (words[start].start(), words[stop - 1].end())
        for change, start, stop, _, _ in changes.get_opcodes()
        if change in ("replace", "delete")
    ]
    names = [naming.missing] if spans else [naming.missing, *naming.names]
    spans += [(at, at + len(name)) for name in names if name and (at := question.find(name)) >= 0]
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + len(" and "):
            start, last = merged.pop()
            end = max(end, last)
        merged.append((start, end))
    return merged
