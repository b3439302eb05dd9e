"""A model's name may carry request fields: `gpt-5,reasoning_effort=low`.

They then reach every place that takes a model, and are part of a run's identity and of its cache keys.
"""

import re
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from outrider.core.errors import OutriderError

_BEFORE_FIELD = re.compile(r"\s*,\s*(?=[A-Za-z_][\w.]*\s*=)")
_OURS = ("model", "messages", "input", "tools", "tool_choice", "stream", "n")


@lru_cache(maxsize=64)
def read_model(model: str) -> tuple[str, dict[str, Any]]:
    """Return the name that the provider knows, and the fields. Dots nest, and values are JSON or text."""
    name, *settings = _BEFORE_FIELD.split(model)
    fields: dict[str, Any] = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        *parents, last = path = key.split(".")
        if path[0] in _OURS:
            raise OutriderError(f"outrider sets the request's {path[0]} itself: leave it out of the model")
        place = fields
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise OutriderError(f"the model sets both {parent} and {key}: leave one out")
        place[last] = _value(key, text)
    return name, fields


def _value(key: str, text: str) -> Any:
    try:
        return from_json({"True": "true", "False": "false"}.get(text, text), allow_inf_nan=False)
    except ValueError:
        if not text or text.startswith(("{", "[", '"')):
            raise OutriderError(
                f"the model's field {key} needs a word or JSON: put the whole model in single quotes"
            ) from None
        return text
