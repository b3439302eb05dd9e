"""Which questions `learn` trains on, and which it reports on: the user's, generated ones, or both."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.questions import Question, question_source, read_questions, read_splits
from outrider.envs.search.wording import naming_query
from outrider.search.questions.writing import TooFewDocumentsError

logger = logging.getLogger(__name__)

ENOUGH_TO_SPLIT = 80
"""With fewer in one file, neither the training part nor the test part is worth having."""
_MOST_EXAMPLES = 5
_WHOLE = "whole"

Splits = Mapping[str, Sequence[Question]]
Generator = Callable[[Sequence[Question], Sequence[Question]], Splits]
"""Writes splits, given the questions whose documents to leave alone, and examples to follow."""


@dataclass(frozen=True)
class Material:
    """`splits` is None where the user's questions are used as they are."""

    splits: Splits | None
    notes: tuple[str, ...] = ()


def read_given(path: Path | None, split: str) -> Splits:
    """Read a folder's splits, or one file whole."""
    if path is None:
        return {}
    if not (path := question_source(path)).is_dir():
        return {_WHOLE: read_questions(path)}
    if split not in (splits := read_splits(path)):
        raise OutriderError(f"{path} has no {split} questions to report on: add them, or change --split")
    return splits


def choose_material(
    given: Splits, split: str, generate: bool | None, steered: bool, generator: Generator
) -> Material:
    """`generate` None decides by how many questions there are. A `steered` generator takes examples."""
    if not given:
        note = "All the questions are generated. Real ones may be harder: measure with some of your own."
        return Material(generator((), ()), (note,))
    too_few = len(given[_WHOLE]) < ENOUGH_TO_SPLIT if _WHOLE in given else "train" not in given
    if not (too_few if generate is None else generate):
        return Material(None)
    # Nothing that is written depends on `split`, so one run can report on dev and then on test.
    own = {"test" if part == _WHOLE else part: list(given[part]) for part in given if part != "train"}
    examples = _examples(given.get("train"), own.get("dev") or own["test"]) if steered else []
    try:
        written = generator([question for part in own.values() for question in part], examples)
    except TooFewDocumentsError as error:
        if generate or steered or _WHOLE not in given:
            raise
        logger.warning("Your few questions will be split, since none can be generated: %s", error)
        return Material(None)
    scored = {part: [question for question in own[part] if question not in examples] for part in own}
    # The generated test split has no other use here.
    splits = {"train": [*written["train"], *written["test"]], "dev": written["dev"], **scored}
    if split not in scored:
        return Material(splits, ("These questions are generated. Yours are kept for --split test.",))
    return Material(splits, _notes(scored[split], steering=len(own[split]) - len(scored[split])))


def _notes(scored: Sequence[Question], steering: int) -> tuple[str, ...]:
    notes = [
        f"It was trained on generated questions about other documents, and scored on {len(scored)} of yours."
    ]
    if steering:
        notes.append(f"{steering} more of yours steered the generation, and are left out of the score.")
    if unplaced := sum(not question.documents and question.kind != "absent" for question in scored):
        notes.append(f"For the {unplaced} that name no document, what to keep out of training was a guess.")
    return tuple(notes)


def documents_of(index: Index, questions: Sequence[Question]) -> set[str]:
    """Name the documents that questions are about. Where a row names none, take what a search finds first."""
    names = {name for question in questions for name in question.documents}
    for question in questions:
        if not question.documents:
            for query in naming_query(question.question), f"{question.question} {question.answer}":
                names.update(hit.document for hit in index.keyword_search(query, k=1))
    return names


def _examples(train: Sequence[Question] | None, held_out: Sequence[Question]) -> list[Question]:
    """Take them from the training split if there is one. Otherwise each costs a held-out question."""
    count = _MOST_EXAMPLES if train else min(_MOST_EXAMPLES, len(held_out) // 8)
    return sorted(train or held_out, key=lambda question: digest(question.id))[:count]
