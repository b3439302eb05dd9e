"""A document's text as one string, divided by its headings and numbered clauses."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import dedent

from outrider.corpus.readers.content import Block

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

_GAP = re.compile(r"\s(?:\s+|(?<! ))")
_SHORT_PARAGRAPH = re.compile(r"^[^\n]{4,70}(?=\n)", re.MULTILINE)
_CAPTION_END = re.compile(r"[.:;](?:\s|$)|\n|\s[-–—]\s|\s\(\w{1,4}\)")
_CHINESE_HEADING = re.compile(
    r"第(?<![^\n\t]第)[\d零一二三四五六七八九十百千]+([章节節条條])(?: [^\s，。]{1,20}(?!\S))?"
)
_CHINESE_LEVELS = {"章": 21, "节": 22, "節": 22, "条": 23, "條": 23}
"""Chapter, section and article, below any level that a format marks."""
_LONGEST_LABEL = 100
_RUNNING_HEADER_REPEATS = 3


@dataclass(frozen=True)
class NumberedClause:
    start: int
    number_end: int
    number: tuple[int, ...]
    is_division: bool
    """An article, part or chapter, under which clauses may count from 1 again."""
    stands_alone: bool
    """Plainly a clause, even with no neighbour in its count."""


@dataclass(frozen=True)
class Heading:
    start: int
    label: str
    level: int | None = None
    """Set where the file's format marks the heading."""
    clause: NumberedClause | None = None

    def contains(self, later: "Heading") -> bool:
        if self.level:
            return not later.level or later.level > self.level
        if later.level or not self.clause or not later.clause or later.clause.is_division:
            return False
        own, other = self.clause.number, later.clause.number
        return other[: len(own)] == own if len(other) > len(own) else self.clause.is_division


@dataclass(frozen=True)
class Extent:
    start: int
    end: int
    headings: tuple[Heading, ...]
    """The sections that it lies in, outermost first."""


class Outline:
    """`text` keeps one character for each gap: newline for a paragraph, tab for a line, or a space.

    Code keeps its gaps whole. `prose` is `text` with the code blanked out, so that none passes for a clause.
    """

    def __init__(self, blocks: list[Block]) -> None:
        self._marked: list[Heading] = []
        self._block_starts: list[int] = []
        self._blocks: list[Block] = []
        self.has_paragraphs = any(block.is_paragraph for block in blocks)
        texts, start = [], 0
        for block in blocks:
            if text := _code(block.text) if block.is_code else _GAP.sub(_one_character, block.text.strip()):
                if block.heading_level:
                    label = " ".join(text.split())[:_LONGEST_LABEL]
                    self._marked.append(Heading(start, label, block.heading_level))
                self._block_starts.append(start)
                self._blocks.append(block)
                texts.append(text)
                start += len(text) + 1
        self.text = "\n".join(texts)
        self.prose = "\n".join(
            re.sub(r"\S", "_", text) if block.is_code else text
            for block, text in zip(self._blocks, texts, strict=True)
        )

    def block_at(self, offset: int) -> Block:
        return self._blocks[self._block_at(offset)]

    def shown(self, start: int, end: int) -> str:
        """Write a stretch as a passage has it. Prose runs on, while code and rows keep their lines."""
        shown, was_line = "", False
        for at in range(self._block_at(start), self._block_at(end - 1) + 1):
            block, following = self._blocks[at], self._block_starts[at + 1 : at + 2]
            text = self.text[max(start, self._block_starts[at]) : min([end, *following])]
            if text := text.lstrip("\n").rstrip() if block.is_code else " ".join(text.split()):
                is_line = block.is_code or block.columns is not None
                shown += ("\n" if is_line or was_line else " ") * bool(shown) + text
                was_line = is_line
        return shown

    def spans(self) -> Iterator[Extent]:
        """Cover the text with one span for each heading, up to the next."""
        start = 0
        path: tuple[Heading, ...] = ()
        for heading in self._headings():
            if heading.start > start:
                yield Extent(start, heading.start, path)
            while path and not path[-1].contains(heading):
                path = path[:-1]
            start, path = heading.start, (*path, heading)
        yield Extent(start, len(self.text), path)

    def _block_at(self, offset: int) -> int:
        return bisect_right(self._block_starts, offset) - 1

    def _headings(self) -> list[Heading]:
        clauses = _find_clauses(self.prose, self.has_paragraphs)
        ends = [*(clause.start for clause in clauses[1:]), len(self.text)]
        numbered = [_numbered(self.text, clause, end) for clause, end in zip(clauses, ends, strict=False)]
        # Where the author marked headings, a line of capitals is just emphasis.
        found = numbered if len(self._marked) > 1 else [*numbered, *_capitals(self.prose, numbered)]
        if self.has_paragraphs:
            found = [heading for heading in found if heading.clause or " | " not in heading.label]
        found = found + [
            Heading(match.start(), match[0], _CHINESE_LEVELS[match[1]])
            for match in _CHINESE_HEADING.finditer(self.prose)
        ]
        marked_blocks = {self._block_at(heading.start) for heading in self._marked}
        found = [heading for heading in found if self._block_at(heading.start) not in marked_blocks]
        return sorted([*self._marked, *found], key=lambda heading: heading.start)


def _find_clauses(text: str, has_paragraphs: bool) -> list[NumberedClause]:
    """A number opens a clause if it stands where one could, and is part of a count."""
    candidates = list(_candidates(text, has_paragraphs))
    divisions = _counted([clause for clause in candidates if clause.is_division])
    others = _counted([clause for clause in candidates if not clause.is_division])
    return sorted(divisions + others, key=lambda clause: clause.start)


def _candidates(text: str, has_paragraphs: bool) -> Iterator[NumberedClause]:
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
            yield NumberedClause(start, end, number, not match["digits"], stands_alone)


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


def _counted(candidates: list[NumberedClause]) -> list[NumberedClause]:
    """Keep the numbers that follow one another. Contents pages and annexes each have their own count."""
    counts: list[list[NumberedClause]] = []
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


def _code(text: str) -> str:
    lines = "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines())
    # A gap as long as a passage would make an empty one.
    return re.sub(r"(\s{100})\s+", r"\1", re.sub(r"\n{3,}", "\n\n", dedent(lines))).strip("\n")


def _one_character(gap: re.Match[str]) -> str:
    lines = len(f"x{gap[0]}x".splitlines())
    return "\n" if lines > 2 else "\t" if lines == 2 or len(gap[0]) > 2 else " "


def _numbered(text: str, clause: NumberedClause, end: int) -> Heading:
    """Label a clause with its number, and with its caption if it has one."""
    rest = text[clause.number_end : min(end, clause.number_end + 2 * _LONGEST_LABEL)].lstrip()
    caption = _CAPTION_END.split(rest, maxsplit=1)[0]
    if not _is_caption(caption):
        caption = caption.partition("\t")[0]
    if not _is_caption(caption):
        capitals = re.match(r"(?:[A-Z][A-Z,&/'-]{2,}\s)+(?=[A-Z][a-z])", caption)
        caption = capitals[0] if capitals else ""
    label = " ".join(f"{text[clause.start : clause.number_end]} {caption}".split())
    return Heading(clause.start, label[:_LONGEST_LABEL], clause=clause)


def _is_caption(text: str) -> bool:
    words = text.split()
    return len(words) <= 5 or (len(words) <= 12 and not any(w.islower() and len(w) > 4 for w in words))


def _capitals(text: str, numbered: list[Heading]) -> Iterator[Heading]:
    """Find the lines of capitals that head a section without a number."""
    lines = [line for line in _SHORT_PARAGRAPH.finditer(text) if line[0].isupper() and line[0][0].isalpha()]
    repeats = Counter(line[0] for line in lines)
    starts = [heading.start for heading in numbered]
    for line in lines:
        after = bisect_right(starts, line.end())
        last = numbered[after - 1] if after else None
        following = numbered[after].clause if after < len(numbered) else None
        is_caption_of_last = last and line.start() < last.start + len(last.label)
        interrupts_count = last and following and following.number[-1] > 1 and len(following.number) > 1
        if not (
            is_caption_of_last
            or interrupts_count
            or line[0][-1] in ".,;"
            or repeats[line[0]] >= _RUNNING_HEADER_REPEATS
        ):
            yield Heading(line.start(), " ".join(line[0].split()))
