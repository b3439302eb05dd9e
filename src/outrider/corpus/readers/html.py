"""HTML, as the text that a reader of the page would see, without its navigation."""

import re

from bs4.dammit import UnicodeDammit
from lxml import etree

from outrider.corpus.readers.content import Content, UnreadableError
from outrider.corpus.readers.counters import write_number
from outrider.corpus.readers.markup import Element, Role, read_tree

_HIDDEN = {"head", "script", "style", "template", "noscript", "nav", "svg", "button", "select", "iframe"}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "div"),
    *("dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "legend", "li"),
    *("main", "ol", "p", "section", "summary", "table", "td", "th", "ul"),
}
_NOT_SHOWN = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_HEADING = re.compile(r"h([1-6])")
_HEADINGS = "h1", "h2", "h3", "h4", "h5", "h6"
_NAVIGATION = {"navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "toc"}
_BOXES = {"tip", "note", "warning", "caution", "important", "admonition"}
_LONGEST_CAPTION = 80
_TERM, _TERM_LEVEL = "outrider-term", 7


def read_html(data: bytes) -> Content:
    text = UnicodeDammit(data, is_html=True, user_encodings=["utf-8"]).unicode_markup or ""
    if "\0" in text:
        raise UnreadableError("it holds NUL bytes, so it is not HTML")
    parser = etree.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    root = etree.fromstring(text.encode(), parser) if text.strip() else None
    if root is None:
        raise UnreadableError("it has no text")
    if parser.error_log.filter_types([etree.ErrorTypes.ERR_RESOURCE_LIMIT]):
        # The parser has dropped the rest of the page.
        raise UnreadableError("its tags are nested too deeply: save it again from a browser")
    for items in root.iter("ol"):
        _number_items(items)
    for definitions in root.iter("dl"):
        _mark_terms(definitions)
    return read_tree(root, _role, root.findtext("head/title") or "")


def _role(element: Element) -> Role:
    tag = str(element.tag)
    if tag in _HIDDEN or "hidden" in element.attrib or _NOT_SHOWN.search(element.get("style", "")):
        return Role("hidden")
    if tag in ("header", "footer") and element.find(".//nav") is not None and element.find(".//h1") is None:
        return Role("hidden")
    if _is_navigation(element):
        return Role("hidden")
    if heading := _HEADING.fullmatch(tag):
        # "Tip" heads its box, and not what follows the box.
        return Role("block", None if _has_class(element.getparent(), _BOXES) else int(heading[1]))
    if _TERM in element.attrib:
        return Role("block", _TERM_LEVEL)
    # A table that holds headings or tables lays out the page.
    if tag == "tr":
        return Role("row" if next(element.iter("table", *_HEADINGS), None) is None else "block")
    if tag == "pre":
        return Role("verbatim")
    if tag in _BLOCKS:
        return Role("block", label=element.get("outrider-label", ""))
    return Role(
        "break" if tag == "br" else "deleted" if tag == "del" else "inserted" if tag == "ins" else "inline"
    )


def _has_class(element: Element | None, names: set[str]) -> bool:
    return element is not None and not names.isdisjoint(element.get("class", "").lower().split())


def _is_navigation(element: Element) -> bool:
    """A page's own wrapper may have such a class, to say that it has a table of contents."""
    is_marked = element.get("role") == "navigation" or _has_class(element, _NAVIGATION)
    return (
        is_marked
        and element.find(".//a") is not None
        and all(
            not (paragraph.text or "").strip() or len("".join(paragraph.itertext())) < _LONGEST_CAPTION
            for paragraph in element.iter("p")
        )
    )


def _mark_terms(definitions: Element) -> None:
    """In a reference, a term with an id heads its definition, if no other text follows the list."""
    terms = [term for term in definitions.iterchildren("dt") if term.get("id")]
    if not terms or next(definitions.iterancestors("dl"), None) is not None:
        return
    following = definitions.xpath("following::text()[normalize-space()][1]/ancestor::*")
    assert isinstance(following, list)
    if not following or any(
        isinstance(e, Element) and (e.tag in _HEADINGS or _role(e).kind == "hidden") for e in following
    ):
        for term in terms:
            term.set(_TERM, "")


def _number_items(items: Element) -> None:
    number = _whole(items.get("start", ""), 1)
    for item in items.iterchildren("li"):
        number = _whole(item.get("value", ""), number)
        item.set("outrider-label", f"{write_number(number, items.get('type', '1'))}.")
        number += 1


def _whole(text: str, default: int) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else default
