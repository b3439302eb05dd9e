"""Hashes for fingerprints and task ids. Runs store them, so their values must never change."""

import json
from hashlib import sha256


def short_hash(data: str | bytes, digits: int = 16) -> str:
    return sha256(data.encode() if isinstance(data, str) else data).hexdigest()[:digits]


def digest(value: object) -> str:
    """Hash a value by its JSON form."""
    return short_hash(json.dumps(value, sort_keys=True))
