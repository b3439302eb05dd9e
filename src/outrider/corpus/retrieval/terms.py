"""Text into the terms that keyword search matches.

Besides the stemmer's terms there are exact ones, for identifiers that the tokenizer would break up or drop,
and stems for the scripts that the corpus's stemmer can't read.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from hashlib import blake2b
from itertools import chain, filterfalse
from typing import NamedTuple

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from outrider.corpus.language import ENGLISH, STEMMED, spell_out

_IDENTIFIER = re.compile(r"(?<!\w)[^\W_]++(?:_[^\W_]++)+")
_TWO_HALVES = re.compile(r"(?<![\w\xad])\w++\xad\w++(?!\xad)")
_UNSEEN = re.compile("[\u00ad\u200c-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff\u0640\u064b-\u0652]")
"""Soft hyphens, joiners and marks of direction, and the vowel signs that Arabic mostly leaves out."""
_FUSING = re.compile(
    r"[⁰¹²³⁴-⁹₀-₉¼-¾⅐-⅞™℠]"
    r"(?:(?<=[0-9].)|(?<=[^\W\d⁰¹²³⁴-⁹]{3}[⁰¹²³⁴-⁹])|(?<=[.,][⁰¹²³⁴-⁹])|(?<=[™℠]))"
)
"""Where NFKC would make 106 of 10⁶, or one word of a word and its footnote's mark."""

_EXACT, _STEM = "0exact", "0stem"
_DASHES = str.maketrans("‐‑‒–−", "-----")
_JOINED = re.compile(
    r"(?<![^\W_])(?:(?<![\w.])(?:\.|--))?[^\W_]++(?:(?:::|[-.,/:@_+&])[^\W_]++)*+(?:\([^\W_]{1,4}\))*+(?:\+\+?|#)?"
)
_PLAIN_COMPOUND = re.compile(r"[^\W\d_]+(?:[-,/][^\W\d_]+)*")
_AMOUNT = re.compile(r"\d{1,3}(?:([,.])\d{3})(?:\1\d{3})*(?:[.,]\d\d?)?")
# These begin with a character and then look back, since a search skips quickly to a first character.
_SHOUTED = re.compile(r"[A-Z](?<!\w.)(?<![A-Z]{2} .)(?<![A-Z]{2}, .)[A-Z]{1,3}\b(?!,? [A-Z]{2})")
_LONE_CAPITAL = re.compile(r" [A-Z]\b")
_STOP_WORDS = {"IT", "AS", "AT", "BE", "IN", "IS", "NO", "ON", "OR", "TO", "IF", "AN", "ARE", "WILL"}
_LETTERED = re.compile(r"\b([^\W\d_]{3,}+) ([A-Z])\b(?![-.'’&]\w|\+|#)")
_OTHER_SCRIPT = re.compile("[\u0386-\u17d3\uac00-\ud7a3]")
"""It covers the letters of all the scripts below."""
_STEMMED = {
    "russian": "\u0400-\u04ff",
    "arabic": "\u0621-\u064a",
    "greek": "\u0386-\u03ce",
    "tamil": "\u0b82-\u0bcd",
}
_STEMMED_WORDS = {language: re.compile(f"[{letters}]{{2,}}") for language, letters in _STEMMED.items()}
_SYLLABLES = re.compile("[\uac00-\ud7a3]+|[\u0e01-\u0eff\u1000-\u109f\u1780-\u17d3]+")
"""Korean adds particles to its words. Thai, Lao, Burmese and Khmer put no space between them."""
_HEBREW = re.compile("(?<![\u05d0-\u05ea])[\u05d0-\u05ea]{3,}")
_HEBREW_PREFIXES = "ובהלמשכ"


class Searchable(NamedTuple):
    """A text as it is indexed. Its `words` are for `analyser`."""

    words: str
    exact: list[str]


@cache
def analyser(language: str) -> TextAnalyzer:
    steps = [Filter.remove_long(60), Filter.lowercase()]
    if language == ENGLISH:
        possessive = Filter.custom_stopword(["s"])
        steps += [Filter.ascii_fold(), Filter.stopword(language), possessive, Filter.stemmer(language)]
    elif language in STEMMED:
        # These stemmers read accents.
        steps += [Filter.stopword(language), Filter.stemmer(language), Filter.ascii_fold()]
    else:
        steps.append(Filter.ascii_fold())
    builder = TextAnalyzerBuilder(Tokenizer.simple())
    for step in steps:
        builder = builder.filter(step)
    return builder.build()


def normalise(text: str) -> str:
    """Undo ligatures, and join accents to their letters: the tokenizer would split a word at a loose one."""
    if not text.isascii():
        text = _FUSING.sub(r" \g<0>", _UNSEEN.sub("", text.encode(errors="replace").decode()))
    return unicodedata.normalize("NFKC", text)


def searchable(text: str) -> Searchable:
    # Text that was taken from a PDF has soft hyphens for hard ones too.
    halves = " ".join(_TWO_HALVES.findall(text)).replace("\xad", " ") if "\xad" in text else ""
    text = normalise(text)
    return Searchable(" ".join([_words(text), halves, *_stem_terms(text)]), exact_terms(text))


def terms(text: str, language: str) -> list[str]:
    """List the terms of a text's words. An identifier such as `work_mem` is one, and so are its parts."""
    return analyser(language).analyze(_words(normalise(text)))


@lru_cache(maxsize=100_000)
def word_terms(word: str, language: str) -> tuple[str, ...]:
    return tuple(terms(word, language))


def further_terms(text: str) -> list[str]:
    text = normalise(text)
    return exact_terms(text) + _stem_terms(text)


def query_terms(query: str, language: str, is_indexed: Callable[[str], object]) -> list[str]:
    """List all that a query looks for. An index of an earlier version has no further terms."""
    # Nobody ends a question with the article: this is "schedule a".
    further = further_terms(re.sub(r"(?<=\w) a\W{0,3}$", " A", query))
    return sorted({*terms(query, language), *filter(is_indexed, further)})


def exact_terms(text: str) -> list[str]:
    """List the identifiers, such as `12.3(a)`, `C++` or `Schedule A`, each as one term."""
    phrases = [word for word in _SHOUTED.findall(text) if word in _STOP_WORDS]
    if _LONE_CAPITAL.search(text):
        phrases += (
            f"{word.casefold()} {letter}" for word, letter in _LETTERED.findall(text) if letter != "I"
        )
    words = filterfalse(str.isalpha, text.split())
    return [*chain.from_iterable(map(_exact_terms_in, words)), *(_digest(_EXACT, each) for each in phrases)]


def is_exact(term: str) -> bool:
    return term.startswith(_EXACT)


def _words(text: str) -> str:
    text = spell_out(text)
    return (
        _IDENTIFIER.sub(lambda name: f"{name[0]} {name[0].replace('_', '')}", text) if "_" in text else text
    )


def _stem_terms(text: str) -> list[str]:
    return [_digest(_STEM, stem) for stem in _inflected(text)] if _OTHER_SCRIPT.search(text) else []


def _digest(kind: str, term: str) -> str:
    """It passes through any language's analyser unchanged."""
    return f"{kind}{blake2b(term.encode(errors='replace'), digest_size=6).hexdigest()}0"


@lru_cache(maxsize=50_000)
def _exact_terms_in(word: str) -> tuple[str, ...]:
    return tuple(_digest(_EXACT, name) for name in _identifiers(word))


def _identifiers(word: str) -> Iterator[str]:
    for name in _JOINED.findall(word.translate(_DASHES)):
        if name.isalnum() and not (name.isdecimal() and len(name) > 3):
            continue
        name = name.casefold()
        if _AMOUNT.fullmatch(name):
            yield re.sub(r"[,.](?=\d{3})", "", name).replace(",", ".").removesuffix(".00")
        elif not _PLAIN_COMPOUND.fullmatch(name) and not name.endswith("(s)"):
            # 12.3(a) is also a match for 12.3.
            yield from (name[: end.start()] for end in re.finditer(r"\(|$", name))


def _inflected(text: str) -> Iterator[str]:
    for language, pattern in _STEMMED_WORDS.items():
        if words := pattern.findall(text):
            yield from _stemmer(language).analyze(" ".join(words))
    for run in _SYLLABLES.findall(text):
        yield from (run[max(0, end - 2) : end] for end in range(1, len(run) + 1))
    for word in _HEBREW.findall(text):
        yield word
        while len(word) > 3 and word[0] in _HEBREW_PREFIXES:
            yield (word := word[1:])


@cache
def _stemmer(language: str) -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.whitespace()).filter(Filter.lowercase())
    return builder.filter(Filter.stemmer(language)).build()
