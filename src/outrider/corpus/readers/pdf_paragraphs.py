"""A PDF's lines into paragraphs and headings, apart from its running headers, page numbers and footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import median

from outrider.corpus.language import gap_between
from outrider.corpus.readers.content import Block, with_margins, with_notes
from outrider.corpus.readers.notation import write_number
from outrider.corpus.readers.paragraphs import (
    LABEL,
    LONGEST_HEADING,
    is_listing,
    is_typescript,
    settle_headings,
)
from outrider.corpus.readers.pdf_tables import LINE_END
from outrider.corpus.readers.pdf_words import Line

_HEADING_SIZE = 1.15
_LONGEST_COVER = 400
_LONGEST_CELL_LINES = 3
_PARAGRAPH_GAP = 1.25
_WORD = re.compile(r"[^\W\d_]+(?:-[^\W\d_]+)*")
_BROKEN_WORD = re.compile(rf"({_WORD.pattern})([-\u00ad])$")
_BROKEN_IN_CELL = re.compile(rf"({_WORD.pattern})-{LINE_END}(?=({_WORD.pattern}))")
_SENTENCE_END = re.compile(r"[.:;!?。][\"”’)\]]*[\d⁰¹²³⁴-⁹]{0,2}$")
# An opinion's outline: I, A, 1, each alone in the middle of a line.
_OUTLINE_MARKS = [re.compile(r"[IVX]{1,5}"), re.compile(r"[A-H]"), re.compile(r"[1-9]")]

_EDGE_LINES = 3
_MARGIN = 0.1
"""A share of the page's height."""
_SMALL_PRINT_MARGIN = 0.2
_SET_APART = 1.15
_PAGE_NUMBER = re.compile(r"(?i)[-–—\s]*(page\s)?(\d{1,4}|(?-i:[ivx]{1,5}))(?:\s?(?:of|/)\s?\d+)?[-–—\s]*")
_COUNTER = re.compile(r"(?i)\bpage\s\d+(?:\s?(?:of|/)\s?\d+)?|^\d{1,3}\s|\s\d{1,3}$")
_ROMAN = {write_number(number, "i"): number for number in range(1, 40)}
_OPENS_SECTION = re.compile(
    r"(?i)(?:article|section|part|chapter|schedule|exhibit|annex)\s\w+\W*$|\d+\.\d*\s"
)
_RULE = re.compile(r"[—–_\-]{3,}")
_NOTE_MARK = re.compile(r"(\d{1,3}|[*†‡]+)\s?(?=[A-Z“\"‘\[§])")
_SMALL_PRINT = 0.92


def arrange(printed: list[list[Line]]) -> list[Block]:
    printed = [page for page in printed if page]
    pages = _drop_running_lines(printed)
    if not pages:
        return []
    code = "\n".join(line.as_code for page in pages for line in page if line.as_code)
    if is_typescript(code, sum(len(line.text) for page in pages for line in page)):
        printed, pages = (
            [[replace(line, as_code="") for line in p] for p in each] for each in (printed, pages)
        )
    body_size, sizes = _usual_size(pages), {line.size for page in pages for line in page}
    heading_sizes = sorted((size for size in sizes if size > _HEADING_SIZE * body_size), reverse=True)
    spellings = Counter(s for page in pages for line in page for s in _spellings(line.text))
    parts = [_split_footnotes(page, body_size) for page in pages]
    body = _mend_words([line for lines, _ in parts for line in lines], spellings)
    notes = _mend_words([line for _, lines in parts for line in lines], spellings)
    blocks = _with_parts(_plain_cover(list(_paragraphs(body, heading_sizes))), _name_parts(printed, pages))
    whole = with_notes(list(_with_columns(settle_headings(blocks))), list(_notes(notes)))
    return with_margins(whole, _running_wordings(printed, pages))


def _with_columns(blocks: list[Block]) -> Iterator[Block]:
    """A row belongs to the table above if it has as many cells, though a few lines come between."""
    header, since = "", 0
    for block in blocks:
        since += 1
        if " | " in block.text and not block.is_code and not block.heading_level:
            goes_on = since <= _LONGEST_CELL_LINES and block.text.count("|") == header.count("|")
            block = replace(block, columns=header if goes_on and block.text != header else "")
            header, since = header if goes_on else block.text, 0
        yield block


def _plain_cover(blocks: list[Block]) -> list[Block]:
    """A cover sets its parties and date in large type too, but only its title heads anything."""
    cover = [block for block in blocks if block.page == 1]
    if len(cover) == len(blocks) or sum(len(block.text) for block in cover) > _LONGEST_COVER:
        return blocks
    title = min(cover, key=lambda block: block.heading_level or 99, default=None)
    return [b if b is title or b.page != 1 else replace(b, heading_level=None) for b in blocks]


def _with_parts(blocks: list[Block], names: dict[int, str]) -> Iterator[Block]:
    """Head each part with its name. Its own first heading is often the same for all, as a court's name is."""
    repeats = Counter(block.text for block in blocks if block.heading_level == 1)
    for page, group in groupby(blocks, lambda block: block.page):
        on_page = list(group)
        if page in names and any(repeats[block.text] > 1 for block in on_page):
            yield Block(names[page], 1, page)
            on_page = [replace(b, heading_level=None) if repeats[b.text] > 1 else b for b in on_page]
        yield from on_page


def _mend_words(lines: list[Line], spellings: Counter[str]) -> list[Line]:
    """Move a broken word's end up to its start."""

    def mend(word: re.Match[str]) -> str:
        return word[1] + "-" * _is_compound(word[1], word[2], spellings)

    for at, line in enumerate(lines):
        if LINE_END in line.text:
            lines[at] = replace(line, text=_BROKEN_IN_CELL.sub(mend, line.text).replace(LINE_END, ""))
    for at in range(len(lines) - 1):
        line, following = lines[at], lines[at + 1]
        if line.as_code or following.as_code:
            continue
        if (start := _BROKEN_WORD.search(line.text[-60:])) and (end := _WORD.match(following.text)):
            keeps_hyphen = start[2] == "-" and _is_compound(start[1], end[0], spellings)
            moved, _, rest = following.text.partition(" ")
            lines[at] = replace(line, text=line.text[:-1] + "-" * keeps_hyphen + moved)
            lines[at + 1] = replace(following, text=rest)
    return lines


def _spellings(text: str) -> Iterator[str]:
    """Yield each word, and each pair that a hyphen joins."""
    for compound in _WORD.findall(text.lower()):
        yield from (parts := compound.split("-"))
        yield from map("-".join, pairwise(parts))


def _is_compound(start: str, end: str, spellings: Counter[str]) -> bool:
    """Tell `state-law` from `juris-diction` by how the document spells them elsewhere."""
    head, tail = start.lower().rpartition("-")[2], end.lower().partition("-")[0]
    if spellings[head + tail] or spellings[f"{head}-{tail}"]:
        return spellings[f"{head}-{tail}"] > spellings[head + tail]
    # A compound breaks at its own hyphens. Each half has been counted once, here.
    in_chain = "-" in start + end and min(spellings[head], spellings[tail]) > 1
    return in_chain or (end[0].isupper() and not start.isupper())


def _paragraphs(lines: list[Line], heading_sizes: list[float]) -> Iterator[Block]:
    steps = [(b.baseline - a.baseline) / b.size for a, b in pairwise(lines) if b.baseline > a.baseline]
    spacing = median(sorted(steps)[: len(steps) // 2 + 1] or [1.2])
    for page, group in groupby(lines, lambda line: line.page):
        on_page = list(group)
        paragraphs = [[on_page[0]]]
        for before, line in pairwise(on_page):
            if _starts_paragraph(before, line, spacing, on_page):
                paragraphs.append([])
            paragraphs[-1].append(line)
        middle = (min(line.left for line in on_page) + max(line.right for line in on_page)) / 2
        for paragraph in paragraphs:
            if paragraph[0].as_code or is_listing("\n".join(line.text for line in paragraph)):
                yield Block(_listing(paragraph), page=page, is_code=True)
                continue
            text = _run_on(line.text for line in paragraph)
            yield Block(text, _heading_level(text, paragraph[0], heading_sizes, middle), page)


def _listing(lines: list[Line]) -> str:
    left = min(line.left for line in lines)
    indents = (min(80, round((line.left - left) / (0.6 * line.size))) for line in lines)
    return "\n".join(" " * n + (line.as_code or line.text) for n, line in zip(indents, lines, strict=True))


def _starts_paragraph(before: Line, line: Line, spacing: float, page: list[Line]) -> bool:
    if before.as_code or line.as_code:
        return not (before.as_code and line.as_code)
    if " | " in before.text or " | " in line.text or abs(before.size - line.size) > 0.1 * line.size:
        return True
    if line.baseline - before.baseline > _PARAGRAPH_GAP * spacing * line.size:
        return True
    first_word = line.text.partition(" ")[0]
    if not first_word or (first_word[0].islower() and not LABEL.fullmatch(first_word)):
        return False
    # Had the paragraph gone on, this word would have fitted on the line before.
    margin = max(other.right for other in page if other.left <= before.right)
    if margin - before.right > min(len(first_word) + 3, 20) * 0.6 * line.size:
        return not (before.text.isupper() and line.text.isupper() and len(before.text) > 20)
    is_indented = line.left > before.left + line.size / 2
    return bool(_SENTENCE_END.search(before.text)) and (is_indented or bool(LABEL.fullmatch(first_word)))


def _heading_level(text: str, line: Line, heading_sizes: list[float], middle: float) -> int | None:
    if line.size in heading_sizes and len(text) <= LONGEST_HEADING and any(map(str.isalpha, text)):
        return heading_sizes.index(line.size) + 1
    if abs((line.left + line.right) / 2 - middle) < line.size:
        for depth, mark in enumerate(_OUTLINE_MARKS, start=1):
            if mark.fullmatch(text):
                return len(heading_sizes) + depth
    return None


def _notes(lines: list[Line]) -> Iterator[Block]:
    notes: list[tuple[int, list[str]]] = []
    number = 0
    for line in lines:
        mark = _NOTE_MARK.match(line.text)
        # A line of a citation can start with a figure too, so a note's number must be the next or the first.
        if mark and (not mark[1].isdigit() or int(mark[1]) in (1, number + 1) or not number):
            number = int(mark[1]) if mark[1].isdigit() else number
            notes.append((line.page, [f"[^{mark[1]}] {line.text[mark.end() :]}"]))
        elif notes and notes[-1][0] == line.page:
            notes[-1][1].append(line.text)
        else:
            notes.append((line.page, [line.text]))
    return (Block(_run_on(texts), page=page) for page, texts in notes)


def _run_on(texts: Iterable[str]) -> str:
    joined = ""
    for text in filter(None, texts):
        is_tight = not joined or re.search(r"\S[-–—]$", joined[-2:])
        joined += text if is_tight else gap_between(joined, text) + text
    return joined


def _usual_size(pages: list[list[Line]]) -> float:
    sizes: Counter[float] = Counter()
    for line in (line for page in pages for line in page):
        sizes[line.size] += len(line.text)
    # Small print can outweigh the text that it annotates.
    return max((size for size, count in sizes.items() if count >= max(sizes.values()) / 2), default=1)


def _drop_running_lines(pages: list[list[Line]]) -> list[list[Line]]:
    """Drop page numbers, and the lines in a top or bottom margin that other pages have in the same place."""
    sides = [sorted(page, key=lambda line: way * line.baseline) for page in pages for way in (1, -1)]
    lines = {line for side in sides for line in side[:_EDGE_LINES]}
    seen = Counter(key for line in lines for key in _keys(line))
    needed = 2 if len(pages) < 6 else 3
    numbers = _page_numbers(lines)
    repeated = {
        line
        for line in lines
        if any(seen[key] >= needed for key in _keys(line))
        and not _OPENS_SECTION.match(line.text)
        and (line in numbers or not _PAGE_NUMBER.fullmatch(line.text))
    }
    places = Counter(_place(line) for line in repeated)
    marginal = numbers | _in_margins(sides, _usual_size(pages))
    running: set[Line] = set()
    for side in (side[:_EDGE_LINES] for side in sides):
        for at, line in enumerate(side):
            # A header's wording may change with the chapter, while its place does not.
            in_usual_place = places[_place(line)] > len(pages) / 2 and not repeated.isdisjoint(side)
            if not (line in repeated or in_usual_place or line in numbers):
                break
            if line in marginal:
                running.update(side[: at + 1])
    kept = [[line for line in page if line not in running] for page in pages]
    # Pages that are all alike have no header to tell from their text.
    return [new or old for new, old in zip(kept, pages, strict=True)]


def _running_wordings(pages: list[list[Line]], kept: list[list[Line]]) -> list[str]:
    """List what the dropped lines say, without the figures that count the pages."""
    body = {line for page in kept for line in page}
    dropped = [line for page in pages for line in page if line not in body]
    seen = Counter(line.text for line in dropped)
    return [
        line.text if seen[line.text] > max(1, len(pages) / 3) else _COUNTER.sub("", line.text)
        for line in dropped
        if not _PAGE_NUMBER.fullmatch(line.text)
    ]


def _name_parts(pages: list[list[Line]], kept: list[list[Line]]) -> dict[int, str]:
    """Find a header that changes with the part, such as `Syllabus`. Give each wording by its first page."""
    headers = []
    for page, body in zip(pages, kept, strict=True):
        top = min(line.baseline for line in body)
        if above := [line for line in page if line.baseline < top and not re.search(r"\d", line.text)]:
            headers.append(max(above, key=lambda line: line.baseline))
    firsts = [next(run) for _, run in groupby(headers, lambda line: line.text)]
    # A wording that comes back is one of a pair for left and right pages.
    names_parts = 1 < len(firsts) == len({line.text for line in firsts})
    return {line.page: line.text for line in firsts} if names_parts else {}


def _split_footnotes(page: list[Line], body_size: float) -> tuple[list[Line], list[Line]]:
    """Footnotes are small print that ends a page, and starts with a rule or a mark."""
    start = len(page)
    while start and page[start - 1].size < _SMALL_PRINT * body_size:
        start -= 1
    if not (
        0 < start < len(page) and (_RULE.fullmatch(page[start].text) or _NOTE_MARK.match(page[start].text))
    ):
        start = len(page)
    body, notes = (
        [line for line in part if not _RULE.fullmatch(line.text)] for part in (page[:start], page[start:])
    )
    return body, notes


def _page_numbers(lines: set[Line]) -> set[Line]:
    """A bare figure may be a quantity, unless it counts with the pages."""
    matches = {line: match for line in lines if (match := _PAGE_NUMBER.fullmatch(line.text))}
    offsets = {
        line: (int(match[2]) if match[2].isdigit() else _ROMAN.get(match[2], 0)) - line.page
        for line, match in matches.items()
    }
    pages = Counter(offset for offset, _ in {(offset, line.page) for line, offset in offsets.items()})
    return {
        line
        for line, offset in offsets.items()
        if matches[line][1] or pages[offset] > 1 or (offset == 0 and line.from_edge < _MARGIN)
    }


def _in_margins(sides: list[list[Line]], body_size: float) -> set[Line]:
    """Find the lines near an edge that are in small print, or further from the text than its own gaps."""
    apart: dict[Line, bool] = {}
    for side in sides:
        gaps = [abs(a.baseline - b.baseline) for a, b in pairwise(side)]
        if len(side) > 2 and side[-1].from_edge < _MARGIN:
            gaps[-1] = side[-1].size  # It leads to the other margin.
        for at, line in enumerate(side[:-1][:_EDGE_LINES]):
            # On a short page, the last lines are near the top.
            if (line.depth < 0.5) == (side[0].baseline < side[-1].baseline):
                apart[line] = gaps[at] > _SET_APART * max(gaps[at + 1 : at + 4], default=2 * line.size)
    # The pages vote, since a heading or a full page can hide the gap on some.
    votes, voters = Counter(_place(line) for line in apart if apart[line]), Counter(map(_place, apart))
    return {
        line
        for line in apart
        if (line.size < _SMALL_PRINT * body_size and line.from_edge < _SMALL_PRINT_MARGIN)
        or (line.from_edge < _MARGIN and 3 * votes[_place(line)] >= voters[_place(line)])
    }


def _place(line: Line) -> tuple[int, int]:
    return round(line.baseline / 3), round(line.size)


def _keys(line: Line) -> set[tuple[int, str]]:
    """List what stays the same between pages: the text, or the text with one figure counting the pages."""
    text = line.text
    counted = [
        f"{text[: figure.start()]}<{int(figure[0]) - line.page}>{text[figure.end() :]}"
        for figure in re.finditer(r"\d{1,6}", text)
    ]
    return {(_place(line)[0], wording) for wording in [text, *counted]}
