"""Word files, with tracked changes accepted. Headers, footers and comments are left out."""

import io
import re
import zlib
from collections.abc import Iterator
from zipfile import BadZipFile, ZipFile

from lxml import etree

from outrider.corpus.readers.content import TRACKED_CHANGES, Block, Content, UnreadableError, with_notes
from outrider.corpus.readers.docx_marks import as_shown, check_box, has_large_picture, switch, symbol
from outrider.corpus.readers.docx_numbering import Numbering, Styles, attribute, setting
from outrider.corpus.readers.headings import settle_headings
from outrider.corpus.readers.markup import Element, join_cells, name_of, parse_xml

MAX_PART_BYTES = 100_000_000
STRUCK_TEXT = "it has struck-through text, which was read as deleted"
LARGE_PICTURE = "it has a large picture, and any text in that stays unread: save it as PDF and use --ocr"
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_CHANGES = "{*}ins", "{*}del", "{*}moveFrom", "{*}moveTo"
# A fallback repeats a text box for old versions of Word, and `rt` is a pronunciation guide.
_UNSEEN = {"del", "moveFrom", "Fallback", "pPr", "rPr", "rt"}
_CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_HEADING_STYLE = re.compile(r"heading ([1-9])")


def read_docx(data: bytes) -> Content:
    if data.startswith(_COMPOUND_FILE):
        raise UnreadableError("it is encrypted, or in the old .doc format: save it as .docx with no password")
    try:
        with ZipFile(io.BytesIO(data)) as archive:
            return _Document(archive).content()
    except (BadZipFile, zlib.error, EOFError):
        raise UnreadableError("it is damaged, or is not a Word file") from None


def _part(archive: ZipFile, name: str) -> Element:
    if name not in archive.namelist():
        return etree.Element("absent")
    with archive.open(name) as file:
        data = file.read(MAX_PART_BYTES + 1)
    if len(data) > MAX_PART_BYTES:
        raise UnreadableError(f"its {name} expands to more than {MAX_PART_BYTES // 1_000_000} MB: split it")
    return parse_xml(data)


class _Document:
    def __init__(self, archive: ZipFile) -> None:
        links = _part(archive, "_rels/.rels")
        main = [link.get("Target", "") for link in links if link.get("Type", "").endswith("/officeDocument")]
        self._root = _part(archive, main[0].lstrip("/") if main else "word/document.xml")
        if name_of(self._root) != "document":
            raise UnreadableError("it is damaged, or is not a Word file")
        self._styles = Styles(_part(archive, "word/styles.xml"))
        self._numbering = Numbering(_part(archive, "word/numbering.xml"), self._styles)
        self._unused_notes = {
            (f"{kind}Reference", attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in _part(archive, f"word/{kind}s.xml")
        }
        self._notes: list[Block] = []
        self._title = ""
        self._has_struck_text = False

    def content(self) -> Content:
        parts = [self._root, *self._unused_notes.values()]
        changed = any(next(part.iter(*_CHANGES), None) is not None for part in parts)
        blocks = with_notes(settle_headings(self._blocks(self._root)), self._notes)
        found = {
            TRACKED_CHANGES: changed,
            STRUCK_TEXT: self._has_struck_text,
            LARGE_PICTURE: has_large_picture(self._root),
        }
        if found[LARGE_PICTURE] and not blocks:
            raise UnreadableError(LARGE_PICTURE)
        return Content(blocks, self._title, tuple(warning for warning in found if found[warning]))

    def _blocks(self, parent: Element) -> Iterator[Block]:
        carried = ""
        for element in parent:
            name = name_of(element)
            if name == "p":
                text, carried = carried + self._text(element), ""
                if any(element.find(f"{{*}}pPr/{{*}}rPr/{{*}}{c}") is not None for c in ("del", "moveFrom")):
                    carried = text  # Its end was deleted, so it runs into the next and has no number.
                else:
                    yield self._paragraph(element, text.strip())
            elif name == "tr":
                if element.find("{*}trPr/{*}del") is None:
                    cells = element.xpath("*[local-name()='tc'] | */*/*[local-name()='tc']")
                    yield Block(join_cells([self._joined(cell) for cell in cells]))
            elif name not in _UNSEEN:
                yield from self._blocks(element)
        yield Block(carried)

    def _joined(self, parent: Element) -> str:
        return "\n\n".join(block.text for block in self._blocks(parent)).strip()

    def _paragraph(self, paragraph: Element, text: str) -> Block:
        style = self._styles.name(paragraph)
        if style.startswith("toc "):
            return Block("")
        if style == "title":
            self._title = self._title or text
        level = None
        if outline := self._styles.inherited(paragraph, "outlineLvl"):
            level = int(outline) + 1 if outline != "9" else None
        elif heading := _HEADING_STYLE.fullmatch(style):
            level = int(heading[1])
        return Block(f"{self._numbering.next_label(paragraph)} {text}".strip(), level)

    def _text(self, element: Element) -> str:
        name = name_of(element)
        if name == "t":
            return as_shown(element.text or "", next(element.itersiblings("{*}rPr", preceding=True), None))
        if name in _UNSEEN or (name == "r" and switch(element.find("{*}rPr"), "vanish")):
            return ""
        if name == "r" and self._is_struck(element):
            struck = "".join(text.text or "" for text in element.iter("{*}t"))
            self._has_struck_text |= bool(struck.strip())
            return " " * struck.isspace()
        if name == "sym":
            return symbol(element)
        if name == "checkBox":
            return check_box(element)
        if name == "txbxContent":
            return f"\n\n{self._joined(element)}\n\n"
        if name.endswith("noteReference"):
            return self._take_note(name, attribute(element, "id"))
        return _CHARACTERS.get(name) or "".join(map(self._text, element))

    def _is_struck(self, run: Element) -> bool:
        holders = [run, *self._styles.lineage(setting(run, "rPr", "rStyle"))]
        for name in ("strike", "dstrike"):
            settings = (switch(holder.find("{*}rPr"), name) for holder in holders)
            if next((on for on in settings if on is not None), False):
                return True
        return False

    def _take_note(self, kind: str, id: str | None) -> str:
        if (note := self._unused_notes.pop((kind, id), None)) is None:
            return ""
        mark = f"[^{len(self._notes) + 1}]"
        self._notes.append(Block(f"{mark} {self._joined(note)}"))
        return mark
