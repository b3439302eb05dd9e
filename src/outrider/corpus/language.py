"""A corpus's language: the models that read it, scripts with no spaces, and sentences."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

ENGLISH, OTHER = "english", "other"
STEMMED = (
    *(ENGLISH, "german", "french", "spanish", "portuguese", "italian", "dutch"),
    *("swedish", "danish", "norwegian", "finnish", "hungarian", "russian"),
)
_LEAST_STOP_WORDS = 0.12
_MOST_FOREIGN_LETTERS = 0.03

LETTER = "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f]"
_LETTER_OR_STOP = f"(?:{LETTER}|[\u3001-\u303f\uff01-\uff1f])"
_RUN = re.compile(f"{LETTER}+")
_BESIDE_SPACE = re.compile(f"(?<={_LETTER_OR_STOP}) | (?={_LETTER_OR_STOP})")

_BORDER = re.compile(
    r"(?:(?<=[^\W\d_]{2}[^\W\dA-Z_][.!?])|(?<=[\d)\]\"”'][.!?])|(?<=[.!?][\"”)]))"
    r"(?<!\b(?:Mrs|Rev|Art|Sec|Fig)\.)(?<!\b(?:Prof|Stat)\.) (?![a-z])|(?<=[。！？])"
)
_SHORTEST = 30


class Models(NamedTuple):
    """Hub names. With no `reader`, answers are whole sentences until one has been tuned."""

    embedder: str
    ranker: str
    reader: str | None


def models_for(language: str) -> Models:
    return _ENGLISH if language == ENGLISH else _MULTILINGUAL


def detect_language(texts: Iterable[str]) -> str:
    """Choose the language whose stop words fill most of a sample. Tables and code count as English."""
    sample = " ".join(texts).lower()
    words = TextAnalyzerBuilder(Tokenizer.simple()).build().analyze(sample)
    # Initials and list marks are stop words in some language.
    words = [word for word in words if len(word) > 1 and word.isalpha()]
    shares = {language: _stop_word_share(words, language) for language in STEMMED}
    best = max(shares, key=shares.__getitem__)
    if shares[best] >= _LEAST_STOP_WORDS:
        return best
    letters = "".join(words)
    is_foreign = sum(not letter.isascii() for letter in letters) > _MOST_FOREIGN_LETTERS * len(letters)
    return OTHER if is_foreign else ENGLISH


def spell_out(text: str) -> str:
    """Set each character and each pair of neighbours apart, so that any word is found with no dictionary."""
    return text if text.isascii() else _RUN.sub(_singles_and_pairs, text)


def close_up(text: str) -> str:
    """Remove the spaces that line breaks and passage borders leave beside these scripts."""
    return text if text.isascii() else _BESIDE_SPACE.sub("", text)


def gap_between(before: str, after: str) -> str:
    """Return what joins two stretches of text: a space, or nothing."""
    return "" if _BESIDE_SPACE.search(f"{before[-1:]} {after[:1]}") else " "


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Give each sentence's start and end. A heading or a number stays with the sentence after it."""
    starts = [0]
    for border in _BORDER.finditer(text):
        if border.start() - starts[-1] >= _SHORTEST and border.end() < len(text):
            starts.append(border.end())
    return [(start, start + len(text[start:end].rstrip())) for start, end in pairwise([*starts, len(text)])]


_ENGLISH = Models(
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-cased-distilled-squad",
)
_MULTILINGUAL = Models(
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/mmarco-mMiniLMv2-L12-H384-v1",
    None,
)


def _stop_word_share(words: list[str], language: str) -> float:
    others = TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.stopword(language)).build()
    return 1 - len(others.analyze(" ".join(words))) / len(words) if words else 0


def _singles_and_pairs(match: re.Match[str]) -> str:
    run = match[0]
    return f" {' '.join([*run, *(run[at : at + 2] for at in range(len(run) - 1))])} "
