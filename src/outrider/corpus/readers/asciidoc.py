"""AsciiDoc, by way of HTML. The libraries that read it are under the GPL, or are not yet stable."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from html import escape, unescape

from outrider.corpus.readers.content import (
    INCLUDES,
    MAX_TEXT_CHARACTERS,
    TOO_LONG,
    Content,
    UnreadableError,
    decode,
)
from outrider.corpus.readers.html import html_content
from outrider.corpus.readers.notation import TICKED, UNTICKED, write_number

_ATTRIBUTE = re.compile(r":(!?)(\w[\w-]*)(!?):(?:\s+(.*))?")
_CONDITION = re.compile(r"(ifdef|ifndef|ifeval|endif)::([^\[\s]*)\[(.*)\]")
_DELIMITER = re.compile(r"([-.=*_+/])\1{3,}|--|[|,!]={3,}|```.*")
_HEADING = re.compile(r"([=#]{1,6}) +(\S.*)")
_ITEM = re.compile(r"\s*(?:[*-]+|(?P<dots>\.+)|(?P<number>\d+\.|<\d+>)) +(?P<box>\[[ x*]\] )?(?P<text>\S.*)")
_TERM = re.compile(r"(\S.*?)(?::{2,4}|;;)(?: +(.*))?")
_CELL = re.compile(
    r"(?:(?:^|(?<=\s))(?:(\d+)?(?:\.(\d+))?([+*]))?[<^>]?(?:\.[<^>])?[adehlms]?)?(?<!\\)\|", re.M
)
_BUILT_IN = {"nbsp": "\xa0", "sp": " ", "empty": "", "zwsp": "", "plus": "+", "deg": "°", "amp": "&"}
_BUILT_IN |= {"lt": "<", "gt": ">", "vbar": "|", "cpp": "C++", "startsb": "[", "endsb": "]", "caret": "^"}
_BUILT_IN |= {"asterisk": "*", "tilde": "~", "apos": "'", "quot": '"', "backslash": "\\", "backtick": "`"}
_INLINE = re.compile(
    r"\\(?P<escaped>[*_`#^~+{\[<])|\+\+\+(?P<raw>.{1,999}?)\+\+\+|pass:\w*\[(?P<passed>[^\]]{0,999})\]"
    r"|(?<![\w+])(?P<plus>\+\+?)(?P<literal>[^\s+](?:.{0,999}?\S)?)(?P=plus)(?![\w+])"
    r"|footnote:[\w-]*\[(?P<note>(?:[^\[\]]|\[[^\[\]]*\]){0,4000})\]"
    r"|(?:(?:link|xref|mailto|image|kbd|btn|menu|stem|latexmath|asciimath):|(?=https?://))"
    r"(?P<target>[^\s\[]{0,999})\[(?P<caption>[^\]]{0,999})\]"
    r"|<<(?P<reference>[^<>]{1,300})>>|\[\[[^\]]{1,99}\]\]|\(\(\([^()]*\)\)\)|(?P<address>https?://\S+)"
    r"|(?:\[(?P<role>[.#\w -]{1,99})\])?(?:(?P<twice>\*\*|__|##|``)(?P<anywhere>.{1,999}?)(?P=twice)"
    r"|(?<![\w;:}])(?P<once>[*_#`])(?P<word>\S(?:.{0,999}?\S)??)(?P=once)(?!\w))"
    r"|\^(?P<sup>[^\s^]{1,99})\^|~(?P<sub>[^\s~]{1,99})~|(?P<line> \+$)|(?P<entity>&#?\w{1,9};)",
    re.DOTALL | re.MULTILINE,
)


def read_asciidoc(data: bytes) -> Content:
    source = decode(data)
    document = _AsciiDoc()
    body = "".join(document.blocks(deque(line.rstrip() for line in source.splitlines())))
    notes = "".join(f"<p>[^{number}] {note}</p>" for number, note in enumerate(document.notes, start=1))
    content = html_content(body + (f"<h1>Notes</h1>{notes}" if notes else ""))
    for reason in sorted(document.warnings):
        content = content.warning(reason)
    return content


class _AsciiDoc:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.warnings: set[str] = set()
        self._attributes = dict(_BUILT_IN)
        self._conditions: list[bool] = []
        self._room = MAX_TEXT_CHARACTERS
        """What attributes may still add."""

    def blocks(self, lines: deque[str]) -> Iterator[str]:
        options, counts = "", [0]
        while (line := self._next(lines)) is not None:
            if (
                not line
                or line in ("+", "'''", "<<<")
                or re.fullmatch(r"(?:image|toc|video|audio)::.*\]", line)
            ):
                continue
            if found := _ATTRIBUTE.fullmatch(line):
                self._define(found, lines)
            elif (re.fullmatch(r"\[.*\]", line) and not line.startswith("[.")) or re.fullmatch(
                r"\[[^\]]*\]", line
            ):
                options += line
            elif re.match(r"\.[^\s.]", line):
                yield f"<p>{self._inline(line[1:])}</p>"
            else:
                markup = self._block(line, lines, options, counts)
                if label := re.search(r"\[(NOTE|TIP|WARNING|CAUTION|IMPORTANT)\b", options):
                    markup = f"<p>{label[1]}:</p>{markup}"
                if "[comment" not in options:
                    yield f"<s>{markup}</s>" if "line-through" in options else markup
                options = ""

    def _block(self, line: str, lines: deque[str], options: str, counts: list[int]) -> str:
        if _DELIMITER.fullmatch(line):
            return self._delimited(line, lines, options)
        if found := _HEADING.fullmatch(line):
            counts[:] = [0]
            return f"<h{len(found[1])}>{self._inline(found[2])}</h{len(found[1])}>"
        item = _ITEM.fullmatch(line)
        is_listing = not item and (
            line[0].isspace() or bool(re.search(r"\[(source|listing|literal)", options))
        )
        rest = []
        while lines and lines[0] not in ("", "+") and (is_listing or not _opens_block(lines[0])):
            rest.append(lines.popleft())
        if is_listing:
            return _listing([line, *rest])
        if item:
            line = _label(item, counts, options) + item["text"]
        elif term := _TERM.fullmatch(line):
            line = f"{term[1]}: {term[2] or ''}"
        else:
            counts[:] = [0]
        return f"<p>{self._inline(chr(10).join([line, *rest]))}</p>"

    def _delimited(self, opening: str, lines: deque[str], options: str) -> str:
        inside: deque[str] = deque()
        closing = "```" if opening.startswith("`") else opening
        while lines and (line := lines.popleft()) != closing:
            inside.append(line)
        if opening[0] == "/":
            return ""
        if opening[0] in "|,!":
            return self._table(
                "\n".join(line for line in inside if not line.startswith("//")), opening, options
            )
        if opening[0] == "+":
            return "\n".join(inside)
        if (opening[0] in "-.`" and opening != "--") or "[source" in options:
            self.warnings.update(INCLUDES for line in inside if line.startswith("include::"))
            shown = [line for line in inside if not line.startswith("include::")]
            return _listing(list(map(self._filled, shown)) if "attributes" in options else shown)
        return f"<div>{''.join(self.blocks(inside))}</div>"

    def _table(self, text: str, opening: str, options: str) -> str:
        rows: list[str] = []
        if opening[0] == "," or re.search(r"format=.?csv", options):
            rows = ["".join(f"<td>{self._inline(c)}" for c in row) for row in csv.reader(text.splitlines())]
            return f"<table><tr>{'<tr>'.join(rows)}</table>"
        marks = list(_CELL.finditer(text))
        ends = [*(mark.start() for mark in marks[1:]), len(text)]
        first_line_end = (text + "\n").index("\n", marks[0].end()) if marks else 0
        width = _columns(options) or sum(int(m[1] or 1) for m in marks if m.end() <= first_line_end)
        taken: dict[int, int] = {}
        for mark, end in zip(marks, ends, strict=False):
            count, down = min(int(mark[1] or 1), 100), min(int(mark[2] or 1), 1000)
            across, copies = (1, count) if mark[3] == "*" else (count, 1)
            inside = "".join(
                self.blocks(deque(text[mark.end() : end].replace("\\|", "{vbar}").strip().split("\n")))
            )
            for _ in range(copies):
                while not rows or taken.get(len(rows), 0) >= width:
                    rows.append("")
                rows[-1] += f"<td colspan={across} rowspan={down}>{inside}"
                for row in range(len(rows), len(rows) + down):
                    taken[row] = taken.get(row, 0) + across
        return f"<table><tr>{'<tr>'.join(rows)}</table>"

    def _next(self, lines: deque[str]) -> str | None:
        """Take the next line that is no comment, and that no condition leaves out."""
        while lines:
            line = lines.popleft()
            if found := _CONDITION.fullmatch(line):
                kind, names, rest = found.groups()
                is_set = (all if "+" in names else any)(
                    n in self._attributes for n in re.split("[,+]", names)
                )
                holds = kind == "ifeval" or is_set == (kind == "ifdef")
                if kind == "ifeval":
                    self.warnings.add("it has `ifeval` conditions, whose text was all read")
                if kind == "endif":
                    del self._conditions[-1:]
                elif rest and kind != "ifeval":
                    lines.extendleft([rest] * holds)
                else:
                    self._conditions.append(holds and all(self._conditions[-1:]))
            elif line.startswith("include::"):
                self.warnings.add(INCLUDES)
            elif all(self._conditions[-1:]) and not re.match(r"//(?!//)", line):
                return line
        return None

    def _define(self, found: re.Match[str], lines: deque[str]) -> None:
        value = found[4] or ""
        while value.endswith(" \\") and lines:
            value = value[:-1] + lines.popleft().strip()
        if found[1] or found[3]:
            self._attributes.pop(found[2].lower(), None)
        else:
            self._attributes[found[2].lower()] = self._filled(value)

    def _filled(self, text: str) -> str:
        def value(reference: re.Match[str]) -> str:
            self._room -= len(found := self._attributes.get(reference[1].lower(), reference[0]))
            if self._room < 0:
                raise UnreadableError(TOO_LONG)
            return found

        return re.sub(r"(?<!\\)\{([\w-]+)\}", value, text)

    def _inline(self, text: str) -> str:
        return self._formatted(self._filled(text))

    def _formatted(self, text: str) -> str:
        parts, start = [], 0
        for found in _INLINE.finditer(text):
            parts += [escape(text[start : found.start()]), self._span(found)]
            start = found.end()
        return "".join([*parts, escape(text[start:])])

    def _span(self, found: re.Match[str]) -> str:
        if inner := found["anywhere"] or found["word"]:
            return (
                f"<s>{self._formatted(inner)}</s>"
                if "line-through" in (found["role"] or "")
                else self._formatted(inner)
            )
        if found["note"]:
            self.notes.append(self._formatted(found["note"]))
            return f"[^{len(self.notes)}]"
        if tag := next((tag for tag in ("sup", "sub") if found[tag]), None):
            return f"<{tag}>{escape(found[tag])}</{tag}>"
        if found["caption"]:
            return self._formatted(found["caption"].removesuffix("^"))
        plain = found["escaped"] or found["literal"] or found["address"] or found["target"]
        plain = (
            plain or (found["reference"] or "").split(",", 1)[-1].strip() or unescape(found["entity"] or "")
        )
        return found["raw"] or found["passed"] or ("<br>" if found["line"] else escape(plain))


def _opens_block(line: str) -> bool:
    patterns = _DELIMITER, _ITEM, _TERM, _CONDITION, _ATTRIBUTE
    return (
        line.startswith(("//", "include::"))
        or line[0] + line[-1] == "[]"
        or any(p.fullmatch(line) for p in patterns)
    )


def _label(item: re.Match[str], counts: list[int], options: str) -> str:
    if item["box"]:
        return f"{UNTICKED if item['box'][1] == ' ' else TICKED} "
    if not (depth := len(item["dots"] or "")):
        return f"{item['number'] or ''} "
    counts[:] = [*counts, *[0] * depth][:depth]
    start = re.search(r"start=(\d{1,6})", options)
    counts[-1] = int(start[1]) if start else counts[-1] + 1
    return f"{write_number(counts[-1], '1aiAI'[(depth - 1) % 5])}. "


def _columns(options: str) -> int:
    found = re.search(r"""cols=(?:["']([^"']*)|([^,\]]*))""", options)
    if not found or (listed := found[1] or found[2] or "").isdecimal():
        return int(listed) if found else 0
    return sum(int(m[1]) if (m := re.match(r"\s*(\d+)\*", each)) else 1 for each in re.split("[,;]", listed))


def _listing(lines: list[str]) -> str:
    return f"<pre>{escape(chr(10).join(lines))}</pre>"
