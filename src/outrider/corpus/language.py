"""A corpus's language, and the pretrained models that read it."""

from collections.abc import Iterable
from typing import NamedTuple

from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

ENGLISH, OTHER = "english", "other"
STEMMED = (
    *(ENGLISH, "german", "french", "spanish", "portuguese", "italian", "dutch"),
    *("swedish", "danish", "norwegian", "finnish", "hungarian", "russian"),
)
_LEAST_STOP_WORDS = 0.12
_MOST_FOREIGN_LETTERS = 0.03


class Models(NamedTuple):
    """Hub names. With no `reader`, answers are whole sentences until one has been tuned."""

    embedder: str
    ranker: str
    reader: str | None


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


def _stop_word_share(words: list[str], language: str) -> float:
    others = TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.stopword(language)).build()
    return 1 - len(others.analyze(" ".join(words))) / len(words) if words else 0
