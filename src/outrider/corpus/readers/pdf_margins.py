"""What a page has besides its text: running headers, page numbers and footnotes."""

import re
from collections import Counter
from itertools import groupby

from outrider.corpus.readers.pdf_lines import Line

_EDGE_LINES = 3
_PAGE_NUMBER = re.compile(
    r"(?i)[-–—\s]*(?:page\s)?(?:\d{1,4}|(?-i:[ivx]{1,5}))(?:\s?(?:of|/)\s?\d+)?[-–—\s]*"
)
_OPENS_SECTION = re.compile(
    r"(?i)(?:article|section|part|chapter|schedule|exhibit|annex)\s\w+\W*$|\d+\.\d*\s"
)
_RULE = re.compile(r"[—–_\-]{3,}")
NOTE_MARK = re.compile(r"(\d{1,3}|[*†‡]+)\s?(?=[A-Z“\"‘\[§])")
_SMALL_PRINT = 0.92


def drop_running_lines(pages: list[list[Line]]) -> list[list[Line]]:
    """Drop the lines at a page's head or foot that other pages have in the same place."""
    edges = [_edges(page) for page in pages]
    lines = [line for sides in edges for line in {*sides[0], *sides[1]}]
    seen = Counter(key for line in lines for key in _keys(line))
    needed = 2 if len(pages) < 6 else 3
    repeated = {
        line
        for line in lines
        if any(seen[key] >= needed for key in _keys(line)) and not _OPENS_SECTION.match(line.text)
    }
    places = Counter(_place(line) for line in repeated)
    running: set[Line] = set()
    for side in (side for sides in edges for side in sides):
        for at, line in enumerate(side):
            # A header's wording may change with the chapter, while its place does not.
            in_usual_place = places[_place(line)] > len(pages) / 2 and not repeated.isdisjoint(side)
            is_number = _PAGE_NUMBER.fullmatch(line.text) and running.issuperset(side[:at])
            if not (line in repeated or in_usual_place or is_number):
                break
            running.add(line)
    kept = [[line for line in page if line not in running] for page in pages]
    # Pages that are all alike have no header to tell from their text.
    return [new or old for new, old in zip(kept, pages, strict=True)]


def name_parts(pages: list[list[Line]], kept: list[list[Line]]) -> dict[int, str]:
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


def split_footnotes(page: list[Line], body_size: float) -> tuple[list[Line], list[Line]]:
    """Footnotes are small print that ends a page, and starts with a rule or a mark."""
    start = len(page)
    while start and page[start - 1].size < _SMALL_PRINT * body_size:
        start -= 1
    if not (
        0 < start < len(page) and (_RULE.fullmatch(page[start].text) or NOTE_MARK.match(page[start].text))
    ):
        start = len(page)
    body, notes = (
        [line for line in part if not _RULE.fullmatch(line.text)] for part in (page[:start], page[start:])
    )
    return body, notes


def _edges(page: list[Line]) -> tuple[list[Line], list[Line]]:
    """Return the first lines and the last, each from the outside in."""
    downward = sorted(page, key=lambda line: line.baseline)
    return downward[:_EDGE_LINES], downward[::-1][:_EDGE_LINES]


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
