"""What of a web page shows on a desktop: its style sheets, and what they or the site hide."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import cssselect2
import tinycss2

from outrider.corpus.readers.content import HIDDEN_TEXT
from outrider.corpus.readers.markup import Element

Style = dict[str, str]
_Declarations = list[tuple[str, str, bool]]
_READ = re.compile(
    r"display|visibility|opacity|text-decoration(?:-line)?|vertical-align|white-space|font(?:-family|-size)?"
    r"|position|top|bottom|left|text-indent|clip|overflow|height|list-style(?:-type)?|content|color"
    r"|background.*|transition.*|animation.*|mso-hide"
)
_SCREEN_PIXELS = 1280
_WIDTH = re.compile(r"(min-width|max-width|width\s*[<>]=?)\s*:?\s*([\d.]+)(px|r?em)")
_OTHER_MEDIUM = re.compile(r"print|speech|prefers-|portrait|forced-colors|^\s*not\b")
_SHOWING = "display", "visibility", "opacity", "height"
_HIDES = re.compile(r"none|hidden|0(?:px)?")

# The parser leaves a `section` in the head, if no `body` tag comes first.
_NEVER_TEXT = {"title", "script", "style", "template", "noscript", "nav", "iframe", "rt", "rp"}
_NEVER_TEXT |= {"datalist", "desc", "defs", "metadata", "video", "audio", "canvas"}
_NAVIGATION = {"navheader", "navfooter", "navbar", "breadcrumb", "breadcrumbs", "toc", "skip-link"}
_FURNITURE = {
    "headerlink",
    "hash-link",
    "linenos",
    "lineno",
    "katex-html",
    "footnote-backref",
    "id_link",
    "backrefs",
}
_COOKIES = re.compile(r"(?i)cookie|consent|gdpr|onetrust")
_BANNER = re.compile(r"(?i)banner|consent|notice|bar\b|pop-?up|dialog|modal|overlay")
_FOLD = re.compile(r"(?i)collaps|accordion|tab-?(?:pane|content|item)|faq|spoiler|expand|toggle|dropdown")
_POINTERS = "aria-controls", "data-target", "data-bs-target", "popovertarget", "href", "onclick"
_FAR_OFF = re.compile(r"-\d{3,}(?:em|rem)|-\d{4,}px|-999px")
_NOTHING = re.compile(r"0+(?:\.0*)?(?:px|pt|r?em|%)?")
_WHITE = re.compile(r"white|#fff(?:fff)?|rgb\(255,\s*255,\s*255\)")
_LONGEST_CAPTION = 80
_LONGEST_BANNER = 1500


class PageStyles:
    """What a page's own style sheets say of each element."""

    def __init__(self, root: Element) -> None:
        self.own: dict[Element, Style] = {}
        self.around: dict[Element, dict[str, str]] = {}
        """The text that `::before` and `::after` add."""
        self._inline: dict[str, _Declarations] = {}
        sheets = [sheet.text or "" for sheet in root.iter("style") if _is_for_screen(sheet.get("media", ""))]
        rules = _rules(tuple(sheets))
        self.revealed = rules.revealed
        if rules.matcher.order:
            for wrapper in cssselect2.ElementWrapper.from_html_root(root).iter_subtree():
                self._settle(wrapper.etree_element, rules.matcher.match(wrapper))
        else:
            for element in root.iterfind(".//*[@style]"):
                self._settle(element, [])

    def _settle(self, element: Element, matches: list[Any]) -> None:
        if (inline := element.get("style", "")) not in self._inline:
            self._inline[inline] = list(_declarations(inline))
        declarations = [each for *_, pseudo, listed in matches if not pseudo for each in listed]
        if declarations := sorted(declarations + self._inline[inline], key=lambda each: each[2]):
            self.own[element] = {name: text for name, text, _ in declarations}
        for *_, pseudo, listed in matches:
            for name, text, _ in listed:
                if pseudo in ("before", "after") and name == "content":
                    self.around.setdefault(element, {})[pseudo] = text


class Hiding:
    """Which parts of a page are not its text: what is hidden for good, and the furniture of its site."""

    def __init__(self, root: Element, styles: PageStyles, warnings: set[str]) -> None:
        self._styles, self._warnings = styles, warnings
        self._hidden: set[Element] = set()
        self._has_other_sheets = any("stylesheet" in link.get("rel", "") for link in root.iter("link"))
        self._opened = {
            name
            for element in root.xpath(f"//*[{' or '.join(f'@{key}' for key in _POINTERS)}]")
            for key in _POINTERS
            if key != "href" or element.get(key, "").startswith("#")
            for name in re.findall(r"[\w-]+", element.get(key, ""))
        }
        self._erased: set[Element] = set()
        # A page that is white throughout has its dark ground from somewhere.
        for element in () if self._has_other_sheets else root.iterfind("body//*"):
            if _WHITE.fullmatch(self._colour(element)):
                self._erase_white_text(element)

    def hides(self, element: Element) -> bool:
        if element.tag in ("html", "body"):
            return False  # A script shows them.
        if element.tag in _NEVER_TEXT or _is_furniture(element):
            return True
        if element.tag == "button":
            return not _opens_something(element) and not self._is_folded_away(element.getnext())
        if self._is_out_of_sight(element):
            if self._unfolds(element):
                return False
            self._hidden.add(element)
            return True
        # An empty cell holds its neighbours in their columns.
        is_emptied = element in self._erased and not "".join(element.itertext()).strip()
        return is_emptied and element.tag not in ("td", "th")

    def hidden_length(self) -> int:
        return sum(len(" ".join("".join(element.itertext()).split())) for element in self._hidden)

    def _is_folded_away(self, element: Element | None) -> bool:
        return element is not None and self._is_out_of_sight(element)

    def _is_out_of_sight(self, element: Element) -> bool:
        style = self._styles.own.get(element, {})
        if "hidden" in element.attrib or (element.tag == "dialog" and "open" not in element.attrib):
            return True
        names = classes(element)
        if self._has_other_sheets and not names.isdisjoint(("hidden", "d-none", "is-hidden")):
            # These mean the same in every framework, unless a wider screen shows the element.
            return not any(re.search(r":|^d-..-", name) for name in names)
        return bool(style) and (
            style.get("display") == "none"
            or style.get("mso-hide") == "all"
            or (
                style.get("visibility") in ("hidden", "collapse")
                and not self._set_within(element, "visibility")
            )
            or (_is_nothing(style, "font-size") and not self._set_within(element, "font-size"))
            or (_is_nothing(style, "opacity") and not any(k.startswith(("transi", "anima")) for k in style))
            or (_is_nothing(style, "height") and style.get("overflow") == "hidden")
            or any(_FAR_OFF.fullmatch(style.get(key, "")) for key in ("left", "top", "text-indent"))
            # In a cell, words for screen readers say what an icon shows.
            or (bool(re.match(r"rect\([01]", style.get("clip", ""))) and not is_in_cell(element))
        )

    def _set_within(self, element: Element, key: str) -> bool:
        own = self._styles.own
        return any(own.get(e, {}).get(key, own[element][key]) != own[element][key] for e in element.iter())

    def _unfolds(self, element: Element) -> bool:
        names = {*element.get("class", "").split(), element.get("id", "")} - {""}
        before = element.getprevious()
        return (
            element.get("hidden") == "until-found"
            or element.get("role") in ("tabpanel", "region")
            or element.get("id") in self._opened
            or not names.isdisjoint(self._styles.revealed)
            or any(map(_FOLD.search, names))
            or (before is not None and _is_handle(before))
        )

    def _colour(self, element: Element) -> str:
        return self._styles.own.get(element, {}).get("color") or element.get("color", "").lower()

    def _erase_white_text(self, element: Element) -> None:
        """Leave what has a colour of its own, as a link has, or a colour behind it."""
        if not all(
            _WHITE.fullmatch(each) or each in ("transparent", "none") for each in self._grounds(element)
        ):
            return
        if "".join(element.itertext()).strip():
            self._erased.add(element)
        if "".join([element.text or "", *(child.tail or "" for child in element)]).strip():
            self._warnings.add(HIDDEN_TEXT)
            element.text = " "
            for child in element:
                child.tail = " "
        for child in element:
            if child.tag != "a" and not self._colour(child):
                self._erase_white_text(child)

    def _grounds(self, element: Element) -> Iterator[str]:
        for holder in (element, *element.iterancestors()):
            style = self._styles.own.get(holder, {})
            yield from (value for key, value in style.items() if key.startswith(("background", "position")))
            yield from (holder.get(key, "").lower() for key in ("bgcolor", "background") if holder.get(key))


def classes(element: Element | None) -> set[str]:
    return set() if element is None else set(element.get("class", "").lower().split())


def is_in_cell(element: Element) -> bool:
    return next(element.iterancestors("td", "th"), None) is not None


class _Rules:
    def __init__(self, sheets: tuple[str, ...]) -> None:
        self.matcher = cssselect2.Matcher()
        self.revealed: set[str] = set()
        """The classes and ids that some rule shows in another state, such as `.open > .answer`."""
        for sheet in sheets:
            self._add(tinycss2.parse_stylesheet(sheet, skip_comments=True, skip_whitespace=True))

    def _add(self, rules: list[Any]) -> None:
        for rule in rules:
            if rule.type == "qualified-rule" and (declarations := list(_declarations(rule.content))):
                with suppress(cssselect2.SelectorError):  # A browser passes over such a rule too.
                    for selector in cssselect2.compile_selector_list(rule.prelude):
                        self.matcher.add_selector(selector, declarations)
                if any(name in _SHOWING and not _HIDES.fullmatch(text) for name, text, _ in declarations):
                    self._note_revealed(tinycss2.serialize(rule.prelude))
            elif rule.type == "at-rule" and rule.content:
                kind, condition = rule.lower_at_keyword, tinycss2.serialize(rule.prelude)
                if kind in ("layer", "supports") or (kind == "media" and _is_for_screen(condition)):
                    self._add(tinycss2.parse_rule_list(rule.content, skip_comments=True))

    def _note_revealed(self, selectors: str) -> None:
        for selector in selectors.split(","):
            if len(re.findall(r"[.#:\[]", selector)) > 1:
                last = re.split(r"[\s>+~]", selector.strip())[-1]
                self.revealed.update(re.findall(r"[.#]([\w-]+)", last)[:1])


_rules = lru_cache(maxsize=4)(_Rules)
"""A site's pages share their sheets."""


def _declarations(source: Any) -> Iterator[tuple[str, str, bool]]:
    for found in tinycss2.parse_blocks_contents(source, skip_comments=True, skip_whitespace=True):
        if found.type == "declaration" and _READ.fullmatch(name := found.lower_name):
            if name == "content":
                is_plain = all(token.type in ("string", "whitespace") for token in found.value)
                text = "".join(token.value for token in found.value if is_plain and token.type == "string")
            else:
                text = tinycss2.serialize(found.value).strip().lower()
            yield name.removesuffix("-line").removesuffix("-type"), text, found.important


def _is_for_screen(queries: str) -> bool:
    return any(
        not _OTHER_MEDIUM.search(query)
        and all(
            (float(size) * (1 if unit == "px" else 16) <= _SCREEN_PIXELS) == ("min" in bound or ">" in bound)
            for bound, size, unit in _WIDTH.findall(query)
        )
        for query in queries.lower().split(",")
    )


def _is_nothing(style: Style, key: str) -> bool:
    return bool(_NOTHING.fullmatch(style.get(key, "")))


def _opens_something(element: Element) -> bool:
    return (
        any(
            key in element.attrib
            for key in ("aria-expanded", "aria-controls", "data-toggle", "data-bs-toggle")
        )
        or element.get("role") == "tab"
        or bool(_FOLD.search(element.get("class", "")))
        or next(element.iterancestors("h1", "h2", "h3", "h4", "h5", "h6", "dt", "th"), None) is not None
    )


def _is_handle(element: Element) -> bool:
    """Say whether a click on this opens what follows it."""
    if element.tag == "button":
        return element.get("type") != "submit" and next(element.iterancestors("form"), None) is None
    is_question = bool(re.search(r"(?i)question|header|title|toggle", element.get("class", "")))
    parent = element.getparent()
    return any("aria-expanded" in e.attrib or "onclick" in e.attrib for e in (element, *element[:3])) or (
        is_question and parent is not None and bool(_FOLD.search(parent.get("class", "")))
    )


def _is_furniture(element: Element) -> bool:
    names = classes(element)
    if element.tag in ("header", "footer") and element.find(".//nav") is not None:
        return not element.xpath(
            ".//h1 | .//h2[not(ancestor::nav)] | .//p[not(ancestor::nav)]/text()[normalize-space()]"
        )
    if not names.isdisjoint(_FURNITURE) or element.get("role") == "doc-pagebreak":
        return True
    if element.get("epub:type") == "pagebreak" or element.get("role") == "search":
        return True
    if element.get("role") in ("navigation", "menubar") or not names.isdisjoint(_NAVIGATION):
        # A page's own wrapper may have such a class, to say that it has a table of contents.
        return element.find(".//a") is not None and all(
            not (paragraph.text or "").strip() or len("".join(paragraph.itertext())) < _LONGEST_CAPTION
            for paragraph in element.iter("p")
        )
    label = " ".join(element.get(key, "") for key in ("id", "class", "aria-label", "role"))
    if _COOKIES.search(label) and _BANNER.search(label):
        # A policy's own section on cookies has no button.
        text, has_button = "".join(element.itertext()), bool(element.xpath(".//button | .//a | .//input"))
        return has_button and "cookie" in text.lower() and len(" ".join(text.split())) < _LONGEST_BANNER
    return False
