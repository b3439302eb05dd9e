"""Question files as Excel workbooks. A cell reads as what it shows, where that differs from what it keeps."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import Workbook, load_workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.utils.escape import unescape

from outrider.core.errors import OutriderError, explain
from outrider.corpus.questions.columns import Fields
from outrider.corpus.questions.tables import Line, Row, find_header, table_rows
from outrider.corpus.readers.number_formats import shown_number

_MOST_BYTES = 100_000_000
_MOST_CELLS = 2_000_000
_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')


class _Unreadable(str):
    """Why a cell has no value. It matters only in a column that is used."""


def excel_rows(data: bytes, path: Path, fields: Fields) -> Iterator[Row]:
    """Read every visible sheet that has a column headed `question`."""
    values, formulas = _open(data, path)
    has_header = False
    for sheet in values.worksheets:
        where = f"{path}, sheet {sheet.title!r}"
        if sheet.sheet_state != "visible":
            continue
        if sheet.max_row * sheet.max_column > _MOST_CELLS:
            raise OutriderError(f"{where} spans too many cells: copy the questions to a new workbook")
        lines = _lines(sheet, formulas[sheet.title])
        if (header := find_header(lines, fields)) is None:
            continue
        has_header = True
        for source, row in table_rows(lines, header, where, fields):
            unreadable = {column: cell for column, cell in row.items() if isinstance(cell, _Unreadable)}
            for column in filter(fields.__contains__, unreadable):
                raise OutriderError(f"{source}: {column!r} {unreadable[column]}")
            yield source, row | dict.fromkeys(unreadable)
    if not has_header:
        raise OutriderError(f"{path} has no column headed 'question': add a header row")


def excel_bytes(table: Sequence[Sequence[str]]) -> bytes:
    workbook = Workbook()
    sheet = workbook.worksheets[0]
    for number, row in enumerate(table, start=1):
        for column, text in enumerate(row, start=1):
            # Typed as text, a cell that opens with "=" is no formula.
            sheet.cell(number, column, ILLEGAL_CHARACTERS_RE.sub(" ", text)).data_type = "s"
    workbook.save(data := io.BytesIO())
    return data.getvalue()


def _open(data: bytes, path: Path) -> list[Workbook]:
    """Load it once for the values that Excel last computed, and once for the formulas."""
    try:
        with ZipFile(io.BytesIO(data)) as archive, warnings.catch_warnings(action="ignore"):
            if sum(member.file_size for member in archive.infolist()) > _MOST_BYTES:
                raise ValueError("it unpacks to over 100 MB")
            return [load_workbook(io.BytesIO(data), data_only=computed) for computed in (True, False)]
    except Exception as error:  # A damaged workbook fails in many ways.
        raise OutriderError(
            f"cannot read {path} as a workbook ({explain(error)}): save it as .xlsx, with no password"
        ) from None


def _lines(sheet: Any, formulas: Any) -> list[Line]:
    rows = [[_shown(cell, formulas.cell(cell.row, cell.column)) for cell in row] for row in sheet.iter_rows()]
    # A cell that is merged down a column speaks for each of its rows.
    for merged in sheet.merged_cells.ranges:
        first, *others = rows[merged.min_row - 1 : merged.max_row] or [[]]
        for row in others:
            row[merged.min_col - 1] = first[merged.min_col - 1]
    return list(enumerate(rows, start=1))


def _shown(cell: Any, formula: Any) -> object:
    value, style = cell.value, _LITERALS.sub("", cell.number_format or "").lower()
    if cell.data_type == "e":
        return _Unreadable(f"holds the error {value}: mend the cell")
    if value is None and formula.data_type == "f" and cell.data_type != "str":
        return _Unreadable("is a formula with no saved value: open the file in Excel and save it")
    match value:
        case str():
            return unescape(value)
        case datetime() if value.time() != time() and "h" in style:
            return value.isoformat(" ")
        case date():
            return value.strftime("%B %Y") if "d" not in style and "y" in style else value.isoformat()[:10]
        case time() | timedelta():
            return str(value)
        case bool() | None:
            return value
    return shown_number(value, cell.number_format or "")
