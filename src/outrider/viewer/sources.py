"""The passages behind a question and its answer, with the evidence marked."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, groupby

from outrider.core.errors import OutriderError
from outrider.corpus import Index, Passage, UnknownIdError
from outrider.corpus.language import LETTER
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator

_MOST_SHOWN = 4
_WORD = re.compile(rf"{LETTER}|(?:(?!{LETTER})\w)+")
# What the tools put round a passage's words: a name or a score in front, and leads or a proposal behind.
_AROUND_A_HIT = re.compile(r"^\(\d\) (?:[^:]{1,40}: )?|^\(.*?\) | See: .*| => .*")


@dataclass(frozen=True)
class Marked:
    """A passage in pieces, each with whether it is quoted evidence."""

    passage: Passage
    pieces: list[tuple[str, bool]]
    cited: bool
    evidence: bool


@dataclass(frozen=True)
class Excerpt:
    id: str
    document: str
    passages: list[Marked]

    @property
    def is_passage(self) -> bool:
        return any(marked.passage.id == self.id for marked in self.passages)


@dataclass(frozen=True)
class Grounds:
    """What an answer cites, and the evidence that it does not.

    `needed` has the passages that hold the evidence in each document. `unknown` ids name no passage, `stale`
    ones no longer name what they did, and there was no room for `more`.
    """

    question: Question | None
    needed: list[frozenset[str]]
    cited: list[Excerpt] = field(default_factory=list)
    missed: list[Excerpt] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    stale: Collection[str] = ()
    more: list[str] = field(default_factory=list)
    problem: str = ""

    @property
    def evidence(self) -> frozenset[str]:
        return frozenset[str]().union(*self.needed)


class Sources:
    """`has_changed` says that the index is not the one that the run searched."""

    def __init__(
        self, index: Index, questions: Sequence[Question] = (), problem: str = "", has_changed: bool = False
    ) -> None:
        self.index, self.locator, self.problem = index, EvidenceLocator(index), problem
        self.questions, self.has_changed = {question.id: question for question in questions}, has_changed

    @cached_property
    def file_names(self) -> list[str]:
        """Spell each document in a way that finds it alone."""
        return sorted(
            (self.index.label(each) or each.id for each in self.index.documents()), key=str.casefold
        )

    def grounds(
        self, question: Question | None, citations: Sequence[str] = (), stale: Collection[str] = ()
    ) -> Grounds:
        needed, problem = self._needed(question)
        citations = [id for id in citations if id not in stale]
        unknown = [id for id in citations if self._first(id) is None]
        known = [id for id in citations if id not in unknown]
        uncited = sorted(frozenset[str]().union(*needed).difference(citations), key=_reading_order)
        apart = {*uncited, *known}
        cited = [self.excerpt(id, question, citations, leave=apart) for id in known[:_MOST_SHOWN]]
        missed: list[Excerpt] = []
        more, shown = known[_MOST_SHOWN:], set[str]()
        for id in uncited:
            if id in shown:
                continue
            if len(missed) == _MOST_SHOWN:
                more.append(id)
            else:
                missed.append(self.excerpt(id, question, citations, leave=citations))
                shown.update(marked.passage.id for marked in missed[-1].passages)
        return Grounds(question, needed, cited, missed, unknown, stale, more, problem or self.problem)

    def outdated(self, shown: Mapping[str, str]) -> set[str]:
        """Take the words that each id was shown with, and return the ids whose passages lack them now."""
        return {id for id, words in shown.items() if not self._still_says(id, words)}

    def best_matches(self, question: Question) -> list[Excerpt]:
        """For a question with no evidence to show, search its document: the answer may be there after all."""
        if self._needed(question)[0]:
            return []
        named = [found for name in question.documents for found in self.index.find_documents(name)]
        query, scope = f"{question.question} {question.answer}", named[0].id if named else None
        return [self.excerpt(hit.id, None, (), 0) for hit in self.index.keyword_search(query, within=scope)]

    def excerpt(
        self,
        id: str,
        question: Question | None,
        citations: Sequence[str],
        around: int = 1,
        leave: Collection[str] = (),
    ) -> Excerpt:
        """Show the first passage under an id, among those of its neighbours that are not to be left out."""
        first = self.index.passages(id)[0]
        document = self.index.passages(first.document)
        at, evidence = document.index(first), frozenset[str]().union(*self._needed(question)[0])
        passages = document[max(0, at - around) : at + around + 1]
        pieces = mark([passage.text for passage in passages], question.evidence if question else ())
        marked = [
            Marked(passage, parts, passage.id in citations, passage.id in evidence)
            for passage, parts in zip(passages, pieces, strict=True)
            if passage == first or passage.id not in leave
        ]
        return Excerpt(id, self.index.shown_name(id), marked)

    def _first(self, id: str) -> Passage | None:
        try:
            return self.index.passages(id)[0]
        except UnknownIdError:
            return None

    def _still_says(self, id: str, shown: str) -> bool:
        if (passage := self._first(id)) is None:
            return False
        if shown == passage.text:
            return True
        text = _bare(passage.text)
        pieces = [_bare(piece) for piece in re.split(r"…|\.\.\.", _AROUND_A_HIT.sub("", shown))]
        return any(map(str.strip, pieces)) and all(piece in text for piece in pieces if piece.strip())

    def _needed(self, question: Question | None) -> tuple[list[frozenset[str]], str]:
        """List the passages that hold a question's quotes in each document, or say why there are none."""
        if question is None or not question.evidence or question.kind == "absent":
            return [], ""
        try:
            return [evidence.passages for evidence in self.locator.locate(question)], ""
        except OutriderError as error:
            return [], str(error).removeprefix(f"{question.source}: ")


def _reading_order(id: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", id)]


def _bare(text: str) -> str:
    return f" {' '.join(_WORD.findall(text))} "


def mark(texts: Sequence[str], quotes: Sequence[str]) -> Iterator[list[tuple[str, bool]]]:
    """Cut each text at the quotes, which may run from one to the next and differ in case and punctuation."""
    whole = "\n".join(texts)
    quoted = bytearray(len(whole))
    for words in filter(None, map(_WORD.findall, quotes)):
        for found in re.finditer(r"\W*".join(map(re.escape, words)), whole, re.IGNORECASE):
            quoted[found.start() : found.end()] = b"\1" * len(found[0])
    for text, start in zip(texts, accumulate((len(text) + 1 for text in texts), initial=0), strict=False):
        runs = [(len(list(run)), bool(flag)) for flag, run in groupby(quoted[start : start + len(text)])]
        ends = accumulate(length for length, _ in runs)
        yield [(text[end - length : end], flag) for end, (length, flag) in zip(ends, runs, strict=True)]
