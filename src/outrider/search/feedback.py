"""An answer that a person has confirmed or written, as a row of a question file."""

from typing import Any

from outrider.core.answer import Answer, QuestionError
from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.answering.names import Names
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.corpus.questions.rows import parse_row

_SOURCE = "this can't be saved"


def question_row(index: Index, right: Answer) -> dict[str, Any]:
    """Raise `QuestionError` for a row that `learn` would refuse."""
    cited = [] if right.abstained else right.citations
    row: dict[str, Any] = {
        "question": right.understood or right.question,
        "answer": "" if right.abstained else right.answer,
        "document": [citation.document for citation in cited],
        "evidence": [citation.quote for citation in cited],
        "kind": "absent" if right.abstained else "",
    }
    try:
        named = [index.shown_name(each.id) for each in Names(index).find(row["question"]).documents]
        scope = [index.shown_name(right.within)] if right.within else []
        # A question file has no scopes, so the question must say which document it means.
        if scope and not named:
            row["question"] += f" ({scope[0]})"
        if right.abstained:
            row["document"] = scope or named
        try:
            question = parse_row(row, _SOURCE)
        except OutriderError:
            # A date such as 03/04/2019 can still be matched word for word.
            question = parse_row(row | {"kind": "text"}, _SOURCE)
        EvidenceLocator(index).locate(question)
    except OutriderError as error:
        raise QuestionError(str(error)) from None
    return question.row()
