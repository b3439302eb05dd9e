"""Adding colleagues' feedback to the questions that `learn` trains on, and to none that it scores."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.questions import Question, read_questions
from outrider.corpus.questions.evidence import EvidenceLocator, fold
from outrider.envs.search.results import document_of
from outrider.search.learn.material import Material, documents_of

logger = logging.getLogger(__name__)
ID_PREFIX = "feedback-"


def read_feedback(paths: Sequence[Path]) -> list[Question]:
    """Of rows with one question, the last counts."""
    named = {_id(row): row for path in paths for row in read_questions(path)}
    return [replace(row, id=id) for id, row in named.items()]


def with_feedback(
    material: Material, feedback: Sequence[Question], index: Path, saved: Path | None
) -> Material:
    """Add to the train split, in place of any row with the same question.

    A served file goes on growing, so a run that has begun keeps to the rows in its `saved` train split.
    """
    splits = dict(material.splits or {})
    held_out = [question for part in splits if part != "train" for question in splits[part]]
    with Index(index) as corpus:
        added = _usable(feedback, held_out, corpus)
        if saved and saved.exists() and (begun := [q for q in read_questions(saved) if is_feedback(q.id)]):
            if news := sum(question not in begun for question in added):
                logger.warning("Feedback since this run began is left out (%d): choose another --out.", news)
            added = _usable(begun, held_out, corpus)
    rows = {question.id: question for question in (*splits["train"], *added) if is_feedback(question.id)}
    others = [q for q in splits["train"] if q.id not in rows and _id(q) not in rows]
    splits["train"] = [*others, *(rows[id] for id in sorted(rows))]
    return Material(splits, (*material.notes, f"Training questions from feedback: {len(rows):,}."))


def is_feedback(id: str) -> bool:
    return id.startswith(ID_PREFIX)


def _id(question: Question) -> str:
    return ID_PREFIX + digest(fold(question.question))[:12]


def _usable(feedback: Sequence[Question], held_out: Sequence[Question], index: Index) -> list[Question]:
    locator = EvidenceLocator(index)

    def about(question: Question) -> set[str]:
        """Exact copies count too. Where a row names no document, a search guesses it."""
        if not question.documents and question.kind != "absent":
            names = documents_of(index, [question])
            return {document.id for name in names for document in index.find_documents(name)}
        return {document_of(id) for evidence in locator.locate(question) for id in evidence.passages}

    kept_out = {name for question in held_out for name in (_id(question), *about(question))}
    usable, stale = [], []
    for question in feedback:
        try:
            if kept_out.isdisjoint({question.id, *about(question)}):
                usable.append(question)
        except OutriderError as error:
            stale.append(str(error))
    if stale:
        logger.warning("Feedback that no longer fits is left out (%d). The first is %s", len(stale), stale[0])
    if leaking := len(feedback) - len(usable) - len(stale):
        logger.warning("Feedback about the documents of dev and test is left out (%d).", leaking)
    return usable
