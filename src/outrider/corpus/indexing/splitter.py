"""Cutting a document into passages, and numbering them by their place in its section tree.

Passages follow one another with nothing lost or repeated, so a quote can be found across their borders.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, islice, takewhile
from math import ceil, inf

from outrider.corpus.indexing.outline import Extent, Outline
from outrider.corpus.language import LETTER
from outrider.corpus.readers.content import Block
from outrider.corpus.store import Passage

LONGEST_PASSAGE = 1200
_LONGEST_UNCUT = 900
_USUAL_LENGTH = 800
_SHORTEST_CUT = 200
_LONGEST_LEAD_IN = 200
_FEWEST_LETTERS = 60
_DEEPEST_ID = 3
_LONGEST_CAPTION = 60
_CLOSER = r"""["”’')]?"""
_ITEM = r"(?=\(\w{1,4}\)\s|[a-zA-Z][.)]\s[A-Z])"
_RUN_IN_ITEM = re.compile(rf"\.{_CLOSER}\s{_ITEM}")
# The end of a word that is unlikely to be an abbreviation.
_FULL_WORD = r"""(?:[a-z]{3}|[A-Z]{4}|\d{4}|[\])"”]|[^\x00-\x7f])"""
# Where to cut, and how many characters from the even length such a place is worth.
_BORDERS = [
    (re.compile(rf"(?:[.!?;:]{_CLOSER}|; and|; or)\n(?![a-z])"), 900),
    (_RUN_IN_ITEM, 900),
    (re.compile(rf"{_FULL_WORD}[.!?]{_CLOSER}\s(?![a-z\d])"), 700),
    (re.compile(rf"[;:](?:\sand|\sor)?\s{_ITEM}"), 550),
    (re.compile(r";\s(?!and\s|or\s)|\n(?![a-z])"), 400),
    (re.compile(f"[。！？](?<={LETTER}{{2}}.)[”」]?"), 700),
    (re.compile(f"；(?<={LETTER}{{2}}.)"), 400),
    (re.compile(r",\s"), 150),
    (re.compile(f"，(?<={LETTER}{{2}}.)"), 150),
    (re.compile(r"\s"), 0),
]
_WORTH_AFTER_CAPTION = 160
_WORTH_OF_A_CLAUSE = 500
_ENDS_IN_CAPTION = re.compile(r"(?:\n|[.;:]\s\(?\w{1,4}[.)]\s)[^.\n]+[.:]?\s\Z")


@dataclass(frozen=True)
class Piece:
    """A passage, before its document has a number."""

    place: tuple[int, ...]
    text: str
    section: str
    page: int | None


def split(blocks: list[Block]) -> list[Piece]:
    outline = Outline(blocks)
    text = outline.text
    if not text:
        return []
    spans = _merge_tiny(text, _attach_lead_ins(list(outline.spans())))
    parts = [part for span in spans for part in _cut(outline, span)]
    return [_piece(outline, place, part) for place, part in zip(_places(parts, 0, ()), parts, strict=True)]


def name_passages(document_id: str, pieces: list[Piece]) -> list[Passage]:
    return [
        Passage(":".join([document_id, *map(str, p.place)]), document_id, p.text, p.section, p.page)
        for p in pieces
    ]


def _piece(outline: Outline, place: tuple[int, ...], part: Extent) -> Piece:
    first, labels = outline.block_at(part.start), [heading.label for heading in part.headings]
    if first.columns:
        # The table's header is in an earlier passage, and figures mean nothing without it.
        labels.append(first.columns[:LONGEST_PASSAGE])
    return Piece(place, outline.shown(part.start, part.end), " > ".join(labels), first.page)


def _attach_lead_ins(spans: list[Extent]) -> list[Extent]:
    """Keep a heading, or a line that introduces a section, with the text that follows it."""
    attached: list[Extent] = []
    for before, span in zip([None, *spans], spans, strict=False):
        if before and before.headings:
            length = before.end - before.start
            is_bare = length <= len(before.headings[-1].label) + 2 and not before.headings[-1].clause
            leads_in = length <= _LONGEST_LEAD_IN and before.headings == span.headings[:-1]
            if is_bare or leads_in:
                span = replace(span, start=attached.pop().start)
        attached.append(span)
    return attached


def _merge_tiny(text: str, spans: list[Extent]) -> list[Extent]:
    """Join tiny neighbours, as on a contents page. One that is still tiny joins its closer relative."""

    def is_tiny(span: Extent) -> bool:
        sample = text[span.start : min(span.end, span.start + _LONGEST_UNCUT)]
        return len([*islice(filter(str.isalpha, sample), _FEWEST_LETTERS)]) < _FEWEST_LETTERS

    joined: list[Extent] = []
    for tiny, neighbours in groupby(spans, is_tiny):
        run = list(neighbours)
        joined += [Extent(run[0].start, run[-1].end, run[0].headings[: _shared(run)])] if tiny else run
    merged: list[Extent] = []
    for at, span in enumerate(joined):
        before, after = merged[-1] if merged else None, joined[at + 1] if at + 1 < len(joined) else None
        if not is_tiny(span) or not (before or after):
            merged.append(span)
        elif after and (not before or _belongs_with_next(text, before, span, after)):
            joined[at + 1] = replace(after, start=span.start)
        else:
            merged[-1] = replace(merged[-1], end=span.end)
    return merged


def _belongs_with_next(text: str, before: Extent, span: Extent, after: Extent) -> bool:
    closeness = _shared([span, after]) - _shared([span, before])
    # Between equals, what ends no sentence is a heading for what follows.
    return closeness > 0 if closeness else not text[span.start : span.end].rstrip().endswith(".")


def _shared(spans: Iterable[Extent]) -> int:
    """Count the sections that hold all these spans."""
    levels = zip(*(span.headings for span in spans), strict=False)
    return sum(1 for _ in takewhile(lambda headings: headings[0] is headings[-1], levels))


def _cut(outline: Outline, span: Extent) -> Iterator[Extent]:
    """Cut a long span into parts of about even length, at the strongest borders near those lengths."""
    start = span.start
    while (left := span.end - start) > _LONGEST_UNCUT:
        even = start + left // ceil(left / _USUAL_LENGTH)
        first, last = start + _SHORTEST_CUT, min(start + LONGEST_PASSAGE, span.end - _SHORTEST_CUT)
        end, worth = _best_border(outline, first, last, even)
        if left <= LONGEST_PASSAGE and worth < _WORTH_OF_A_CLAUSE:
            break  # One long sentence reads better whole.
        yield replace(span, start=start, end=end)
        start = end
    yield replace(span, start=start)


def _parts_a_row(outline: Outline, offset: int) -> bool:
    """A value means nothing without its row's name."""
    block = outline.block_at(offset)
    is_row = block.columns is not None and len(block.text) <= _LONGEST_UNCUT
    return is_row and block is outline.block_at(offset - 1)


def _best_border(outline: Outline, first: int, last: int, even: int) -> tuple[int, int]:
    """Give the place for a cut, and its worth."""
    text, best, best_merit = outline.prose, (even, 0), (False, -inf)
    for pattern, most in _BORDERS:
        if outline.has_paragraphs and pattern is _RUN_IN_ITEM:
            continue  # Items have their own paragraphs, so this is an abbreviation, such as `U. S. C.`
        # Most borders are too weak to win even at the even length, and need not be sought.
        for match in pattern.finditer(text, first, last) if (True, most) > best_merit else ():
            end, worth = match.end(), most
            if worth > _WORTH_AFTER_CAPTION and _ENDS_IN_CAPTION.search(text, end - _LONGEST_CAPTION, end):
                worth = _WORTH_AFTER_CAPTION
            if (merit := (not _parts_a_row(outline, end), worth - abs(end - even))) > best_merit:
                best, best_merit = (end, worth), merit
    return best


def _places(parts: list[Extent], level: int, parent: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """Number the parts of one section. A level that would tell nothing apart takes no segment."""
    if len(parent) == _DEEPEST_ID - 1 or all(len(part.headings) <= level for part in parts):
        yield from ((*parent, number) for number in range(1, len(parts) + 1))
        return
    groups = [list(group) for _, group in groupby(parts, lambda part: part.headings[level : level + 1])]
    if len(groups) == 1:
        yield from _places(parts, level + 1, parent)
        return
    for number, group in enumerate(groups, start=1):
        yield from _places(group, level + 1, (*parent, number)) if len(group) > 1 else [(*parent, number)]
