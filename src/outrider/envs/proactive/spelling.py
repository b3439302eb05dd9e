"""Comparing English and Chinese text without regard to case, width or spacing."""

import re
import unicodedata
from functools import lru_cache

_WRAPPING = "\"'“”‘’`*《》「」.。,;"


def fold(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def key(text: str) -> str:
    """Reduce a name or a value to what must agree. A space between digits stays: `1 2` is not `12`."""
    text = " ".join(fold(text).replace("_", " ").replace("\u200c", "").split())
    return re.sub(r"(?<!\d) | (?!\d)", "", text).lstrip(_WRAPPING.replace(".", "")).rstrip(_WRAPPING)


def mentions(folded: str, phrase: str) -> bool:
    """Say whether folded text holds a phrase, or its plural, as whole words. Chinese needs no spaces."""
    return _pattern(phrase).search(folded) is not None


@lru_cache(maxsize=8192)
def _pattern(phrase: str) -> re.Pattern[str]:
    phrase = fold(phrase)
    before = "(?<![a-z0-9])" if phrase[0].isascii() else ""
    after = "s?(?![a-z0-9])" if phrase[-1].isascii() else ""
    return re.compile(before + re.escape(phrase) + after)
