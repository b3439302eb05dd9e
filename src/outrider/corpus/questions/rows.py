"""One row of a question file, checked and with its kind inferred, whatever the file's format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from outrider.core.errors import OutriderError, suggest
from outrider.corpus.questions.abstention import abstains, stands_for_no_answer
from outrider.corpus.questions.columns import QUESTION_FIELDS, is_other_answers, name_columns
from outrider.corpus.values import FINDERS, find_amounts, find_dates, parse_yes_no, without

KINDS = ("text", "date", "duration", "number", "yesno", "passage", "absent", "judged")
COLUMNS = tuple(QUESTION_FIELDS)
_EXAMPLES = {"date": "2024-03-31", "duration": "30 days", "number": "1,250.5", "yesno": "yes or no"}
EMPTY_IN_PANDAS = ("nan", "<NA>", "NaT")
_LONGEST_NAME = 8
"""An answer of more words is prose."""
_NO_ANSWER = re.compile(r"[-–—]+|n[/.]?a|no[_-]?answer|not[_-]found|should (?:refuse|abstain)", re.IGNORECASE)
INSTRUCTION = (
    r"(?:run|call|use|set|execute|type|enter|click|press|select|choose|open|go|edit|add|remove|delete|install"
    r"|restart|reload|enable|disable|turn|send|contact|ask|submit|check|create|change|pass|give|notify|pay) "
)
_CLAUSE = re.compile(
    rf"^(?i:{INSTRUCTION}|because )(?:\S+ )?[^A-Z\s]|\w "
    r"(?:is|are|was|were|must|shall|may|can|cannot|will|should|does) [^A-Z]"
)
_WANTS_EXPLAINING = re.compile(
    r"\bwhy\b|\bhow (?:do|does|did|can|could|should|would|to)\b|\bwhat (?:happens|should)\b", re.IGNORECASE
)
ASKS_DATE = re.compile(r"(?i)^\W*when\b|\b(?:what|which) (?:is the |was the )?(?:\w+ )?date\b")
ASKS_WHETHER = re.compile(
    r"(?:is|are|was|were|do|does|did|can|could|may|must|should|will|has|have) ", re.IGNORECASE
)
# Not "No. 5", "No-fault" or "No later than May".
_YES_OR_NO = re.compile(
    r"(?:yes|no|true|false)\.?$|(?:yes|no)(?:[,;:–—]| [-–—(]|\. (?-i:[A-Z][a-z])| (?:but|unless|except) )"
    r"|yes (?:with|if|only|subject) ",
    re.IGNORECASE,
)
_TIME = re.compile(
    r"(?:T|,? (?:at )?)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?:Z| ?[+-]\d\d:?\d\d| UTC| GMT)?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Question:
    """A question and its labels. `source` names the file and row, for messages."""

    id: str
    question: str
    kind: str
    answer: str = ""
    documents: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    topic: str | None = None
    source: str = field(default="", compare=False)
    generated: bool = False
    """Code or a model wrote it, and no person has checked it."""
    other_answers: tuple[str, ...] = ()
    """Each is as right as `answer`."""
    own_cells: dict[str, Any] = field(default_factory=dict, compare=False)
    """The row's cells in columns that are not read, which a copy for its author keeps."""

    def references(self) -> list["Question"]:
        """Return the question once for each right answer, with the kind that grades that one."""
        if not self.other_answers:
            return [self]
        wordy = "judged" if self.kind == "judged" else "text"
        kinds = (infer_kind(answer, has_document=False) for answer in self.other_answers)
        others = zip(
            self.other_answers, (kind if kind in _EXAMPLES else wordy for kind in kinds), strict=True
        )
        return [
            replace(self, answer=answer, kind=kind, other_answers=())
            for answer, kind in [(self.answer, self.kind), *others]
        ]

    def row(self) -> dict[str, Any]:
        """Return the row that reads back as this question."""
        document = self.documents[0] if len(self.documents) == 1 else list(self.documents)
        answer = [self.answer, *self.other_answers] if self.other_answers else self.answer
        cells = (self.id, self.question, self.kind, answer, document, list(self.evidence), self.topic)
        return {column: cell for column, cell in zip(COLUMNS, (*cells, self.generated), strict=True) if cell}


def parse_row(row: Mapping[str, Any], source: str, *, loose_quotes: bool = False) -> Question:
    """Check a row's cells. The id is left empty if the row has none. `loose_quotes` need no document."""
    try:
        return _parse(row, source, loose_quotes)
    except ValueError as error:
        raise OutriderError(f"{source}: {error}") from None


def infer_kind(answer: str, *, has_document: bool, question: str = "", has_quote: bool = False) -> str:
    """Choose the kind of a row that states none."""
    if not answer:
        return "passage" if has_document else "absent"
    if _NO_ANSWER.fullmatch(answer.strip(".()[]<>")) or stands_for_no_answer(answer, has_quote=has_quote):
        return "absent"
    words = answer.split()
    if len(words) <= _LONGEST_NAME and _YES_OR_NO.match(answer) and parse_yes_no(answer) is not None:
        return "yesno"
    # Leading zeros mark a code, such as a postcode, in which they matter.
    if not re.fullmatch(r"0\d+", answer):
        for kind, find in FINDERS.items():
            found = find(answer)
            if len({mention.value for mention in found}) == 1 and not without(answer, found).strip(" .()"):
                return kind
    is_sentence = len(words) > 4 and words[-1].islower() and answer.endswith((".", "!"))
    explains = len(words) > 2 and (_CLAUSE.search(answer) or _WANTS_EXPLAINING.search(question))
    return "judged" if is_sentence or explains or len(words) > _LONGEST_NAME else "text"


def _parse(row: Mapping[str, Any], source: str, loose_quotes: bool) -> Question:
    cells: dict[str, Any] = {}
    for column, cell in zip(name_columns([*row], QUESTION_FIELDS), row.values(), strict=True):
        if column in cells and column in COLUMNS:
            raise ValueError(f"{column!r} is given twice: keep one")
        cells[column] = cell
    question, kind = (cell_text(cells.get(column), column) for column in ("question", "kind"))
    documents, evidence = (cell_texts(cells.get(column), column) for column in ("document", "evidence"))
    answer, *others = _answers(cells) or [""]
    if not question:
        raise ValueError("it has no 'question'")
    if not kind and "answer" not in cells and not answer:
        # Without it, every row would silently become one that has no answer.
        names = [name.lower() for name in cells]
        for close in get_close_matches("answer", names, 1, 0.75) or [n for n in names if "answer" in n]:
            raise ValueError(f"it has {close!r} but no 'answer': rename that field")
    kind = re.sub(r"[ /_-]", "", kind.lower())
    if kind == "date" or (not kind and ASKS_DATE.search(question)):
        answer = _from_epoch(answer)
    if kind in ("", "date") and infer_kind(day := _TIME.sub("", answer), has_document=False) == "date":
        answer = day
    if not kind:
        answer = _as_verdict(answer, question)
        kind, *kinds = (
            infer_kind(
                each, has_document=bool(documents or evidence), question=question, has_quote=bool(evidence)
            )
            for each in (answer, *others)
        )
        if any((other == "absent") != (kind == "absent") for other in kinds):
            raise ValueError("one of its answers says that there is none: drop it, or set 'kind'")
        answer, others = ("", []) if kind == "absent" else (answer, others)
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}: {suggest(kind, KINDS)}")
    if evidence and not documents and not loose_quotes:
        raise ValueError(
            "it has 'evidence' but no 'document': name the file that the quote is from, "
            "or have `outrider questions --locate` find it"
        )
    if kind == "passage" and not documents and not evidence:
        raise ValueError("kind 'passage' needs a 'document'")
    _check_answer(answer, kind)
    id, topic = (cell_text(cells.get(column), column) for column in ("id", "topic"))
    generated = parse_yes_no(cell_text(cells.get("generated"), "generated") or "no")
    if generated is None:
        raise ValueError("'generated' must be true or false")
    own = {name: cell for name, cell in cells.items() if name not in COLUMNS and not is_other_answers(name)}
    parsed = Question(
        id, question, kind, answer, documents, evidence, topic or None, source, generated, tuple(others), own
    )
    for other in parsed.references()[1:]:
        _check_answer(other.answer, other.kind)
    return parsed


def _answers(cells: Mapping[str, Any]) -> list[str]:
    """Gather the right answers. SQuAD's layout lists them under "text", or as objects that each have one."""
    cell = cells.get("answer")
    listed = [
        each.get("text", each) if isinstance(each, dict) else each
        for each in (cell if isinstance(cell, list) else [cell])
    ]
    texts = [text for each in listed for text in cell_texts(each, "answer")]
    for column, cell in cells.items():
        if is_other_answers(column):
            texts += cell_texts(re.split(r"[\n;|]", cell) if isinstance(cell, str) else cell, column)
    return list(dict.fromkeys(" ".join(text.split()) for text in texts))


def _from_epoch(answer: str) -> str:
    """In JSON, pandas writes a date as milliseconds since 1970."""
    if not re.fullmatch(r"-?[1-9]\d{5,9}000", answer):
        return answer
    return str(date(1970, 1, 1) + timedelta(milliseconds=int(answer)))


def _as_verdict(answer: str, question: str) -> str:
    """To "Is flood damage covered?", "Not covered" is a no, and not the lack of an answer."""
    if not ASKS_WHETHER.match(question):
        return answer
    denied = re.fullmatch(r"not (\w{4})\w*\.?", answer.lower())
    if (
        denied
        and (denied[1] in ("allo", "perm") or re.search(rf"\b{denied[1]}", question.lower()))
        and not abstains(answer, cites=True)
    ):
        return f"No, {answer.lower()}"
    return {"y": "yes", "n": "no"}.get(answer.lower(), answer)


def _check_answer(answer: str, kind: str) -> None:
    if kind in ("passage", "absent"):
        return
    if not answer:
        raise ValueError(f"kind {kind!r} needs an 'answer'")
    readable = kind != "yesno" or parse_yes_no(answer) is not None
    if kind in FINDERS:
        found = FINDERS[kind](answer)
        readable = len({mention.value for mention in found}) == 1 and not find_amounts(without(answer, found))
    if not readable:
        raise ValueError(
            f"the answer {answer[:60]!r} is not one {kind}: "
            f"write it like {_EXAMPLES[kind]}, or use kind 'text'"
        )
    if kind == "date" and len(readings := find_dates(answer)[0].value) > 1:
        raise ValueError(f"the date {answer!r} is ambiguous: write {' or '.join(map(str, sorted(readings)))}")


def cell_text(cell: object, column: str) -> str:
    match cell:
        case None:
            return ""
        case bool():
            return "yes" if cell else "no"
        case str():
            # JSON can spell a lone surrogate, which no file or tokenizer takes.
            text = cell.encode(errors="replace").decode().strip()
            return "" if text in EMPTY_IN_PANDAS else text
        case float() if cell != cell:
            return ""  # NaN is how pandas writes an empty cell.
        case int() | float():
            return format(Decimal(str(cell)), "f").removesuffix(".0")
    raise ValueError(f"{column!r} must be text, not a {type(cell).__name__}")


def cell_texts(cell: object, column: str) -> tuple[str, ...]:
    texts = (cell_text(item, column) for item in (cell if isinstance(cell, list) else [cell]))
    return tuple(dict.fromkeys(filter(None, texts)))
