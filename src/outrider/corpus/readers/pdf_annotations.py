"""Text that was typed onto a PDF in a viewer, which is no part of the page's own."""

import ctypes
from typing import Any

import pypdfium2.raw as pdfium  # type: ignore[import-untyped]

from outrider.corpus.readers.pdf_lines import Line

_SIZE = 11.0
_UNSEEN = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW


def take_typed_text(page: Any, number: int) -> list[Line]:
    """Read the FreeText annotations, and hide them so that flattening and OCR don't read them again."""
    lines = []
    _, bottom, _, top = page.get_bbox()
    for at in range(pdfium.FPDFPage_GetAnnotCount(page.raw)):
        note = pdfium.FPDFPage_GetAnnot(page.raw, at)
        is_typed = pdfium.FPDFAnnot_GetSubtype(note) == pdfium.FPDF_ANNOT_FREETEXT
        if is_typed and not pdfium.FPDFAnnot_GetFlags(note) & _UNSEEN and (text := _contents(note)):
            pdfium.FPDFAnnot_GetRect(note, box := pdfium.FS_RECTF())
            pdfium.FPDFAnnot_SetFlags(note, pdfium.FPDF_ANNOT_FLAG_HIDDEN)
            y = max(box.top, box.bottom) - _SIZE
            lines.append(Line(text, box.left, box.right, -y, _SIZE, number, (top - y) / (top - bottom or 1)))
        pdfium.FPDFPage_CloseAnnot(note)
    return lines


def _contents(note: Any) -> str:
    size = pdfium.FPDFAnnot_GetStringValue(note, b"Contents", None, 0)
    buffer = (ctypes.c_ushort * (size // 2))()
    pdfium.FPDFAnnot_GetStringValue(note, b"Contents", buffer, size)
    return " ".join(bytes(buffer)[:-2].decode("utf-16-le", "replace").split())
