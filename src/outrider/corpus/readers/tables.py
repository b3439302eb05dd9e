"""CSV files, and any format's tables as rows of text, with each value under its own column."""

import csv
import io
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from outrider.corpus.questions.columns import QUESTION_FIELDS, name_columns, plain_name
from outrider.corpus.readers.content import (
    MAX_TEXT_CHARACTERS,
    TEST_QUESTIONS,
    Block,
    Content,
    UnreadableError,
    decode,
)
from outrider.corpus.readers.paragraphs import LABEL

CONTINUED = 0
"""The `down` of a cell that is part of the one above it, where a format lists those too."""
_TITLE_ROWS = 10
_WIDEST_SPAN = 1000
_LONGEST_REPEATED = 100
_LONGEST_COLUMN_NAME = 100
_LONGEST_HEADER = 1200

_SEPARATORS = "\t;,|"
"""A comma comes late, since it is also a decimal mark."""
_SAMPLE_ROWS = 200


class Cell(NamedTuple):
    text: str
    across: int = 1
    down: int = 1


def read_csv(data: bytes) -> Content:
    """Read CSV or TSV, with whichever separator the spreadsheet's language uses."""
    text = decode(data)
    csv.field_size_limit(MAX_TEXT_CHARACTERS)
    if named := re.match(r'"?sep=(.)"?\r?\n', text):
        separator, text = named[1], text[named.end() :]
    else:
        separator = max(_SEPARATORS, key=lambda separator: _fit(text, separator))
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    cells = [list(map(Cell, row)) for row in rows]
    if cells and cells[-1] and "\n" in cells[-1][-1].text and text.count('"') % 2:
        raise UnreadableError(f"a quotation mark in row {len(cells)} is never closed: close or remove it")
    warnings: set[str] = set()
    return Content(sheet_blocks(cells, warnings), "", tuple(warnings))


def sheet_blocks(rows: Sequence[Sequence[Cell]], warnings: set[str]) -> list[Block]:
    """A sheet may hold several tables. After figures and an empty row, a row of words starts the next."""
    if any(_heads_a_test([cell.text for cell in row]) for row in rows[:_TITLE_ROWS]):
        warnings.add(TEST_QUESTIONS)
        return []
    tables: list[list[Sequence[Cell]]] = [[]]
    follows_gap, hanging = False, 0
    for row in rows:
        text = "".join(cell.text for cell in row).strip()
        if text and follows_gap and len(tables[-1]) > 1 and _has_figures(tables[-1][-1]) > _has_figures(row):
            tables.append([])
        follows_gap = not text and hanging <= 0
        if not follows_gap:
            tables[-1].append(row)
        hanging = max([hanging, *(cell.down for cell in row)]) - 1
    return [
        replace(block, is_paragraph=True) for table in tables for block in table_blocks(table) if block.text
    ]


def table_blocks(rows: Sequence[Sequence[Cell]], has_header: bool = False) -> list[Block]:
    """`rows` lists each cell once, where it starts, as HTML does. A header is also found unasked."""
    grid = _grid(rows)
    header = range(1) if has_header else _header(grid, rows)
    names = zip(*grid[header.start : header.stop], strict=False)
    columns = _join_cells([" ".join(dict.fromkeys(filter(None, name))) for name in names])[:_LONGEST_HEADER]
    blocks = []
    for at, cells in enumerate(grid):
        text = _join_cells(cells, keeps_places=bool(header) and at >= header.start)
        is_row = "|" in text
        blocks.append(Block(text, columns=columns * (at >= header.stop) if is_row else None))
    return blocks


def _join_cells(cells: list[str], keeps_places: bool = False) -> str:
    """Write a table's row. One that only lays out a clause and its number, or a page, reads as prose.

    Under a header, a short value keeps its column even if it stands alone.
    """
    filled = [cell for cell in cells if cell.strip()]
    keeps_places = keeps_places and max(map(len, cells), default=0) <= _LONGEST_REPEATED
    is_clause = len(filled) == 2 and LABEL.fullmatch(filled[0]) and not filled[0].isdigit()
    if (is_clause and not keeps_places) or (len(filled) == 1 and (cells[0].strip() or not keeps_places)):
        return " ".join(filled)
    return " | ".join(" ".join(cell.split()) for cell in cells) if filled else ""


def _has_figures(row: Sequence[Cell]) -> bool:
    return any(character.isdigit() for cell in row for character in cell.text)


def _heads_a_test(names: list[str]) -> bool:
    """A sheet with a question and an answer alone may be a list of frequent questions."""
    fields = dict(zip(name_columns(names, QUESTION_FIELDS), map(plain_name, names), strict=True))
    question, answer = fields.get("question", ""), fields.get("answer", "")
    if answer.startswith(("ground", "gold", "expected")):
        # Test cases for software have an input and an expected result.
        return bool(question) and (question != "input" or not answer.startswith("expected"))
    # An auditor's questionnaire has a response and its evidence.
    return (
        bool(question)
        and answer not in ("", "response")
        and not fields.keys().isdisjoint(("evidence", "kind"))
    )


def _grid(rows: Sequence[Sequence[Cell]]) -> list[list[str]]:
    """Repeat a merged cell in each place that it speaks for. A row's label needs no repeating along it."""
    placed: list[dict[int, str]] = []
    starts: set[int] = set()
    hanging: dict[int, tuple[str, int]] = {}
    for at, row in enumerate(rows):
        hanging = {column: (text, end) for column, (text, end) in hanging.items() if at < end}
        texts, column = {column: text for column, (text, _) in hanging.items()}, 0
        for cell in row:
            while column in texts:
                column += 1
            starts.add(column)
            if cell.down == CONTINUED:
                above = placed[-1].get(column, "") if placed else ""
                cell = cell._replace(text=above if len(above) <= _LONGEST_REPEATED else "")
            repeated = cell.text if len(cell.text) <= _LONGEST_REPEATED else ""
            for step in range(min(max(1, cell.across), _WIDEST_SPAN)):
                text = repeated if column or not step else ""
                texts[column + step] = text if step else cell.text
                if cell.down > 1:
                    hanging[column + step] = (text, at + cell.down)
        placed.append(texts)
    # A column that is empty throughout only makes room.
    used = sorted(starts & {column for texts in placed for column, text in texts.items() if text.strip()})
    return [
        [texts.get(column, "") for column in used[: bisect_right(used, max(texts, default=-1))]]
        for texts in placed
    ]


def _header(grid: list[list[str]], rows: Sequence[Sequence[Cell]]) -> range:
    """Take the first row that fills most columns, and the next too if merged cells group its names."""
    counts = [sum(bool(cell.strip()) for cell in cells) for cells in grid]
    least = max(2, max(counts, default=0) // 2 + 1)
    at = next((at for at, count in enumerate(counts) if count >= least), None)
    if at is None or max(map(len, grid[at])) > _LONGEST_COLUMN_NAME or LABEL.fullmatch(grid[at][0]):
        return range(0)
    return range(at, at + 1 + any(cell.across > 1 for cell in rows[at][1:]))


def _fit(text: str, separator: str) -> int:
    """Count the rows that have the most usual number of columns."""
    rows = csv.reader(io.StringIO(text[:200_000], newline=""), delimiter=separator)
    return max(Counter(len(row) for row in islice(rows, _SAMPLE_ROWS) if len(row) > 1).values(), default=0)
