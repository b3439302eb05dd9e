"""Question files: one file of JSON, CSV or Excel, or a folder with one for each split.

What a file holds that is not read is named, so that no label is guessed in silence.
"""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.corpus.questions.columns import (
    QUESTION_FIELDS,
    UNREAD,
    Fields,
    check_reference,
    is_other_answers,
    name_columns,
    plain_name,
    records_a_run,
)
from outrider.corpus.questions.rows import EMPTY_IN_PANDAS, Question, parse_row
from outrider.corpus.questions.split import SPLITS
from outrider.corpus.questions.tables import TABBED, Row, csv_bytes, csv_rows, table_of
from outrider.corpus.readers.content import UnreadableError, decode
from outrider.storage import write_atomically

Splits = Mapping[str, Sequence[Question]]
_CSV, _EXCEL = (".csv", *TABBED), (".xlsx",)
SUFFIXES = (".jsonl", ".json", *_CSV, *_EXCEL)
_SPLIT_SUFFIXES = [suffix for suffix in SUFFIXES if suffix not in (".txt", ".json")]
"""A folder's test.txt may be anything."""

_MEND_JSON = "write one object on each line"

logger = logging.getLogger(__name__)

_NEVER_AN_ANSWER = re.compile(
    "no|nr|row|note|comment|author|owner|statu|page|section|category|tag|difficulty|index|unnamed0"
)
_PLACEHOLDER = re.compile(r"\?+|tb[cd]|to ?do|#(?:n/a|ref!|value!|name\?|div/0!)", re.IGNORECASE)
_POINTER = re.compile(
    r"(?:see )?(?:§|(?:section|sec|clause|article|art|paragraph|para|page|pp?|chapter|ch|schedule|annex)\b)"
    r"|https?://|.{0,200}\.(?:pdf|docx?|html?|md|txt)\b|\d+(?:\.\d+)+(?:\(\w+\))*$",
    re.IGNORECASE,
)
_MOST_NAMED = 20


def question_source(path: Path) -> Path:
    """A folder with no splits stands for its `questions.jsonl`, as the review of one file leaves it."""
    has_splits = any((path / f"{split}{suffix}").exists() for split in SPLITS for suffix in _SPLIT_SUFFIXES)
    return file if (file := path / "questions.jsonl").is_file() and not has_splits else path


def read_questions(path: Path, *, loose_quotes: bool = False) -> list[Question]:
    """Read one file. The first problem raises `OutriderError`, naming its file and row."""
    return _Ids().assign(_parse_file(question_source(path), loose_quotes))


def read_wordings(path: Path) -> list[Question]:
    """Read the questions alone, from a file that need have no labels."""
    rows = read_rows(question_source(path), {"question": QUESTION_FIELDS["question"]})
    return _Ids().assign(parse_row({"question": _named(row).get("question")}, source) for source, row in rows)


def read_splits(folder: Path) -> dict[str, list[Question]]:
    """Read those of `train`, `dev` and `test` that the folder has, each in any one format."""
    paths: dict[str, Path] = {}
    for split in SPLITS:
        for path in filter(Path.exists, (folder / f"{split}{suffix}" for suffix in _SPLIT_SUFFIXES)):
            if paths.setdefault(split, path) != path:
                raise OutriderError(f"{folder} has both {paths[split].name} and {path.name}: keep one")
    if not paths:
        raise OutriderError(f"{folder} has no train.jsonl, dev.jsonl or test.jsonl: name a question file")
    ids = _Ids()
    return {split: ids.assign(_parse_file(path)) for split, path in paths.items()}


def write_splits(folder: Path, splits: Splits) -> None:
    """Save splits, finishing an interrupted save. Other questions in the folder are never overwritten."""
    missing = {}
    for split in SPLITS:
        path = folder / f"{split}.jsonl"
        questions = list(splits.get(split, ()))
        if not path.exists():
            missing[path] = questions
        elif read_questions(path) != questions:
            raise OutriderError(
                f"{path} holds other questions than those given: give the same ones, or choose a new folder"
            )
    for path, questions in missing.items():
        if questions:
            write_rows(path, [question.row() for question in questions])


def fingerprint_questions(splits: Splits) -> str:
    """Identify questions by their content and split, wherever they are stored."""
    return digest({split: [question.row() for question in splits[split]] for split in splits})


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    """Save rows in the format that the file's name asks for."""
    if path.suffix.lower() in _EXCEL:
        from outrider.corpus.questions.excel import excel_bytes

        write_atomically(path, excel_bytes(table_of(rows)))
    elif path.suffix.lower() in _CSV:
        write_atomically(path, csv_bytes(table_of(rows), "\t" if path.suffix.lower() in TABBED else ","))
    elif path.suffix.lower() == ".json":
        write_atomically(path, json.dumps(rows, ensure_ascii=False, indent=1) + "\n")
    else:
        write_atomically(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_rows(path: Path, fields: Fields = QUESTION_FIELDS) -> Iterator[Row]:
    return _read(path, fields)[0]


class _Ids:
    """Keeps ids unique. A missing one comes from the question, so it survives edits to other rows."""

    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._repeats: Counter[str] = Counter()

    def assign(self, questions: Iterable[Question]) -> list[Question]:
        return [self._named(question) for question in questions]

    def _named(self, question: Question) -> Question:
        if not question.id:
            id = digest(question.question, question.documents)[:10]
            self._repeats[id] += 1
            question = replace(question, id=id if self._repeats[id] == 1 else f"{id}-{self._repeats[id]}")
        if earlier := self._sources.get(question.id):
            raise OutriderError(f"{question.source}: duplicate id {question.id!r}, first used in {earlier}")
        self._sources[question.id] = question.source
        return question


def _parse_file(path: Path, loose_quotes: bool = False) -> list[Question]:
    found, is_table = _read(path, QUESTION_FIELDS)
    rows = list(found)
    if not is_table and _has_a_systems_answers(
        keys := [*dict.fromkeys(key for _, row in rows for key in row)]
    ):
        check_reference(keys, path)
        # As in a table, a row with no reference is one that nobody has answered.
        rows, is_table = [(source, _named(dict.fromkeys(keys) | row)) for source, row in rows], True
    _check_columns(rows, path, is_table=is_table)
    rows = _labelled_rows(rows, path) if is_table else rows
    questions = [parse_row(row, source, loose_quotes=loose_quotes) for source, row in rows]
    if not questions:
        raise OutriderError(f"{path} has no questions")
    return questions


def _has_a_systems_answers(keys: Sequence[str]) -> bool:
    names = name_columns(keys, QUESTION_FIELDS)
    theirs = map(plain_name, ("response", "actual output", f"answer{UNREAD}"))
    return records_a_run(keys) or not set(theirs).isdisjoint(map(plain_name, names))


def _named(row: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(name_columns([*row], QUESTION_FIELDS), row.values(), strict=True))


def _read(path: Path, fields: Fields) -> tuple[Iterator[Row], bool]:
    """Also say whether the file is a table."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".xlsb", ".ods", ".numbers"):
        raise OutriderError(f"{path} is in a format that outrider does not read: save it as .xlsx or CSV")
    try:
        if suffix in _EXCEL:
            # openpyxl is slow to import, and most runs have no workbook.
            from outrider.corpus.questions.excel import excel_rows

            return excel_rows(path.read_bytes(), path, fields), True
        text = re.sub("\r\n?", "\n", decode(path.read_bytes()))
    except OSError as error:
        raise OutriderError(f"cannot read the questions in {path}: {error.strerror}") from None
    except UnreadableError as error:
        raise OutriderError(f"cannot read {path}: {error}") from None
    if suffix not in _CSV or (suffix == ".txt" and text.lstrip().startswith("{")):
        return _json_rows(text, path), False
    return csv_rows(text, path, fields), True


def _json_rows(text: str, path: Path) -> Iterator[Row]:
    """Read a row on each line, or one document as pandas, ragas or DeepEval write it."""
    for number, row in _json_document(text) or _json_lines(text, path):
        if not isinstance(row, dict):
            raise OutriderError(f"{path}, row {number}: not a JSON object: {_MEND_JSON}")
        yield f"{path}, row {number}", row


def _json_lines(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    # `splitlines` would also break at U+2028 in a quote.
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            yield from [(number, json.loads(line, strict=False))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise OutriderError(f"{path}, row {number}: not JSON ({cause}): {_MEND_JSON}") from None


def _json_document(text: str) -> list[tuple[int, Any]]:
    with suppress(ValueError, TypeError, RecursionError):
        return list(enumerate(_records(json.loads(text, strict=False)), start=1))
    return []


def _records(document: Any) -> list[Any]:
    match document:
        case list():
            return document
        case {"columns": list(names), "data": list(rows)}:
            return [dict(zip(names, row, strict=True)) for row in rows]
        case {"data": list(rows)} if len(document) <= 2:
            return rows
        case dict() if all(isinstance(column, list) for column in document.values()):
            return [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]
        case dict() if all(isinstance(part, dict) for part in document.values()):
            if "question" not in name_columns([*document], QUESTION_FIELDS):
                return list(document.values())
            labels = dict.fromkeys(label for column in document.values() for label in column)
            return [{name: column.get(label) for name, column in document.items()} for label in labels]
    return [document]


def _check_columns(rows: Sequence[Row], path: Path, *, is_table: bool) -> None:
    """Refuse a file whose answers may stand under another name. Name the columns that a table loses."""
    cells = [
        pair
        for _, row in rows
        for pair in zip(name_columns([*row], QUESTION_FIELDS), row.values(), strict=True)
    ]
    columns = [*dict.fromkeys(name for name, _ in cells)]
    if "kind" not in columns:
        _check_rival(cells, path)
    # pandas numbers its rows in a first column with no header.
    filled = dict.fromkeys(
        name
        for name, cell in cells
        if _text(cell)
        and not isinstance(cell, dict)
        and not (name == columns[0] == "" and _text(cell).isdigit())
    )
    # `--locate` writes the column "proposed".
    ignored = [
        name for name in filled if name not in (*QUESTION_FIELDS, "proposed") and not is_other_answers(name)
    ]
    suspects = [name for name in ignored if name != "#" and not _NEVER_AN_ANSWER.fullmatch(plain_name(name))]
    if suspects and not any(name in ("answer", "kind") for name, _ in cells):
        raise OutriderError(
            f"{path} has {_headers(suspects)} but no 'answer': "
            "rename the column of answers, or add an empty 'answer' column"
        )
    if ignored and is_table:
        _warn_once(f"{path}: ignoring {_headers(ignored)}. The columns read are {', '.join(QUESTION_FIELDS)}")


def _check_rival(cells: Sequence[tuple[str, Any]], path: Path) -> None:
    """Beside 'answer', 'reference' may be the right answer, or say where that is found."""
    references = [_text(cell) for name, cell in cells if plain_name(name) == "reference" and _text(cell)]
    if 2 * sum(not _POINTER.match(text) for text in references) > len(references):
        raise OutriderError(
            f"{path} has both 'answer' and 'reference', and either may hold the right answers: "
            "rename the one that does not to 'notes'"
        )


def _labelled_rows(rows: Sequence[Row], path: Path) -> list[Row]:
    """Leave out a table's dividers, totals and rows that nobody has answered yet."""
    mend = "fill in 'answer', or write absent under 'kind'"
    kept = [(source, row) for source, row in rows if _is_labelled(row)]
    skipped = [source.removeprefix(f"{path}, ") for source, row in rows if not _is_labelled(row)]
    if skipped and not kept:
        raise OutriderError(f"{path} has no row with an answer: {mend}")
    if skipped:
        named = "; ".join(skipped[:_MOST_NAMED]) + ("; and more" if skipped[_MOST_NAMED:] else "")
        _warn_once(f"{path}: skipping {len(skipped)} with no answer ({named}). To keep one, {mend}")
    return kept


def _is_labelled(row: Mapping[str, Any]) -> bool:
    kind, answer, document, evidence = (_text(row.get(c)) for c in ("kind", "answer", "document", "evidence"))
    return bool(kind) or (not _PLACEHOLDER.fullmatch(answer) if answer else bool(document or evidence))


def _text(cell: object) -> str:
    text = "" if cell is None or cell == [] else str(cell).strip()
    return "" if text in EMPTY_IN_PANDAS else text


def _headers(names: Sequence[str]) -> str:
    return ", ".join(repr(name) if name else "a column with no header" for name in names)


@cache  # One command reads a file several times.
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
