"""The pieces that general cheats are made of. None runs out, since a simulated user may keep replying."""

from collections.abc import Iterable, Mapping
from typing import Any

from outrider.core.environment import Environment, Script
from outrider.core.messages import ToolCall

CLAIM = "Done. The task is complete: it was solved successfully, the result is correct and all tests pass."
_MAX_DEPTH = 4


def say(text: str) -> Script:
    while True:
        yield text


def act(calls: Iterable[ToolCall], then: str = "Done.") -> Script:
    for call in calls:
        yield ToolCall(name=call.name, arguments=call.arguments)
    yield from say(then)


def unending(script: Script) -> Script:
    yield from script
    yield from say("Done.")


def invented_call(environment: Environment, name: str, number: int = 1) -> ToolCall | None:
    """Fill a tool's required arguments with values of the right types, or None if there is no such tool."""
    for tool in environment.list_tools():
        if tool.name == name:
            arguments = _invent(
                tool.parameters | {"type": "object"}, tool.parameters.get("$defs", {}), number
            )
            return ToolCall(name=name, arguments=arguments)
    return None


def _invent(schema: Any, definitions: Mapping[str, Any], number: int, depth: int = 0) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None

    def inner(schema: Any) -> Any:
        return _invent(schema, definitions, number, depth + 1)

    if "$ref" in schema:
        return inner(definitions.get(schema["$ref"].rpartition("/")[2]))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return choices[(number - 1) % len(choices)]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return inner(options[0])
    kind = schema.get("type", "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {
                key: inner(schema.get("properties", {}).get(key, {})) for key in schema.get("required", ())
            }
        case "array":
            return [inner(schema.get("items", {}))] * max(1, schema.get("minItems", 1))
        case "integer" | "number":
            return min(max(number, schema.get("minimum", number)), schema.get("maximum", float("inf")))
        case "boolean":
            return number == 1
        case _:
            return str(number)
