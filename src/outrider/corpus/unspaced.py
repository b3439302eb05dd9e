"""Scripts that put no space between words: Chinese and Japanese."""

import re

LETTER = "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
_LETTER_OR_STOP = f"(?:{LETTER}|[\u3001-\u303f\uff01-\uff1f])"
_RUN = re.compile(f"{LETTER}+")
_BESIDE_SPACE = re.compile(f"(?<={_LETTER_OR_STOP}) | (?={_LETTER_OR_STOP})")


def spell_out(text: str) -> str:
    """Set each character and each pair of neighbours apart, so that any word is found with no dictionary."""
    return text if text.isascii() else _RUN.sub(_singles_and_pairs, text)


def close_up(text: str) -> str:
    """Remove the spaces that line breaks and passage borders leave beside these scripts."""
    return text if text.isascii() else _BESIDE_SPACE.sub("", text)


def gap_between(before: str, after: str) -> str:
    """Return what joins two stretches of text: a space, or nothing."""
    return "" if _BESIDE_SPACE.search(f"{before[-1:]} {after[:1]}") else " "


def _singles_and_pairs(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join([*run, *(run[at : at + 2] for at in range(len(run) - 1))])} "
