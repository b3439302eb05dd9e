"""A PDF page's characters into lines, in reading order."""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median_low
from typing import Any

import pypdfium2.raw as pdfium  # type: ignore[import-untyped]

from outrider.corpus.readers.headings import LABEL

# PDFium writes U+0002 or U+FFFE for a hyphen at a line's end, and runs the next line on.
_WORD = re.compile("[^\\s\0\x02\ufffe]+[\x02\ufffe]?")
_REPAIRS = str.maketrans(
    {"\x02": "-", "\ufffe": "-", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
)
_CELL_GAP = 2.0
"""In font sizes, as are the other distances here."""
_SAME_LINE = 0.55
_WORDS_IN_A_COLUMN = 4
_STEEPEST_SKEW = 15

Span = tuple[float, float]


@dataclass(frozen=True)
class Line:
    """A word or a line. Distances are in points, from the left and from the top."""

    text: str
    left: float
    right: float
    baseline: float
    size: float
    page: int
    depth: float
    """How far down the page it is, from 0 to 1."""
    cells: tuple[Span, ...] = ()

    @property
    def from_edge(self) -> float:
        return min(self.depth, 1 - self.depth)


def page_lines(text_page: Any, page: int, typed: Sequence[Line] = ()) -> list[Line]:
    """`typed` is text from outside the page's own, which takes its place among the words."""
    by_direction: dict[int, list[Line]] = {}
    for direction, word in _words(text_page, page):
        by_direction.setdefault(direction, []).append(word)
    for word in typed:
        level = by_direction.setdefault(0, [])
        level.append(replace(word, size=median_low(other.size for other in level or [word])))
    return [line for words in sorted(by_direction.values(), key=len, reverse=True) for line in _lines(words)]


def _words(text_page: Any, page: int) -> Iterator[tuple[int, Line]]:
    """Yield each word with its quarter turns, placed as if the page were turned to make it level."""
    handle = text_page.raw
    codes = (pdfium.FPDFText_GetUnicode(handle, at) for at in range(text_page.count_chars()))
    text = "".join(chr(code) if code < 0x110000 else " " for code in codes)
    matrix, x, y = pdfium.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
    page_box = text_page.page.get_bbox()
    for match in _WORD.finditer(text):
        first, last = match.start(), match.end() - 1
        pdfium.FPDFText_GetMatrix(handle, first, matrix)
        angle = math.degrees(math.atan2(matrix.b, matrix.a))
        if abs(angle - 90 * (turns := round(angle / 90))) > _STEEPEST_SKEW:
            continue  # A watermark.
        level = (-1j) ** turns
        # A word may start or end with a raised mark, so measure its middle.
        middle = (first + last + 1) // 2
        pdfium.FPDFText_GetMatrix(handle, middle, matrix)
        pdfium.FPDFText_GetCharOrigin(handle, middle, x, y)
        size = abs(pdfium.FPDFText_GetFontSize(handle, middle)) * math.hypot(matrix.c, matrix.d)
        boxes = [text_page.get_charbox(at, loose=True) for at in (first, last)]
        edges = [(complex(*corner) * level).real for box in boxes for corner in (box[:2], box[2:])]
        word = match[0].translate(_REPAIRS).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        baseline = -(complex(x.value, y.value) * level).imag
        top, bottom = sorted(-(complex(*corner) * level).imag for corner in (page_box[:2], page_box[2:]))
        depth = (baseline - top) / (bottom - top or 1)
        yield turns % 4, Line(word, min(edges), max(edges), baseline, round(size, 1) or 1.0, page, depth)


def _lines(words: list[Line]) -> list[Line]:
    """Keep the file's order for columns. Otherwise go by position, since numbers are often drawn apart."""
    runs = [[words[0]]]
    for before, word in pairwise(words):
        if _level(before, word) and word.left > before.left:
            runs[-1].append(word)
        else:
            runs.append([word])
    if _has_columns(runs):
        return list(map(_join, runs))
    rows: list[list[Line]] = []
    anchor = None
    for line, run in sorted(((_join(run), run) for run in runs), key=lambda pair: pair[0].baseline):
        if anchor and _level(anchor, line):
            rows[-1] += run
        else:
            anchor = line
            rows.append(run)
    return [_join(sorted(row, key=lambda word: word.left)) for row in rows]


def _level(one: Line, other: Line) -> bool:
    return abs(one.baseline - other.baseline) < _SAME_LINE * max(one.size, other.size)


def _has_columns(runs: list[list[Line]]) -> bool:
    long = sorted(map(_join, runs), key=lambda line: line.baseline)
    long = [line for line in long if len(line.text) > 5 * _WORDS_IN_A_COLUMN]
    side_by_side = sum(
        b.baseline - a.baseline < a.size and (a.right < b.left or b.right < a.left) for a, b in pairwise(long)
    )
    return side_by_side > max(1, len(long) // 10)


def _join(words: list[Line]) -> Line:
    text, cells = words[0].text, [(words[0].left, words[0].right)]
    for before, word in pairwise(words):
        is_cell = word.left - before.right > _CELL_GAP * word.size and not LABEL.fullmatch(text)
        text += f" | {word.text}" if is_cell else f" {word.text}"
        cells.append((word.left if is_cell else cells.pop()[0], word.right))
    sizes: Counter[float] = Counter()
    for word in words:
        sizes[word.size] += len(word.text)
    [(size, _)] = sizes.most_common(1)
    usual = next(word for word in words if word.size == size)
    return replace(usual, text=text, left=words[0].left, right=words[-1].right, cells=tuple(cells))
