"""A PDF's tables. Ruled lines say which cells are merged; with none, empty cells are told by position."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, product

from outrider.corpus.readers.pdf_drawings import Box
from outrider.corpus.readers.pdf_words import Line, Span
from outrider.corpus.readers.tables import Cell, table_blocks

_SLACK = 2.0
"""In points."""
_MOST_RULES = 5000
FIGURE = re.compile(r"\W{0,2}\d[\d.,]*\W?")
LINE_END = "\u2060"
"""Follows a hyphen that ends a line of a cell, until the document shows whether the word has one."""

Place = tuple[int, int]
"""A row and a column."""

_ROW_GAP = 4
"""In font sizes. A row further down starts another table."""


@dataclass(frozen=True)
class RuledTable:
    xs: list[float]
    ys: list[float]
    """From the top, as baselines are."""
    rules: list[Box]

    def holds(self, word: Line) -> bool:
        return self.xs[0] < _middle(word) < self.xs[-1] and self.ys[0] < _level(word) < self.ys[-1]

    def rows(self, words: list[Line], read: Callable[[list[Line]], list[str]]) -> list[Line]:
        """`read` gives a cell's lines. Return nothing if the lines between some rows are not drawn."""
        owners = self._owners()
        cells: dict[Place, list[Line]] = defaultdict(list)
        for word in words:
            place = bisect_right(self.ys, _level(word)) - 1, bisect_right(self.xs, _middle(word)) - 1
            cells[owners[place]].append(word)
        lines = {place: read(inside) for place, inside in cells.items()}
        if any(sum(bool(FIGURE.fullmatch(line)) for line in texts) > 1 for texts in lines.values()):
            return []
        table: list[list[Cell]] = [[] for _ in self.ys[1:]]
        for place, (last_row, last_column) in sorted({owner: at for at, owner in owners.items()}.items()):
            text = cell_text(lines.get(place, []))
            table[place[0]].append(Cell(text, last_column - place[1] + 1, last_row - place[0] + 1))
        firsts = {row: min(inside, key=_level) for (row, _), inside in cells.items()}
        return row_lines(table, firsts, words, (self.xs[0], self.xs[-1]))

    def _owners(self) -> dict[Place, Place]:
        """Give each place the first place of its cell."""
        level, upright = defaultdict(list), defaultdict(list)
        for rule in self.rules:
            if rule.width > rule.height:
                level[bisect_right(self.ys, _SLACK / 2 - rule.middle.imag) - 1].append(rule)
            else:
                upright[bisect_right(self.xs, rule.middle.real + _SLACK / 2) - 1].append(rule)
        owners: dict[Place, Place] = {}
        for row, column in product(range(len(self.ys) - 1), range(len(self.xs) - 1)):
            x, y = sum(self.xs[column : column + 2]) / 2, -sum(self.ys[row : row + 2]) / 2
            owners[row, column] = (row, column)
            if column and not any(rule.bottom < y < rule.top for rule in upright[column]):
                owners[row, column] = owners[row, column - 1]
            elif row and not any(rule.left < x < rule.right for rule in level[row]):
                owners[row, column] = owners[row - 1, column]
        return owners


def cell_text(lines: list[str]) -> str:
    return re.sub(r"(?<=\w-)\n", LINE_END, "\n".join(lines)).replace("\n", " ")


def row_lines(table: list[list[Cell]], firsts: dict[int, Line], words: list[Line], span: Span) -> list[Line]:
    """Make a line of each row, in the place of its word in `firsts`."""
    size = sorted(word.size for word in words)[len(words) // 2]
    return [
        replace(firsts[row], text=block.text, left=span[0], right=span[1], size=size, as_code="")
        for row, block in enumerate(table_blocks(table))
        if row in firsts and block.text
    ]


def find_grids(rules: list[Box]) -> Iterator[RuledTable]:
    """Group the rules that touch, and keep the groups with several rows and columns."""
    groups: list[tuple[Box, list[Box]]] = []
    for rule in sorted(rules, key=lambda rule: -rule.top) if len(rules) < _MOST_RULES else []:
        touching = [group for group in groups[-50:] if _touch(group[0], rule)]
        corners = [complex(*c) for box in (rule, *(box for box, _ in touching)) for c in (box[:2], box[2:])]
        members = touching[0][1] if touching else []
        members += [rule, *(other for _, others in touching[1:] for other in others)]
        groups[-50:] = [group for group in groups[-50:] if not _touch(group[0], rule)]
        groups.append((Box.around(corners), members))
    for box, members in groups:
        xs = _apart([box.left, box.right, *(r.middle.real for r in members if r.height > max(r.width, 5))])
        ys = _apart([-box.top, -box.bottom, *(-r.middle.imag for r in members if r.width > max(r.height, 5))])
        if len(xs) > 2 and len(ys) > 3:
            yield RuledTable(xs, ys, members)


def align_cells(lines: list[Line]) -> Iterator[Line]:
    """Place each cell under the last full row above it."""
    full = None
    for before, line in pairwise([*lines[:1], *lines]):
        texts = line.text.split(" | ")
        if len(line.cells) < 2 or len(texts) != len(line.cells):
            # A cell's further lines start to the right of the first column, and prose does not.
            full = full if full and line.left > full[0][1] else None
        elif not full or len(texts) >= len(full) or line.baseline - before.baseline > _ROW_GAP * line.size:
            full = line.cells
        else:
            is_centred = line.left < full[0][0] - line.size
            columns = [_column(cell, full, is_centred) for cell in line.cells]
            if len(placed := dict(zip(columns, texts, strict=True))) == len(texts):
                line = replace(line, text=" | ".join(placed.get(at, "") for at in range(len(full))).strip())
        yield line


def _touch(one: Box, other: Box) -> bool:
    return (
        max(one.left - other.right, other.left - one.right, one.bottom - other.top, other.bottom - one.top)
        < _SLACK
    )


def _apart(places: list[float]) -> list[float]:
    """A thick or double rule counts once."""
    places = sorted(places)
    return places[:1] + [place for before, place in pairwise(places) if place - before > 2 * _SLACK]


def _middle(word: Line) -> float:
    return (word.left + word.right) / 2


def _level(word: Line) -> float:
    return word.baseline - 0.3 * word.size


def _column(cell: Span, columns: tuple[Span, ...], is_centred: bool) -> int:
    gaps = [max(left - cell[1], cell[0] - right) for left, right in columns]
    if min(gaps) < 0 or is_centred:
        return gaps.index(min(gaps))
    # A figure set to the right can be nearer to the next column's heading than to its own.
    return max((at for at, (left, _) in enumerate(columns) if left <= cell[0]), default=0)
