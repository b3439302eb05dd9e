"""A PDF page's characters into the words that show on it."""

import ctypes
import math
import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import pypdfium2.raw as pdfium  # type: ignore[import-untyped]

from outrider.corpus.readers.content import HIDDEN_TEXT, STRUCK_TEXT
from outrider.corpus.readers.notation import in_font, is_symbol_font
from outrider.corpus.readers.paragraphs import is_typewriter
from outrider.corpus.readers.pdf_drawings import Box, Drawing, address, colour

# PDFium writes U+0002 or U+FFFE for a hyphen at a line's end, and runs the next line on.
_WORD = re.compile("[^\\s\0\x02\ufffe]+[\x02\ufffe]?")
_SHAPES = re.compile("[\ufb00-\ufdff\ufe70-\ufefc]+")
"""Ligatures, and the joined forms of Arabic letters."""
_HYPHENS = str.maketrans("\x02\ufffe", "--")
_ACCENTS = dict(
    zip(
        "¨´`ˆ^˜~¯˘˙˚˝ˇ¸˛",
        "\u0308\u0301\u0300\u0302\u0302\u0303\u0303\u0304\u0306\u0307\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_STEEPEST_SKEW = 15
_STRIKE_HEIGHTS = 0.15, 0.5
"""Above the baseline, in font sizes."""
STRUCK = "\x7f"
"""Holds a struck word's place in its line, where a gap would part two cells."""
_MOST_UNREAD = 0.3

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
    as_code: str = ""
    """Its text with its gaps as spaces, if all of it is in a typewriter's font."""

    @property
    def from_edge(self) -> float:
        return min(self.depth, 1 - self.depth)


class _TypeSetting(NamedTuple):
    baseline: float
    size: float


class Words:
    """`by_direction` has the words by their quarter turns, placed as if the page were turned level."""

    def __init__(
        self, text_page: Any, number: int, drawing: Drawing, struck: Sequence[Box], warnings: set[str]
    ) -> None:
        self.by_direction: dict[int, list[Line]] = {}
        self._page, self._handle, self._number = text_page, text_page.raw, number
        self._drawing, self._struck, self._warnings = drawing, struck, warnings
        self._frame = Box(*text_page.page.get_bbox())
        self._matrix, self._x, self._y = pdfium.FS_MATRIX(), ctypes.c_double(), ctypes.c_double()
        self._name = ctypes.create_string_buffer(200)
        self._frames = [self._frame.turned((-1j) ** turns) for turns in range(4)]
        self._rectangle = pdfium.FS_RECTF()
        self._strokes: dict[complex, list[Box]] = {}
        codes = (pdfium.FPDFText_GetUnicode(self._handle, at) for at in range(text_page.count_chars()))
        self._text = "".join(chr(code) if code < 0x110000 else " " for code in codes)
        places = range(len(self._text))
        self._unmapped = {at for at in places if pdfium.FPDFText_HasUnicodeMapError(self._handle, at) > 0}
        self._unnamed = self._find_unnamed()
        self.is_unreadable = len(self._unnamed) > _MOST_UNREAD * len(self._text)
        """Its fonts don't say which letters they draw."""
        for match in [] if self.is_unreadable else _WORD.finditer(self._text):
            self._add(range(*match.span()))

    def _find_unnamed(self) -> set[int]:
        """With no map to Unicode, PDFium gives a glyph's number. In old TeX files that is its letter."""
        found = [at for at in self._unmapped if not is_symbol_font(self._font(at))]
        text = "".join(self._text[at] for at in found)
        if (
            len(re.findall("[a-z]", text)) > 0.6 * len(text)
            and len(re.findall("[aeiou]", text)) > len(text) / 5
        ):
            return {at for at in found if self._text[at] < " " and self._text[at] != "\x02"}
        return set(found)

    def _add(self, word: range) -> None:
        pdfium.FPDFText_GetMatrix(self._handle, word[0], self._matrix)
        angle = math.degrees(math.atan2(self._matrix.b, self._matrix.a))
        if abs(angle - 90 * (turns := round(angle / 90))) > _STEEPEST_SKEW:
            return  # A watermark.
        level, frame = (-1j) ** turns, self._frames[turns]
        first, last = self._place(word[0], level), self._place(word[-1], level)
        if self._is_unseen(word, first.size):
            return
        pieces = [(first, list(word))]
        if first != last or not self._text[word.start : word.stop].strip(".,;:()“”").isalpha():
            pieces = self._pieces(word, level)
        for place, piece in pieces:
            for is_struck, kept in self._by_striking(piece, place, level):
                self._warnings.update([STRUCK_TEXT] * is_struck)
                span, text = self._around(kept, level), STRUCK if is_struck else self._spell(kept, level)
                as_code = text if is_typewriter(self._font(kept[0])) else ""
                depth = (place.baseline + frame.top) / (frame.height or 1)
                line = Line(text, *span, *place, self._number, depth, (), as_code)
                self.by_direction.setdefault(turns % 4, []).append(line)

    def _pieces(self, word: range, level: complex) -> list[tuple[_TypeSetting, list[int]]]:
        """Divide a word where its type is raised or lowered."""
        pieces: list[tuple[_TypeSetting, list[int]]] = []
        for at in word:
            place = self._place(at, level)
            usual = pieces[-1][0] if pieces else None
            is_accent = self._text[at] in _ACCENTS or (at > word[0] and self._text[at - 1] in _ACCENTS)
            if usual and (
                is_accent or abs(place.baseline - usual.baseline) < 0.04 * max(usual.size, place.size)
            ):
                pieces[-1] = (place if is_accent or place.size > usual.size else usual, [*pieces[-1][1], at])
            else:
                pieces.append((place, [at]))
        return pieces

    def _place(self, at: int, level: complex) -> _TypeSetting:
        pdfium.FPDFText_GetMatrix(self._handle, at, self._matrix)
        pdfium.FPDFText_GetCharOrigin(self._handle, at, self._x, self._y)
        size = abs(pdfium.FPDFText_GetFontSize(self._handle, at)) * math.hypot(self._matrix.c, self._matrix.d)
        return _TypeSetting(-(complex(self._x.value, self._y.value) * level).imag, round(size, 1) or 1.0)

    def _box(self, at: int) -> Box:
        pdfium.FPDFText_GetLooseCharBox(self._handle, at, edges := self._rectangle)
        return Box(edges.left, edges.bottom, edges.right, edges.top)

    def _around(self, piece: Sequence[int], level: complex) -> Span:
        """Give where it starts and ends along its line."""
        ends = self._box(piece[0]), self._box(piece[-1])
        reach = [x * level.real - y * level.imag for box in ends for x, y in (box[:2], box[2:])]
        return min(reach), max(reach)

    def _font(self, at: int) -> str:
        self._name.value = b""
        pdfium.FPDFText_GetFontInfo(self._handle, at, self._name, len(self._name), None)
        return self._name.value.decode("latin-1")

    def _is_unseen(self, word: range, size: float) -> bool:
        """Find text off the page, blacked or whited out, or blank with no picture behind it, as OCR's has."""
        at = word[len(word) // 2]
        middle = self._box(at).middle
        if not self._frame.holds(middle):
            return True
        *ink, opacity = colour(pdfium.FPDFText_GetFillColor, self._handle, at)
        holder = pdfium.FPDFText_GetTextObject(self._handle, at)
        mode = pdfium.FPDFTextObj_GetTextRenderMode(holder)
        is_blank = mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE or (
            mode == pdfium.FPDF_TEXTRENDERMODE_FILL and (min(ink) > 250 or not opacity)
        )
        order = self._drawing.text_order.get(address(holder), math.inf)
        is_unseen = (is_blank and not any(box.holds(middle) for box in self._drawing.backdrops)) or any(
            # A larger shape may be clipped, or may frame the text.
            box.holds(middle) and size / 2 < min(box.width, box.height) < 4 * size and drawn > order
            for box, drawn in self._drawing.covers
        )
        self._warnings.update([HIDDEN_TEXT] * is_unseen)
        return is_unseen

    def _by_striking(
        self, piece: list[int], place: _TypeSetting, level: complex
    ) -> list[tuple[bool, list[int]]]:
        if level not in self._strokes:
            turned = (rule.turned(level) for rule in self._drawing.rules)
            self._strokes[level] = sorted((r for r in turned if r.width > r.height), key=_height)
        low, high = (share * place.size - place.baseline for share in _STRIKE_HEIGHTS)
        rules = self._strokes[level]
        near = rules[bisect_left(rules, low, key=_height) : bisect_right(rules, high, key=_height)]
        if not near and not self._struck:
            return [(False, piece)]

        def is_struck(at: int) -> bool:
            middle = self._box(at).middle
            crossing = (rule for rule in near if rule.left <= (middle * level).real <= rule.right)
            return any(box.holds(middle) for box in self._struck) or any(
                self._follows_text(rule, place.size, level) for rule in crossing
            )

        return [(struck, list(run)) for struck, run in groupby(piece, is_struck)]

    def _follows_text(self, rule: Box, size: float, level: complex) -> bool:
        """A stroke starts and ends with its words. A form's line that was typed across does not."""
        ends = (complex(x, _height(rule)) / level for x in (rule.left, rule.right))
        return all(self._page.get_index(end.real, end.imag, 1.5 * size, size / 2) is not None for end in ends)

    def _spell(self, piece: list[int], level: complex) -> str:
        text = self._text[piece[0] : piece[-1] + 1]
        if text.isascii() and text.isalnum() and not self._unmapped:
            return text
        letters = {at: self._letter(at) for at in piece}
        for at in [at for at in piece if letters[at] in _ACCENTS]:
            # TeX draws an accent as a glyph of its own, over its letter.
            middle = (self._box(at).middle * level).real
            for base in (at + 1, at - 1):
                if (
                    letters.get(base, "").isalpha()
                    and (box := self._box(base).turned(level)).left < middle < box.right
                ):
                    letter = letters[base].replace("ı", "i") + _ACCENTS[letters[at]]
                    letters[base], letters[at] = unicodedata.normalize("NFC", letter), ""
                    break
        text = "".join(letters.values()).translate(_HYPHENS)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return _SHAPES.sub(lambda shapes: unicodedata.normalize("NFKC", shapes[0]), text)

    def _letter(self, at: int) -> str:
        letter = self._text[at]
        if at in self._unnamed:
            return "\ufffd"
        is_private = "\ue000" <= letter <= "\uf8ff"
        if is_private or at in self._unmapped:
            font = self._font(at)
            # Word sets Symbol and Wingdings by their private codes, and LibreOffice draws both in OpenSymbol.
            letter = in_font(letter, "Symbol" if "OpenSymbol" in font else font)
        return "\ufffd" if "\ue000" <= letter <= "\uf8ff" else letter


def _height(rule: Box) -> float:
    return rule.middle.imag
