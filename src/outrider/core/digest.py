"""Fingerprints and seeds that are the same in every process and on every machine."""

import hashlib
import inspect
import json
from typing import Any

from pydantic_core import to_jsonable_python


def digest(*values: object) -> str:
    """Fingerprint values by their JSON form."""
    # Whole numbers, which every reply's seed is made from, print as their JSON.
    is_numbers = set(map(type, values)) == {int}
    text = str(list(values)) if is_numbers else json.dumps(_plain(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*values: object) -> int:
    """Make a 31-bit seed, which every sampler accepts."""
    return int(digest(*values), 16) >> 33


def source_code(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):  # What was typed at a prompt has none.
        return ""


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key if isinstance(key, str) else digest(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    # An object's repr may hold its address, so only its type is stable.
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda item: type(item).__qualname__)
