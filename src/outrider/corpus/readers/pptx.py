"""PowerPoint, by python-pptx. A slide is a page and a section, and its speaker's notes follow it."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pptx.opc.constants import RELATIONSHIP_TYPE
from pptx.package import Package

from outrider.corpus.readers.content import (
    COMMENTS,
    EMBEDDED,
    HIDDEN_TEXT,
    LARGE_PICTURE,
    Block,
    Content,
    with_margins,
)
from outrider.corpus.readers.drawings import graphic_blocks, text_blocks
from outrider.corpus.readers.markup import Archive, Element, attribute, name_of, parse_xml
from outrider.corpus.readers.paragraphs import settle_code

_TITLES = "title", "ctrTitle"
_MARGINS = "ftr", "hdr", "dt", "sldNum"
_SHAPES = "sp", "grpSp", "graphicFrame", "pic", "cxnSp"
_LARGE_SHARE = 0.5
_ROW_HEIGHT = 182_880
"""A fifth of an inch: shapes whose tops are nearer than this stand side by side."""
_FILLS = [f"{{*}}{name}Fill" for name in ("no", "solid", "grad", "blip", "patt", "grp")]
_CLEAR, _UNKNOWN = "clear", "unknown"
"""What a colour may be, besides six hex digits."""
_UNFILLED_TABLES = None, "{2D5ABB26-0587-4C30-8999-92F81FD0307C}", "{5940675A-B579-460E-94D1-54222C63F5DA}"
"""The ids of the table styles "No Style, No Grid" and "No Style, Table Grid"."""


def read_pptx(data: bytes) -> Content:
    archive = Archive(data, "a PowerPoint")
    if "ppt/presentation.xml" not in archive.names:
        raise archive.damaged
    # `pptx.Presentation` would refuse a slide show or a template.
    deck = Package.open(io.BytesIO(data)).presentation_part.presentation
    warnings = {COMMENTS for name in archive.names if name.startswith("ppt/comments/")}
    size = deck.slide_width or 0, deck.slide_height or 0
    blocks: list[Block] = []
    margins: list[str] = []
    for number, slide in enumerate(deck.slides, start=1):
        if slide.element.get("show") in ("0", "false"):
            warnings.add(HIDDEN_TEXT)
            continue
        warnings.update([HIDDEN_TEXT] * _SlideColours(slide).erase_invisible_text())
        found = list(_Slide(slide, size, margins, warnings).blocks())
        if found and not found[0].heading_level:
            found.insert(0, Block(f"Slide {number}", 1))
        blocks += (replace(block, page=number, is_paragraph=True) for block in settle_code(found))
    title = next((b.text for b in blocks if b.heading_level and b.text != f"Slide {b.page}"), "")
    return Content(with_margins(blocks, margins), title, tuple(sorted(warnings)))


class _Slide:
    def __init__(self, slide: Any, size: tuple[int, int], margins: list[str], warnings: set[str]) -> None:
        self._slide, self._area, self._margins, self._warnings = slide, size[0] * size[1], margins, warnings
        self._parked = {shape.element for shape in slide.shapes if all(size) and _is_off(shape, *size)}
        # A placeholder may take its place from the slide's layout.
        self._places = {shape.element: (shape.top or 0, shape.left or 0) for shape in slide.shapes}

    def blocks(self) -> Iterator[Block]:
        yield from self._shapes(self._slide.shapes.element)
        layout = self._slide.slide_layout
        for shape in (*layout.shapes, *layout.slide_master.shapes):
            if shape.has_text_frame and not shape.is_placeholder:
                self._margins += (b.text for b in text_blocks(shape.element.txBody, self._warnings))
        if self._slide.has_notes_slide and (frame := self._slide.notes_slide.notes_placeholder) is not None:
            bodies = frame.element.iter("{*}txBody")
            if notes := [block for body in bodies for block in text_blocks(body, self._warnings)]:
                yield from (Block("Speaker's notes:"), *notes)

    def _shapes(self, group: Element) -> Iterator[Block]:
        # A shape with an equation comes with a picture of itself, for old versions.
        shapes = [
            e for child in group for e in (child[0] if name_of(child) == "AlternateContent" else [child])
        ]
        for shape in sorted((shape for shape in shapes if name_of(shape) in _SHAPES), key=self._order):
            if attribute(shape.find("*/{*}cNvPr"), "hidden") in ("1", "true"):
                continue
            if shape in self._parked:
                self._warnings.update([HIDDEN_TEXT] * any(text.text for text in shape.iter("{*}t")))
            elif name_of(shape) == "grpSp":
                yield from self._shapes(shape)
            else:
                yield from self._shape(shape)

    def _order(self, shape: Element) -> tuple[bool, int, int]:
        offset = next(shape.iter("{*}off"), None)
        top, left = self._places.get(shape) or (int(attribute(offset, key) or 0) for key in "yx")
        return _purpose(shape) not in _TITLES, round(top / _ROW_HEIGHT), left

    def _shape(self, shape: Element) -> Iterator[Block]:
        if (body := shape.find("{*}txBody")) is not None:
            blocks = list(text_blocks(body, self._warnings))
            if _purpose(shape) in _MARGINS:
                self._margins += (block.text for block in blocks)
            elif _purpose(shape) in _TITLES and blocks:
                yield Block(" ".join(block.text for block in blocks), 1)
            else:
                yield from blocks
        for graphic in shape.iterfind("{*}graphic/{*}graphicData/*"):
            blocks = graphic_blocks(graphic, self._part, self._warnings)
            self._warnings.update([] if blocks else [EMBEDDED])
            yield from blocks
        if name_of(shape) == "pic" and (size := shape.find(".//{*}xfrm/{*}ext")) is not None:
            is_large = int(size.get("cx", 0)) * int(size.get("cy", 0)) > _LARGE_SHARE * self._area
            self._warnings.update([LARGE_PICTURE] * is_large)

    def _part(self, id: str | None) -> Element:
        return parse_xml(self._slide.part.related_part(id).blob)


class _SlideColours:
    """Finds text that has the colour of all that is behind it. Where a colour is unknown, text stays."""

    def __init__(self, slide: Any) -> None:
        master = slide.slide_layout.slide_master
        self._pages = slide, slide.slide_layout, master
        self._theme = parse_xml(master.part.part_related_by(RELATIONSHIP_TYPE.THEME).blob)
        maps = (
            each for page in self._pages for each in page.element.iter("{*}overrideClrMapping", "{*}clrMap")
        )
        self._roles = dict(next(maps).attrib)

    def erase_invisible_text(self) -> bool:
        """Return whether there was any."""
        slide, layout, master = self._pages
        inherited, erased = [*master.shapes, *layout.shapes], False
        behind = [(shape, fills) for shape in inherited if (fills := self._fills(shape.element))]
        # A placeholder takes its fill from the layout's, wherever it has been moved.
        of_placeholders = {fill for shape, fills in behind if shape.is_placeholder for fill in fills}
        for shape in slide.shapes:
            behind += [(shape, fills)] if (fills := self._fills(shape.element)) else []
            for run in shape.element.iter("{*}r"):
                if (ink := self._ink(run)) == _UNKNOWN or not (run.findtext("{*}t") or "").strip():
                    continue
                grounds = {self._fill(next(run.iterancestors("{*}sp", "{*}tc")))}
                if grounds == {_CLEAR}:
                    grounds = {fill for other, fills in behind if _overlap(shape, other) for fill in fills}
                    grounds |= {self._background(), *(of_placeholders if shape.is_placeholder else ())}
                if ink == _CLEAR or grounds == {ink}:
                    run.find("{*}t").text, erased = " ", True
        return erased

    def _ink(self, run: Element) -> str:
        marks = ("ln/{*}solidFill", "ln/{*}gradFill", "highlight", "effectLst/*", "hlinkClick")
        if any(run.find(f"{{*}}rPr/{{*}}{mark}") is not None for mark in marks):
            return _UNKNOWN
        if own := self._paint(run.find("{*}rPr")):
            return own
        # A drawn shape's style makes its text white, even after its fill is taken away.
        shape = next(run.iterancestors("{*}sp"), None)
        if shape is None or shape.find(".//{*}ph") is not None or shape.find(".//{*}lstStyle/*") is not None:
            return _UNKNOWN
        return self._colour(shape.find("{*}style/{*}fontRef/*"))

    def _fills(self, shape: Element) -> set[str]:
        """List the colours that a shape or a group puts behind later text."""
        fills = {self._fill(part) for part in shape.iter("{*}sp", "{*}tc", "{*}pic", "{*}cxnSp")}
        has_graphic = any(name_of(each) != "tbl" for each in shape.iterfind(".//{*}graphicData/*"))
        return (fills | {_UNKNOWN} if has_graphic else fills) - {_CLEAR}

    def _fill(self, part: Element) -> str:
        match name_of(part):
            case "sp":
                is_styled = attribute(part.find("{*}style/{*}fillRef"), "idx") not in (None, "0")
                return self._paint(part.find("{*}spPr")) or (_UNKNOWN if is_styled else _CLEAR)
            case "tc":
                table = next(part.iterancestors("{*}tbl"))
                is_styled = table.findtext("{*}tblPr/{*}tableStyleId") not in _UNFILLED_TABLES
                is_styled |= table.find("{*}tblPr/{*}tableStyle") is not None
                own = self._paint(part.find("{*}tcPr")) or (_UNKNOWN if is_styled else _CLEAR)
                return self._paint(table.find("{*}tblPr")) or own if own == _CLEAR else own
        return _UNKNOWN

    def _background(self) -> str:
        given = next(
            (each for page in self._pages for each in page.element.iterfind("{*}cSld/{*}bg/*")), None
        )
        if given is None or name_of(given) == "bgPr":
            return self._paint(given) or "FFFFFF"
        # Style 1001 is the theme's first background, in the colour that is given here.
        first = self._theme.find(".//{*}bgFillStyleLst/*")
        is_plain = first is not None and name_of(first) == "solidFill" and first.find("*/*") is None
        return self._colour(given.find("*")) if is_plain and given.get("idx") == "1001" else _UNKNOWN

    def _paint(self, properties: Element | None) -> str | None:
        if properties is None or (fill := next(properties.iterchildren(*_FILLS), None)) is None:
            return None
        if name_of(fill) == "solidFill":
            return self._colour(fill.find("*"))
        return _CLEAR if name_of(fill) == "noFill" else _UNKNOWN

    def _colour(self, colour: Element | None) -> str:
        if colour is None:
            return _UNKNOWN
        if changes := {(name_of(each), each.get("val")) for each in colour} - {("alpha", "100000")}:
            return _CLEAR if ("alpha", "0") in changes else _UNKNOWN
        value = colour.get("lastClr") or colour.get("val", "")
        if name_of(colour) == "schemeClr":
            name = self._roles.get(value, value)
            return self._colour(self._theme.find(f".//{{*}}clrScheme/{{*}}{name}/*"))
        value = {"white": "FFFFFF", "black": "000000"}.get(value, value.upper())
        return value if re.fullmatch("[0-9A-F]{6}", value) else _UNKNOWN


def _overlap(one: Any, other: Any) -> bool:
    """A shape that is turned, or whose place is not given, may be anywhere."""
    boxes = [(each.left, each.top, each.width, each.height) for each in (one, other)]
    if None in (*boxes[0], *boxes[1]) or any(
        each.element.find("*/{*}xfrm[@rot]") is not None for each in (one, other)
    ):
        return True
    (x, y, width, height), (left, top, across, down) = boxes
    return bool(x <= left + across and left <= x + width and y <= top + down and top <= y + height)


def _is_off(shape: Any, width: int, height: int) -> bool:
    """Authors park old drafts beside the slide. A title that is put there still names it in the outline."""
    if None in (shape.left, shape.top, shape.width, shape.height) or _purpose(shape.element) in _TITLES:
        return False
    return not (-shape.width <= shape.left <= width and -shape.height <= shape.top <= height)


def _purpose(shape: Element) -> str | None:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type")
