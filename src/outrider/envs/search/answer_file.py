"""A file of another system's answers, and which question each row answers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from outrider import OutriderError
from outrider.corpus.questions import Question, read_rows
from outrider.corpus.questions.columns import ANSWER_FIELDS, name_columns
from outrider.corpus.questions.evidence import fold
from outrider.corpus.questions.rows import cell_text, cell_texts


@dataclass(frozen=True)
class GivenAnswer:
    id: str
    question: str
    answer: str
    quotes: tuple[str, ...]
    documents: tuple[str, ...]
    source: str
    has_answer_field: bool


def read_answers(path: Path) -> list[GivenAnswer]:
    return [_parse(row, source) for source, row in read_rows(path, ANSWER_FIELDS)]


def match_answers(rows: Sequence[GivenAnswer], questions: Sequence[Question]) -> dict[str, GivenAnswer]:
    """Match by id or wording. Another system may number its rows itself, so wording overrules an id."""
    ids, worded = {question.id for question in questions}, defaultdict(list)
    for question in questions:
        worded[fold(question.question)].append(question.id)
    by_id, by_wording = defaultdict(list), defaultdict(list)
    for row in rows:
        alike = worded.get(fold(row.question), [])
        if row.id in (alike or ids):
            by_id[row.id].append(row)
        else:
            for id in alike:
                by_wording[id].append(row)
    matched = by_wording | by_id
    for first, *others in matched.values():
        if others:
            raise OutriderError(
                f"{others[0].source} answers the same question as {first.source}: keep one, or add ids"
            )
    needs_answer = any(question.id in matched and question.kind != "passage" for question in questions)
    if needs_answer and not any(row.has_answer_field for row in rows):
        raise OutriderError(f"{rows[0].source}: no row has an 'answer': give the column of answers that name")
    return {id: found[0] for id, found in matched.items()}


def _parse(row: Mapping[str, Any], source: str) -> GivenAnswer:
    cells = dict(zip(name_columns([*row], ANSWER_FIELDS), row.values(), strict=True))
    try:
        id, question, answer = (
            cell_text(cells.get(column), column) for column in ("id", "question", "answer")
        )
        documents = cell_texts(cells.get("document"), "document")
        # The same words may be quoted once for each of two documents, so repeats are kept.
        listed = cells["quote"] if isinstance(cells.get("quote"), list) else [cells.get("quote")]
        if "expected_output" in cells and isinstance(joined := cells.get("quote"), str):
            listed = re.split(r"(?<! )\|", joined)  # As DeepEval joins them.
        quotes = tuple(quote for cell in listed if (quote := cell_text(cell, "quote")))
    except ValueError as error:
        raise OutriderError(f"{source}: {error}") from None
    if not id and not question:
        raise OutriderError(f"{source}: it has no 'id' and no 'question': copy either from the question file")
    return GivenAnswer(id, question, answer, quotes, documents, source, "answer" in cells)
