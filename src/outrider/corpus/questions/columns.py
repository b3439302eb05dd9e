"""Which field each of a file's columns is, however people head it."""

import re
from collections.abc import Mapping, Sequence

from outrider.core.errors import OutriderError

Fields = Mapping[str, str]
"""Each field's spellings, the surest first. Its own name comes first, unless it is listed."""

QUESTION_FIELDS: Fields = {
    "id": "question id",
    "question": "question text, query, user input, prompt, input",
    "kind": "answer kind",
    # Beside one of those before it, a bare "answer" is what some system said.
    "answer": "ground truth, ground truth answer, expected answer, expected response, expected output, "
    "expected result, correct answer, right answer, reference answer, reference output, gold answer, "
    "golden answer, ideal answer, true answer, gt answer, target answer, human answer, correct response, "
    "reference response, ideal response, expected, gold, gt, target, answer, answer text, "
    "reference, response",
    "document": "document name, file name, file, source document, source file, file path, document path, "
    "doc, doc name",
    "evidence": "quote, quotation, evidence text, supporting quote, supporting text, source text, excerpt",
    "topic": "",
    "generated": "",
}
# Here it is the other way round, since grading the reference would give full marks.
ANSWER_FIELDS: Fields = {
    **{field: QUESTION_FIELDS[field] for field in ("id", "question", "document")},
    "answer": "system answer, model answer, generated answer, predicted answer, actual answer, rag answer, "
    "llm answer, system response, model response, prediction, model output, actual output, response, "
    "output, reply, answer",
    "quote": "retrieved contexts, retrieval context, "
    + QUESTION_FIELDS["evidence"].replace("quote", "evidence", 1)
    + ", contexts",
}
UNREAD = " (not read)"
"""Ends the name of a column that another has displaced, so that a copy of the file reads the same."""

_OTHER_ANSWERS = re.compile(
    r"(?:(?:other|alt|alternative|alternate|accepted|acceptable)answer|(?:answer)?aliase?"
    r"|also(?:accept|accepted|right|correct))\d?|answer[2-9]"
)
_OF_A_RUN = re.compile(
    r"retriev(?:ed|al)context|faithfulnes|(?:answer|response)(?:relevancy|correctnes|similarity)"
    r"|context(?:ual)?(?:precision|recall|relevancy)"
)


def plain_name(header: object) -> str:
    """Drop letter case, spaces, a plural, and marks such as `*` or `_`."""
    return re.sub(r"[\W_]", "", str(header or "")).lower().removesuffix("s")


def is_other_answers(header: str) -> bool:
    return bool(_OTHER_ANSWERS.fullmatch(plain_name(header)))


def records_a_run(headers: Sequence[object]) -> bool:
    """Say whether these are the columns in which ragas or DeepEval keep what a system did."""
    plain = set(map(plain_name, headers))
    has_contexts = "contexts" in (str(header).lower() for header in headers)
    has_signs = has_contexts or any(map(_OF_A_RUN.fullmatch, plain)) or plain >= {"userinput", "response"}
    return has_signs and "kind" not in plain


def check_reference(headers: Sequence[object], where: object) -> None:
    """Refuse a sheet in which the only answers are a system's own."""
    named = zip(headers, name_columns(headers, QUESTION_FIELDS), strict=True)
    answers = {plain_name(header) for header, name in named if name == "answer"}
    if records_a_run(headers) and answers <= {"answer", "response"}:
        raise OutriderError(
            f"{where} has a system's own answers and no reference: head the right answers 'reference', "
            "or give this file to `eval search --answers`"
        )


def name_columns(headers: Sequence[object], fields: Fields) -> list[str]:
    """Put each field's name in place of its surest spelling, and leave the other headers as they are."""
    # DeepEval's "context" is the reference's, and the "contexts" of ragas are the system's.
    plain = ["" if header == "context" else plain_name(header) for header in headers]
    names = [str(header or "").strip() for header in headers]
    for field, listed in fields.items():
        spellings = [plain_name(each) for each in listed.split(",") if each]
        spellings = spellings if field in spellings else [field, *spellings]
        surer = spellings[: spellings.index(field) + 1]
        if field == "answer" and fields is QUESTION_FIELDS and records_a_run(headers):
            spellings.insert(spellings.index(field), "reference")
        surest = next((spelling for spelling in spellings if spelling in plain), None)
        for place, name in enumerate(plain):
            if name == surest or name in surer:
                names[place] = field if name == surest else names[place] + UNREAD
    return names
