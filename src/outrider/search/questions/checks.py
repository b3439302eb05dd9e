"""What every generated question must pass, whoever wrote it."""

import re
from collections.abc import Iterable

from outrider.corpus import Document, Index
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import fold
from outrider.envs.search.results import document_of
from outrider.envs.search.wording import without_names

_COPIED_WORDS = 6
_UNCUT = 10_000
"""Choosing a snippet costs more than the search."""


def finds_document(index: Index, queries: Iterable[str], document: Document, k: int = 1) -> bool:
    """Say whether a subject is identified: one of the searches shows the document in its first `k` hits."""
    hits = (hit for query in queries for hit in index.keyword_search(query, k=k, snippet_chars=_UNCUT))
    return any(document_of(hit.id) == document.id for hit in hits)


def gives_itself_away(question: Question) -> bool:
    """Say whether the question holds its answer, or a run of its evidence other than names."""
    asked = _words(question.question)
    if question.kind != "yesno" and question.answer and f" {_words(question.answer)} " in f" {asked} ":
        return True
    quoted = {run for quote in question.evidence for run in _runs(quote)}
    return any(not quoted.isdisjoint(_runs(part)) for part in without_names(question.question))


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", fold(text)))


def _runs(text: str) -> Iterable[tuple[str, ...]]:
    words = _words(text).split()
    return zip(*(words[start:] for start in range(_COPIED_WORDS)), strict=False)
