"""PDF, by PDFium, and scanned pages by Tesseract. Pages are counted from 1, as a viewer counts them.

A page's shapes (`pdf_drawings`) and characters (`pdf_words`) become lines (`pdf_lines`, `pdf_tables`,
`pdf_unruled`), and all the pages' lines become paragraphs (`pdf_paragraphs`).
"""

import ctypes
import io
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

import pypdfium2  # type: ignore[import-untyped]
import pypdfium2.raw as pdfium  # type: ignore[import-untyped]
from lxml import html

from outrider.corpus.readers.content import COMMENTS, EMBEDDED, SCANNED, Content, UnreadableError
from outrider.corpus.readers.isolation import ocr_languages
from outrider.corpus.readers.pdf_drawings import Box, read_drawing
from outrider.corpus.readers.pdf_lines import page_lines
from outrider.corpus.readers.pdf_paragraphs import arrange
from outrider.corpus.readers.pdf_tables import align_cells
from outrider.corpus.readers.pdf_words import Line, Words

_PAGES_NAMED = 10
_FEW_SHAPES = 50
_NOT_A_TITLE = re.compile(r"(?i)^\S*$|^microsoft|^untitled|\.\w{3,4}$")
"""What programs fill in when the author gives none."""

_TYPED_SIZE = 11.0
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
_TYPED = pdfium.FPDF_ANNOT_FREETEXT, pdfium.FPDF_ANNOT_CARET
_NO_COMMENTS = pdfium.FPDF_ANNOT_LINK, pdfium.FPDF_ANNOT_WIDGET, pdfium.FPDF_ANNOT_POPUP

_SCAN_COVERS = 0.5
_STAMP_MARGIN = 0.15
_STRAY_CHARACTERS = 200
"""A scan may have this much real text of its own, such as a signature."""
_LONGEST_STAMP = 1500
"""More than this is a page's text even if it repeats, as in two copies on a letterhead."""

_OCR_SCALE = 300 / 72
_LONGEST_SIDE_PIXELS = 5000
_OCR_SECONDS = 100
_OCR_LINES = ("ocr_line", "ocr_header", "ocr_caption", "ocr_textfloat")


def read_pdf(data: bytes, recognise: Callable[[Any, int], list[Line]] | None = None) -> Content:
    pages: dict[int, list[Line]] = {}
    printed: dict[int, list[Line]] = {}
    typed: dict[int, list[Line]] = {}
    image_shares: dict[int, float] = {}
    unreadable: set[int] = set()
    warnings: set[str] = set()
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            document.init_forms()
            title = document.get_metadata_value("Title")
            warnings.update([EMBEDDED] * bool(document.count_attachments()))
            for number in range(1, len(document) + 1):
                with closing(document[number - 1]) as page:
                    typed[number], struck = _take_annotations(page, number, warnings)
                    if document.formenv:
                        # The fields' values become part of the page, once it is loaded again.
                        pypdfium2.raw.FPDFPage_Flatten(page.raw, pypdfium2.raw.FLAT_NORMALDISPLAY)
                with closing(document[number - 1]) as page:
                    drawing, image_shares[number] = read_drawing(page), _image_share(page)
                    words = Words(page.get_textpage(), number, drawing, struck, warnings)
                    printed[number] = page_lines(words, drawing)
                    # Letters may also be drawn as outlines, which only OCR can read.
                    if words.is_unreadable or (not printed[number] and len(drawing.backdrops) > _FEW_SHAPES):
                        unreadable.add(number)
                    lines = page_lines(words, drawing, typed[number]) if typed[number] else printed[number]
                    pages[number] = list(align_cells(lines))
            scanned = sorted({*_find_scans(printed, image_shares), *unreadable})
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
        return Content(arrange(list(pages.values())), title, tuple(sorted(warnings)))
    named = ", ".join(map(str, scanned[:_PAGES_NAMED])) + ", ..." * (len(scanned) > _PAGES_NAMED)
    scans = f"{len(scanned)} of its {len(pages)} pages (page {named})"
    if recognise:
        warning = f"{scans} came through OCR, which can misread"
        return Content(arrange(_in_one_size(pages, scanned)), title, (warning, *sorted(warnings)))
    if not any(lines for number, lines in pages.items() if number not in scanned):
        raise UnreadableError(SCANNED)
    warning = f"scans or fonts that don't name their letters fill {scans}, which stay unread: use --ocr"
    return Content(arrange(list(pages.values())), title, (warning, *sorted(warnings)), needs_ocr=True)


def read_scan(page: Any, number: int) -> list[Line]:
    scale = min(_OCR_SCALE, _LONGEST_SIDE_PIXELS / max(page.get_size()))
    image = io.BytesIO()
    page.render(scale=scale, grayscale=True).to_pil().save(image, "PPM")
    languages = ocr_languages()
    # Page mode 1 turns a sideways scan upright.
    command = ["tesseract", "-", "-", "--dpi", f"{72 * scale:.0f}", "--psm", "1", "-l", languages, "hocr"]
    result = subprocess.run(command, input=image.getvalue(), capture_output=True, timeout=_OCR_SECONDS)
    if result.returncode:
        cause = " ".join(result.stderr.decode(errors="replace").split())[:200]
        raise UnreadableError(f"Tesseract failed on page {number}: {cause}")
    found = [
        (text, [int(edge) / scale for edge in span.get("title", "").partition(";")[0].split()[1:]])
        for span in html.fromstring(result.stdout).iter("span")
        if span.get("class") in _OCR_LINES and (text := " ".join(span.text_content().split()))
    ]
    # Heights vary with the letters, too much to tell a heading by, so the page gets one size.
    size = round(median([bottom - top for _, (_, top, _, bottom) in found] or [1]))
    return [
        Line(text, left, right, top + size, size, number, (top + size) / page.get_height())
        for text, (left, top, right, _) in found
    ]


def _in_one_size(pages: dict[int, list[Line]], scanned: list[int]) -> list[list[Line]]:
    """Keep a scanned page's rough size from making all its lines headings or footnotes."""
    size = median([line.size for lines in pages.values() for line in lines] or [1])
    return [[replace(line, size=size) if n in scanned else line for line in pages[n]] for n in pages]


def _take_annotations(page: Any, number: int, warnings: set[str]) -> tuple[list[Line], list[Box]]:
    """Give what was typed or struck out in a viewer. Hide the text, or flattening would repeat it."""
    lines, struck = [], list[Box]()
    _, bottom, _, top = page.get_bbox()
    for at in range(pdfium.FPDFPage_GetAnnotCount(page.raw)):
        note = pdfium.FPDFPage_GetAnnot(page.raw, at)
        kind, text = pdfium.FPDFAnnot_GetSubtype(note), _contents(note)
        pdfium.FPDFAnnot_GetRect(note, edges := pdfium.FS_RECTF())
        box = Box.around([complex(edges.left, edges.bottom), complex(edges.right, edges.top)])
        if not pdfium.FPDFAnnot_GetFlags(note) & _UNSEEN:
            if kind == pdfium.FPDF_ANNOT_STRIKEOUT:
                struck += list(_marked_lines(note)) or [box]
            if kind in _TYPED and text:
                pdfium.FPDFAnnot_SetFlags(note, pdfium.FPDF_ANNOT_FLAG_HIDDEN)
                # A caret stands at the foot of the line that its text goes into.
                y = (
                    box.top - _TYPED_SIZE
                    if kind == pdfium.FPDF_ANNOT_FREETEXT
                    else box.bottom + box.height / 4
                )
                lines.append(
                    Line(text, box.left, box.right, -y, _TYPED_SIZE, number, (top - y) / (top - bottom or 1))
                )
            elif kind == pdfium.FPDF_ANNOT_FILEATTACHMENT:
                warnings.add(EMBEDDED)
            elif text and kind not in _NO_COMMENTS:
                warnings.add(COMMENTS)
        pdfium.FPDFPage_CloseAnnot(note)
    return lines, struck


def _marked_lines(note: Any) -> Iterator[Box]:
    for at in range(pdfium.FPDFAnnot_CountAttachmentPoints(note)):
        pdfium.FPDFAnnot_GetAttachmentPoints(note, at, corners := pdfium.FS_QUADPOINTSF())
        yield Box.around([complex(getattr(corners, f"x{n}"), getattr(corners, f"y{n}")) for n in range(1, 5)])


def _contents(note: Any) -> str:
    size = pdfium.FPDFAnnot_GetStringValue(note, b"Contents", None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    pdfium.FPDFAnnot_GetStringValue(note, b"Contents", buffer, size)
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").split())


def _image_share(page: Any) -> float:
    boxes = [image.get_bounds() for image in page.get_objects([pdfium.FPDF_PAGEOBJ_IMAGE])]
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return float(area / (page.get_width() * page.get_height()))


def _find_scans(pages: dict[int, list[Line]], image_shares: dict[int, float]) -> list[int]:
    """List the pages that are an image with no text, or with little but what repeats or is in a margin."""
    repeats = Counter(wording for lines in pages.values() for wording in set(map(_wording, lines)))

    def has_only_stamps(lines: list[Line]) -> bool:
        own = [line for line in lines if repeats[_wording(line)] == 1 and line.from_edge > _STAMP_MARGIN]
        return _length(own) <= _STRAY_CHARACTERS and _length(lines) <= _LONGEST_STAMP

    return [
        number
        for number, lines in pages.items()
        if image_shares[number] > (_SCAN_COVERS if lines else 0) and has_only_stamps(lines)
    ]


def _wording(line: Line) -> str:
    """A stamp may count the pages."""
    return re.sub(r"\d+", "0", line.text)


def _length(lines: list[Line]) -> int:
    return sum(len(line.text) for line in lines)
