"""PowerPoint, by python-pptx. A slide is a page and a section, and its speaker's notes follow it."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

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


def _is_off(shape: Any, width: int, height: int) -> bool:
    """Authors park old drafts beside the slide. A title that is put there still names it in the outline."""
    if None in (shape.left, shape.top, shape.width, shape.height) or _purpose(shape.element) in _TITLES:
        return False
    return not (-shape.width <= shape.left <= width and -shape.height <= shape.top <= height)


def _purpose(shape: Element) -> str | None:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type")
