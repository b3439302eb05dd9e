"""What the markup formats share: XML, the ZIP files that hold it, and the walk from a tree to blocks."""

import io
import posixpath
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
from urllib.parse import unquote
from zipfile import BadZipFile, ZipFile

from lxml import etree

from outrider.corpus.readers.content import TRACKED_CHANGES, Block, UnreadableError, with_notes
from outrider.corpus.readers.notation import Look
from outrider.corpus.readers.paragraphs import LABEL, settle_headings
from outrider.corpus.readers.tables import Cell, table_blocks

Element = etree._Element
Kind = Literal[
    "block",
    "inline",
    "hidden",
    "deleted",
    "inserted",
    "table",
    "row",
    "note",
    "number",
    "break",
    "code",
    "text",
]
_BULLETS = frozenset("•·◦▪●\uf0b7")
_BREAK = "\0"

MAX_PART_BYTES = 100_000_000
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


def parse_xml(data: bytes) -> Element:
    """Fetch nothing. libxml2 bounds the depth of the tree, and the growth of the file's own entities."""
    parser = etree.XMLParser(
        resolve_entities="internal", no_network=True, remove_comments=True, remove_pis=True
    )
    try:
        return etree.fromstring(data, parser)
    except etree.XMLSyntaxError as error:
        raise UnreadableError(f"its XML is damaged, or expands too far: {error.msg}") from None


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str) -> str | None:
    """Ignore the namespace, which differs between Office's strict and usual files."""
    pairs = element.attrib.items() if element is not None else []
    return next((value for key, value in pairs if key.rpartition("}")[2] == name), None)


def setting(element: Element | None, *path: str) -> str | None:
    return None if element is None else attribute(element.find("/".join(f"{{*}}{s}" for s in path)), "val")


def whole(text: str | None, default: int = 1) -> int:
    return int(text) if text and text.strip().isdecimal() and len(text) < 10 else default


class Archive:
    """The ZIP file in which Office, OpenDocument and EPUB keep their parts."""

    def __init__(self, data: bytes, kind: str) -> None:
        self.damaged = UnreadableError(f"it is damaged, or is not {kind} file")
        if data.startswith(_COMPOUND_FILE):
            raise UnreadableError("it is encrypted, or in Office's old format: save it anew with no password")
        try:
            self._zip = ZipFile(io.BytesIO(data))
        except BadZipFile:
            raise self.damaged from None
        self.names = set(self._zip.namelist())
        for part in self._zip.infolist():
            if part.file_size > MAX_PART_BYTES and part.filename.endswith(("xml", "html", "rels")):
                limit = MAX_PART_BYTES // 1_000_000
                raise UnreadableError(f"its {part.filename} expands to more than {limit} MB: split it")

    def read(self, name: str) -> bytes:
        try:
            return self._zip.read(name) if name in self.names else b""
        except (BadZipFile, zlib.error, EOFError):
            raise self.damaged from None

    def xml(self, name: str) -> Element:
        return parse_xml(self.read(name)) if name in self.names else etree.Element("absent")

    def links(self, name: str) -> dict[str | None, tuple[str, str]]:
        """Give the kind and the name of each part that an Office part refers to, by the reference's id."""
        folder, file = posixpath.split(name)
        return {
            link.get("Id"): (link.get("Type", "").rpartition("/")[2], beside(name, link.get("Target", "")))
            for link in self.xml(posixpath.join(folder, "_rels", f"{file}.rels"))
        }


def beside(name: str, address: str) -> str:
    """Resolve an address that one part gives for another."""
    path = posixpath.join(posixpath.dirname(name), unquote(address.partition("#")[0]))
    return posixpath.normpath(path).lstrip("/")


@dataclass(frozen=True)
class Role:
    """What an element means for the text."""

    kind: Kind
    heading_level: int | None = None
    label: str = ""
    """What the format shows and the text lacks: an item's or a note's number, or all of a `text`."""
    look: Look | None = None
    """It holds for all that is inside."""


RAISED, LOWERED = Role("inline", look=Look(rise=1)), Role("inline", look=Look(rise=-1))
STRUCK = Role("inline", look=Look(is_struck=True))


def read_tree(root: Element, role_of: Callable[[Element], Role], warnings: set[str]) -> list[Block]:
    walk = _Walk(role_of, [], warnings)
    walk.visit(root)
    return with_notes(settle_headings(walk.finish()), walk.notes)


class _Walk:
    def __init__(self, role_of: Callable[[Element], Role], notes: list[Block], warnings: set[str]) -> None:
        self.notes, self._warnings, self._role_of = notes, warnings, role_of
        self._blocks: list[Block] = []
        self._rows: list[list[Cell]] = []
        self._words: list[str] = []
        self._number = ""
        """Waits for the paragraph that it belongs to."""
        self._level: int | None = None
        self._in_code = False

    def visit(self, element: Element) -> None:
        role = self._role_of(element)
        if role.kind in ("deleted", "inserted"):
            self._warnings.add(TRACKED_CHANGES)
        if role.kind in ("hidden", "deleted"):
            return
        if role.look:
            self._visit_styled(element, role, role.look)
            return
        match role.kind:
            case "inline" | "inserted":
                self._visit_inside(element)
            case "text":
                self._words.append(role.label)
            case "break":
                self._words.append(_BREAK)
            case "note":
                mark = f"[^{role.label or len(self.notes) + 1}]"
                self._words.append(mark)
                self.notes.append(Block(f"{mark} {self._text_of(element)}"))
            case _ if self._in_code:
                # Highlighters give each line an element.
                self._visit_inside(element)
                self._words.append("" if "".join(self._words[-3:]).endswith(("\n", _BREAK)) else _BREAK)
            case "code":
                self._visit_code(element)
            case "number":
                self._end_paragraph()
                self._number += f"{self._text_of(element)} ".lstrip()
            case "row":
                self._end_paragraph()
                self._rows.append([self._cell(c) for c in element if self._role_of(c).kind != "hidden"])
            case "block" | "table":
                self._end_paragraph()
                outer, self._level = self._level, role.heading_level or self._level
                self._number += f"{role.label} " if role.label else ""
                self._visit_inside(element)
                self._end_paragraph()
                self._level = outer
                if role.kind == "table":
                    self._end_table()

    def finish(self) -> list[Block]:
        self._end_paragraph()
        self._end_table()
        return [*self._blocks, Block(self._number.strip())]

    def _visit_styled(self, element: Element, role: Role, look: Look) -> None:
        text = look.show(self._text_of(element), self._warnings)
        if role.kind != "inline":
            self._end_paragraph()
        # The spaces at its ends part it from its neighbours.
        inside = "".join(element.itertext())
        self._words.append(" " * inside[:1].isspace() + text + " " * inside[-1:].isspace())
        if role.kind != "inline":
            self._end_paragraph()

    def _visit_code(self, element: Element) -> None:
        self._end_paragraph()
        self._in_code = True
        self._visit_inside(element)
        text, self._words, self._in_code = "".join(self._words).replace(_BREAK, "\n"), [], False
        self._add(Block(self._number.strip()))
        self._add(Block(text.strip("\n"), is_code=True))

    def _end_paragraph(self) -> None:
        lines = (" ".join(line.split()) for line in "".join(self._words).replace("\xad", "").split(_BREAK))
        text, self._words = "\n".join(lines).strip(), []
        if self._level and LABEL.fullmatch(text):
            self._number += f"{text} "
        elif text and text not in _BULLETS:
            self._add(Block(f"{self._number}{text}", self._level))

    def _add(self, block: Block) -> None:
        self._end_table()
        self._blocks.append(block)
        self._number = ""

    def _end_table(self) -> None:
        if self._rows:
            self._blocks += [Block(self._number.strip()), *table_blocks(self._rows)]
            self._rows, self._number = [], ""

    def _visit_inside(self, element: Element) -> None:
        self._words.append(element.text or "")
        for child in element:
            self.visit(child)
            self._words.append(child.tail or "")

    def _cell(self, element: Element) -> Cell:
        text = (self._role_of(element).look or Look()).show(self._text_of(element), self._warnings)
        # A span of 0 rows reaches the table's end.
        return Cell(text, whole(element.get("colspan")), whole(element.get("rowspan")) or 2**30)

    def _text_of(self, element: Element) -> str:
        inner = _Walk(self._role_of, self.notes, self._warnings)
        inner._visit_inside(element)
        return "\n\n".join(block.text for block in inner.finish() if block.text).strip()
