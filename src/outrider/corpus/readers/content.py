"""What every reader yields, whatever the file's format, and how one turns bytes into text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice

MAX_TEXT_CHARACTERS = 20_000_000
SCANNED = "its pages are scans, or in fonts that don't name their letters: use --ocr"
TRACKED_CHANGES = "it has tracked changes, which were read as accepted"
STRUCK_TEXT = "it has struck-through text, which was read as deleted"
HIDDEN_TEXT = "it has hidden text, which was left out"
COMMENTS = "it has comments, which were left out"
EMBEDDED = "it has an embedded file or object, which stays unread: save that as a file of its own"
INCLUDES = "it draws in text from other files, which is indexed only as those files"
LARGE_PICTURE = "it has a large picture, and any text in that stays unread: save it as PDF and use --ocr"
TEST_QUESTIONS = "it has a sheet of test questions, which was left out so that no search finds the answers"
UNKNOWN_SIGNS = "some of its signs can't be told, and read as \ufffd"
TOO_LONG = f"it has more than {MAX_TEXT_CHARACTERS:,} characters of text: split it"
TOO_DEEP = "it is too large or too deeply nested to read: split it"
LARGE_PICTURE_INCHES = 15
"""In square inches: more than a logo or a signature."""

_USUAL = ["utf-8", "windows-1252"]
# Any bytes pass for Windows-1252. These are another alphabet's words, UTF-8 with a damaged byte, or the
# accents of DOS and the old Mac.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{5}|\xc3[\xa0-\xbf]|\xe2\x80[\x80-\xbf]|[a-z][\x82\x8a\x8e\x9f]")
# A sign that stands apart, as in "50 µg", says nothing of the language.
_IN_A_WORD = re.compile(rb"[\xc0-\xff][A-Za-z\xc0-\xff]|[a-z][\xc0-\xff]|[a-z][\x9a-\x9f\xa1-\xbf][a-z]")
_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1258), 932, 949)] + ["gb18030", "big5hkscs"]
_BESIDE, _MOST_ACCENTS, _WESTERN_ODDS = 12, 200, 1.5


class UnreadableError(Exception):
    """A file or row can't be indexed. The message is the reason, for the list of what was skipped."""


@dataclass(frozen=True)
class Block:
    """A heading, or running text in which a blank line starts a paragraph."""

    text: str
    heading_level: int | None = None
    page: int | None = None
    is_paragraph: bool = False
    """Its format marks where paragraphs start, which plain text may have lost."""
    is_code: bool = False
    """Its line breaks and indents have meaning, and are kept."""
    columns: str | None = None
    """Set on a table's row: the table's header, or nothing if it has none or this is it."""


@dataclass(frozen=True)
class Content:
    blocks: list[Block]
    title: str = ""
    warnings: tuple[str, ...] = ()
    needs_ocr: bool = False
    """Some pages are scans that were left unread."""

    def __post_init__(self) -> None:
        if not any(block.text.strip() for block in self.blocks):
            causes = (cause for cause in (TEST_QUESTIONS, LARGE_PICTURE) if cause in self.warnings)
            raise UnreadableError(next(causes, "it has no text"))

    def warning(self, reason: str) -> "Content":
        return replace(self, warnings=(*self.warnings, reason))


def with_notes(blocks: list[Block], notes: list[Block]) -> list[Block]:
    """Put footnotes in a last section, so that none interrupts a sentence."""
    return [*blocks, Block("Notes", 1, notes[0].page), *notes] if notes else blocks


def with_margins(blocks: list[Block], lines: Iterable[str]) -> list[Block]:
    """Give what the pages repeat once, at the end. A line that only counted the pages is dropped."""
    page = blocks[-1].page if blocks else None
    counter = re.compile(r"(?i)\bpage(?:\s+\d*\s*(?:of|/)\s*\d*)?\W*$")
    wordings = dict.fromkeys(" ".join(counter.sub("", line).split()).strip("|-–— ") for line in lines)
    kept = [Block(text, page=page) for text in wordings if re.sub(r"\bof\b|\W", "", text)]
    return [*blocks, Block("Page headers and footers", 1, page), *kept] if kept else blocks


def decode(data: bytes, declared: str | None = None) -> str:
    """Read UTF-8, Windows-1252, UTF-16 with its byte-order mark, or the encoding that the file declares."""
    from bs4.dammit import UnicodeDammit

    if not data:
        return ""
    found = UnicodeDammit(data, user_encodings=["utf-8", declared, *_USUAL] if declared else _USUAL)
    text, encoding = found.unicode_markup or "", found.original_encoding or "utf-8"
    is_known = encoding == declared or encoding.startswith("utf")
    if "\0" in text:
        raise UnreadableError("it holds NUL bytes, so it is not text: save it as UTF-8")
    if found.contains_replacement_characters or not (is_known or (encoding in _USUAL and _is_western(data))):
        raise UnreadableError("it is not UTF-8, UTF-16 or Windows-1252 text: save it as UTF-8")
    return text


def _is_western(data: bytes) -> bool:
    """The detector's guess is never read, since it is wrong too often on a few words."""
    import chardet

    if _NOT_WESTERN.search(data):
        return False
    # Only what stands beside the accents is judged, or an English page would outvote its one Czech name.
    places = {found.start() // _BESIDE for found in islice(_IN_A_WORD.finditer(data), _MOST_ACCENTS)}
    near = sorted({place + step for place in places for step in (-1, 0, 1) if place + step >= 0})
    sample = b"".join(data[place * _BESIDE : (place + 1) * _BESIDE] for place in near)
    if not sample:
        return True
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_CODE_PAGES)
    readings = [
        (sample.decode(each["encoding"] or "cp1252", "replace"), each["confidence"]) for each in guesses
    ]
    western = max((odds for text, odds in readings if text == sample.decode("cp1252", "replace")), default=0)
    return western * _WESTERN_ODDS >= readings[0][1]
