"""Arguments that were written between tags, with no quotes. Only the schema tells 5 from "5"."""

import ast
import json
import warnings
from collections.abc import Iterator
from typing import Any

_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_KINDS |= {list: "array", dict: "object"}
_MAX_SCHEMA_DEPTH = 8


def typed_arguments(texts: dict[str, str], parameters: dict[str, Any]) -> dict[str, Any]:
    """Transformers' own casting leaves out Python's lists, `$ref`, and parameters of any type."""
    typed = {}
    for name, text in texts.items():
        kinds = set(_kinds(parameters.get("properties", {}).get(name), parameters.get("$defs", {})))
        value = _value(text)
        is_meant = "string" not in kinds or _KINDS[type(value)] in kinds
        typed[name] = value if is_meant and not isinstance(value, str) else text
    return typed


def _kinds(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return
    declared = schema.get("type", [])
    yield from [declared] if isinstance(declared, str) else declared
    yield from ["integer"] * ("number" in declared)
    yield from (_KINDS.get(type(choice), "") for choice in schema.get("enum", ()))
    named = definitions.get(schema.get("$ref", "").rpartition("/")[2])
    for option in named, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()):
        yield from _kinds(option, definitions, depth + 1)


def _value(text: str) -> Any:
    """Templates write a value as JSON or as Python does, and models follow them."""
    for read in json.loads, ast.literal_eval:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = read(text.strip())
            if read is json.loads or value is None or isinstance(value, bool | list | dict):
                return json.loads(json.dumps(value, allow_nan=False))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    return text
