"""Word files, with tracked changes accepted. Comments are left out."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from outrider.corpus.readers import FORMATS, read_format
from outrider.corpus.readers.content import (
    COMMENTS,
    EMBEDDED,
    HIDDEN_TEXT,
    LARGE_PICTURE,
    LARGE_PICTURE_INCHES,
    TRACKED_CHANGES,
    Block,
    Content,
    UnreadableError,
    with_margins,
    with_notes,
)
from outrider.corpus.readers.drawings import graphic_blocks
from outrider.corpus.readers.formulas import office_formula
from outrider.corpus.readers.markup import Archive, Element, attribute, name_of, setting, whole
from outrider.corpus.readers.notation import TICKED, UNTICKED, Look, in_font, is_symbol_font, write_number
from outrider.corpus.readers.paragraphs import is_code_style, is_typewriter, settle_headings
from outrider.corpus.readers.tables import CONTINUED, Cell, table_blocks

_SIGNS_OF = {
    TRACKED_CHANGES: ("{*}ins", "{*}del", "{*}moveFrom", "{*}moveTo"),
    COMMENTS: ("{*}commentReference",),
    EMBEDDED: ("{*}OLEObject", "{*}objectEmbed", "{*}subDoc"),
}
# A fallback repeats a text box for old versions of Word, and `rt` is a pronunciation guide.
_UNSEEN = {"del", "moveFrom", "Fallback", "pPr", "rPr", "rt", "sdtPr"}
_CHARACTERS = {"tab": "\t", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NO_MARKER = None, "none", "white"
_HEADING_STYLE = re.compile(r"heading ([1-9])")
_PAGE_FIELD = re.compile(r"\s*(?:PAGE|NUMPAGES|SECTIONPAGES)\b")

_PER_INCH = {"emu": 914_400, "pt": 72, "in": 1}
_RISES = {"superscript": 1, "subscript": -1}
_LEAST_SHIFT = 6
"""In half points. Converted files nudge whole lines by less."""
_SYMBOL_FIELD = re.compile(r"""\s*SYMBOL\s+(\d{1,5})\b(?:.*\\f\s*"([^"]*)")?""", re.IGNORECASE)

_COUNTERS = {
    **{"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I", "decimalZero": "01"},
    **dict.fromkeys(["chineseCounting", "chineseCountingThousand", "japaneseCounting"], "一"),
}
_LEVELS = 9
_LONGEST_INHERITANCE = 20


def read_docx(data: bytes) -> Content:
    return _WordDocument(Archive(data, "a Word")).content()


class _WordDocument:
    def __init__(self, archive: Archive) -> None:
        main = next((name for kind, name in archive.links("").values() if kind == "officeDocument"), None)
        self._archive, self._root = archive, archive.xml(main := main or "word/document.xml")
        if name_of(self._root) != "document":
            raise archive.damaged
        self._links = archive.links(main)
        self._styles = _WordStyles(archive.xml("word/styles.xml"))
        self._numbering = _Numbering(archive.xml("word/numbering.xml"), self._styles)
        self._unused_notes = {
            (f"{kind}Reference", attribute(note, "id")): note
            for kind in ("footnote", "endnote")
            for note in archive.xml(f"word/{kind}s.xml")
        }
        self._notes: list[Block] = []
        self._has_backdrops = next(self._root.iter("{*}anchor", "{*}background", "{*}pict"), None) is not None
        self._title = ""
        self._warnings: set[str] = set()

    def content(self) -> Content:
        for part in [self._root, *self._unused_notes.values()]:
            self._warnings.update(
                w for w, tags in _SIGNS_OF.items() if next(part.iter(*tags), None) is not None
            )
            _blank_inner_fields(part)
        if _has_large_picture(self._root):
            self._warnings.add(LARGE_PICTURE)
        blocks = with_notes(settle_headings(self._blocks(self._root)), self._notes)
        blocks = with_margins(
            blocks, (block.text for part in self._margins() for block in self._blocks(part))
        )
        return Content(blocks, self._title, tuple(sorted(self._warnings)))

    def _part(self, id: str | None) -> Element:
        return self._archive.xml(self._links.get(id, ("", ""))[1])

    def _margins(self) -> Iterator[Element]:
        """Yield the headers and footers that are in use, without their page numbers."""
        has_even = _is_on(self._archive.xml("word/settings.xml").find("{*}evenAndOddHeaders"))
        for section in self._root.iter("{*}sectPr"):
            in_use = {"even": has_even, "first": _is_on(section.find("{*}titlePg"))}
            for reference in section.iterchildren("{*}headerReference", "{*}footerReference"):
                if in_use.get(attribute(reference, "type") or "", True):
                    yield _without_page_numbers(self._part(attribute(reference, "id")))

    def _blocks(self, parent: Element) -> Iterator[Block]:
        carried = ""
        for element in parent:
            name = name_of(element)
            if name == "p":
                text, carried = carried + self._text(element, setting(element, "pPr", "pStyle"), Look()), ""
                if any(element.find(f"{{*}}pPr/{{*}}rPr/{{*}}{c}") is not None for c in ("del", "moveFrom")):
                    carried = text  # Its end was deleted, so it runs into the next and has no number.
                else:
                    yield self._paragraph(element, text)
            elif name == "tbl":
                rows = [row for row in _within(element, "tr") if row.find("{*}trPr/{*}del") is None]
                yield from self._table(rows)
            elif name == "altChunk":
                yield from self._chunk(self._links.get(attribute(element, "id"), ("", ""))[1])
            elif name not in _UNSEEN:
                yield from self._blocks(element)
        yield Block(carried)

    def _table(self, rows: list[Element]) -> Iterator[Block]:
        if len(rows) == 1 and len(cells := list(_within(rows[0], "tc"))) == 1:
            return self._blocks(cells[0])  # A box around some paragraphs.
        return iter(table_blocks([list(self._cells(row)) for row in rows]))

    def _cells(self, row: Element) -> Iterator[Cell]:
        if before := whole(setting(row, "trPr", "gridBefore"), 0):
            yield Cell("", before)
        for cell in _within(row, "tc"):
            continues = (
                cell.find("{*}tcPr/{*}vMerge") is not None and setting(cell, "tcPr", "vMerge") != "restart"
            )
            yield Cell(
                self._joined(cell), whole(setting(cell, "tcPr", "gridSpan")), CONTINUED if continues else 1
            )

    def _chunk(self, name: str) -> list[Block]:
        """Read a file that Word merges into the text on opening."""
        suffix = PurePosixPath(name).suffix.lower()
        try:
            content = read_format(
                FORMATS[".eml" if suffix.startswith(".mht") else suffix], self._archive.read(name)
            )
        except (KeyError, UnreadableError):
            self._warnings.add(EMBEDDED)
            return []
        self._warnings.update(content.warnings)
        return content.blocks

    def _joined(self, parent: Element) -> str:
        return "\n\n".join(block.text for block in self._blocks(parent)).strip()

    def _paragraph(self, paragraph: Element, text: str) -> Block:
        style = self._styles.name(paragraph)
        if style.startswith("toc "):
            return Block("")
        if style == "title":
            self._title = self._title or text.strip()
        level = None
        if outline := self._styles.inherited(paragraph, "outlineLvl"):
            level = int(outline) + 1 if outline != "9" else None
        elif heading := _HEADING_STYLE.fullmatch(style):
            level = int(heading[1])
        label, style_id = self._numbering.next_label(paragraph), setting(paragraph, "pPr", "pStyle")
        if text.strip() and not label and not level:
            runs = (run for run in paragraph.iter("{*}r") if (run.findtext("{*}t") or "").strip())
            if is_code_style(style) or all(is_typewriter(self._look(run, style_id).font) for run in runs):
                return Block(text, is_code=paragraph.find(".//{*}r/{*}t") is not None)
        has_lost_all = not text.strip() and paragraph.find(".//{*}t") is not None
        return Block("" if has_lost_all else f"{label} {text.strip()}".replace("\t", " ").strip(), level)

    def _look(self, run: Element, style: str | None) -> Look:
        own = {name_of(element): element for element in run.iterfind("{*}rPr/*")}
        inherited = self._styles.run_settings(attribute(own.get("rStyle"), "val"))
        settings = self._styles.run_settings(style) | inherited | own
        is_white = (attribute(settings.get("color"), "val") or "").upper() == "FFFFFF"
        is_marked = (
            _is_shaded(settings.get("shd")) or attribute(settings.get("highlight"), "val") not in _NO_MARKER
        )
        if is_white and not is_marked and self._is_on_paper(run, style):
            self._warnings.update([HIDDEN_TEXT] * bool((run.findtext("{*}t") or "").strip()))
            return Look(is_hidden=True)
        return _look_of(settings)

    def _is_on_paper(self, run: Element, style: str | None) -> bool:
        """Say whether there is surely no colour behind it."""
        if (
            self._has_backdrops
            or next(run.iterancestors("{*}txbxContent", "{*}hdr", "{*}ftr"), None) is not None
        ):
            return False
        holders = [*run.iterancestors("{*}p", "{*}tc", "{*}tr", "{*}tbl"), *self._styles.lineage(style)]
        paths = [f"{{*}}{kind}/{{*}}shd" for kind in ("pPr", "tcPr", "tblPrEx", "tblPr")]
        shadings = [shading for holder in holders for path in paths for shading in holder.iterfind(path)]
        for row in run.iterancestors("{*}tr"):
            shadings += self._table_style_shadings(row)
        return not any(map(_is_shaded, shadings))

    def _table_style_shadings(self, row: Element) -> Iterator[Element]:
        """Yield those that may apply to a row. Many styles shade only the header."""
        table = next(row.iterancestors("{*}tbl"), row)
        is_header = row is next(table.iter("{*}tr")) or row.find("{*}trPr/{*}tblHeader") is not None
        for style in self._styles.lineage(setting(table, "tblPr", "tblStyle")):
            for part in style:
                if is_header or attribute(part, "type") != "firstRow":
                    yield from part.iter("{*}shd")

    def _text(self, element: Element, style: str | None, look: Look) -> str:
        match name := name_of(element):
            case "t":
                return look.show(element.text or "", self._warnings)
            case "r":
                look = self._look(element, style)
                if look.is_hidden:
                    return ""
            case "sym" | "instrText":
                sign = _symbol(element) if name == "sym" else _field_symbol(element.text or "")
                return replace(look, font="").show(sign, self._warnings)
            case "noBreakHyphen":
                return replace(look, font="").show("-", self._warnings)
            case "checkBox" | "ddList":
                return _check_box(element) if name == "checkBox" else _chosen_entry(element)
            case "oMath":
                return office_formula(element).rstrip()
            case "txbxContent":
                return f"\n\n{self._joined(element)}\n\n"
            case "chart" | "relIds":
                blocks = graphic_blocks(element, self._part, self._warnings)
                self._warnings.update([] if blocks else [EMBEDDED])
                return "".join(f"\n\n{block.text}\n\n" for block in blocks)
            case "footnoteReference" | "endnoteReference":
                return "" if look.is_struck else self._take_note(name, attribute(element, "id"))
            case _ if name in _UNSEEN:
                return ""
        return _CHARACTERS.get(name) or "".join(self._text(child, style, look) for child in element)

    def _take_note(self, kind: str, id: str | None) -> str:
        if (note := self._unused_notes.pop((kind, id), None)) is None:
            return ""
        mark = f"[^{len(self._notes) + 1}]"
        self._notes.append(Block(f"{mark} {self._joined(note)}"))
        return mark


class _WordStyles:
    def __init__(self, part: Element) -> None:
        self._styles = {attribute(style, "styleId"): style for style in part.iterfind("{*}style")}
        self._run_settings: dict[str | None, dict[str, Element]] = {}

    def run_settings(self, id: str | None) -> dict[str, Element]:
        """Give what a style sets for its text, by each setting's name."""
        if id not in self._run_settings:
            styles = reversed(list(self.lineage(id)))
            self._run_settings[id] = {name_of(e): e for style in styles for e in style.iterfind("{*}rPr/*")}
        return self._run_settings[id]

    def lineage(self, id: str | None) -> Iterator[Element]:
        """Yield a style, and those that it is based on."""
        for _ in range(_LONGEST_INHERITANCE):
            if id is None or (style := self._styles.get(id)) is None:
                return
            yield style
            id = setting(style, "basedOn")

    def inherited(self, paragraph: Element, *path: str) -> str | None:
        holders = [paragraph, *self.lineage(setting(paragraph, "pPr", "pStyle"))]
        return next((value for h in holders if (value := setting(h, "pPr", *path)) is not None), None)

    def name(self, paragraph: Element) -> str:
        style = next(self.lineage(setting(paragraph, "pPr", "pStyle")), None)
        return (setting(style, "name") or "").lower()


class _Numbering:
    """A file holds the rule for each number, and not the number, so this counts paragraphs in reading order.

    Lists with one definition share one count, as they do in Word.
    """

    def __init__(self, part: Element, styles: _WordStyles) -> None:
        self._styles = styles
        self._lists = {attribute(e, "numId"): e for e in part if name_of(e) == "num"}
        self._definitions = {attribute(e, "abstractNumId"): e for e in part if name_of(e) == "abstractNum"}
        self._linked = {setting(e, "styleLink"): id for id, e in self._definitions.items()}
        self._counts: dict[str | None, dict[int, int]] = {}
        self._restarted: set[tuple[str | None, int]] = set()

    def next_label(self, paragraph: Element) -> str:
        list_id = self._styles.inherited(paragraph, "numPr", "numId")
        if list_id is None or (instance := self._lists.get(list_id)) is None:
            return ""
        definition = setting(instance, "abstractNumId")
        if link := setting(self._definitions.get(definition), "numStyleLink"):
            definition = self._linked.get(link)
        rules = _by_level(self._definitions.get(definition), "{*}lvl") | _by_level(instance, ".//{*}lvl")
        depth = self._depth(paragraph, rules)
        if depth not in rules:
            return ""
        counts = self._counts.setdefault(definition, {})
        restart = setting(_by_level(instance, "{*}lvlOverride").get(depth), "startOverride")
        if restart and (list_id, depth) not in self._restarted:
            self._restarted.add((list_id, depth))
            counts[depth] = int(restart)
        else:
            counts[depth] = counts[depth] + 1 if depth in counts else _start(rules[depth])
        for level in range(_LEVELS):
            if level < depth:
                counts.setdefault(level, _start(rules.get(level)))
            elif level > depth and depth < int(setting(rules.get(level), "lvlRestart") or _LEVELS):
                counts.pop(level, None)
        return _label(rules, depth, counts)

    def _depth(self, paragraph: Element, rules: dict[int, Element]) -> int:
        if depth := self._styles.inherited(paragraph, "numPr", "ilvl"):
            return int(depth)
        style = setting(paragraph, "pPr", "pStyle")
        return next((level for level, rule in rules.items() if style and setting(rule, "pStyle") == style), 0)


def _within(parent: Element, name: str) -> Iterator[Element]:
    """Yield a table's rows or a row's cells, which a content control may wrap."""
    for child in parent:
        yield from [child] if name_of(child) == name else _within(child, name)


def _blank_inner_fields(part: Element) -> None:
    """A field within another's instruction has a result too, which Word does not show."""
    in_instruction: list[bool] = []
    for element in part.iter("{*}fldChar", "{*}t"):
        match attribute(element, "fldCharType"):
            case "begin":
                in_instruction.append(True)
            case "separate" if in_instruction:
                in_instruction[-1] = False
            case "end" if in_instruction:
                in_instruction.pop()
            case None if any(in_instruction[:-1]):
                element.text = ""


def _without_page_numbers(part: Element) -> Element:
    counts_pages = False
    for element in part.iter("{*}instrText", "{*}fldChar", "{*}t"):
        holder = next(element.iterancestors("{*}fldSimple"), None)
        if name_of(element) == "instrText":
            counts_pages |= bool(_PAGE_FIELD.match(element.text or ""))
        elif attribute(element, "fldCharType") == "end":
            counts_pages = False
        elif counts_pages or _PAGE_FIELD.match(attribute(holder, "instr") or ""):
            element.text = ""
    return part


def _is_on(element: Element | None) -> bool:
    """Read an on/off setting, which is on when it has no value."""
    return element is not None and attribute(element, "val") not in ("0", "false", "off")


def _is_shaded(shading: Element | None) -> bool:
    """Word also writes shadings that are clear or white."""
    fill, pattern = (attribute(shading, "fill") or "auto").upper(), attribute(shading, "val")
    return fill not in ("AUTO", "FFFFFF") or pattern not in (None, "clear", "nil")


def _look_of(settings: dict[str, Element]) -> Look:
    shift = attribute(settings.get("position"), "val") or ""
    rise = (-1 if shift[:1] == "-" else 1) * (whole(shift.lstrip("-"), 0) >= _LEAST_SHIFT)
    return Look(
        is_hidden=_is_on(settings.get("vanish")),
        is_struck=_is_on(settings.get("strike")) or _is_on(settings.get("dstrike")),
        rise=_RISES.get(attribute(settings.get("vertAlign"), "val") or "", rise),
        font=attribute(settings.get("rFonts"), "ascii") or "",
    )


def _check_box(box: Element) -> str:
    checked = box.find("{*}checked")
    return TICKED if _is_on(box.find("{*}default") if checked is None else checked) else UNTICKED


def _chosen_entry(entries: Element) -> str:
    texts = [attribute(entry, "val") or "" for entry in entries.iterchildren("{*}listEntry")]
    at = whole(setting(entries, "result") or setting(entries, "default"), 0)
    return "".join(texts[at : at + 1])


def _symbol(element: Element) -> str:
    return _sign(int(attribute(element, "char") or "FFFD", 16), attribute(element, "font") or "")


def _field_symbol(instruction: str) -> str:
    found = _SYMBOL_FIELD.match(instruction)
    return _sign(int(found[1]), found[2] or "") if found else ""


def _sign(code: int, font: str) -> str:
    return in_font(chr(code), font) if is_symbol_font(font) else chr(code) if code < 0xF000 else "\ufffd"


def _has_large_picture(root: Element) -> bool:
    return any(_area(picture) > LARGE_PICTURE_INCHES for picture in root.iter("{*}blip", "{*}imagedata"))


def _area(picture: Element) -> float:
    for frame in picture.iterancestors("{*}inline", "{*}anchor", "{*}shape"):
        if (extent := frame.find("{*}extent")) is not None:
            return int(extent.get("cx", 0)) * int(extent.get("cy", 0)) / _PER_INCH["emu"] ** 2
        sides = re.findall(r"(?<![\w-])(?:width|height):(\d*\.?\d+)(pt|in)", frame.get("style", ""))
        if len(sides) == 2:
            width, height = (float(length) / _PER_INCH[str(unit)] for length, unit in sides)
            return width * height
    return 0


def _by_level(parent: Element | None, path: str) -> dict[int, Element]:
    return {} if parent is None else {int(attribute(e, "ilvl") or 0): e for e in parent.iterfind(path)}


def _start(rule: Element | None) -> int:
    return int(setting(rule, "start") or 0)


def _label(rules: dict[int, Element], depth: int, counts: dict[int, int]) -> str:
    if setting(rules[depth], "numFmt") == "bullet":
        return ""
    all_figures = rules[depth].find("{*}isLgl") is not None

    def number(placeholder: re.Match[str]) -> str:
        level = int(placeholder[1]) - 1
        style = setting(rules.get(level), "numFmt") or ""
        if all_figures and style != "decimalZero":
            style = ""
        return "" if style == "none" else write_number(counts.get(level, 1), _COUNTERS.get(style, "1"))

    return re.sub(r"%([1-9])", number, setting(rules[depth], "lvlText") or "")
