"""Tool calls in the compact syntax or as JSON. A parser never raises: a bad call carries its error."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import JsonValue, TypeAdapter

from outrider.core.messages import ToolCall
from outrider.core.tools import Tool

UNREADABLE = "unreadable"
MAX_DEPTH = 32
COMPACT_EXAMPLE = 'call tool("text", option=1)'
_JSON: TypeAdapter[Any] = TypeAdapter(JsonValue)
_COMPACT_START = re.compile(r"\s*call\s+[\w.-]+\s*\(")
_STRING_OR_WORD = re.compile(r"""(["'])(?:\\.|(?!\1).)*+\1?|(?<![\w.])([^\W\d][\w-]*+)(\s*+=)?""")
_JSON_WORDS = {"true": "True", "false": "False", "null": "None"}


def call_from_json(name: object, arguments: object, id: str = "") -> ToolCall:
    """Make a call from a name and arguments that may still be JSON text."""
    if not isinstance(name, str) or not name:
        return ToolCall(name=UNREADABLE, id=id, error="a call needs a name")
    if isinstance(arguments, str):
        try:
            arguments = _JSON.validate_json(arguments.strip() or "{}")
        except ValueError:
            return ToolCall(name=name, id=id, error="the arguments are not valid JSON")
    if not isinstance(arguments, dict):
        return ToolCall(name=name, id=id, error="the arguments must be a JSON object")
    if _depth(arguments) > MAX_DEPTH:
        return ToolCall(name=name, id=id, error=f"the arguments are nested more than {MAX_DEPTH} deep")
    return ToolCall(name=name, id=id, arguments=arguments)


def unreadable(cause: str) -> ToolCall:
    return ToolCall(name=UNREADABLE, error=cause)


def parse_compact(text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
    """Read lines such as `call search("term", within="d3")`."""
    prose, calls = [], []
    for line in text.split("\n"):
        if _COMPACT_START.match(line):
            calls.append(_parse_compact_line(line.strip().removeprefix("call").strip(), tools))
        else:
            prose.append(line)
    return "\n".join(prose), calls


def write_compact(call: ToolCall, tools: Sequence[Tool]) -> str:
    """Write a call as `parse_compact` reads it. The first parameter needs no name."""
    first = _parameters(call.name, tools)[:1]
    arguments = [
        _literal(value) if position == 0 and [name] == first else f"{name}={_literal(value)}"
        for position, (name, value) in enumerate(call.arguments.items())
    ]
    return f"call {call.name}({', '.join(arguments)})"


def compact_pattern(tools: Sequence[Tool], choices: Mapping[str, Sequence[str]]) -> str:
    """Return a regular expression for one call as `write_compact` writes it, with only these choices."""

    def value(name: str, schema: dict[str, Any]) -> str:
        if name in choices:
            return f"(?:{'|'.join(re.escape(_literal(choice)) for choice in choices[name])})"
        is_text = any(option.get("type") == "string" for option in schema.get("anyOf", [schema]))
        return r'"[^"\\\n]+"' if is_text else r"[^\n]+"

    patterns = []
    for tool in tools:
        required, arguments = tool.parameters.get("required", ()), ""
        properties = tool.parameters.get("properties", {})
        if any(not choices.get(name, True) for name in required):
            continue
        for at, (name, schema) in enumerate(properties.items()):
            if choices.get(name, True):
                argument = (f", {re.escape(name)}=" if at else "") + value(name, schema)
                arguments += argument if name in required else f"(?:{argument})?"
        patterns.append(rf"call {re.escape(tool.name)}\({arguments}\)")
    return "|".join(patterns)


def describe_compact(tools: Sequence[Tool]) -> str:
    """List the tools for a model whose template has no tool calling."""
    lines = ["Tools:"]
    for tool in tools:
        required = tool.parameters.get("required", ())
        names = (name if name in required else f"{name}=" for name in tool.parameters.get("properties", {}))
        lines.append(f"call {tool.name}({', '.join(names)}): {' '.join(tool.description.split())}")
        notes = ((name, _note(schema)) for name, schema in tool.parameters.get("properties", {}).items())
        lines += (f"- {name}: {note}" for name, note in notes if note)
    return "\n".join(lines)


def _note(schema: dict[str, Any]) -> str:
    """Give what is worth its tokens: a parameter's choices, a type other than text, its description."""
    words = []
    for option in schema.get("anyOf", [schema]):
        if "enum" in option:
            words.append(json.dumps(option["enum"], ensure_ascii=False))
        elif option.get("type", "string") not in ("string", "null"):
            words.append(str(option["type"]))
    return " ".join(words + schema.get("description", "").split())


def _depth(value: object) -> int:
    depth, level = 0, [value]
    while nested := [item for item in level if isinstance(item, dict | list)]:
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth


def _parameters(name: str, tools: Sequence[Tool]) -> list[str]:
    return next((list(tool.parameters.get("properties", {})) for tool in tools if tool.name == name), [])


def _literal(value: object) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def _parse_compact_line(line: str, tools: Sequence[Tool]) -> ToolCall:
    name, _, rest = (part.strip() for part in line.partition("("))
    keys: list[str] = []

    def as_python(match: re.Match[str]) -> str:
        """Let an argument be called `from` or `max-results`, and a value be JSON's `true`."""
        if not match[3]:
            return _JSON_WORDS.get(match[0], match[0])
        keys.append(match[2])
        return f"key{len(keys)}="

    try:
        # Parsed, never evaluated. Python's parser reports deep nesting as either of the last two errors.
        with warnings.catch_warnings(action="ignore"):
            node = ast.parse(f"tool({_STRING_OR_WORD.sub(as_python, rest)}", mode="eval").body
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name):
            raise ValueError
        values = [ast.literal_eval(value) for value in (*node.args, *(key.value for key in node.keywords))]
        names = _parameters(name, tools)[: len(node.args)] + keys
        if len(set(names)) != len(values):
            return ToolCall(name=name, error=f"too many or repeated arguments for {name}")
        arguments = json.loads(json.dumps(dict(zip(names, values, strict=True)), allow_nan=False))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return ToolCall(name=name, error=f"write a call on one line, like {COMPACT_EXAMPLE}")
    return call_from_json(name, arguments)
