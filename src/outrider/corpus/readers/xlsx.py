"""Excel, by openpyxl. Each sheet is a section, and each cell reads as it shows."""

import io
import re
import warnings as python_warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from openpyxl import load_workbook
from openpyxl.cell.rich_text import CellRichText
from openpyxl.cell.text import InlineFont
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from outrider.corpus.readers.content import COMMENTS, EMBEDDED, HIDDEN_TEXT, Block, Content, with_margins
from outrider.corpus.readers.drawings import text_blocks
from outrider.corpus.readers.markup import Archive, attribute
from outrider.corpus.readers.notation import Look
from outrider.corpus.readers.number_formats import shown_value
from outrider.corpus.readers.tables import Cell, sheet_blocks

UNCOMPUTED = "some formulas have no saved value, and read as empty: open it in Excel and save it"
_UNCOMPUTED = re.compile(rb'<c (?![^>]*t="str")[^>]*><f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
_RISES = {"superscript": 1, "subscript": -1}
_WHITES = ("theme", 0), ("indexed", 1), ("indexed", 9)
_MARGIN_CODES = re.compile(r'&(?:"[^"]*"|K\w{6}|\d+|\[\w+\]|[A-Z])')


def read_xlsx(data: bytes) -> Content:
    archive = Archive(data, "an Excel")
    if "xl/workbook.xml" not in archive.names:
        raise archive.damaged
    with python_warnings.catch_warnings(action="ignore"):
        book = load_workbook(io.BytesIO(data), data_only=True, rich_text=True, keep_links=False)
    links = archive.links("xl/workbook.xml")
    listed = archive.xml("xl/workbook.xml").iter("{*}sheet")
    parts = {entry.get("name"): links[attribute(entry, "id")][1] for entry in listed}
    blocks: list[Block] = []
    margins: list[str] = []
    warnings: set[str] = set()
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            warnings.add(HIDDEN_TEXT)
            continue
        if _UNCOMPUTED.search(archive.read(parts[sheet.title])):
            warnings.add(UNCOMPUTED)
        found = [
            *sheet_blocks(list(_rows(sheet, warnings)), warnings),
            *_boxes(archive, parts[sheet.title], warnings),
        ]
        if any(block.text.strip() for block in found):
            blocks += [Block(sheet.title, 1, is_paragraph=True), *found]
        for margin in filter(None, (sheet.oddHeader, sheet.oddFooter)):
            margins += (
                _MARGIN_CODES.sub("", p.text or "") for p in (margin.left, margin.center, margin.right)
            )
    return Content(with_margins(blocks, margins), book.properties.title or "", tuple(sorted(warnings)))


def _rows(sheet: Any, warnings: set[str]) -> Iterator[list[Cell]]:
    # `iter_rows` would make every cell up to the furthest that was ever formatted.
    texts: dict[int, dict[int, str]] = defaultdict(dict)
    hidden_rows, hidden_columns = _hidden(sheet)
    coloured = _coloured_areas(sheet)
    for (row, column), cell in sheet._cells.items():
        if cell.value is not None and (row in hidden_rows or column in hidden_columns):
            warnings.add(HIDDEN_TEXT)
        elif cell.value is not None and (text := _text(cell, coloured, warnings)).strip():
            texts[row][column] = text
    columns = sorted({column for row in texts.values() for column in row})
    merges = {(merge.min_row, merge.min_col): merge for merge in sheet.merged_cells.ranges}
    numbers = sorted({*texts, *(row + 1 for row in texts if row + 1 not in hidden_rows)})
    covered: set[tuple[int, int]] = set()
    for at, row in enumerate(numbers):
        cells = []
        for column in (column for column in columns if (row, column) not in covered):
            down, across = [row], [column]
            if merge := merges.get((row, column)):
                down = [n for n in numbers[at : at + merge.max_row - row + 1] if n <= merge.max_row]
                across = [n for n in columns if column <= n <= merge.max_col]
                covered.update((r, c) for r in down for c in across)
            cells.append(Cell(texts[row].get(column, ""), len(across), len(down)))
        yield cells


def _hidden(sheet: Any) -> tuple[set[int], set[int]]:
    """Rows that a filter or a group has folded away open with a click, and so are read."""
    filters = [sheet.auto_filter.ref, *(table.ref for table in sheet.tables.values())]
    filtered = [range_boundaries(area) for area in filters if area]
    rows = {
        number
        for number, row in sheet.row_dimensions.items()
        if row.hidden and not row.outlineLevel and not any((f[1] or 0) <= number for f in filtered)
    }
    spans = [span for span in sheet.column_dimensions.values() if span.hidden and not span.outlineLevel]
    return rows, {column for span in spans for column in range(span.min, span.max + 1)}


def _coloured_areas(sheet: Any) -> list[CellRange]:
    """A table's style or a rule may put a colour behind white type."""
    tables = [
        table.ref for table in sheet.tables.values() if table.tableStyleInfo and table.tableStyleInfo.name
    ]
    named = [*tables, *(pivot.location.ref for pivot in sheet._pivots)]
    return [*map(CellRange, named), *(area for rule in sheet.conditional_formatting for area in rule.sqref)]


def _text(cell: Any, coloured: list[CellRange], warnings: set[str]) -> str:
    if isinstance(cell.value, CellRichText):
        runs = [(getattr(run, "font", cell.font), str(run)) for run in cell.value]
    else:
        runs = [(cell.font, shown_value(cell.value, cell.number_format or ""))]
    if any(_is_white(font.color) for font, _ in runs) and _is_on_paper(cell, coloured):
        warnings.add(HIDDEN_TEXT)
        runs = [(font, " " if _is_white(font.color) else text) for font, text in runs]
    return "".join(_look(font).show(unescape(text), warnings) for font, text in runs)


def _is_on_paper(cell: Any, coloured: list[CellRange]) -> bool:
    is_plain = not cell.fill.fill_type or (cell.fill.fill_type == "solid" and _is_white(cell.fill.fgColor))
    return is_plain and not any(cell.coordinate in area for area in coloured)


def _is_white(colour: Any) -> bool:
    if colour is None or colour.tint:
        return False
    return str(colour.value).upper().endswith("FFFFFF") or (colour.type, colour.value) in _WHITES


def _look(font: Any) -> Look:
    name = (font.rFont if isinstance(font, InlineFont) else font.name) or ""
    return Look(is_struck=bool(font.strike), rise=_RISES.get(font.vertAlign, 0), font=name)


def _boxes(archive: Archive, sheet: str, warnings: set[str]) -> Iterator[Block]:
    for kind, name in archive.links(sheet).values():
        if kind == "drawing":
            for body in archive.xml(name).iter("{*}txBody", "{*}rich"):
                yield from text_blocks(body, warnings)
        elif kind in ("comments", "oleObject", "package"):
            warnings.add(COMMENTS if kind == "comments" else EMBEDDED)
