"""RTF. The libraries that read it keep struck, deleted and hidden text, and flatten raised figures."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, takewhile

from lxml import etree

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
from outrider.corpus.readers.formulas import office_formula
from outrider.corpus.readers.markup import Element
from outrider.corpus.readers.notation import TICKED, UNTICKED, Look, is_symbol_font
from outrider.corpus.readers.paragraphs import is_typewriter, settle_headings
from outrider.corpus.readers.tables import CONTINUED, Cell, table_blocks

_TOKEN = re.compile(
    rb"\\([a-zA-Z]+)(-?\d{1,10})? ?|((?:\\'[0-9a-fA-F]{2}|\\[\\{}]|[^\\{}])++)|\\?(.)", re.DOTALL
)
_ESCAPE = re.compile(rb"\\'([0-9a-fA-F]{2})|\\(.)|[\r\n]")
_SIGNS = {"line": "\n", "tab": "\t", "emdash": "—", "endash": "–", "lquote": "‘", "rquote": "’", "~": " "}
_SIGNS |= {"ldblquote": "“", "rdblquote": "”", "bullet": "•", "_": "-", "nestcell": " | "}
_SIGNS |= dict.fromkeys(["emspace", "enspace", "qmspace", "nestrow"], " ")
_CODE_PAGES = {77: "mac_roman", 128: "cp932", 129: "cp949", 134: "gbk", 136: "cp950", 161: "cp1253"}
_CODE_PAGES |= {162: "cp1254", 163: "cp1258", 177: "cp1255", 178: "cp1256", 186: "cp1257", 204: "cp1251"}
_CODE_PAGES |= {222: "cp874", 238: "cp1250"}
_RISES = {"super": 1, "up": 1, "sub": -1, "dn": -1, "nosupersub": 0}
_UNSEEN = {
    "colortbl",
    "info",
    "pict",
    "shprslt",
    "sp",
    "nonshppict",
    "nonesttables",
    "xe",
    "tc",
    "pn",
    "stylesheet",
}
_ASIDES = re.compile(r"footnote|fldinst|listtext|pntext|shptxt|(?:header|footer)[lrf]?")
"""Groups whose text is no part of the paragraph that holds them."""
_LEFT_OUT = {"annotation": COMMENTS, "objdata": EMBEDDED}
_WHITE = re.compile(rb"red255\s*.green255\s*.blue255")
_SQUARE_INCH = 1440**2


@dataclass
class _Flow:
    """A stretch of paragraphs and tables: the body, a note or a header."""

    kind: str = ""
    blocks: list[Block] = field(default_factory=list)
    runs: list[tuple[Look, str]] = field(default_factory=list)
    cell: list[str] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    rows: list[list[tuple[str, int, str]]] = field(default_factory=list)


@dataclass
class _GroupState:
    flow: _Flow
    look: Look = field(default_factory=Look)
    font: int = 0
    place: str = ""
    """`fonttbl`, or `unseen` in a group that shows nothing."""
    is_deleted: bool = False
    is_white: bool = False
    grounds: frozenset[str] = frozenset()
    """The control words that have put a colour behind the text."""
    in_table: bool = False
    level: int | None = None
    fallback: int = 1
    """How many bytes follow a Unicode character, for programs that can't show it."""
    field: str = ""


def read_rtf(data: bytes) -> Content:
    if not data.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{\\rtf"):
        raise UnreadableError("it is damaged, or is not an RTF file")
    return _RichText(data).content()


def _tokens(data: bytes) -> Iterator[tuple[str, int | None, bytes]]:
    """Yield control words with their numbers, and runs of text with their escapes undone."""
    at = 0
    while found := _TOKEN.match(data, at):
        word, number, at = (found[1] or found[4] or b"").decode("latin-1"), found[2], found.end()
        if word == "bin":
            at += max(0, int(number or 0))
        text = _ESCAPE.sub(lambda e: bytes.fromhex(e[1].decode()) if e[1] else e[2] or b"", found[3] or b"")
        if word or text:
            yield word, int(number) if number else None, text


def _formula(tokens: Iterator[tuple[str, int | None, bytes]]) -> Element:
    """Read to the group's end. Its inner groups are named as Word's elements are, after an `m`."""
    group, text, is_fallback = etree.Element("group"), "", False
    for word, number, data in takewhile(lambda token: token[0] != "}", tokens):
        if word == "{":
            group.append(_formula(tokens))
        elif word == "u":
            text += chr((number or 0) % 0x10000)
        elif word.startswith(("m", "pict")) and group.tag == "group":
            group.tag = word.removeprefix("m") or "m"
        text, is_fallback = text + data[is_fallback:].decode("cp1252", "replace"), word == "u"
    text = "".join(filter(str.isprintable, _paired(text)))
    group.set("val", text)
    etree.SubElement(group, "t").text = text
    # A picture of the equation comes with it.
    return etree.Element("group") if group.tag in ("pict", "mathPict") else group


class _RichText:
    def __init__(self, data: bytes) -> None:
        self._data, self._states = data, [_GroupState(_Flow())]
        self._fonts: dict[int, str] = {}
        self._code_pages: dict[int | None, str] = {None: "cp1252"}
        self._edges: list[tuple[int, str]] = []
        self._numbers: dict[str, int] = {}
        self._merge, self._skipped = "", 0
        self._shaded: set[int] = set()
        """The row's cells that have a colour."""
        self._notes: list[Block] = []
        self._margins: list[str] = []
        self._warnings: set[str] = set()
        table = re.search(rb"\\colortbl([^}]*)", data)
        # A shape may lie behind any text.
        colours = table[1].split(b";") if table and not re.search(rb"\\(?:shp|background)\b", data) else []
        self._whites = {at for at, colour in enumerate(colours) if _WHITE.search(colour)}
        styles = re.findall(rb"\{\\s(\d+)[^{};]{0,999}?[ \n][Hh]eading (\d);", data)
        self._heading_styles = {int(style): int(level) for style, level in styles}

    def content(self) -> Content:
        is_optional = False
        tokens = _tokens(self._data)
        for word, number, text in tokens:
            if word == "{":
                self._states.append(replace(self._states[-1]))
            elif word == "}" and len(self._states) > 1:
                self._close(self._states.pop())
                if len(self._states) == 1:
                    break
            elif text:
                self._bytes(text)
            elif word == "mmath" and len(self._states) > 2:
                self._write(office_formula(_formula(tokens)).rstrip(), "")
                self._close(self._states.pop())
            elif word != "*":
                self._control(word, number, is_optional)
            is_optional = word == "*"
        while len(self._states) > 1:
            self._warnings.add("it is cut short, so its end is missing")
            self._close(self._states.pop())
        blocks = with_notes(settle_headings(self._finish(self._states[0])), self._notes)
        return Content(with_margins(blocks, self._margins), "", tuple(sorted(self._warnings)))

    def _control(self, word: str, number: int | None, is_optional: bool) -> None:
        state = self._states[-1]
        self._numbers[word] = number or 0
        if word == "ffres" and self._numbers.get("fftype") == 1:
            self._numbers["ticked"] = number or 0
        if word in _LEFT_OUT:
            self._warnings.add(_LEFT_OUT[word])
        if (
            word == "pichgoal"
            and (number or 0) * self._numbers.get("picwgoal", 0) * self._scale()
            > LARGE_PICTURE_INCHES * _SQUARE_INCH
        ):
            self._warnings.add(LARGE_PICTURE)
        if state.place == "unseen":
            return
        if _ASIDES.fullmatch(word):
            state.flow, state.look, state.in_table = _Flow(word), Look(font=state.look.font), False
        elif word in _UNSEEN or word in _LEFT_OUT or (is_optional and word not in ("shpinst", "ud")):
            state.place = "unseen"
        elif word in _SIGNS:
            self._write(_SIGNS[word], "")
        elif not self._type(state, word, number) and not self._layout(state, word, number or 0):
            self._encoding(state, word, number or 0)

    def _scale(self) -> float:
        return self._numbers.get("picscalex", 100) * self._numbers.get("picscaley", 100) / 100**2

    def _type(self, state: _GroupState, word: str, number: int | None) -> bool:
        match word:
            case "plain":
                state.font, state.is_deleted = self._numbers.get("deff", 0), False
                state.look, state.is_white, state.grounds = Look(), False, state.grounds & {"cbpat"}
            case "cf":
                state.is_white = number in self._whites
            case "cb" | "chcbpat" | "highlight" | "cbpat":
                state.grounds = state.grounds | {word} if self._is_colour(number) else state.grounds - {word}
            case "f":
                state.font = number or 0
            case "v":
                state.look = replace(state.look, is_hidden=number != 0)
            case "strike" | "striked":
                state.look = replace(state.look, is_struck=number != 0)
            case "deleted" | "revised":
                state.is_deleted |= word == "deleted"
                state.is_deleted &= number != 0
                self._warnings.update([TRACKED_CHANGES] * (number != 0))
            case _ if word in _RISES:
                state.look = replace(state.look, rise=_RISES[word] * (number != 0))
            case "fldrslt":
                state.is_deleted |= bool(re.match(r"\s*(?:PAGE|NUMPAGES|TOC)\b", state.field))
            case _:
                return False
        return True

    def _layout(self, state: _GroupState, word: str, number: int) -> bool:
        flow = state.flow
        match word:
            case "par" | "\n" | "\r" | "sect" | "page":
                self._end_paragraph(state)
            case "pard":
                state.in_table, state.level, state.grounds = False, None, state.grounds - {"cbpat"}
            case "intbl":
                state.in_table = True
            case "s" | "outlinelevel":
                state.level = self._heading_styles.get(number) if word == "s" else (number + 1) % 10 or None
            case "trowd":
                self._edges, self._shaded, self._numbers["trcbpat"] = [], set(), 0
            case "clcbpat" | "clcbpatraw" | "clshdng" | "clshdngraw":
                is_shaded = self._is_colour(number) if "cbpat" in word else number > 0
                self._shaded.update([len(self._edges)] * is_shaded)
            case "clvmrg" | "clmrg":
                self._merge = word
            case "cellx":
                self._edges, self._merge = [*self._edges, (number, self._merge)], ""
            case "cell":
                self._end_paragraph(replace(state, in_table=True))
                flow.cells, flow.cell = [*flow.cells, "\n\n".join(flow.cell).strip()], []
            case "row":
                edges = self._edges + [(2**20 + at, "") for at in range(len(flow.cells))]
                flow.rows.append([(text, *edge) for text, edge in zip(flow.cells, edges, strict=False)])
                flow.cells = []
            case _:
                return False
        return True

    def _encoding(self, state: _GroupState, word: str, number: int) -> None:
        match word:
            case "fonttbl":
                state.place = word
            case "ansicpg" if number:
                self._code_pages[None] = "mac_roman" if number == 10000 else f"cp{number}"
            case "fcharset" if number in _CODE_PAGES:
                self._code_pages[state.font] = _CODE_PAGES[number]
            case "uc":
                state.fallback = number
            case "u":
                character = chr(number % 0x10000)
                self._write(character, self._fonts.get(state.font, "") * (character >= "\uf000"))
                self._skipped = state.fallback

    def _bytes(self, data: bytes) -> None:
        state = self._states[-1]
        data, self._skipped = data[self._skipped :], max(0, self._skipped - len(data))
        font = self._fonts.get(state.font, "")
        if state.place == "fonttbl":
            self._fonts[state.font] = font + data.decode("latin-1").partition(";")[0]
        elif not state.place:
            page = self._code_pages.get(state.font, self._code_pages[None])
            self._write(data.decode("latin-1" if is_symbol_font(font) else page, "replace"), font)

    def _write(self, text: str, font: str) -> None:
        state = self._states[-1]
        if not text or state.place or state.is_deleted:
            return
        if state.is_white and text.strip() and self._is_on_paper(state):
            self._warnings.add(HIDDEN_TEXT)
        else:
            state.flow.runs.append((replace(state.look, font=font), text))

    def _is_on_paper(self, state: _GroupState) -> bool:
        """Say whether there is surely no colour behind the text. A nested table's cells are not read."""
        at = len(state.flow.cells)
        is_plain_cell = at < len(self._edges) and at not in self._shaded and self._numbers.get("itap", 1) <= 1
        is_plain_cell &= not self._is_colour(self._numbers.get("trcbpat"))
        return not (state.grounds or state.flow.kind) and (is_plain_cell or not state.in_table)

    def _is_colour(self, number: int | None) -> bool:
        return bool(number) and number not in self._whites

    def _end_paragraph(self, state: _GroupState) -> None:
        flow, self._skipped = state.flow, 0
        fonts = [look.font for look, text in flow.runs if look.font and text.strip()]
        text = "".join(look.show(text, self._warnings) for look, text in flow.runs)
        text, flow.runs = _paired(text), []
        if state.in_table:
            flow.cell.append(text)
            return
        flow.blocks += _table(flow.rows)
        flow.rows = []
        flow.blocks.append(Block(text, state.level, is_code=bool(fonts) and all(map(is_typewriter, fonts))))

    def _finish(self, state: _GroupState) -> list[Block]:
        self._end_paragraph(replace(state, in_table=False))
        return state.flow.blocks

    def _close(self, inner: _GroupState) -> None:
        outer, self._skipped = self._states[-1], 0
        if inner.flow is outer.flow:
            return
        kind, lines = inner.flow.kind, [block.text.strip() for block in self._finish(inner)]
        text = " ".join(lines).strip()
        if kind == "footnote" and not outer.is_deleted:
            mark = f"[^{len(self._notes) + 1}]"
            self._notes.append(Block(f"{mark} {text}"))
            text = mark
        elif kind == "fldinst":
            outer.field = text
            ticked = self._numbers.pop("ticked", 25)  # 25 says that the box has its default.
            is_ticked = self._numbers.pop("ffdefres", 0) if ticked == 25 else ticked
            text = (TICKED if is_ticked else UNTICKED) if "FORMCHECKBOX" in text else ""
        elif kind.startswith(("header", "footer")):
            self._margins += lines
            text = ""
        elif kind == "shptxt" or any(map(str.isalnum, text)):
            text = f"{' ' * (kind == 'shptxt')}{text} "
        else:
            text = ""  # A bullet.
        if text and not outer.is_deleted:
            outer.flow.runs.append((replace(outer.look, rise=0, font=""), text))


def _paired(text: str) -> str:
    """RTF writes a character beyond U+FFFF as its two halves."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _table(rows: list[list[tuple[str, int, str]]]) -> list[Block]:
    """A cell spans as many columns as there are edges, of any row, between its own."""
    places = {
        edge: at for at, edge in enumerate(sorted({edge for row in rows for _, edge, _ in row}), start=1)
    }
    table = []
    for row in rows:
        cells: list[Cell] = []
        ends = pairwise([0, *(places[edge] for _, edge, _ in row)])
        for (text, _, merge), (start, end) in zip(row, ends, strict=True):
            if merge == "clmrg" and cells:
                cells[-1] = cells[-1]._replace(across=cells[-1].across + end - start)
            else:
                cells.append(Cell(text, end - start, CONTINUED if merge == "clvmrg" else 1))
        table.append(cells)
    return table_blocks(table)
