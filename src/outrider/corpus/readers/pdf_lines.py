"""A PDF page's words into lines, in reading order."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median_low

from outrider.corpus.readers.notation import TICKED, grouped, lowered, raised
from outrider.corpus.readers.paragraphs import LABEL
from outrider.corpus.readers.pdf_drawings import Box, Drawing
from outrider.corpus.readers.pdf_tables import cell_text, find_grids, row_lines
from outrider.corpus.readers.pdf_unruled import Table, find_unruled
from outrider.corpus.readers.pdf_words import STRUCK, Line, Words
from outrider.corpus.readers.tables import Cell

_CELL_GAP = 2.0
"""In font sizes, as are the other distances here."""
_ALIGNED_CELL_GAP = 0.7
_SAME_LINE = 0.55
_TOUCHING = 0.12
_WORDS_IN_A_COLUMN = 4
_RIGHT_TO_LEFT = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff]")
_LEFT_TO_RIGHT = re.compile("[A-Za-z]")
_CROSSES = {"X", "x", "✓", "✔", "✗", "✘", "•", "●"}
_BULLET = re.compile(r"[^\w\s]")


def page_lines(words: Words, drawing: Drawing, typed: Sequence[Line] = ()) -> list[Line]:
    """`typed` is text from outside the page's own, which takes its place among the words."""
    by_direction = {turns: list(found) for turns, found in words.by_direction.items()}
    for word in typed:
        level_words = by_direction.setdefault(0, [])
        level_words.append(replace(word, size=median_low(other.size for other in level_words or [word])))
    lines: list[Line] = []
    for turns, found in sorted(by_direction.items(), key=lambda each: -len(each[1])):
        level = (-1j) ** turns
        rules = [rule.turned(level) for rule in drawing.rules]
        marks = [] if lines else [(box.turned(level), sign) for box, sign in drawing.marks]
        lines += _with_tables(_with_marks(_with_fractions(found, rules), marks), rules)
    return lines


def _with_tables(words: list[Line], rules: list[Box]) -> list[Line]:
    tables = []
    for grid in find_grids(rules):
        inside = [word for word in words if grid.holds(word)]
        if inside and (rows := grid.rows(inside, _cell_lines)):
            tables.append(rows)
            words = [word for word in words if not grid.holds(word)]
    taken: set[Line] = set()
    for table in find_unruled(words, rules):
        inside = [word for row in table for cell in row for word in cell]
        if not any(_RIGHT_TO_LEFT.search(word.text) for word in inside):
            tables.append(_unruled_rows(table, inside))
            taken.update(inside)
    lines = _lines([word for word in words if word not in taken], _uprights(rules))
    for rows in filter(None, tables):
        first = rows[0]
        in_line = [at for at, line in enumerate(lines) if line.left < first.right and first.left < line.right]
        at = max(
            (at + 1 for at in in_line if lines[at].baseline < first.baseline), default=min(in_line or [0])
        )
        lines[at:at] = rows
    return lines


def _cell_lines(words: list[Line]) -> list[str]:
    return [line.text for line in _lines(words, [])]


def _unruled_rows(table: Table, words: list[Line]) -> list[Line]:
    cells = [[Cell(cell_text(_cell_lines(cell)).replace(" | ", " ")) for cell in row] for row in table]
    firsts = {at: next(word for cell in row for word in cell) for at, row in enumerate(table)}
    return row_lines(cells, firsts, words, (min(w.left for w in words), max(w.right for w in words)))


def _with_marks(words: list[Line], marks: list[tuple[Box, str]]) -> list[Line]:
    """Set each drawn check box among the words of its line."""
    words = list(words)
    for box, sign in marks:
        level = [w for w in words if abs(box.middle.imag + w.baseline - 0.3 * w.size) < 0.6 * w.size]
        inside = [w for w in level if box.left < (w.left + w.right) / 2 < box.right]
        if not level or any(word.text not in _CROSSES for word in inside):
            continue
        nearest = min(level, key=lambda word: abs(word.left - box.right))
        mark = replace(nearest, text=TICKED if inside else sign, left=box.left, right=box.right, as_code="")
        words.insert(words.index(nearest) + (nearest.left < box.left), mark)
        words = [word for word in words if word not in inside]
    return words


def _with_fractions(words: list[Line], rules: list[Box]) -> list[Line]:
    """Join figures that stand over and under a short bar, in a line of text."""
    for bar in [rule for rule in rules if rule.height < 1.5 < rule.width < 60][:200]:
        y = -bar.middle.imag
        close = [word for word in words if abs(word.baseline - y) < 1.3 * word.size]
        stacked = [word for word in close if bar.left - 1 < word.left and word.right < bar.right + 1]
        over, under = (
            [w for w in stacked if w.baseline < y],
            [w for w in stacked if w.baseline > y + w.size / 2],
        )
        beside = [
            word
            for word in close
            if 0.1 < (word.baseline - y) / word.size < 0.45
            and 0 <= max(word.left - bar.right, bar.left - word.right) + 1 < word.size
        ]
        if over and under and beside:
            text = "/".join(grouped(_join(part).text) for part in (over, under))
            # Inset, so that it stays apart from a whole number before it.
            fraction = replace(beside[0], text=text, left=bar.middle.real, right=bar.right, as_code="")
            words = [fraction if w is over[0] else w for w in words if w is over[0] or w not in over + under]
    return words


def _uprights(rules: list[Box]) -> list[Box]:
    """Join the upright rules, which a table may draw a row at a time, and sort them from the left."""
    joined: list[Box] = []
    for rule in sorted(
        (r for r in rules if r.height > r.width), key=lambda r: (round(r.middle.real), r.bottom)
    ):
        if (
            joined
            and abs(joined[-1].middle.real - rule.middle.real) < 1
            and 0 <= rule.bottom - joined[-1].bottom < joined[-1].height + 2
        ):
            joined[-1] = joined[-1]._replace(top=max(rule.top, joined[-1].top))
        else:
            joined.append(rule)
    return sorted(joined, key=_across)


def _across(rule: Box) -> float:
    return rule.middle.real


def _lines(words: list[Line], uprights: list[Box]) -> list[Line]:
    """Keep the file's order for columns. Otherwise go by position, since numbers are often drawn apart."""
    runs = [words[:1]] if words else []
    for before, word in pairwise(words):
        goes_on = word.left > before.left or _RIGHT_TO_LEFT.search(before.text + word.text)
        if _level(max(before, runs[-1][0], key=lambda each: each.size), word) and goes_on:
            runs[-1].append(word)
        else:
            runs.append([word])
    rows = runs if _has_columns(runs) else _by_position(runs)
    rows = list(_short_columns([_spaced_words(sorted(row, key=lambda word: word.left)) for row in rows]))
    opens_cell = {*_aligned_cells(rows), *_ruled_cells(rows, uprights)}
    return [line for row in rows if (line := _join(row, opens_cell)).text.strip(" |")]


def _by_position(runs: list[list[Line]]) -> list[list[Line]]:
    rows: list[list[Line]] = []
    anchor = None
    for line, run in sorted(((_usual(run), run) for run in runs), key=lambda pair: pair[0].baseline):
        if anchor and _level(anchor, line):
            rows[-1] += run
        else:
            anchor = line
            rows.append(list(run))
    return rows


def _level(one: Line, other: Line) -> bool:
    return abs(one.baseline - other.baseline) < _SAME_LINE * max(one.size, other.size)


def _has_columns(runs: list[list[Line]]) -> bool:
    long = sorted(
        (_join(sorted(run, key=lambda word: word.left)) for run in runs), key=lambda line: line.baseline
    )
    long = [line for line in long if len(line.text) > 5 * _WORDS_IN_A_COLUMN]
    side_by_side = sum(
        b.baseline - a.baseline < a.size and (a.right < b.left or b.right < a.left) for a, b in pairwise(long)
    )
    return side_by_side > max(1, len(long) // 10)


def _short_columns(rows: list[list[Line]]) -> Iterator[list[Line]]:
    """Read a few lines in columns one by one, if sentences run on down each. A table's don't."""
    at = 0
    while at < len(rows):
        starts = [b.left for a, b in pairwise(rows[at]) if b.left - a.right > 1.2 * b.size]
        end = at + 1
        while starts and end < len(rows) and _keeps_gutters(rows[end - 1], rows[end], starts):
            end += 1
        columns: list[list[list[Line]]] = [[] for _ in range(len(starts) + 1)]
        for row in rows[at:end]:
            places = [bisect_right(starts, word.left + word.size) for word in row]
            for column in set(places):
                columns[column].append([w for w, place in zip(row, places, strict=True) if place == column])
        is_prose = end - at > 1 and all(map(_runs_on, columns))
        yield from [line for column in columns for line in column] if is_prose else rows[at:end]
        at = end


def _keeps_gutters(above: list[Line], row: list[Line], starts: list[float]) -> bool:
    is_next = 0 < row[0].baseline - above[0].baseline < 1.7 * row[0].size
    return is_next and not any(w.left < start - w.size < w.right for w in row for start in starts)


def _runs_on(column: list[list[Line]]) -> bool:
    texts = [" ".join(word.text for word in line) for line in column]
    width = max((line[-1].right - line[0].left for line in column), default=0)
    unended = [(line, text) for line, text in zip(column[:-1], texts, strict=False) if text[-1] not in ".!?:"]
    return (
        any(
            len(a) > 5 * _WORDS_IN_A_COLUMN and a[-1] not in ".!?:" and b[0].islower()
            for a, b in pairwise(texts)
        )
        and all(line[-1].right - line[0].left > 0.7 * width for line, _ in unended)
        and any(text[-1] in ".!?" for text in texts)
    )


def _spaced_words(row: list[Line]) -> list[Line]:
    """Close up a heading whose letters are set wide apart."""
    closed: list[Line] = []
    for is_short, group in groupby(row, lambda word: len(word.text.rstrip(".,:")) <= 2):
        letters = list(group)
        text, gaps = "".join(w.text for w in letters), [b.left - a.right for a, b in pairwise(letters)]
        is_spaced = is_short and len(letters) > 3 and len(text) <= 1.25 * len(letters)
        is_word = len(set(filter(str.isalpha, text))) > 3 and list(text) != sorted(text)
        is_word &= text.rstrip(".,:").isalnum() and (text.isupper() or len(text) > 5)
        is_even = len({letter.size for letter in letters}) == 1
        if not (
            is_spaced and is_word and is_even and 0 < (usual := median_low(gaps)) < 0.8 * letters[0].size
        ):
            closed += letters
            continue
        closed.append(letters[0])
        for gap, letter in zip(gaps, letters[1:], strict=True):
            if gap < usual + 0.17 * letter.size:
                closed[-1] = replace(closed[-1], text=closed[-1].text + letter.text, right=letter.right)
            else:
                closed.append(letter)
    return closed


def _ruled_cells(rows: list[list[Line]], uprights: list[Box]) -> Iterator[Line]:
    for before, word in (pair for row in rows if uprights for pair in pairwise(row)):
        first, last = (
            bisect_left(uprights, before.right - 1, key=_across),
            bisect_right(uprights, word.left + 1, key=_across),
        )
        # A frame around a few words is lower than a table.
        if any(r.bottom < -word.baseline < r.top and r.height > 2 * word.size for r in uprights[first:last]):
            yield word


def _aligned_cells(rows: list[list[Line]]) -> Iterator[Line]:
    """Find narrow gaps that three rows in turn have in one place, with a straight edge beside them."""
    gaps = [
        [(a, b) for a, b in pairwise(row) if b.left - a.right > _ALIGNED_CELL_GAP * b.size and not b.as_code]
        for row in rows
    ]

    def matches(gap: tuple[Line, Line], others: list[tuple[Line, Line]]) -> list[Line]:
        before, word = gap
        return [
            b
            for a, b in others
            if max(a.right, before.right) < min(b.left, word.left)
            and min(abs(b.left - word.left), abs(b.right - word.right)) < 0.3
        ]

    for above, row, below in zip(gaps, gaps[1:], gaps[2:], strict=False):
        for gap in row:
            if (over := matches(gap, above)) and (under := matches(gap, below)):
                yield from (*over, gap[1], *under)


def _usual(words: list[Line]) -> Line:
    sizes: Counter[float] = Counter()
    for word in words:
        sizes[word.size] += len(word.text)
    [(size, _)] = sizes.most_common(1)
    return next(word for word in words if word.size == size)


def _join(words: list[Line], opens_cell: set[Line] | None = None) -> Line:
    """`words` go from left to right."""
    cells, base = [[words[0]]], words[0]
    for before, word in pairwise(words):
        gap, size = word.left - before.right, max(word.size, base.size)
        is_label = len(cells) == 1 == len(cells[0]) and LABEL.fullmatch(base.text)
        is_item = len(cells) == 1 == len(cells[0]) and (is_label or _BULLET.fullmatch(base.text))
        shift = (base.baseline - word.baseline) / size
        is_script = (
            gap < 2 * _TOUCHING * size
            and (0.25 if word.size > 0.85 * size else 0.04) < abs(shift)
            and word.size <= base.size
        )
        if (gap > _CELL_GAP * word.size and not is_label) or (word in (opens_cell or ()) and not is_item):
            cells.append([word])
        elif is_script or (gap < _TOUCHING * size and _was_divided(before, word) and base.size >= word.size):
            text = word.text if not is_script else raised(word.text) if shift > 0 else lowered(word.text)
            cells[-1][-1] = replace(
                cells[-1][-1], text=(cells[-1][-1].text + text).replace(STRUCK, ""), right=word.right
            )
        else:
            cells[-1].append(word)
        base = base if is_script else word
    whole = "".join(word.text for word in words)
    from_right = len(_RIGHT_TO_LEFT.findall(whole)) > len(_LEFT_TO_RIGHT.findall(whole))
    cells = cells[::-1] if from_right else cells
    return replace(
        _usual(words),
        text=" | ".join(
            " ".join(_in_reading_order([w.text for w in cell if w.text != STRUCK], from_right))
            for cell in cells
        ),
        left=words[0].left,
        right=words[-1].right,
        cells=tuple((cell[0].left, cell[-1].right) for cell in cells),
        as_code=_typed(words) if all(word.as_code for word in words) else "",
    )


def _was_divided(before: Line, word: Line) -> bool:
    return abs(before.baseline - word.baseline) > 0.04 * word.size or before.size != word.size


def _typed(words: list[Line]) -> str:
    pitch = (words[0].right - words[0].left) / len(words[0].text) or 1
    gaps = (min(80, round((b.left - a.right) / pitch)) for a, b in pairwise(words))
    rest = "".join(" " * gap + word.text for gap, word in zip(gaps, words[1:], strict=True))
    return (words[0].text + rest).replace(STRUCK, "")


def _in_reading_order(words: list[str], from_right: bool) -> list[str]:
    """Turn Hebrew and Arabic round, and leave a phrase in the other direction as it stands."""
    other = _LEFT_TO_RIGHT if from_right else _RIGHT_TO_LEFT
    runs = groupby(words[::-1] if from_right else words, lambda word: bool(other.search(word)))
    return [word for is_other, run in runs for word in list(run)[:: -1 if is_other else 1]]
