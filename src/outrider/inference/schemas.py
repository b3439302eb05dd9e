"""Tools in the part of JSON Schema that every provider takes. Calls are still checked against the whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from outrider.core.digest import digest

Schema = dict[str, Any]
MOST_REFERENCES = 200
_UNIONS = ("anyOf", "oneOf")
_STRUCTURE = {"type", "description", "properties", "required", "items", "title", "definitions", *_UNIONS}
_ANYTHING = ("string", "number", "boolean", "object", "array")


def plain_name(name: str) -> str:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name):
        return name
    return f"_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:54]}_{digest(name)[:8]}"


def plain_parameters(root: Schema) -> Schema:
    """Write references out, and move each keyword that some provider refuses into the description."""
    writer = _Writer(root)
    top, _ = writer.merged(root, ())
    # No provider takes a union at the top, so its branches' arguments become optional ones.
    branches = [writer.merged(branch, ())[0] for union in _UNIONS for branch in top.get(union, ())]
    properties = {
        name: each for part in [*branches, top] for name, each in part.get("properties", {}).items()
    }
    whole = {"type": "object", "properties": properties, "required": top.get("required", [])}
    return {"properties": {}} | writer.plain(whole, ())


class _Writer:
    def __init__(self, root: Schema) -> None:
        self._root, self._references_left = root, MOST_REFERENCES

    def plain(self, schema: Any, inside: tuple[str, ...]) -> Schema:
        kinds = list(self._kinds(schema, inside)) or [{"type": "string", "description": "Leave this out."}]
        return kinds[0] if len(kinds) == 1 else {"anyOf": kinds}

    def merged(self, schema: Any, inside: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """Fold `$ref` and `allOf` into a schema. `inside` holds the references that led here."""
        own = dict(schema) if isinstance(schema, dict) else {}
        parts = own.pop("allOf", [])
        if isinstance(reference := own.pop("$ref", None), str):
            self._references_left -= 1
            is_endless = reference in inside or self._references_left < 0
            parts = [{"type": "object"} if is_endless else self._find(reference), *parts]
            inside += (reference,)
        for part in parts:
            other, inside = self.merged(part, inside)
            own = other | own
            if "properties" in other:
                own["properties"] = other["properties"] | own["properties"]
            if isinstance(other.get("required"), list):
                own["required"] = [*other["required"], *own["required"]]
        return own, inside

    def _find(self, reference: str) -> Any:
        found: Any = self._root if reference.startswith("#") else None
        for step in reference.split("/")[1:]:
            found = found.get(step) if isinstance(found, dict) else None
        return found

    def _kinds(self, schema: Any, inside: tuple[str, ...]) -> Iterator[Schema]:
        """Yield a schema of one type for each thing that the value may be, other than null."""
        own, inside = self.merged(schema, inside)
        if branches := own.get("anyOf") or own.get("oneOf"):
            shared = {key: value for key, value in own.items() if key not in _UNIONS}
            for branch in branches:
                yield from self._kinds(shared | {"allOf": [branch]} | _type_of(branch), inside)
            return
        if "const" in own:
            own["enum"] = [own.pop("const")]
        values = [value for value in own.get("enum", ()) if value is not None]
        is_words = bool(values) and all(isinstance(value, str) and value for value in values)
        types = own.get("type") or ("string" if is_words else "object" if "properties" in own else _ANYTHING)
        for kind in [types] if isinstance(types, str) else types:
            if kind != "null":
                yield self._typed(own, kind, values if is_words and kind == "string" else [], inside)

    def _typed(self, own: Schema, kind: str, words: list[str], inside: tuple[str, ...]) -> Schema:
        plain: Schema = {"type": kind} | ({"enum": words} if words else {})
        rest = {
            key: value
            for key, value in own.items()
            if key not in _STRUCTURE and key not in plain and not key.startswith("$")
        }
        if notes := [*filter(None, [own.get("description"), rest and json.dumps(rest, ensure_ascii=False)])]:
            plain["description"] = " ".join(map(str, notes))
        if kind == "array":
            items = (
                own.get("items") or own.get("prefixItems") or {"anyOf": [{"type": t} for t in _ANYTHING[:-1]]}
            )
            plain["items"] = self.plain({"anyOf": items} if isinstance(items, list) else items, inside)
        if kind == "object" and (properties := own.get("properties")):
            plain["properties"] = {name: self.plain(each, inside) for name, each in properties.items()}
            if required := [name for name in properties if name in (own.get("required") or ())]:
                plain["required"] = required
        return plain


def _type_of(branch: Any) -> Schema:
    return {"type": branch["type"]} if isinstance(branch, dict) and "type" in branch else {}
