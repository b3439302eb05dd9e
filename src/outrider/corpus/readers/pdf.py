"""PDF, by PDFium. Pages are counted from 1, as a viewer counts them."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

import pypdfium2  # type: ignore[import-untyped]

from outrider.corpus.readers.content import SCANNED, Content, UnreadableError
from outrider.corpus.readers.pdf_annotations import take_typed_text
from outrider.corpus.readers.pdf_lines import Line, page_lines
from outrider.corpus.readers.pdf_paragraphs import arrange
from outrider.corpus.readers.pdf_scans import find_scans, image_share
from outrider.corpus.readers.pdf_tables import align_cells

_PAGES_NAMED = 10
_NOT_A_TITLE = re.compile(r"(?i)^\S*$|^microsoft|^untitled|\.\w{3,4}$")
"""What programs fill in when the author gives none."""


def read_pdf(data: bytes, recognise: Callable[[Any, int], list[Line]] | None = None) -> Content:
    pages: dict[int, list[Line]] = {}
    printed: dict[int, list[Line]] = {}
    typed: dict[int, list[Line]] = {}
    image_shares: dict[int, float] = {}
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            title = document.get_metadata_value("Title")
            for number in range(1, len(document) + 1):
                with closing(document[number - 1]) as page:
                    typed[number] = take_typed_text(page, number)
                    if document.formenv:
                        # The fields' values become part of the page, once it is loaded again.
                        pypdfium2.raw.FPDFPage_Flatten(page.raw, pypdfium2.raw.FLAT_NORMALDISPLAY)
                with closing(document[number - 1]) as page:
                    text, image_shares[number] = page.get_textpage(), image_share(page)
                    printed[number] = page_lines(text, number)
                    lines = page_lines(text, number, typed[number]) if typed[number] else printed[number]
                    pages[number] = list(align_cells(lines))
            scanned = find_scans(printed, image_shares)
            if recognise:
                for number in scanned:
                    with closing(document[number - 1]) as page:
                        added = [replace(t, baseline=t.depth * page.get_height()) for t in typed[number]]
                        pages[number] = recognise(page, number) + added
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


def _in_one_size(pages: dict[int, list[Line]], scanned: list[int]) -> list[list[Line]]:
    """Keep a scanned page's rough size from making all its lines headings or footnotes."""
    size = median([line.size for lines in pages.values() for line in lines] or [1])
    return [[replace(line, size=size) if n in scanned else line for line in pages[n]] for n in pages]
