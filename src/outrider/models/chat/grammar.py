"""The replies that are valid calls or answers, as a grammar in llguidance's dialect of Lark.

No syntax is known here. The template writes calls with stand-ins for their values, and the text between
the stand-ins becomes the grammar's fixed parts.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from outrider.core.environment import Grammar
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.models.chat.dialect import ANSWER, CALL, THOUGHT, TOOL
from outrider.models.chat.template import ChatFormat

_NUMBER, _TEXT = 7_391_000, "XVALUE"
_STAND_IN = re.compile(rf"(?:{_TEXT}|7391)(\d{{3}})")
_ON_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_UNPRINTABLE = r"\x00-\x08\x0b-\x1f"
_ANYTHING = "(?s:.*)"


def reply_rules(
    format: ChatFormat, tools: Sequence[Tool], grammar: Grammar | None, prefix: str, *, must_call: bool
) -> str:
    """Return the grammar of one call or one answer. With no tool to call, an answer is always allowed."""
    choices = grammar.arguments if grammar else {}
    narrowed = (_narrowed(tool.parameters, choices) for tool in tools)
    schemas = {tool.name: each for tool, each in zip(tools, narrowed, strict=True) if each is not None}
    answer = f"{re.escape(prefix)}(?:{grammar.answer})" if grammar else None
    return _rules(format, json.dumps(schemas, default=str), answer, must_call and bool(schemas))


def _narrowed(parameters: dict[str, Any], choices: Mapping[str, Sequence[str]]) -> dict[str, Any] | None:
    """Put the choices in a tool's schema, or return None if an argument that it needs has none."""
    if any(not choices.get(name, True) for name in parameters.get("required", ())):
        return None
    properties = {
        name: {"type": "string", "enum": [*choices[name]]} if name in choices else schema
        for name, schema in parameters.get("properties", {}).items()
        if choices.get(name, True)
    }
    return parameters | {"properties": properties}


@lru_cache(maxsize=256)
def _rules(format: ChatFormat, schemas: str, answer: str | None, must_call: bool) -> str:
    tools = [Tool(name, "", parameters, str) for name, parameters in json.loads(schemas).items()]
    starts = [f"call{number}" for number in range(len(tools))]
    lines: list[str] = []
    for start, tool in zip(starts, tools, strict=True):
        lines += _CallRules(format, tool, start).lines()
    if not must_call:
        before, _, after = format.spell(ANSWER, [TOOL]).partition(ANSWER.content)
        starts.append(f"{_fixed(format, before)} ANSWER {_fixed(format, after)}")
        lines.append(f"ANSWER: {_regex(answer) if answer else _prose(format)}")
    return "\n".join([f"start: {_lead(format)} ({' | '.join(starts)})", *lines])


def _lead(format: ChatFormat) -> str:
    """Match any reasoning, which is free up to the control token that closes it."""
    skip, *thoughts = format.leads()
    ways = [_fixed(format, skip)]
    for before, _, after in (thought.partition(THOUGHT.reasoning) for thought in thoughts):
        if any(isinstance(piece, int) for piece in format.split(after.lstrip())[:1]):
            ways.append(f"{_fixed(format, before.rstrip())} /(?s:.+)/ {_fixed(format, after.lstrip())}")
    return f"({' | '.join(filter(None, ways))}){'' if skip else '?'}" if any(ways) else ""


def _prose(format: ChatFormat) -> str:
    """Match any text in which no line opens as a call does. A terminal never holds a control token."""
    opening = format.spell(CALL, [TOOL]).partition(TOOL.name)[0].lstrip()
    if not opening or not isinstance(format.split(opening)[0], str):
        return "/(?s:.+)/"
    return f"/(?s:.+)/ & ~{_regex(rf'({_ANYTHING}[{chr(10)}])?[ ]*{re.escape(opening)}{_ANYTHING}')}"


class _CallRules:
    """A rule for each argument: its value, and then the call's end or any argument that may come next."""

    def __init__(self, format: ChatFormat, tool: Tool, name: str) -> None:
        self._format, self._tool, self._name = format, tool, name
        self._schemas: dict[str, Any] = tool.parameters["properties"]
        quoted = _write(format, TOOL, {"key": _TEXT}).replace(f'"{_TEXT}"', str(_NUMBER))
        is_json = quoted == _write(format, TOOL, {"key": _NUMBER})
        self._stand_ins = {
            argument: f"{_TEXT}{at:03}" if not is_json and self._texts(schema) else _NUMBER + at
            for at, (argument, schema) in enumerate(self._schemas.items())
        }

    def lines(self) -> Iterator[str]:
        names, required = [*self._schemas], self._tool.parameters.get("required", ())
        # Some templates sort the arguments.
        order = [names[int(at)] for at in _STAND_IN.findall(self._written(names))]
        for done, last in enumerate([None, *order]):
            ways = []
            for at, following in enumerate([*order[done:], None], done + 1):
                pieces = _STAND_IN.split(self._written([each for each in (last, following) if each]))
                between, rule = pieces[2 if last else 0], f" {self._name}_{at}" if following else ""
                if last is None:
                    ways.append(_fixed(self._format, between) + rule)
                elif isinstance(self._stand_ins[last], int):
                    ways.append(f"{self._name}_{done}_value {_fixed(self._format, between)}{rule}")
                else:
                    # One terminal, since the lexer would not leave a text that could still go on.
                    closing, *rest = self._format.split(between)
                    closing, rest = (closing, rest) if isinstance(closing, str) else ("", [closing, *rest])
                    terminal = f"{self._name}_{done}_{at}".upper()
                    yield f"{terminal}: {_regex(self._unquoted(last, closing) + re.escape(closing))}"
                    ways.append(f"{terminal} {_joined(rest)}{rule}")
                if following in required:
                    break
            yield f"{self._name}{f'_{done}' if last else ''}: {' | '.join(ways)}"
            if last and isinstance(self._stand_ins[last], int):
                yield f"{self._name}_{done}_value: %json {json.dumps(self._whole(self._schemas[last]))}"

    def _written(self, names: Sequence[str]) -> str:
        return _write(self._format, self._tool, {name: self._stand_ins[name] for name in names})

    def _whole(self, schema: Any) -> dict[str, Any]:
        """A keyword that llguidance can't keep is left to the tool's own check."""
        shared = {key: value for key, value in self._tool.parameters.items() if key == "$defs"}
        options = _ON_ONE_LINE | {"lenient": True, "coerce_one_of": True}
        return {**(schema if isinstance(schema, dict) else {}), **shared, "x-guidance": options}

    def _texts(self, schema: Any) -> list[dict[str, Any]]:
        """Return the alternatives of a schema that are strings."""
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:
            schema = self._tool.parameters.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        if options := schema.get("anyOf", schema.get("oneOf")):
            return [text for option in options for text in self._texts(option)]
        return [schema] if "string" in schema.get("type", ()) else []

    def _unquoted(self, argument: str, closing: str) -> str:
        """Match a string that the template does not write as JSON, and that can't hold its own closing."""
        listed = [each.get("enum") or [each.get("const")] for each in self._texts(self._schemas[argument])]
        if all(values != [None] for values in listed):
            return f"(?:{'|'.join(re.escape(each) for values in listed for each in values if each)})"
        if closing[:1] in ("'", '"'):
            return r"[^'\"\\\x00-\x1f]*"
        return rf"(?:[^<{_UNPRINTABLE}]|<+[^</{_UNPRINTABLE}])+"


def _write(format: ChatFormat, tool: Tool, arguments: dict[str, Any]) -> str:
    call = ToolCall(name=tool.name, arguments=arguments, id=CALL.tool_calls[0].id)
    return format.spell(Message(role="assistant", tool_calls=(call,)), [tool])


def _fixed(format: ChatFormat, text: str) -> str:
    return _joined(format.split(text))


def _joined(pieces: Sequence[str | int]) -> str:
    return " ".join(f"<[{each}]>" if isinstance(each, int) else json.dumps(each) for each in pieces)


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern.replace(chr(92) + chr(10), chr(10)), use_ascii='')}/"
