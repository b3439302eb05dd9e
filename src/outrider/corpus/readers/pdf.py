"""PDF, by PDFium. Pages are counted from 1, as a viewer counts them."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

import pypdfium2  # type: ignore[import-untyped]

from outrider.corpus.readers.content import SCANNED, Content, UnreadableError
from outrider.corpus.readers.pdf_lines import Line, page_lines
from outrider.corpus.readers.pdf_paragraphs import arrange

_LONGEST_STAMP = 200
"""A scan may have this many characters of real text, such as a court's stamp."""
_SCAN_COVERS = 0.5
_PAGES_NAMED = 10
_NOT_A_TITLE = re.compile(r"(?i)^\S*$|^microsoft|^untitled|\.\w{3,4}$")
"""What programs fill in when the author gives none."""


def read_pdf(data: bytes, recognise: Callable[[Any, int], list[Line]] | None = None) -> Content:
    pages: dict[int, list[Line]] = {}
    scanned: list[int] = []
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            title = document.get_metadata_value("Title")
            for number in range(1, len(document) + 1):
                _flatten(document, number - 1)
                with closing(document[number - 1]) as page:
                    pages[number] = page_lines(page.get_textpage(), number)
                    if _is_scan(page, pages[number]):
                        scanned.append(number)
                        pages[number] = recognise(page, number) if recognise else pages[number]
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise UnreadableError("it is encrypted: save a copy with no password") from None
        raise UnreadableError("it is damaged, or is not a PDF") from None
    title = "" if _NOT_A_TITLE.search(title) else title
    if not scanned:
        return Content(arrange(list(pages.values())), title)
    named = ", ".join(map(str, scanned[:_PAGES_NAMED])) + ", ..." * (len(scanned) > _PAGES_NAMED)
    scans = f"{len(scanned)} of its {len(pages)} pages (page {named})"
    if recognise:
        warning = f"{scans} came through OCR, which can misread"
        return Content(arrange(_in_one_size(pages, scanned)), title, (warning,))
    if not any(lines for number, lines in pages.items() if number not in scanned):
        raise UnreadableError(SCANNED)
    warning = f"scans fill {scans}, which stay unread: use --ocr"
    return Content(arrange(list(pages.values())), title, (warning,), needs_ocr=True)


def _flatten(document: Any, index: int) -> None:
    """Make the values in a form's fields part of the page, which must then be loaded again."""
    if document.formenv:
        with closing(document[index]) as page:
            pypdfium2.raw.FPDFPage_Flatten(page.raw, pypdfium2.raw.FLAT_NORMALDISPLAY)


def _is_scan(page: Any, lines: list[Line]) -> bool:
    characters = sum(len(line.text) for line in lines)
    if characters > _LONGEST_STAMP:
        return False
    boxes = [image.get_bounds() for image in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE])]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return bool(boxes) and (not characters or area > _SCAN_COVERS * page.get_width() * page.get_height())


def _in_one_size(pages: dict[int, list[Line]], scanned: list[int]) -> list[list[Line]]:
    """Keep a scanned page's rough size from making all its lines headings or footnotes."""
    size = median([line.size for lines in pages.values() for line in lines] or [1])
    return [[replace(line, size=size) if n in scanned else line for line in pages[n]] for n in pages]
