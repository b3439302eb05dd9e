"""Multiple choice: how it is put, and which one choice a reply makes."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

LETTERS = tuple(ascii_uppercase)
_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\[(),; ]|[${}*]")
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[).:]+|(?= |$)) ?(?:- )?(.*)")


def with_choices(question: str, choices: Sequence[str]) -> str:
    return "\n".join(
        [question, *(f"{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))]
    )


def chosen(answer: str, choices: Sequence[str]) -> str | None:
    """Read a letter, a choice's text, or both. Anything more might be a hedge, so it chooses nothing."""
    answer, texts = _plain(answer), dict(zip(LETTERS, map(_plain, choices), strict=False))
    named = _LETTER.fullmatch(answer)
    letter, rest = (named[1].upper(), named[2]) if named else ("", "")
    if letter in texts and rest in ("", texts[letter], f"({texts[letter]})"):
        return letter
    matching = [letter for letter, text in texts.items() if answer and text == answer]
    return matching[0] if len(matching) == 1 else None


def _plain(text: str) -> str:
    return " ".join(_DECORATION.sub("", text).split()).rstrip(".").casefold()
