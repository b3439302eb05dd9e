"""A PDF's tables that have no grid, and cells of several lines, which would otherwise leave their rows.

Columns are told by the white space between them. Rows are told by the order of drawing, since nearly every
program draws a cell whole before the next, and then by spacing and by whether a cell's text runs on.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import accumulate, pairwise
from statistics import median

from outrider.corpus.readers.paragraphs import LABEL
from outrider.corpus.readers.pdf_drawings import Box
from outrider.corpus.readers.pdf_tables import FIGURE
from outrider.corpus.readers.pdf_words import Line, Span

_CELL_GAP = 0.7
"""In font sizes, as are the other distances here."""
_SAME_LINE, _OVERLAPPING, _LOOSEST_LINES, _FURTHEST_ROW = 0.55, 0.85, 1.7, 4
_PADDING = 0.08
"""The least that rows must be further apart than a cell's lines, to be told by that."""
_TALLEST_CELL = 25
_STRAIGHT = 0.5
"""In points."""
_LONG_LINE = 20
"""In characters."""
_SOME, _MOSTLY = 0.15, 0.7
_EQUATION = re.compile("[=∑∏∫\ufffd]")

Table = list[list[list[Line]]]
"""The words of each cell, by row and column."""


@dataclass(frozen=True)
class _Phrase:
    """Words on one line, with no cell's border between them."""

    words: list[Line]
    order: int

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @property
    def span(self) -> Span:
        return self.words[0].left, self.words[-1].right

    @property
    def lead(self) -> Line:
        return max(self.words, key=lambda word: word.size)


_Level = list[_Phrase]
"""The phrases of one line, across all columns."""


class _Border(Enum):
    """What lies between two lines."""

    NONE = auto()
    UNSURE = auto()
    ROW = auto()
    SPACED_ROW = auto()


def find_unruled(words: list[Line], rules: list[Box]) -> Iterator[Table]:
    """`words` are in the order of drawing."""
    # Each column of a page is searched by itself.
    starts = [at for at, (a, b) in enumerate(pairwise(words), 1) if _step(b, a) > _TALLEST_CELL]
    for start, end in pairwise([0, *starts, len(words)]):
        for levels in _regions(_levels(_phrases(words[start:end]))):
            if len(columns := _used_columns(levels)) > 1:
                yield from _Region(levels, columns, rules).table()


def _phrases(words: list[Line]) -> list[_Phrase]:
    def is_apart(before: Line, word: Line) -> bool:
        is_near = -before.size < word.left - before.right < _CELL_GAP * word.size
        return not is_near or abs(_step(before, word)) >= _SAME_LINE

    # A cell that is filled to its edge may be only a space away from the next.
    edges = Counter(round(word.left, 1) for before, word in pairwise(words) if is_apart(before, word))
    starts = [
        at for at, (a, b) in enumerate(pairwise(words), 1) if is_apart(a, b) or edges[round(b.left, 1)] > 1
    ]
    return [_Phrase(words[start:end], start) for start, end in pairwise([0, *starts, len(words)]) if words]


def _levels(phrases: list[_Phrase]) -> list[_Level]:
    levels: list[_Level] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.lead.baseline):
        if not levels or _step(levels[-1][0].lead, phrase.lead) >= _SAME_LINE:
            levels.append([])
        levels[-1].append(phrase)
    return levels


def _regions(levels: list[_Level]) -> Iterator[list[_Level]]:
    """Start at a line of several phrases, and take the lines around it that keep to its columns."""
    start = done = 0
    while start < len(levels):
        columns, end = _columns(levels[start]), start + 1
        if end < len(levels) and _distance(levels[start], levels[end]) < _OVERLAPPING:
            columns = _columns(levels[end], columns)
        heads = [left for left, _ in columns]
        while len(heads) > 1 and end < len(levels) and _fits(levels[end], columns, heads):
            if _distance(levels[end - 1], levels[end]) > _FURTHEST_ROW:
                break
            columns, end = _columns(levels[end], columns), end + 1
        if end - start < 2:
            start += 1
            continue
        # A tall cell of the first row may begin above its neighbours. A caption begins at the left.
        while start > done and _fits(above := levels[start - 1], columns, heads):
            distance, is_inset = _distance(above, levels[start]), above[0].span[0] > columns[0][1]
            if distance > (_LOOSEST_LINES if is_inset else _OVERLAPPING):
                break
            start -= 1
        yield levels[start:end]
        start = done = end


class _Region:
    def __init__(self, levels: list[_Level], columns: list[Span], rules: list[Box]) -> None:
        self._levels, self._columns = levels, columns
        self._lines = [self._by_column(level) for level in levels]
        # An underline ends with its words, and a rule goes on into the gap.
        gap = (self._columns[0][1] + self._columns[1][0]) / 2
        across = (rule for rule in rules if rule.width > rule.height and rule.left < gap <= rule.right)
        self._rules = {-rule.middle.imag for rule in across}
        steps = [
            _step(a.lead, b.lead) for at in range(len(self._columns)) for a, b in pairwise(self._down(at))
        ]
        self._pitch = min(steps, default=1)
        # For each gap between lines: what was drawn last above it, and first below it, with their columns.
        drawn = [[(phrase.order, column) for column, phrase in line.items()] for line in self._lines]
        first_below = [*accumulate(map(min, reversed(drawn)), min)][-2::-1]
        self._handovers = list(zip(accumulate(map(max, drawn), max), first_below, strict=False))
        going_back = sum(above > below for above, below in self._handovers)
        self._is_drawn_by_rows = len(self._handovers) - going_back > 1
        self._is_drawn_by_cells = self._is_drawn_by_rows and going_back > 0
        if not self._is_drawn_by_cells:
            self._pitch = min(self._pitch, _LOOSEST_LINES)

    def table(self) -> Iterator[Table]:
        """Yield nothing if each line is a row, or if this is prose in columns."""
        if self._is_no_table():
            return
        borders = self._borders()
        is_padded = _Border.SPACED_ROW in borders and _Border.ROW not in borders
        cuts = [
            at
            for at, border in enumerate(borders, 1)
            if border is not _Border.NONE and not (border is _Border.UNSURE and is_padded)
        ]
        rows = [self._lines[start:end] for start, end in pairwise([0, *cuts, len(self._lines)])]
        while rows and not _has_cells(rows[-1]):
            rows.pop()
        is_wordy = all(
            median(len(phrase.text) for phrase in self._down(at)) > _LONG_LINE
            for at in range(len(self._columns))
        )
        is_prose = is_wordy and not (self._is_drawn_by_cells or (self._is_drawn_by_rows and is_padded))
        if sum(map(_has_cells, rows)) > 1 and any(len(row) > 1 for row in rows) and not is_prose:
            yield [
                [
                    [w for line in row if at in line for w in line[at].words]
                    for at in range(len(self._columns))
                ]
                for row in rows
            ]

    def _borders(self) -> list[_Border]:
        borders, start = [], 0
        for at in range(1, len(self._lines)):
            borders.append(self._border(start, at))
            start = start if borders[-1] is _Border.NONE else at
        return borders

    def _border(self, start: int, at: int) -> _Border:
        """Say what parts a line from the row above it, which begins at the line `start`."""
        line, row = self._lines[at], self._lines[start:at]
        upper, lower = self._levels[at - 1][0].lead, self._levels[at][0].lead
        above = {column: phrase for each in row for column, phrase in each.items()}
        pairs = {column: (above[column], phrase) for column, phrase in line.items() if column in above}
        distance, is_full = _step(upper, lower), len(pairs) == len(self._columns)
        is_spaced = distance > self._pitch + _PADDING
        if any(FIGURE.fullmatch(a.text) and FIGURE.fullmatch(b.text) for a, b in pairs.values()):
            return _Border.SPACED_ROW if is_spaced else _Border.ROW
        if distance < _OVERLAPPING:
            return _Border.NONE
        if self._is_drawn_by_cells:
            (last, last_column), (following, column) = self._handovers[at - 1]
            # In the first column, the next line may as well be the next row's, after a heading.
            stays = column == last_column and (column > 0 or column not in line) and not is_spaced
            if last > following or stays:
                return _Border.NONE
            if column < last_column:
                return _Border.SPACED_ROW if is_spaced else _Border.ROW
        if is_spaced or any(upper.baseline < y < lower.baseline - lower.size / 2 for y in self._rules):
            return _Border.SPACED_ROW
        firsts = {column: phrase for each in reversed(row) for column, phrase in each.items()}
        said = [_runs_on(firsts[column], a, b) for column, (a, b) in pairs.items()]
        filled = [self._is_filled(column, a, b) for column, (a, b) in pairs.items()]
        goes_on = bool(pairs) and all(map(any, zip(said, filled, strict=True)))
        if (goes_on and (any(said) or not is_full)) or (len(line) == 1 and 0 not in line and pairs):
            return _Border.NONE
        return _Border.ROW if is_full and not goes_on else _Border.UNSURE

    def _is_filled(self, column: int, above: _Phrase, below: _Phrase) -> bool:
        """Say whether a line of several words has no room for the next line's first."""
        (left, right), word = self._columns[column], below.words[0]
        needed = above.span[1] - above.span[0] + word.right - word.left + word.size / 4
        return len(above.words) > 2 and needed > right - left

    def _is_no_table(self) -> bool:
        """Numbered clauses, code and equations also stand in columns."""
        phrases = [phrase for line in self._lines for phrase in line.values()]
        before = [each.text for at in range(len(self._columns) - 1) for each in self._down(at)]
        marks = sum(bool(LABEL.fullmatch(text)) or not any(map(str.isalnum, text)) for text in before)
        return (
            marks > _MOSTLY * len(before)
            or not any(_is_aligned(self._down(at)) for at in range(1, len(self._columns)))
            or all(word.as_code for phrase in phrases for word in phrase.words)
            or sum(bool(_EQUATION.search(phrase.text)) for phrase in phrases) > _SOME * len(phrases)
        )

    def _down(self, column: int) -> list[_Phrase]:
        return [line[column] for line in self._lines if column in line]

    def _by_column(self, level: _Level) -> dict[int, _Phrase]:
        line: dict[int, _Phrase] = {}
        for phrase in sorted(level, key=lambda phrase: phrase.span):
            at = bisect_right(self._columns, phrase.span[0], key=lambda column: column[0]) - 1
            line[at] = replace(line[at], words=line[at].words + phrase.words) if at in line else phrase
        return line


def _is_aligned(column: list[_Phrase]) -> bool:
    """The right edge tells nothing but of figures, since justified prose has a straight one too."""
    return any(
        min(abs(a.span[0] - b.span[0]), abs(sum(a.span) - sum(b.span)) / 2) < _STRAIGHT
        or FIGURE.fullmatch(b.text)
        for a, b in pairwise(column)
    )


def _has_cells(row: list[dict[int, _Phrase]]) -> bool:
    return len({column for line in row for column in line}) > 1


def _runs_on(first: _Phrase, above: _Phrase, below: _Phrase) -> bool:
    """`first` is the cell's first line. In some tables every cell is in lower case."""
    is_broken = len(above.text) > 1 and above.text[-1] in ",-/&"
    return is_broken or (below.text[0].islower() and not first.text[0].islower())


def _columns(phrases: _Level, known: Sequence[Span] = ()) -> list[Span]:
    columns: list[Span] = []
    for left, right in sorted([*known, *(phrase.span for phrase in phrases)]):
        if columns and left < columns[-1][1]:
            columns[-1] = columns[-1][0], max(right, columns[-1][1])
        else:
            columns.append((left, right))
    return columns


def _used_columns(levels: list[_Level]) -> list[Span]:
    """One word with no heading is the rest of a justified line, and belongs to the column before."""
    phrases, columns = [phrase for level in levels for phrase in level], list[Span]()
    for left, right in _columns(phrases):
        first, *others = (phrase for phrase in phrases if left <= phrase.span[0] <= right)
        if columns and not others and first.text.isalpha() and first not in levels[0]:
            left, _ = columns.pop()
        columns.append((left, right))
    return columns


def _fits(level: _Level, columns: list[Span], heads: list[float]) -> bool:
    """Prose runs across the first line's columns, and a heading may stand between two.

    Other gaps may close, since those in a justified cell can be as wide as a column's.
    """
    touches = any(a < phrase.span[1] and phrase.span[0] < b for a, b in columns for phrase in level)
    return touches and all(sum(a <= head < b for head in heads) < 2 for a, b in _columns(level, columns))


def _distance(upper: _Level, lower: _Level) -> float:
    return _step(upper[0].lead, lower[0].lead)


def _step(upper: Line, lower: Line) -> float:
    return (lower.baseline - upper.baseline) / (max(upper.size, lower.size) or 1)
