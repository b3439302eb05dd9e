"""OpenDocument texts, spreadsheets and presentations, with tracked changes accepted."""

import re
from collections.abc import Iterator
from dataclasses import replace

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
from outrider.corpus.readers.formulas import mathml_formula
from outrider.corpus.readers.markup import Archive, Element, attribute, beside, name_of, whole
from outrider.corpus.readers.notation import TICKED, UNTICKED, Look, write_number
from outrider.corpus.readers.paragraphs import is_code_style, is_typewriter, settle_headings
from outrider.corpus.readers.tables import Cell, sheet_blocks, table_blocks

_UNSEEN = {"table-of-content", "forms", "page-number", "page-count", "ruby-text", "number", "desc", "title"}
_UNSEEN |= {"note-citation", "binary-data", "script", "named-expressions", "content-validations"}
_LEFT_OUT = {"annotation": COMMENTS, "tracked-changes": TRACKED_CHANGES, "object-ole": EMBEDDED}
_DEFAULT_STYLE = "default-style"
"""Our own note on a cell, of the style that its row or column gives it."""
_MOST_REPEATS = 1000
"""A sheet ends with one empty cell that is repeated to its edge."""
_PER_INCH = {"in": 1, "cm": 2.54, "mm": 25.4, "pt": 72}

_LONGEST_INHERITANCE = 20
_WHITE = "#ffffff"
_CLEAR = {
    "span",
    "a",
    "p",
    "h",
    "list",
    "list-item",
    "section",
    "text",
    "spreadsheet",
    "presentation",
    "body",
}
_CLEAR |= {"page", "frame", "text-box", "g", "table", "table-row", "table-cell", "table-header-rows"}
_CLEAR |= {"table-rows", "table-row-group"}
"""The elements that have no colour unless their style gives one."""
_DRAWN = {"custom-shape", "rect"}
_NOT_ON_SLIDE = {"notes", "forms", "annotation", "par", "layer-set", "theme"}


def read_odf(data: bytes) -> Content:
    archive = Archive(data, "an OpenDocument")
    if b"encryption-data" in archive.read("META-INF/manifest.xml"):
        raise UnreadableError("it is encrypted: save a copy with no password")
    root, common = archive.xml("content.xml"), archive.xml("styles.xml")
    if (body := root.find("{*}body")) is None:
        raise archive.damaged
    warnings: set[str] = set()
    document = _OpenDocument(archive, root, _OpenStyles(common, root), warnings)
    blocks = with_notes(settle_headings(document.blocks(body, Look())), document.notes)
    if body.find("{*}text") is not None:
        margins = _OpenDocument(archive, common, _OpenStyles(common), warnings)
        areas = [e for e in common.iterfind(".//{*}master-page/*") if attribute(e, "display") != "false"]
        blocks = with_margins(
            blocks, (block.text for area in areas for block in margins.blocks(area, Look()))
        )
    return Content(blocks, archive.xml("meta.xml").findtext(".//{*}title") or "", tuple(sorted(warnings)))


class _OpenStyles:
    def __init__(self, *parts: Element) -> None:
        """A later part's names win."""
        self._styles = {attribute(s, "name"): s for part in parts for s in part.iter("{*}style")}
        self._lists = {attribute(s, "name"): s for part in parts for s in part.iter("{*}list-style")}
        for outline in (style for part in parts for style in part.iter("{*}outline-style")):
            self._lists[None] = outline
        faces = (face for part in parts for face in part.iter("{*}font-face"))
        self._fonts = {attribute(face, "name"): attribute(face, "font-family") or "" for face in faces}
        pages = (page for part in parts for page in part.iter("{*}page-layout-properties"))
        self.is_paper_white = not any(_is_colour(attribute(page, "background-color")) for page in pages)
        self.masters = {
            attribute(page, "name"): page for part in parts for page in part.iter("{*}master-page")
        }
        self._properties: dict[str | None, dict[str, str]] = {}

    def lineage(self, element: Element) -> Iterator[Element]:
        name = _style_name(element)
        for _ in range(_LONGEST_INHERITANCE):
            if name is None or (style := self._styles.get(name)) is None:
                return
            yield style
            name = attribute(style, "parent-style-name")

    def properties(self, element: Element) -> dict[str, str]:
        if (name := _style_name(element)) not in self._properties:
            self._properties[name] = {
                key.rpartition("}")[2]: value
                for style in reversed(list(self.lineage(element)))
                for group in style
                for key, value in group.attrib.items()
            }
        return self._properties[name]

    def look(self, element: Element, outer: Look) -> Look:
        look, own = outer, self.properties(element)
        if "text-line-through-style" in own:
            look = replace(look, is_struck=own["text-line-through-style"] != "none")
        if position := own.get("text-position", "").partition(" ")[0].rstrip("%"):
            rise = {"super": 1, "sub": -1}.get(position) or float(position)
            look = replace(look, rise=(rise > 0) - (rise < 0))
        if font := self._fonts.get(own.get("font-name"), "") or own.get("font-family"):
            look = replace(look, font=font)
        return replace(look, is_hidden=True) if own.get("display") == "none" else look

    def is_white(self, element: Element) -> bool:
        """Type has the colour of the nearest style that gives one."""
        for holder in (element, *element.iterancestors()):
            own = self.properties(holder)
            if own.get("use-window-font-color") == "true" or name_of(holder) == "a":
                return False
            if "color" in own:
                return own["color"].lower() == _WHITE
        return False

    def is_clear(self, element: Element) -> bool:
        """Say whether it surely puts no colour but white behind its text."""
        is_known = name_of(element) in _CLEAR or (
            name_of(element) in _DRAWN and "fill" in self.properties(element)
        )
        return is_known and not attribute(element, "template-name") and not self.has_colour(element)

    def has_colour(self, element: Element) -> bool:
        own = self.properties(element)
        fill = own.get("fill", "none")
        is_filled = _is_colour(own.get("fill-color", fill)) if fill == "solid" else fill != "none"
        # A condition may apply another style.
        return is_filled or _is_colour(own.get("background-color")) or "apply-style-name" in own

    def label(self, list_style: str | None, counts: list[int]) -> str:
        """Write the number of an item, or with no style of a heading. Counts are from 1 at each level."""
        rules = {whole(attribute(rule, "level")): rule for rule in self._lists.get(list_style, ())}
        rule = rules.get(len(counts))
        if rule is None or "bullet" in name_of(rule) or not attribute(rule, "num-format"):
            return ""
        first = max(0, len(counts) - whole(attribute(rule, "display-levels")))
        figures = [
            write_number(
                count + self.start(list_style, level) - 1, attribute(rules.get(level), "num-format") or "1"
            )
            for level, count in enumerate(counts, start=1)
        ]
        before, after = (attribute(rule, f"num-{side}") or "" for side in ("prefix", "suffix"))
        return before + ".".join(figures[first:]) + after

    def start(self, list_style: str | None, level: int) -> int:
        rules = (rule for rule in self._lists.get(list_style, ()) if whole(attribute(rule, "level")) == level)
        return whole(attribute(next(rules, None), "start-value"))


class _OpenDocument:
    def __init__(self, archive: Archive, root: Element, styles: _OpenStyles, warnings: set[str]) -> None:
        self.notes: list[Block] = []
        self._archive, self._styles, self._warnings = archive, styles, warnings
        self._controls = {attribute(e, "id"): e for e in root.iterfind(".//{*}form/*")}
        self._counts: dict[str | None, list[int]] = {None: []}
        self._pages = 0
        shapes = ("{*}frame", "{*}custom-shape", "{*}rect")
        self._has_backdrops = any(
            next(text.iter(*shapes), None) is not None for text in root.iterfind("*/{*}text")
        )
        self._over_colour: set[Element] = set()
        """The sheets, and the shapes of slides, that may have a colour behind them."""

    def blocks(self, parent: Element, look: Look) -> Iterator[Block]:
        for element in parent:
            if not self._shows(element):
                continue
            match name_of(element):
                case "p" | "h":
                    yield self._paragraph(element, look)
                case "list":
                    yield from self._list(element, look, "", 0)
                case "table" if name_of(parent) == "spreadsheet":
                    if rows := sheet_blocks(list(self._rows(element)), self._warnings):
                        yield from (Block(attribute(element, "name") or "", 1), *rows)
                case "table":
                    yield from table_blocks(list(self._rows(element)), name_of(parent) == "chart")
                case "page":
                    yield from self._slide(element)
                case "notes":
                    notes = [block for block in self.blocks(element, look) if block.text.strip()]
                    yield from [Block("Speaker's notes:"), *notes] if notes else []
                case "object":
                    yield from self._object(element)
                case "image" if _inches(parent, "width") * _inches(parent, "height") > LARGE_PICTURE_INCHES:
                    self._warnings.update([LARGE_PICTURE] * (len(parent.findall("{*}image")) == len(parent)))
                case _:
                    yield from self.blocks(element, look)

    def _shows(self, element: Element) -> bool:
        name = name_of(element)
        if name in _LEFT_OUT:
            self._warnings.update([_LEFT_OUT[name]] * bool(len(element) or name == "object-ole"))
            return False
        own = self._styles.properties(element)
        if own.get("display") == "false" or own.get("visibility") == "hidden":
            self._pages += name == "page"
            self._warnings.add(HIDDEN_TEXT)
            return False
        is_hidden = attribute(element, "display") == "none" or attribute(element, "is-hidden") == "true"
        return not (name in _UNSEEN or (is_hidden and name != "chapter"))

    def _paragraph(self, paragraph: Element, outer: Look) -> Block:
        if any(
            attribute(mark, "is-hidden") == "true" for mark in paragraph.iterchildren("{*}hidden-paragraph")
        ):
            return Block("")
        look = self._styles.look(paragraph, outer)
        text = self._text(paragraph, look)
        if name_of(paragraph) == "p":
            names = (attribute(style, "name") or "" for style in self._styles.lineage(paragraph))
            runs = [] if (paragraph.text or "").strip() else paragraph.findall("{*}span")
            fonts = [self._styles.look(run, look).font for run in runs] or [look.font]
            is_typed = all(map(is_typewriter, fonts)) and not any((run.tail or "").strip() for run in runs)
            return Block(text, is_code=is_typed or any(is_code_style(n.replace("_20_", " ")) for n in names))
        level = whole(attribute(paragraph, "outline-level"))
        is_listed = next(paragraph.iterancestors("{*}list"), None) is not None
        is_counted = not is_listed and attribute(paragraph, "is-list-header") != "true"
        label = self._styles.label(None, self._count(None, level - 1)) if is_counted else ""
        return Block(f"{label} {text}".strip(), level)

    def _text(self, element: Element, look: Look) -> str:
        is_blank = self._styles.is_white(element) and self._is_on_paper(element)

        def own(text: str | None) -> str:
            if is_blank and (text or "").strip():
                self._warnings.add(HIDDEN_TEXT)
                return ""
            return look.show(re.sub(r"[ \t\r\n]+", " ", text or ""), self._warnings)

        return own(element.text) + "".join(self._inline(child, look) + own(child.tail) for child in element)

    def _is_on_paper(self, element: Element) -> bool:
        """Say whether there is surely no colour behind it."""
        # The fill of a table's frame is never drawn.
        above = (e for e in element.iterancestors() if name_of(e) != "frame" or e.find("{*}table") is None)
        holders = [element, *above][:-1]
        is_plain = self._styles.is_paper_white and not self._has_backdrops
        return is_plain and self._over_colour.isdisjoint(holders) and all(map(self._styles.is_clear, holders))

    def _find_backdrops(self, page: Element) -> None:
        master = self._styles.masters.get(attribute(page, "master-page-name"), page.makeelement("absent"))
        coloured: list[Element] = []
        for shape in (each for each in (*master, *page) if name_of(each) not in _NOT_ON_SLIDE):
            if not all(map(self._styles.is_clear, _painted_parts(shape))):
                coloured.append(shape)
            if any(
                _overlap(shape, other) for other in coloured if other is not shape or name_of(shape) == "g"
            ):
                self._over_colour.add(shape)
        if self._styles.has_colour(master):
            self._over_colour.add(page)

    def _inline(self, element: Element, look: Look) -> str:
        if not self._shows(element) or look.is_hidden:
            return ""
        match name_of(element):
            case "s":
                return " " * min(whole(attribute(element, "c")), _MOST_REPEATS)
            case "tab" | "line-break" as name:
                return "\t" if name == "tab" else "\n"
            case "note":
                mark = f"[^{len(self.notes) + 1}]"
                self.notes.append(Block(f"{mark} {self._joined(element, Look())}"))
                return mark
            case "control" if (control := self._controls.get(attribute(element, "control"))) is not None:
                return f" {_control(control)} "
            case "frame" | "custom-shape" | "g" | "rect":
                return f" {self._joined(element, Look())} "
        return self._text(element, self._styles.look(element, look))

    def _joined(self, parent: Element, look: Look) -> str:
        return "\n\n".join(block.text for block in self.blocks(parent, look)).strip()

    def _count(self, list_style: str | None, depth: int) -> list[int]:
        counts = [*self._counts.get(list_style, []), *[0] * (depth + 1)][: depth + 1]
        self._counts[list_style] = [max(1, count) for count in counts[:-1]] + [counts[-1] + 1]
        return self._counts[list_style]

    def _list(self, items: Element, look: Look, style: str, depth: int) -> Iterator[Block]:
        style = attribute(items, "style-name") or style
        if (
            not depth
            and attribute(items, "continue-numbering") != "true"
            and not attribute(items, "continue-list")
        ):
            self._counts[style] = []
        for item in items:
            label = ""
            if name_of(item) == "list-item" and len(item) and name_of(item[0]) != "list":
                counts = self._count(style, depth)
                if start := attribute(item, "start-value"):
                    counts[-1] = whole(start) - self._styles.start(style, depth + 1) + 1
                label = self._styles.label(style, counts)
            for child in item:
                if name_of(child) == "list":
                    yield from self._list(child, look, style, depth + 1)
                elif (block := self._paragraph(child, look)).text.strip():
                    yield replace(block, text=f"{label} {block.text}") if label else block
                    label = ""

    def _rows(self, table: Element) -> Iterator[list[Cell]]:
        columns = [
            column
            for column in table.iterfind(".//{*}table-column")
            if next(column.iterancestors("{*}table")) is table
            for _ in range(_repeats(column, "columns"))
        ]
        if table.find("{*}conditional-formats") is not None:
            self._over_colour.add(table)
        for row in table.iter("{*}table-row"):
            if next(row.iterancestors("{*}table")) is not table:
                continue
            cells: list[Cell] = []
            places = (
                cell
                for cell in row
                for _ in range(_repeats(cell, "columns") if len(cell) or cell.getnext() is not None else 0)
            )
            for at, cell in enumerate(places):
                if _is_collapsed(row) or (at < len(columns) and _is_collapsed(columns[at])):
                    self._warnings.update([HIDDEN_TEXT] * bool(len(cell)))
                elif name_of(cell) == "table-cell":
                    defaults = (
                        attribute(line, "default-cell-style-name") for line in (row, *columns[at : at + 1])
                    )
                    cell.set(_DEFAULT_STYLE, next(filter(None, defaults), ""))
                    spans = (whole(attribute(cell, f"number-{way}-spanned")) for way in ("columns", "rows"))
                    cells.append(Cell(self._joined(cell, self._styles.look(cell, Look())), *spans))
            if not _is_collapsed(row):
                yield from [cells] * (_repeats(row, "rows") if any(cell.text for cell in cells) else 1)

    def _slide(self, page: Element) -> Iterator[Block]:
        self._pages += 1
        self._find_backdrops(page)
        title = next((frame for frame in page if attribute(frame, "class") == "title"), None)
        heading = self._joined(title, Look()) if title is not None else ""
        if title is not None:
            page.remove(title)
        if blocks := [
            block for block in (Block(heading, 1), *self.blocks(page, Look())) if block.text.strip()
        ]:
            blocks = blocks if heading else [Block(f"Slide {self._pages}", 1), *blocks]
        yield from (replace(block, page=self._pages) for block in blocks)

    def _object(self, element: Element) -> Iterator[Block]:
        inside = self._archive.xml(beside("", f"{attribute(element, 'href')}/content.xml"))
        if name_of(inside) == "math":
            yield Block(mathml_formula(inside).strip())
        elif (body := inside.find("{*}body")) is not None:
            yield from (Block(p.text or "") for p in body.iterfind(".//{*}title/{*}p"))
            yield from self.blocks(body, Look())
        else:
            self._warnings.add(EMBEDDED)


def _style_name(element: Element) -> str | None:
    return attribute(element, "style-name") or element.get(_DEFAULT_STYLE)


def _is_colour(value: str | None) -> bool:
    return (value or _WHITE).lower() not in (_WHITE, "transparent")


def _painted_parts(shape: Element) -> list[Element]:
    """List a shape, and what a group or a frame holds: shapes, a picture, a table or a text box."""
    if name_of(shape) not in ("g", "frame"):
        return [shape, *shape.iter("{*}table-cell")]
    return [
        shape,
        *(part for inner in shape if name_of(inner) not in _UNSEEN for part in _painted_parts(inner)),
    ]


def _overlap(one: Element, other: Element) -> bool:
    """A group, or a shape that is turned, gives no place, and may be anywhere."""
    if attribute(one, "x") is None or attribute(other, "x") is None:
        return True
    return all(
        _inches(a, start) <= _inches(b, start) + _inches(b, size)
        for a, b in ((one, other), (other, one))
        for start, size in (("x", "width"), ("y", "height"))
    )


def _repeats(element: Element, way: str) -> int:
    return min(whole(attribute(element, f"number-{way}-repeated")), _MOST_REPEATS)


def _is_collapsed(line: Element) -> bool:
    """One that a group has folded away opens with a click."""
    is_grouped = next(line.iterancestors("{*}table-row-group", "{*}table-column-group"), None) is not None
    return attribute(line, "visibility") == "collapse" and not is_grouped


def _control(control: Element) -> str:
    if name_of(control) not in ("checkbox", "radio"):
        return attribute(control, "current-value") or ""
    is_on = (
        attribute(control, "current-state") == "checked" or attribute(control, "current-selected") == "true"
    )
    return f"{TICKED if is_on else UNTICKED} {attribute(control, 'label') or ''}"


def _inches(frame: Element, side: str) -> float:
    found = re.fullmatch(r"(-?[\d.]+)(in|cm|mm|pt)", attribute(frame, side) or "")
    return float(found[1]) / _PER_INCH[found[2]] if found else 0
