"""Finding the one answer that a reply commits to."""

import json
import re
from collections.abc import Iterator
from typing import Any

MAX_ANSWER_CHARS = 20_000
_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[()\[\]]|\\q?quad|and|or)*")
_ANNOUNCEMENT = re.compile(
    r"(?:\banswer\b[* ]*(?:is\b[* ]*:?|[:=])|^####(?=\s*[-$.\d]))(?:\*\*)?\s*", re.I | re.M
)
_SENTENCE_END = re.compile(r"(?!(?<=\b[A-Z][a-z]{2})\. \d)\.(?:\s|$)|\n|,? (?:because|since|which)\b")


def marked_answer(reply: str) -> str | None:
    """Return the last `\\boxed{...}`, or else what follows the last "Answer:" or "the answer is".

    Boxes side by side are one answer, a list, so that a hedge is never right by its last guess.
    """
    if boxes := list(_boxes(reply)):
        start, _, content = boxes.pop()
        contents = [content]
        while boxes and _BETWEEN_BOXES.fullmatch(reply, boxes[-1][1], start):
            start, _, content = boxes.pop()
            contents.append(content)
        return ", ".join(dict.fromkeys(reversed(contents)))
    if announcements := list(_ANNOUNCEMENT.finditer(reply)):
        return _SENTENCE_END.split(reply[announcements[-1].end() :], maxsplit=1)[0].strip(" *")
    return None


def json_objects(reply: str, start: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    """Yield each JSON object that opens at a match of `start`, or right after it, and is inside no other."""
    text, position = reply[-MAX_ANSWER_CHARS:], 0
    while match := start.search(text, position):
        try:
            found, position = json.JSONDecoder(strict=False).raw_decode(text, text.index("{", match.start()))
            yield found
        except (ValueError, RecursionError):
            position = match.end()


def _boxes(reply: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, end and content of each closed box that is inside no other."""
    opening, depth = None, 0
    for token in _BOX_OR_BRACE.finditer(reply):
        if token[0] == "}" and opening:
            depth -= 1
            if not depth:
                yield opening.start(), token.end(), reply[opening.end() : token.start()].strip()
                opening = None
        elif token[0].endswith("{") and token[0] != "\\{" and (opening or token[0] != "{"):
            opening, depth = opening or token, depth + 1
