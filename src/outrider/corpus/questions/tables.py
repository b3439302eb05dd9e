"""Question files as tables: finding the header, and CSV. Workbooks are in `excel`."""

import ast
import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider.core.errors import OutriderError
from outrider.corpus.questions.columns import (
    QUESTION_FIELDS,
    Fields,
    check_reference,
    is_other_answers,
    name_columns,
    plain_name,
)
from outrider.corpus.questions.rows import ASKS_DATE, COLUMNS

Row = tuple[str, dict[str, Any]]
"""Where a row is, for messages, and its cells by column."""
Line = tuple[int, Sequence[Any]]

DELIMITERS = ",;\t|"
TABBED = (".tsv", ".txt")
_LISTS = ("answer", "document", "evidence", "quote")
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_MOST_CELL_CHARS = 10_000_000
TITLE_ROWS = 30
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_LOCAL_NUMBER = re.compile(r"\W{0,2}(?:[1-9]\d{0,2}[.,]\d{3}|[\d. \u00a0\u202f]+,\d{1,2})\W{0,2}")


def find_header(lines: Sequence[Line], fields: Fields) -> int | None:
    """Return the place of the row that names most columns, `question` among them. Titles may precede it."""
    named = [set(name_columns(cells, fields)) & set(fields) for _, cells in lines[:TITLE_ROWS]]
    places = [place for place, columns in enumerate(named) if "question" in columns]
    return max(places, key=lambda place: len(named[place]), default=None)


def table_rows(lines: Sequence[Line], header: int, where: str, fields: Fields) -> Iterator[Row]:
    """Yield the rows below the header, but for empty ones and repeats of the header."""
    names = name_columns(headers := lines[header][1], fields)
    if twice := [column for column in fields if names.count(column) > 1]:
        raise OutriderError(f"{where}, row {lines[header][0]}: {twice[0]!r} is given twice: keep one")
    if fields is QUESTION_FIELDS:
        check_reference(headers, where)
    seen: Counter[str] = Counter()
    for place, name in enumerate(names):
        seen[name] += 1
        names[place] += f" ({seen[name]})" if seen[name] > 1 else ""
    lists = [name for name in names if name in _LISTS or is_other_answers(name)]
    for number, cells in lines[header + 1 :]:
        source = f"{where}, row {number}"
        filled = [place for place, cell in enumerate(cells) if cell is not None and str(cell).strip()]
        if all(at < len(names) and plain_name(cells[at]) == plain_name(headers[at]) for at in filled):
            continue
        if filled[-1] >= len(names):
            raise OutriderError(f"{source}: it has more cells than the header: put text in double quotes")
        row = dict.fromkeys(names) | {names[place]: cells[place] for place in filled}
        _refuse_serial_date(row, source)
        yield source, row | {column: _listed(row[column], column) for column in lists}


def csv_rows(text: str, path: Path, fields: Fields) -> Iterator[Row]:
    """Read with the delimiter under which the header names most columns."""

    def header_width(delimiter: str) -> int:
        lines = list(
            enumerate(line.replace('"', "").split(delimiter) for line in text.split("\n")[:TITLE_ROWS])
        )
        header = find_header(lines, fields)
        return 0 if header is None else len(lines[header][1])

    delimiter = max("\t" * (path.suffix.lower() in TABBED) + DELIMITERS, key=header_width)
    lines = csv_lines(text, path, delimiter)
    if (header := find_header(lines, fields)) is None:
        raise OutriderError(f"{path} has no column headed 'question': add a header row")
    for source, row in table_rows(lines, header, str(path), fields):
        answer, kind = (str(row.get(column) or "").strip() for column in ("answer", "kind"))
        if kind.lower() in ("", "number"):
            check_number(answer, delimiter, source, "save the file as .xlsx")
        yield source, row


def csv_lines(text: str, path: Path, delimiter: str) -> list[Line]:
    lines: list[Line] = []
    csv.field_size_limit(max(csv.field_size_limit(), _MOST_CELL_CHARS))
    try:
        for cells in csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True):
            lines.append((len(lines) + 1, [_unguarded(cell) for cell in cells]))
    except csv.Error as error:
        raise OutriderError(
            f"{path}, row {len(lines) + 1}: not CSV ({error}): check its double quotes"
        ) from None
    return lines


def check_number(cell: str, delimiter: str, source: str, other_mend: str) -> None:
    """Excel writes semicolons where the comma is the decimal mark."""
    if delimiter == ";" and _LOCAL_NUMBER.fullmatch(cell):
        raise OutriderError(
            f"{source}: with semicolons between cells, the number {cell!r} is ambiguous: write it with "
            f"no thousands mark, like 1234 or 1.2340, or {other_mend}"
        )


def table_of(rows: Sequence[dict[str, Any]]) -> list[list[str]]:
    """Lay rows out under a header, such that they read back the same."""
    names = list(
        dict.fromkeys([*(c for c in COLUMNS if any(c in row for row in rows)), *(k for r in rows for k in r)])
    )
    return [names, *([_cell(row.get(name), name) for name in names] for row in rows)]


def csv_bytes(table: Iterable[Iterable[str]], delimiter: str) -> bytes:
    """An apostrophe keeps text from becoming a formula, and the byte-order mark tells Excel the encoding."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(
        [f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in table
    )
    return text.getvalue().encode("utf-8-sig")


def _refuse_serial_date(row: dict[str, Any], source: str) -> None:
    """A date that loses its format shows as Excel's count of days since 1900."""
    answer = str(row.get("answer")).strip()
    asks_date = ASKS_DATE.search(str(row["question"]))
    if asks_date and not row.get("kind") and re.fullmatch(r"[2-6]\d{4}(?:\.0)?", answer):
        raise OutriderError(
            f"{source}: the answer {answer} may be a date that has lost its format: "
            "format the cell as a date, or set 'kind' to number"
        )


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _listed(cell: object, column: str) -> object:
    """A cell may hold a list. Documents may also have a line each, but a quote's lines are one quote."""
    if type(cell) is not str:
        return cell
    if (items := list_in(cell.strip())) is not None:
        return items
    return cell.split("\n") if column == "document" else cell


def list_in(text: str) -> list[str] | None:
    """Read a list of texts as JSON, Python or NumPy writes it. The last puts no commas between them."""
    with suppress(ValueError, RecursionError):
        items = json.loads(text, strict=False)
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    if not re.fullmatch(rf"\[\s*+(?:(?:{_STRING.pattern})[\s,]*+)*+\]", text, re.DOTALL):
        return None
    with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        return [ast.literal_eval(item) for item in _STRING.findall(text)]
    return None


def _cell(value: object, column: str) -> str:
    if column in _LISTS and value:
        items = value if isinstance(value, list) else [value]
        value = items[0] if len(items) == 1 and list_in(str(items[0])) is None else items
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "yes" if value is True else "" if value is None else str(value)
