"""HTML, as the text that a reader of the page would see or could unfold, without its navigation."""

import re
from dataclasses import replace

import webencodings
from bs4.dammit import EncodingDetector
from lxml import etree

from outrider.corpus.readers.content import EMBEDDED, HIDDEN_TEXT, Block, Content, UnreadableError, decode
from outrider.corpus.readers.css import Hiding, PageStyles, Style, classes, is_in_cell
from outrider.corpus.readers.formulas import mathml_formula
from outrider.corpus.readers.markup import Element, Kind, Role, read_tree, whole
from outrider.corpus.readers.notation import TICKED, UNTICKED, Look, is_symbol_font, write_number

_BLOCKS = (
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div"),
    *("dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li"),
    *("main", "ol", "p", "section", "summary", "td", "th", "ul", "button", "dialog", "textarea", "text"),
)
_HEADINGS = "h1", "h2", "h3", "h4", "h5", "h6"
_KINDS: dict[str, Kind] = dict.fromkeys([*_BLOCKS, *_HEADINGS], "block")
_KINDS |= {"br": "break", "del": "deleted", "ins": "inserted", "table": "table", "tr": "row", "pre": "code"}
_BOXES = {"tip", "note", "warning", "caution", "important", "admonition"}
_TERM_LEVEL = 7
_COUNTERS = {"lower-alpha": "a", "lower-latin": "a", "upper-alpha": "A", "upper-latin": "A"}
_COUNTERS |= {"lower-roman": "i", "upper-roman": "I", "decimal-leading-zero": "01", "none": ""}
_SAYS_SOMETHING = re.compile(r"[^\W_]|^[-−$£€%✓✔✗✘☐☑☒]$")
_NOTE_MARK = re.compile(r"\[?\(?(\w{1,4}|[*†‡]+)\)?\]?")
_LONGEST_SHIFTED = 8


def read_html(data: bytes) -> Content:
    return html_content(decode_html(data))


def decode_html(data: bytes) -> str:
    """A browser reads several names, such as ISO-8859-1, as those of wider encodings."""
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(data, is_html=True) or "")
    return decode(data, declared.codec_info.name if declared and "utf" not in declared.name else None)


def html_content(text: str) -> Content:
    """The title is the page's own, or else its first top heading."""
    warnings: set[str] = set()
    root = parse_html(text)
    blocks = html_blocks(root, warnings)
    title = root.findtext("head/title") or next((b.text for b in blocks if b.heading_level == 1), "")
    return Content(blocks, title, tuple(sorted(warnings)))


def parse_html(text: str) -> Element:
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = etree.fromstring(text.encode(errors="replace"), parser) if text.strip() else None
    if parser.error_log.filter_types([etree.ErrorTypes.ERR_RESOURCE_LIMIT]):
        # The parser has dropped the rest of the page.
        raise UnreadableError("its tags are nested too deeply: save it again from a browser")
    return etree.Element("html") if root is None else root


def html_blocks(root: Element, warnings: set[str]) -> list[Block]:
    if root.xpath("//object[@data] | //embed | //frame | //iframe[@srcdoc]"):
        warnings.add(EMBEDDED)
    styles = PageStyles(root)
    hiding = Hiding(root, styles, warnings)
    blocks = read_tree(root, _Page(root, styles, hiding).role, warnings)
    if hiding.hidden_length() > sum(len(block.text) for block in blocks):
        warnings.add(HIDDEN_TEXT)  # A script may show it.
    return blocks


class _Page:
    def __init__(self, root: Element, styles: PageStyles, hiding: Hiding) -> None:
        self._styles, self._hiding = styles, hiding
        self._labels: dict[Element, str] = {}
        for items in root.iter("ol"):
            self._number_items(items)
        self._terms = {term for definitions in root.iter("dl") for term in self._heading_terms(definitions)}
        for quote in root.iter("q"):
            _surround(quote, "“", "”")
        for element, style in styles.own.items():
            for box in _boxes(element, style):
                # The page puts room between them, and "1" beside "200" is not 1200.
                box.tail = box.tail or " " * (box.getnext() is not None)
        for element, around in styles.around.items():
            texts = (around.get(side, "") for side in ("before", "after"))
            _surround(element, *(text if _SAYS_SOMETHING.search(text) else "" for text in texts))

    def role(self, element: Element) -> Role:
        if self._hiding.hides(element):
            return Role("hidden")
        if (text := _stands_for(element)) is not None:
            return Role("text", label=text)
        style = self._styles.own.get(element, {})
        role = Role(_kind(element, style), label=self._labels.get(element, ""))
        if element in self._terms:
            role = replace(role, heading_level=_TERM_LEVEL)
        # "Tip" heads its box, and not what follows the box.
        elif element.tag in _HEADINGS and classes(element.getparent()).isdisjoint(_BOXES):
            role = replace(role, heading_level=int(str(element.tag)[1]))
        look = _look(element, style)
        return role if look == Look() else replace(role, look=look)

    def _heading_terms(self, definitions: Element) -> list[Element]:
        """In a reference, a term with an id heads its definition, if no other text follows the list."""
        terms = [term for term in definitions.iterchildren("dt") if term.get("id")]
        if not terms or next(definitions.iterancestors("dl"), None) is not None:
            return []
        following = definitions.xpath("following::text()[normalize-space()][1]/ancestor::*")
        is_last = not following or any(e.tag in _HEADINGS or self._hiding.hides(e) for e in following)
        return terms if is_last else []

    def _number_items(self, items: Element) -> None:
        named = self._styles.own.get(items, {}).get("list-style", "").split()
        counter = next((_COUNTERS[name] for name in named if name in _COUNTERS), items.get("type", "1"))
        shown = [item for item in items.iterchildren("li") if not self._hiding.hides(item)]
        step = -1 if "reversed" in items.attrib else 1
        number = whole(items.get("start"), len(shown) if step < 0 else 1)
        for item in shown if counter else []:
            number = whole(item.get("value"), number)
            self._labels[item] = f"{write_number(number, counter)}."
            number += step


def _kind(element: Element, style: Style) -> Kind:
    kind = _KINDS.get(str(element.tag), "inline")
    if kind == "row":
        # A table that holds headings, tables or listings lays out the page.
        holds_listing = any("\n" in "".join(pre.itertext()).strip() for pre in element.iter("pre"))
        return "block" if holds_listing or next(element.iter("table", *_HEADINGS), None) is not None else kind
    is_listing = element.tag in ("code", "textarea") or style.get("white-space", "").startswith("pre")
    if is_listing and kind in ("inline", "block") and element.tag not in ("body", "td", "th"):
        keeps_lines = element.tag != "code" or "white-space" in style
        has_lines = (keeps_lines and "\n" in (element.text or "").strip()) or element.find("br") is not None
        if has_lines and next(element.iterancestors("pre"), None) is None:
            return "code"
    display = style.get("display", "")
    return "block" if kind == "inline" and display in ("block", "flex", "grid", "list-item") else kind


def _boxes(element: Element, style: Style) -> list[Element]:
    """List the elements that this style sets side by side."""
    display = style.get("display", "")
    if display.endswith(("flex", "grid")) and next(element.iterancestors("pre"), None) is None:
        return [child for child in element if child.tag not in ("sup", "sub")]
    # A box with a single letter is a drop capital, or part of an animation.
    is_box = display in ("inline-block", "table-cell") and not re.fullmatch(
        r"\D?", "".join(element.itertext())
    )
    return [element] if is_box else []


def _look(element: Element, style: Style) -> Look:
    tag, align = element.tag, style.get("vertical-align", "")
    font = (style.get("font-family") or element.get("face", "")).partition(",")[0]
    rise = (tag == "sup" or align == "super") - (tag == "sub" or align == "sub")
    is_figure = not len(element) and 0 < len((element.text or "").strip()) <= _LONGEST_SHIFTED
    if not rise and is_figure and "font-size" in style and tag not in _KINDS:
        # Programs that turn print into HTML shift small figures by a length.
        is_moved = style.get("position") == "relative"
        up, down = (style.get("bottom", ""), style.get("top", "")) if is_moved else (align, "")
        rise = (align in ("top", "text-top")) or _sign(up) or -_sign(down)
    return Look(
        is_struck=tag in ("s", "strike") or "line-through" in style.get("text-decoration", ""),
        rise=rise,
        font=font if is_symbol_font(font) else "",
    )


def _sign(length: str) -> int:
    found = re.match(r"-?\d*\.?\d+", length)
    return (float(found[0]) > 0) - (float(found[0]) < 0) if found else 0


def _stands_for(element: Element) -> str | None:
    """Give the text of an element that shows something other than its contents."""
    match element.tag:
        case "input":
            return f" {_field(element)} "
        case "select":
            options = list(element.iter("option"))
            chosen = [option for option in options if "selected" in option.attrib]
            chosen = chosen or ([] if "multiple" in element.attrib else options[:1])
            return f" {', '.join(''.join(option.itertext()).strip() for option in chosen)} "
        case "math" | "m:math" | "mml:math":
            return mathml_formula(element).rstrip()
        case "img":
            # In a sentence or a cell, a picture stands for a word or a sign.
            before = element.getprevious()
            parent = element.getparent()
            beside = before.tail if before is not None else parent.text if parent is not None else ""
            is_word = f"{beside or ''}{element.tail or ''}".strip() or is_in_cell(element)
            return f" {element.get('alt', '')} " if is_word and element.get("alt") else ""
        case "sup" | "a" if _links_to_note(element):
            mark = _NOTE_MARK.fullmatch("".join(element.itertext()).strip())
            return f"[^{mark[1]}]" if mark else None
    if element.get("role") in ("checkbox", "radio", "switch") and not "".join(element.itertext()).strip():
        return f" {TICKED if element.get('aria-checked') == 'true' else UNTICKED} "
    return None


def _links_to_note(element: Element) -> bool:
    if element.tag == "sup":
        return any("#" in link.get("href", "") for link in element.iterchildren("a"))
    names = " ".join(element.get(key, "") for key in ("class", "role", "epub:type"))
    is_raised = element.find("sup") is not None or bool(re.search("noteref|footnote-?ref", names))
    return "#" in element.get("href", "") and is_raised and not (element.text and len(element))


def _field(field: Element) -> str:
    kind = field.get("type", "text").lower()
    if kind in ("checkbox", "radio"):
        return TICKED if "checked" in field.attrib else UNTICKED
    is_shown = kind not in ("hidden", "password", "submit", "reset", "button", "image", "file", "search")
    return field.get("value", "") if is_shown else ""


def _surround(element: Element, before: str, after: str) -> None:
    element.text = before + (element.text or "")
    if len(element):
        element[-1].tail = (element[-1].tail or "") + after
    else:
        element.text += after
