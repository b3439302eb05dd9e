"""A scripted search with the plain tools, for SFT. It is made to be easy to imitate.

It finds the document by the question's names, searches within it, and cites. Labels only choose among
things that a tool has shown: it types no id that it has not seen, and no answer that it has not read.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import pairwise

from outrider import Script, ToolCall
from outrider.corpus import Document, Index
from outrider.corpus.answering.names import Names
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator, fold
from outrider.envs.search.answers import ABSTENTION, ANSWER_PREFIX, write_answer
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.results import document_of, parse_lines, trimmed
from outrider.envs.search.wording import as_query, name_phrases, ordinary_words

Shown = dict[str, str]
"""The text that a tool showed for each passage id, the best first."""


@dataclass(frozen=True)
class Hop:
    """One document of a chain, in which the evidence in each names the next, and the last answers.

    `question` has that document's labels. Its answer is the next one's name, except in the last hop.
    """

    question: Question
    leads_on: bool


class ScriptedSearcher:
    """Shared by all episodes."""

    def __init__(self, index: Index, locator: EvidenceLocator) -> None:
        self._index = index
        self._locator = locator
        self._hops = cache(partial(_hops_of, index, locator))

    @cached_property
    def _names(self) -> Names:
        return Names(self._index)

    def solve(self, question: Question) -> Script:
        """Yield calls and then the answer, or stop early if the recipe does not reach the evidence."""
        shown = yield from _call("keyword_search", query=self.opening_query(question))
        evidence = self._locator.locate(question)
        if evidence and question.kind != "absent":
            # Generated questions name all their documents.
            hops = [] if question.generated else self._hops(question)
            yield from self._follow(hops, shown) if hops else self._cite_evidence(question, evidence, shown)
            return
        # With nothing to cite, it takes the same steps, since the model cannot tell such a question apart.
        if documents := list(map(document_of, shown)):
            named = [e.document.id for e in evidence if e.document.id in documents]
            inside = yield from _call(
                "keyword_search", query=self.inner_query(question), within=[*named, *documents][0]
            )
            shown = _best_first(inside, shown)
        if question.kind == "absent":
            yield write_answer(ABSTENTION, [])
        elif found := (yield from self._extract(question, shown)):
            yield write_answer(found[0], [found[1]])

    def opening_query(self, question: Question) -> str:
        """Return the search for the document. It uses no label."""
        return as_query(*self._names.find(question.question).names or [question.question])

    def inner_query(self, question: Question) -> str:
        """Return the search within the document: the question's other words. It uses no label."""
        naming = self._names.find(question.question)
        rest = reduce(lambda text, name: text.replace(name, ""), naming.names, question.question)
        return as_query(*ordinary_words(rest.lower()) or [question.question])

    def _follow(self, hops: Sequence[Hop], shown: Shown) -> Script:
        """Find in each document the name of the next, and search for it as that document spells it."""
        citations = []
        words = self.inner_query(hops[0].question).split()
        links = set(self._index.terms(" ".join(hop.question.evidence[0] for hop in hops[:-1])))
        for hop in hops:
            [wanted] = self._locator.locate(hop.question)
            # Some of the question's words describe the way, and the others what is at its end.
            sought = [word for word in words if links.issuperset(self._index.terms(word)) == hop.leads_on]
            if wanted.document.id not in map(document_of, shown):
                return
            holding = yield from self._search_within(as_query(*sought or words), wanted, shown)
            if not (found := (yield from self._extract(hop.question, holding))):
                return
            citations.append(found[1])
            if hop.leads_on:
                shown = yield from _call("keyword_search", query=as_query(found[0]))
            else:
                yield write_answer(found[0], citations[::-1])

    def _cite_evidence(self, question: Question, evidence: Sequence[Evidence], shown: Shown) -> Script:
        answer = None
        citations = []
        # Take the documents in the order in which the search showed them.
        order = [*map(document_of, shown), *(e.document.id for e in evidence)]
        for wanted in sorted(evidence, key=lambda e: order.index(e.document.id)):
            if wanted.document.id not in map(document_of, shown):
                shown |= yield from self._find_document(question, wanted.document.id)
            if wanted.document.id not in map(document_of, shown):
                return
            holding = yield from self._search_within(self.inner_query(question), wanted, shown)
            if not holding:
                return
            found = None if answer is not None else (yield from self._extract(question, holding))
            answer, id = found or (answer, next(iter(holding)))
            citations.append(id)
        if answer is not None:
            yield write_answer(answer, citations)

    def _find_document(self, question: Question, document: str) -> Generator[ToolCall, str, Shown]:
        """Try again with the whole question, or with one of its names: whichever will show the document."""
        names = [name for phrase in name_phrases(question.question) for name in phrase.split(" and ")]
        for query in map(as_query, [question.question, *names]):
            if _shows(self._index, query, document):
                return (yield from _call("keyword_search", query=query))
        if self._index.has_vectors:
            return (yield from _call("semantic_search", query=as_query(question.question)))
        return {}

    def _search_within(
        self, sought: str, wanted: Evidence, earlier: Shown
    ) -> Generator[ToolCall, str, Shown]:
        """Return the shown passages that hold evidence."""
        inside = yield from _call("keyword_search", query=sought, within=wanted.document.id)
        shown = _best_first(inside, earlier)
        if wanted.passages.isdisjoint(shown) and self._index.has_vectors:
            shown = yield from _call("semantic_search", query=sought, within=wanted.document.id)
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


def with_reference(script: Script, question: Question) -> Script:
    """Have a demonstration that would only cite its passage also state the reference."""
    action = next(script, None)
    while action is not None and not isinstance(action, str):
        try:
            action = script.send((yield action))
        except StopIteration:
            return
    if action is not None:
        yield f"{ANSWER_PREFIX} {question.answer}{action.removeprefix(ANSWER_PREFIX)}"


def _call(name: str, **arguments: str) -> Generator[ToolCall, str, Shown]:
    return parse_lines((yield ToolCall(name=name, arguments=arguments)))


def _best_first(latest: Shown, earlier: Shown) -> Shown:
    return latest | {id: text for id, text in earlier.items() if id not in latest}


def _hops_of(index: Index, locator: EvidenceLocator, question: Question) -> list[Hop]:
    """Return a hop for each document, in the order of the labels, or none if they are not a chain."""
    if len(question.documents) < 2 or len(evidence := locator.locate(question)) < len(question.documents):
        return []
    names = dict(zip((each.document for each in evidence), question.documents, strict=True))
    hops = []
    for document, following in pairwise(names):
        leads = (
            (quote, name)
            for quote in _quotes_in(index, document, question)
            for name in name_phrases(" ".join(quote.split()))
            if fold(name) not in fold(question.question) and _shows(index, as_query(name), following.id)
        )
        if (lead := next(leads, None)) is None:
            return []
        link = replace(question, kind="text", answer=lead[1], documents=(names[document],), evidence=lead[:1])
        hops.append(Hop(link, leads_on=True))
    quotes = _quotes_in(index, evidence[-1].document, question)
    return [*hops, Hop(replace(question, documents=question.documents[-1:], evidence=quotes), leads_on=False)]


def _shows(index: Index, query: str, document: str) -> bool:
    hits = trimmed(index, index.keyword_search(query), query, None)
    return any(document_of(hit.id) == document for hit in hits)


def _quotes_in(index: Index, document: Document, question: Question) -> tuple[str, ...]:
    text = fold(index.read(document.id))
    return tuple(quote for quote in question.evidence if fold(quote) in text)
