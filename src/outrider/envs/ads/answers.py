"""Reads an answer's decision. Nothing around it need be valid, and a malformed slice counts as none."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from outrider.envs.ads.causes import Slice

MAX_ANSWER_CHARS = 20_000
_OBJECT = re.compile(r'\{(?=\s*")')
_DECISION = re.compile(r'"decision"\s*:\s*(?=\{)')


@dataclass(frozen=True)
class Decision:
    """The cause is in upper case, and the slice is case-folded."""

    cause: str
    slice: Slice


def read_decision(answer: str | None) -> Decision | None:
    """Return the last object under `decision` that names a cause, or else the last bare one."""
    text = (answer or "")[-MAX_ANSWER_CHARS:]
    for start in _DECISION, _OBJECT:
        for found in reversed(list(_objects(text, start))):
            if isinstance(cause := found.get("root_cause"), str) and cause.strip():
                return Decision("_".join(cause.upper().split()), _read_slice(found.get("driver_segments")))
    return None


def fold(conditions: Slice) -> Slice:
    return frozenset((name.strip().casefold(), value.strip().casefold()) for name, value in conditions)


def _objects(text: str, start: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    position = 0
    while match := start.search(text, position):
        try:
            found, position = json.JSONDecoder(strict=False).raw_decode(text, text.index("{", match.start()))
            yield found
        except (ValueError, RecursionError):
            position = match.end()


def _read_slice(given: object) -> Slice:
    """Take a list of `{"geo": "US"}`, `{"dimension": "geo", "value": "US"}` or `"geo=US"`, or one alone."""
    pairs: list[tuple[str, str]] = []
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, str) and item.count("=") == 1:
            name, value = item.split("=")
            pairs.append((name, value))
        elif not isinstance(item, dict) or not all(isinstance(value, str) for value in item.values()):
            return frozenset()
        elif item.keys() >= {"dimension", "value"}:
            pairs.append((item["dimension"], item["value"]))
        else:
            pairs += item.items()
    return fold(frozenset(pairs))
