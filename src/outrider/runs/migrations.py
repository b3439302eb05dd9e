"""Bringing a stored run's identity up to date, so that a new setting never stops an old run from resuming.

A setting that a run does not record came later than the run, which is taken to have had its default. If a
new setting's default behaves otherwise than outrider did before it, give the old behaviour in `BEFORE`.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

BEFORE: dict[str, Any] = {"rl.exploration": 0.0, "rl.credit": "episode", "rl.backtracks": 0}
"""By dotted name, the value that behaves as runs did before the setting existed."""


def settings_before(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `BEFORE` that a stored identity lacks, which a training then keeps as it resumes."""
    lacking = {}
    for name, value in BEFORE.items():
        *tables, key = name.split(".")
        if key not in reduce(lambda table, inner: table.get(inner, {}), tables, stored):
            lacking[name] = value
    return lacking


def with_later_settings(
    stored: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Add each setting that a stored identity lacks."""
    migrated = dict(stored)
    for key, default in defaults.items():
        if isinstance(default, dict) and isinstance(table := stored.get(key, {}), dict):
            migrated[key] = with_later_settings(table, default, f"{prefix}{key}.")
        elif key not in stored:
            migrated[key] = BEFORE.get(prefix + key, default)
    return migrated
