"""Byte strings with their lengths. Replies use this and not marshal, which is unsafe on hostile data."""

from __future__ import annotations

LENGTH_BYTES = 8
USER = 1000
"""The user and the group that code runs as, seen from inside."""


def pack(fields: list[bytes]) -> bytes:
    return b"".join(part for field in fields for part in (len(field).to_bytes(LENGTH_BYTES, "big"), field))


def unpack(data: bytes) -> list[bytes]:
    fields, end = [], 0
    while end < len(data):
        start = end + LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "big")
        if end > len(data):
            raise ValueError("a message was cut short")
        fields.append(data[start:end])
    return fields
