"""Reading a graph out of a reply, and comparing its text without regard to case, width or spacing."""

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pydantic import JsonValue, TypeAdapter

from outrider.envs.proactive.tasks import Triple

_WRAPPING = "\"'“”‘’`*《》「」.。,;"
UNREADABLE = Triple("", "", "")
"""Stands for an entry that is no triple. It matches nothing, and counts against precision."""
_JSON: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)
_FLAT_OBJECT = re.compile(r"\{[^{}]*+\}")
_FIELD = re.compile(r"""["'“”‘’]?\b(head|relation|tail)["'“”‘’]?\s*+[:：]""")
_TABLE_RULE = re.compile(r"[\s|:]*+-[\s|:-]*+")
_BULLET = re.compile(r"^(?:[-*]|\d+\.) ")


def parse_graph(text: str) -> list[Triple]:
    """Return every entry of the first graph in a text, repeats included. It never raises."""
    for value in json_values(text, "[]"):
        if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
            triples = list(map(_from_json, value))
            if set(triples) != {UNREADABLE}:
                return triples
    salvaged = [_salvage(found) for found in _FLAT_OBJECT.findall(text) if _FIELD.search(found)]
    return salvaged or list(_from_lines(text))


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def key(text: str) -> str:
    """Reduce a name or a value to what must agree. A space between digits stays: `1 2` is not `12`."""
    text = " ".join(fold(text).replace("_", " ").replace("\u200c", "").split())
    return re.sub(r"(?<!\d) | (?!\d)", "", text).lstrip(_WRAPPING.replace(".", "")).rstrip(_WRAPPING)


def mentions(folded: str, phrase: str) -> bool:
    """Say whether folded text holds a phrase, or its plural, as whole words. Chinese needs no spaces."""
    return _pattern(phrase).search(folded) is not None


def is_only_graph(text: str) -> bool:
    """Tell a graph that is handed in from a report with a table or an example in it."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("```")]
    if not set(parse_graph(text)) - {UNREADABLE}:
        return False
    is_json = bool(lines) and lines[0].startswith(("[", "{"))
    return is_json or all("|" in line and not line.startswith("|") for line in lines)


def write_json(triples: Iterable[Triple]) -> str:
    return json.dumps([triple._asdict() for triple in triples], ensure_ascii=False)


def write_lines(triples: Iterable[Triple]) -> str:
    return "\n".join(" | ".join(triple) for triple in triples)


def json_values(text: str, brackets: str) -> Iterator[JsonValue]:
    """Yield whichever are JSON: each fenced block, the whole text, and its outermost brackets."""
    fenced = (block.removeprefix("json") for block in text.split("```")[1::2])
    for candidate in *fenced, text, text[text.find(brackets[0]) : text.rfind(brackets[1]) + 1]:
        try:
            yield _JSON.validate_json(candidate)
        except ValueError:  # Pydantic's parser also refuses deep nesting so.
            continue


@lru_cache(maxsize=8192)
def _pattern(phrase: str) -> re.Pattern[str]:
    phrase = fold(phrase)
    before = "(?<![a-z0-9])" if phrase[0].isascii() else ""
    after = "s?(?![a-z0-9])" if phrase[-1].isascii() else ""
    return re.compile(before + re.escape(phrase) + after)


def _from_json(item: JsonValue) -> Triple:
    fields = [item.get(name) for name in Triple._fields] if isinstance(item, dict) else item
    if not isinstance(fields, list) or None in fields:
        return UNREADABLE
    return _triple([f if isinstance(f, str) else json.dumps(f, ensure_ascii=False) for f in fields])


def _salvage(text: str) -> Triple:
    """Read one object of a broken array, even with wrong or unescaped quotes."""
    for value in json_values(text, "{}"):
        return _from_json(value)
    _, *parts = _FIELD.split(text[1:-1])
    fields = dict(zip(parts[::2], parts[1::2], strict=True))
    return _triple([_unquote(fields.get(name, "")) for name in Triple._fields])


def _unquote(text: str) -> str:
    text = text.strip().rstrip(",，").strip()
    return text[1:-1] if text.startswith(tuple("\"'“‘")) else text


def _from_lines(text: str) -> Iterator[Triple]:
    rows = [line.strip() for line in text.replace("｜", "|").splitlines() if "|" in line]
    for row, following in zip(rows, [*rows[1:], ""], strict=False):
        if not _TABLE_RULE.fullmatch(row) and not _TABLE_RULE.fullmatch(following):
            yield _triple(_BULLET.sub("", row).strip("|").split("|"))


def _triple(fields: list[str]) -> Triple:
    fields = [field.strip() for field in fields]
    return Triple(*fields) if len(fields) == 3 and all(fields) else UNREADABLE
