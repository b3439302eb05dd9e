"""Finding numbered clauses in running text, where a line break may or may not announce them.

The text has one character for each gap: a newline between paragraphs, a tab for a line break or a wide
gap, and otherwise a space. A number opens a clause if it stands where one could, and is part of a count.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_NUMBER = re.compile(
    r"""(?<!\S)(?:
        (?P<division>(?i:article|part|chapter))\s(?P<ordinal>\d{1,3}|[IVXL]{1,7})(?!\w|\.\d)
      | (?P<roman>[IVX]{1,6})(?=\.\s)
      | (?P<word>(?i:section|clause|article)\s|§\s?)?(?P<digits>\d{1,3}(?:\.\d{1,2}){0,4})(?!\.?\d)
    )(?P<mark>\.|\s?[:–—-](?=\s))?""",
    re.VERBOSE,
)
_OPENING = re.compile(r"""\s?(?:\(\w{1,4}\)\s)?["“‘'\[]*([^\W\d_]|\*)""")
_REFERRING_WORD = re.compile(
    r"(?i)(?:sub-?)?(?:sections?|clauses?|articles?|paragraphs?|exhibits?|schedules?|annex|appendix|items?"
    r"|rules?|figures?|tables?|versions?|see|§+|(?:nos?|secs?|arts?|paras?|figs?|pp?|vol|cf|e\.g)\.)"
)
_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50}
_OPEN_COUNTS = 8
_LONGEST_INNER_LIST = 4000


@dataclass(frozen=True)
class Clause:
    start: int
    number_end: int
    number: tuple[int, ...]
    is_division: bool
    """An article, part or chapter, under which clauses may count from 1 again."""
    stands_alone: bool
    """Plainly a clause, even with no neighbour in its count."""


def find_clauses(text: str, has_paragraphs: bool = False) -> list[Clause]:
    candidates = list(_candidates(text, has_paragraphs))
    divisions = _counted([clause for clause in candidates if clause.is_division])
    others = _counted([clause for clause in candidates if not clause.is_division])
    return sorted(divisions + others, key=lambda clause: clause.start)


def _candidates(text: str, has_paragraphs: bool) -> Iterator[Clause]:
    previous_end = -1
    for match in _NUMBER.finditer(text):
        start, end = match.span()
        opening = _OPENING.match(text, end)
        if not opening or opening[1].islower() or start == previous_end + 1 > 0:
            continue
        named = bool(match["division"] or match["word"])
        gap = text[start - 1] if start else "\n"
        figures = match["ordinal"] or match["roman"] or match["digits"]
        number = tuple(map(int, figures.split("."))) if figures[0].isdigit() else (_roman(figures),)
        if len(number) == 1 and not named and match["mark"] != "." and not _heads_line(text, start, end):
            continue
        if has_paragraphs and gap == " " and len(number) == 1 and not match["division"]:
            continue  # The end of a citation, such as `Tr. 31. The court`.
        before = text[max(0, start - 40) : start].split()
        if _could_open(before[-1] if before else "", gap, match[0], named):
            previous_end = end
            stands_alone = gap == "\n" and (named or len(number) > 1)
            yield Clause(start, end, number, not match["digits"], stands_alone)


def _heads_line(text: str, start: int, end: int) -> bool:
    """Tell `7 Payment` from a page number or a quantity."""
    starts_line = not start or text[start - 1] == "\n"
    return starts_line and text[end] != "\n" and bool(re.match(r"\s\w{3}[^\n]{0,60}\n", text[end : end + 70]))


def _could_open(word_before: str, gap: str, label: str, named: bool) -> bool:
    """Tell a clause's own number from a reference to it, by the word before."""
    if _REFERRING_WORD.fullmatch(word_before.lstrip("([")):
        # A heading may end in `Rules` or `Schedule`. Hardly any ends in `Section`.
        return gap == "\n" and not word_before.lower().startswith(("sec", "clause", "para", "art", "§"))
    if gap == "\n" or word_before.rstrip("\"”’')")[-1:] in (".", ":", ";", "]", "。"):
        return True
    if word_before.islower() or word_before.endswith(","):
        # Mid-sentence, only a line of its own sets a number apart.
        return gap == "\t" and not named and word_before not in ("to", "through", "in", "of", "and", "or")
    # After a heading or a page number. In a sentence of capitals, `UNDER SECTION 9` looks the same.
    return not named or gap == "\t" or label.isupper() != word_before.isupper() or label.endswith(".1")


def _counted(candidates: list[Clause]) -> list[Clause]:
    """Keep the numbers that follow one another. Contents pages and annexes each have their own count."""
    counts: list[list[Clause]] = []
    for clause in candidates:
        recent = range(len(counts) - 1, max(-1, len(counts) - 1 - _OPEN_COUNTS), -1)
        fits = [(step, -at) for at in recent if (step := _step(counts[at][-1].number, clause.number))]
        if not fits:
            counts.append([clause])
            continue
        at = -min(fits)[1]
        if clause.start - counts[at][-1].start < _LONGEST_INNER_LIST:
            # What came between two neighbours was a list inside the first, or stray figures.
            del counts[at + 1 :]
        counts.append(counts.pop(at))
        counts[-1].append(clause)
    return [clause for count in counts for clause in count if len(count) > 1 or clause.stands_alone]


def _step(last: tuple[int, ...], number: tuple[int, ...]) -> int | None:
    """Return 1 if `number` comes right after `last`, 2 if one or two are missing between, or else None."""
    for level, (old, new) in enumerate(zip((*last, 0), number, strict=False)):
        if new != old:
            advance = new - old + sum(max(0, figure - 1) for figure in number[level + 1 :])
            return min(advance, 2) if new > old and advance <= 3 else None
    return None


def _roman(numeral: str) -> int:
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    return sum(
        -value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True)
    )
