"""Questions whose documents form a chain: the evidence in each names the next, and the last answers."""

from dataclasses import dataclass, replace
from itertools import pairwise

from outrider.corpus import Document, Index
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator, fold
from outrider.envs.search.results import document_of
from outrider.envs.search.rivals import trimmed
from outrider.envs.search.wording import as_query, name_phrases


@dataclass(frozen=True)
class Hop:
    """The question with one document's labels. Its answer is the next one's name, except in the last hop."""

    question: Question
    leads_on: bool


def hops_of(index: Index, locator: EvidenceLocator, question: Question) -> list[Hop]:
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
            if fold(name) not in fold(question.question) and shows(index, as_query(name), following.id)
        )
        if (lead := next(leads, None)) is None:
            return []
        link = replace(question, kind="text", answer=lead[1], documents=(names[document],), evidence=lead[:1])
        hops.append(Hop(link, leads_on=True))
    quotes = _quotes_in(index, evidence[-1].document, question)
    return [*hops, Hop(replace(question, documents=question.documents[-1:], evidence=quotes), leads_on=False)]


def shows(index: Index, query: str, document: str) -> bool:
    hits = trimmed(index, index.keyword_search(query), query, None)
    return any(document_of(hit.id) == document for hit in hits)


def _quotes_in(index: Index, document: Document, question: Question) -> tuple[str, ...]:
    text = fold(index.read(document.id))
    return tuple(quote for quote in question.evidence if fold(quote) in text)
