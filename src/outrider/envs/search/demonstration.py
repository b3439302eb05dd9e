"""A scripted search for the warm start, made to be easy to imitate.

It finds the document by the question's names, searches within it, and cites. Labels only choose among
things that a tool has shown: it types no id that it has not seen, and no answer that it has not read.
"""

import re
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

from outrider import Script, ToolCall
from outrider.corpus import Index
from outrider.corpus.evidence import Evidence, EvidenceLocator
from outrider.corpus.questions import Question
from outrider.corpus.questions_values import FINDERS
from outrider.envs.search.answers import ABSTENTION, ANSWER_PREFIX
from outrider.envs.search.cues import Cues
from outrider.envs.search.grading import is_right
from outrider.envs.search.results import document_of, parse_lines
from outrider.envs.search.wording import as_query, name_phrases, ordinary_words

Shown = dict[str, str]
"""The text that a tool showed for each passage id, the best first."""


class Demonstrator:
    """Shared by all episodes. It studies the training questions when it is first asked."""

    def __init__(
        self, index: Index, locator: EvidenceLocator, training: Callable[[], Sequence[Question]]
    ) -> None:
        self._index = index
        self._locator = locator
        self._training = training
        self._cues: Cues | None = None
        self._lock = threading.Lock()

    def solve(self, question: Question) -> Script:
        """Yield calls and then the answer, or stop early if the recipe does not reach the evidence."""
        names = name_phrases(question.question)
        sought = self._sought(question)
        opening = as_query(*(names or ordinary_words(question.question))) or question.question
        shown = yield from _call("keyword_search", query=opening)
        first = next(iter(shown), None)
        evidence = self._locator.locate(question)

        if question.kind == "absent" or not evidence:
            if first:
                known = {document_of(id) for id in shown}.intersection(e.document.id for e in evidence)
                within = min(known, default=document_of(first))
                shown = (yield from _call("keyword_search", query=sought, within=within)) | shown
            if question.kind == "absent":
                yield f"{ANSWER_PREFIX} {ABSTENTION}"
            elif found := (yield from self._extract(question, shown)):
                yield _answer(found[0], [found[1]])
            return

        answer = None
        citations = []
        # Take the documents in the order in which the search showed them.
        order = [*map(document_of, shown), *(e.document.id for e in evidence)]
        for wanted in sorted(evidence, key=lambda e: order.index(e.document.id)):
            for call in self._other_openings(question, names, several=len(evidence) > 1):
                if wanted.document.id in map(document_of, shown):
                    break
                shown |= parse_lines((yield call))
            if wanted.document.id not in map(document_of, shown):
                return
            holding = yield from self._search_within(question, sought, wanted, shown)
            if not holding:
                return
            found = None if answer is not None else (yield from self._extract(question, holding))
            answer, id = found or (answer, next(iter(holding)))
            citations.append(id)
        if answer is not None:
            yield _answer(answer, citations)

    def _sought(self, question: Question) -> str:
        with self._lock:
            self._cues = self._cues or Cues(self._index, self._locator, self._training())
            return as_query(*self._cues.query(question.question)) or as_query(question.question)

    def _other_openings(self, question: Question, names: list[str], *, several: bool) -> Iterator[ToolCall]:
        if several and len(names) > 1:
            yield ToolCall(name="keyword_search", arguments={"query": as_query(names[-1])})
        elif names:
            query = as_query(*names, *ordinary_words(question.question))
            yield ToolCall(name="keyword_search", arguments={"query": query})
        if self._index.has_vectors:
            yield ToolCall(name="semantic_search", arguments={"query": as_query(question.question)})

    def _search_within(
        self, question: Question, sought: str, wanted: Evidence, earlier: Shown
    ) -> Generator[ToolCall, str, Shown]:
        """Return the shown passages that hold evidence."""
        shown = yield from _call("keyword_search", query=sought, within=wanted.document.id)
        shown |= {id: text for id, text in earlier.items() if id not in shown}
        if wanted.passages.isdisjoint(shown) and self._index.has_vectors:
            query = as_query(*ordinary_words(question.question)) or sought
            shown = yield from _call("semantic_search", query=query, within=wanted.document.id)
        return {id: text for id, text in shown.items() if id in wanted.passages}

    def _extract(self, question: Question, shown: Shown) -> Generator[ToolCall, str, tuple[str, str] | None]:
        """Return the answer and the passage that shows it, reading one in full if no snippet does."""
        for id, snippet in shown.items():
            if (answer := copy_answer(question, snippet)) is not None:
                return answer, id
        for id in shown:
            if (answer := copy_answer(question, self._index.read(id))) is not None:
                yield from _call("read", id=id)
                return answer, id
        return None


def copy_answer(question: Question, text: str) -> str | None:
    """Return the answer as the text spells it, or None if the text does not state it."""
    if question.kind in ("passage", "judged"):
        return ""
    if question.kind == "yesno":
        return "Yes" if is_right(question, "yes") else "No"
    if question.kind == "text":
        words = r"\W{1,3}".join(map(re.escape, question.answer.split()))
        spellings = re.findall(rf"(?<!\w){words}(?!\w)", text, re.IGNORECASE)
    else:
        spellings = [text[found.start : found.end] for found in FINDERS[question.kind](text)]
    return next((spelling for spelling in spellings if is_right(question, spelling)), None)


def _call(name: str, **arguments: str) -> Generator[ToolCall, str, Shown]:
    return parse_lines((yield ToolCall(name=name, arguments=arguments)))


def _answer(text: str, citations: Sequence[str]) -> str:
    return " ".join(filter(None, [ANSWER_PREFIX, text, *(f"[{id}]" for id in citations)]))
