"""Which questions `learn` trains on, and which it reports on: the user's, generated ones, or both."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.questions import Question, question_source, read_questions, read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.envs.search.question_set import QuestionSet
from outrider.envs.search.wording import naming_query
from outrider.search.examples import SPAN_KINDS
from outrider.search.questions.writing import TooFewDocumentsError

logger = logging.getLogger(__name__)

ENOUGH_TO_SPLIT = 80
"""With fewer in one file, neither the training part nor the test part is worth having."""
_MOST_EXAMPLES = 5
_WHOLE = "whole"

Splits = Mapping[str, Sequence[Question]]
Generate = Callable[[Sequence[Question], Sequence[Question]], Splits]
"""Writes splits, given the questions whose documents to leave alone, and examples to follow."""

_ENOUGH = 5
_WORTH_SAYING = 0.05
_SORTS: dict[str, Callable[[Question], bool]] = {
    "have no answer in the documents": lambda question: question.kind == "absent",
    "need several documents": lambda question: len(question.documents) > 1,
    "ask for yes or no": lambda question: question.kind == "yesno",
    "ask for a short answer": lambda question: question.kind in SPAN_KINDS,
    "ask for a passage or an explanation": lambda question: question.kind in ("passage", "judged"),
}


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


def first_material(
    index: Path,
    questions: str | Path | None,
    given: Splits,
    split: str,
    generate: bool | None,
    steered: bool,
    generator: Generate,
) -> Material:
    """Check the user's questions against the index before any are generated, and settle the splits."""
    with Index(index) as corpus:
        own = QuestionSet(Path(questions), corpus, EvidenceLocator(corpus)) if questions else None
        material = choose_material(given, split, generate, steered, generator)
        return Material(own.for_training()) if own and material.splits is None else material


def choose_material(
    given: Splits, split: str, generate: bool | None, steered: bool, generator: Generate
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


def documents_of(index: Index, questions: Sequence[Question]) -> set[str]:
    """Name the documents that questions are about. Where a row names none, take what a search finds first."""
    names = {name for question in questions for name in question.documents}
    for question in questions:
        if not question.documents:
            for query in naming_query(question.question), f"{question.question} {question.answer}":
                names.update(hit.document for hit in index.keyword_search(query, k=1))
    return names


def find_gaps(train: Sequence[Question], held_out: Sequence[Question]) -> list[str]:
    gaps, least = [], max(1, _WORTH_SAYING * len(held_out))
    for what, is_such in _SORTS.items():
        asked, taught = sum(map(is_such, held_out)), sum(map(is_such, train))
        if asked >= least and taught < _ENOUGH:
            gaps.append(
                f"Questions that {what}: {asked} held out, and {taught or 'none'} to train on. Add some."
            )
    topics = {question.topic for question in train}
    new = [question.topic for question in held_out if question.topic and question.topic not in topics]
    if all(question.generated for question in train):
        if not all(question.generated for question in held_out):
            gaps.append(
                "The training questions are generated, and may teach little about how yours are worded."
            )
    elif len(new) >= least and topics != {None}:
        gaps.append(
            f"{len(new)} held-out questions have a topic that training lacks, such as {new[0]!r}: add some."
        )
    return gaps


def _notes(scored: Sequence[Question], steering: int) -> tuple[str, ...]:
    notes = [
        f"It was trained on generated questions about other documents, and scored on {len(scored)} of yours."
    ]
    if steering:
        notes.append(f"{steering} more of yours steered the generation, and are left out of the score.")
    if unplaced := sum(not question.documents and question.kind != "absent" for question in scored):
        notes.append(f"For the {unplaced} that name no document, what to keep out of training was a guess.")
    return tuple(notes)


def _examples(train: Sequence[Question] | None, held_out: Sequence[Question]) -> list[Question]:
    """Take them from the training split if there is one. Otherwise each costs a held-out question."""
    count = _MOST_EXAMPLES if train else min(_MOST_EXAMPLES, len(held_out) // 8)
    return sorted(train or held_out, key=lambda question: digest(question.id))[:count]
