"""Propose the evidence for rows that have only an answer, and the document for a bare quote."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.corpus import Document, Hit, Index
from outrider.corpus.questions import (
    SUFFIXES,
    Question,
    question_source,
    read_questions,
    read_rows,
    write_rows,
)
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.wording import naming_query, sought_words, without_names
from outrider.search.questions.reading import excerpt, sentences_of

_DOCUMENTS = 3
_PASSAGES = 30
_QUOTE_HITS = 20
_PROSE_SHARE = 0.5
"""A passage supports a prose answer if it has this share of the answer's words."""


class LocateReport(BaseModel):
    out: Path
    proposed: int
    unchanged: int
    """Rows that had evidence and its document, or that have no answer to look for."""
    not_found: list[str]
    """The file and row of each question whose answer or quote was not found."""
    reasons: dict[str, str] = {}
    """For each of those, its question and what is lacking."""


def locate_evidence(
    index: Path, questions: Path, out: Path, *, progress: Progress = no_progress
) -> LocateReport:
    """Copy a question file to `out`, a new file or a folder, with a `proposed` mark on each row filled in."""
    asked = read_questions(questions := question_source(questions), loose_quotes=True)
    out = out if out.suffix.lower() in SUFFIXES else out / questions.name
    if out.exists():
        raise OutriderError(f"{out} exists, and may hold your corrections: choose a new --out")
    rows, reasons, proposed = {}, {}, 0
    with Index(index) as corpus:
        locator = EvidenceLocator(corpus)
        locator.check([question for question in asked if question.documents])
        for done, question in enumerate(asked, start=1):
            needs_document = question.evidence and not question.documents
            needs_evidence = question.answer and not question.evidence and question.kind != "absent"
            found = propose_evidence(corpus, locator, question) if needs_evidence else None
            found = _propose_documents(corpus, locator, question) if needs_document else found
            rows[question.source] = (
                (found or question).row() | question.own_cells | ({"proposed": True} if found else {})
            )
            proposed += bool(found)
            if (needs_evidence or needs_document) and not found:
                reasons[question.source] = (
                    f"{' '.join(question.question.split())[:200]!r}: {_lacking(question)}"
                )
            progress("Locating evidence", done, len(asked))
    # A table keeps its dividers and unanswered rows. In JSON they would read as questions with no answer.
    is_table = ".json" not in out.suffix.lower() and ".json" not in questions.suffix.lower()
    write_rows(
        out, [rows.get(source, row) for source, row in read_rows(questions)] if is_table else [*rows.values()]
    )
    unchanged = len(rows) - proposed - len(reasons)
    return LocateReport(
        out=out, proposed=proposed, unchanged=unchanged, not_found=[*reasons], reasons=reasons
    )


def _lacking(question: Question) -> str:
    if question.evidence:
        return "no one document holds its quote"
    if question.kind == "yesno":
        return "a yes or a no needs a quote from you"
    return f"no passage was seen to state {question.answer[:80]!r}"


def propose_evidence(index: Index, locator: EvidenceLocator, question: Question) -> Question | None:
    """Quote the best passage that states the answer. No passage can be seen to state a yes or a no."""
    if question.kind in ("yesno", "passage"):
        return None
    for document in [found.document for found in locator.locate(question)] or _likely(index, question):
        if (quote := _quote(index, question, document)) and (label := index.label(document)):
            return replace(question, documents=question.documents or (label,), evidence=(quote,))
    return None


def _propose_documents(index: Index, locator: EvidenceLocator, question: Question) -> Question | None:
    labels = [_holder(index, locator, replace(question, evidence=(quote,))) for quote in question.evidence]
    return replace(question, documents=tuple(dict.fromkeys(labels))) if all(labels) else None


def _holder(index: Index, locator: EvidenceLocator, question: Question) -> str:
    """Name the document that holds the quote. Where several do, only the question's names can choose."""

    def holds(document: Document) -> bool:
        try:
            return bool(locator.locate(replace(question, documents=(index.label(document),))))
        except OutriderError:
            return False

    named = _likely(index, question) if len(without_names(question.question)) > 1 else []
    hits = index.keyword_search(question.evidence[0], k=_QUOTE_HITS)
    holders = [*filter(holds, named)] or [*filter(holds, _documents_of(index, hits))]
    is_sure = holders and all(other in index.copies(holders[0].id) for other in holders[1:])
    return index.label(holders[0]) if is_sure else ""


def _likely(index: Index, question: Question) -> Sequence[Document]:
    """If the question names a document, the same answer in another one is no evidence."""
    if len(without_names(question.question)) > 1:
        hits = index.keyword_search(naming_query(question.question), k=1)
    else:
        hits = index.keyword_search(f"{question.question} {question.answer}", k=_DOCUMENTS)
    return _documents_of(index, hits)


def _documents_of(index: Index, hits: Sequence[Hit]) -> list[Document]:
    return list(dict.fromkeys(index.store.record_of(hit.id).document() for hit in hits))


def _quote(index: Index, question: Question, document: Document) -> str:
    query = " ".join([*sought_words(question.question), question.answer])
    texts = {passage.id: passage.text for passage in index.passages(document.id)}
    ranked = [hit.id for hit in index.keyword_search(query, within=document.id, k=_PASSAGES)]
    wanted = set(index.terms(question.answer))
    # The document may spell the value otherwise, so that no search finds it.
    for text in map(texts.__getitem__, dict.fromkeys([*ranked, *texts])):
        if question.kind == "judged":
            if wanted and len(wanted & set(index.terms(text))) >= _PROSE_SHARE * len(wanted):
                return max(sentences_of(text), key=lambda sentence: len(wanted & set(index.terms(sentence))))
        elif spelling := copy_answer(question, text):
            start = text.index(spelling)
            return excerpt(text, start, start + len(spelling))
    return ""
