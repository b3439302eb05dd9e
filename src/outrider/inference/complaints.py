"""Reads what a server says went wrong, in any provider's shape and wording."""

import json
import re
from dataclasses import dataclass
from typing import Any

CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt|input) length|(prompt|input) (is )?too long"
    r"|input tokens? (count .{0,30})?exceed|reduce the length of the messages|exceeded model token limit",
    re.I,
)
# Gemini speaks of quota and billing when a minute's share is spent too, so those words prove nothing.
NO_USE_WAITING = re.compile(
    r"insufficient[ _](quota|balance|credits)|billing_(hard_limit|not_active)|credits? (are depleted|balance)"
    r"|per[ _-]?day|(daily|weekly|monthly) (\w+ ){0,2}(limit|quota)|spend(ing)?[ _](cap|limit)"
    r"|limit: 0\b(?!\.\d)|request too large",
    re.I,
)
_BAD_REQUEST = re.compile(r"invalid_(request|api_key|prompt)|authentication|permission|not_found", re.I)


@dataclass(frozen=True)
class Complaint:
    """`status` is the one that is meant: a gateway sends 200 before it knows, and the truth in the body."""

    status: int
    words: str


def read_complaint(status: int, text: str) -> Complaint:
    """Keep the message and the codes. The rest of a body may name the user's account."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    error = error_in(body) or body
    if not isinstance(error, dict) or not isinstance(error.get("message"), str):
        error = {"message": error if isinstance(error, str) else text}
    code, metadata = error.get("code"), error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    notes = (upstream, error.get("param"), code if isinstance(code, str) else error.get("type"))
    words = " ".join([error["message"], *(f"({note})" for note in notes if note)])
    if not 200 <= status < 300:
        return Complaint(status, words)
    if re.fullmatch("[45][0-9][0-9]", str(code)):
        return Complaint(int(str(code)), words)
    if re.search("rate.?limit", words, re.I):
        return Complaint(429, words)
    return Complaint(400 if _BAD_REQUEST.search(words) or CONTEXT_FULL.search(words) else 502, words)


def error_in(body: Any) -> Any:
    """Find the error in a reply. Gemini wraps it in a list, and OpenRouter may put it in the choice."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return None
    if body.get("object") == "error":
        return body
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    return body.get("error") or (choice.get("error") if isinstance(choice, dict) else None)
