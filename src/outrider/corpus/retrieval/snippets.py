"""Where in a passage a query matches: to choose its snippet, and to order the passages of one document."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from outrider.corpus.language import ENGLISH, LETTER
from outrider.corpus.retrieval.keywords import Scored
from outrider.corpus.retrieval.terms import further_terms, word_terms
from outrider.corpus.values import FINDERS

# Shares of the snippet to keep around a match: the value that is sought often follows it.
_ROOM_BEFORE = 0.15
_ROOM_AFTER = 0.35
_CRAMPED_WORTH = 0.5
_REPEAT_WORTH = 0.2
_SENTENCE_START_WORTH = 1.05
_VALUE_SHARE = 2
_RUN_ON = 1.5
_SENTENCE_END = re.compile(r"[.!?] [A-Z]")
# Text without spaces is taken a phrase at a time.
_WORD = re.compile(f"(?:{LETTER}{{1,40}}[，。；：、！？]?|(?:(?!{LETTER})\\S)+)")

CANDIDATES = 12
_VALUE_WORTH = 5.0
"""What a passage gains by stating the kind of value that a query asks for: about one rare word's worth."""
VALUE_TERMS = {"date": "date", "durat": "duration"}
"""Stemmed terms that ask for a kind of value. Agents stored by 0.1 depend on them."""
_OPENING_SHARE = 0.3
"""The most that its place may add to a score, so that an opening never wins on a weak match."""
_OPENING_WORTH = 3.0
_CLOSENESS_SHARE = 0.4
_CLOSE_WORDS = 12


def choose_snippet(
    text: str,
    weights: Mapping[str, float],
    length: int,
    language: str = ENGLISH,
    value_terms: Collection[str] = (),
) -> str:
    """Return `length` characters or fewer of whole words, exactly as the passage has them.

    It may run on by half as much again, to reach a value that the query asks for in the same sentence.
    """
    if len(text) <= length:
        return text
    spans = [word.span() for word in _WORD.finditer(text)]
    words, ends = [text[start:end] for start, end in spans], [end for _, end in spans]
    matches = [
        (*spans[at], term)
        for at, word in enumerate(words)
        for term in _terms(word, language)
        if term in weights
    ]
    values = asked_values(text, value_terms)
    best_worth, best = 0.0, (0, 0)
    for at, (start, _) in enumerate(spans):
        end = ends[bisect_right(ends, start + length) - 1]
        if ends[at] > start + length:
            end = start + length  # One word is longer than the snippet.
        opens_sentence = not at or (words[at - 1][-1] in ".!?:。！？" and not words[at][0].islower())
        roomy_from = start if opens_sentence else start + _ROOM_BEFORE * length
        roomy_to = end if end == len(text) else end - _ROOM_AFTER * length
        found: dict[str, list[float]] = {}
        for left, right, term in matches:
            if start <= left < end:
                found.setdefault(term, []).append(
                    1 if roomy_from <= left and right <= roomy_to else _CRAMPED_WORTH
                )
        worth = sum(weights[term] * _coverage(worths) for term, worths in found.items())
        worth += (
            _VALUE_SHARE * _VALUE_WORTH * any(start <= left and right <= end for left, right, _ in values)
        )
        worth *= _SENTENCE_START_WORTH if opens_sentence else 1
        # Of equal windows the last shows most of what follows.
        if not at or worth >= best_worth > 0 or worth > best_worth:
            best_worth, best = worth, (start, end)
        if end == len(text):
            break
    start, end = best
    for left, right, _ in values:
        if end < right <= start + _RUN_ON * length and not _SENTENCE_END.search(text, end - 1, left):
            end = right
    return text[start:end]


def rerank(
    scored: Iterable[Scored],
    texts: Mapping[int, str],
    first: int,
    rarities: Mapping[str, float],
    language: str,
    value_terms: Collection[str],
) -> list[Scored]:
    """Order passages of the document that starts at position `first`.

    BM25 can't see how close the words stand, where in the document they are, or the values beside them.
    """
    ranked = []
    for position, score in scored:
        text = texts[position]
        score += _CLOSENESS_SHARE * _closest(text, rarities, language)
        score += _VALUE_WORTH * bool(asked_values(text, value_terms))
        score += min(_opening_worth(position - first), _OPENING_SHARE * score)
        ranked.append((position, round(score, 3)))
    return sorted(ranked, key=lambda hit: (-hit[1], hit[0]))


def asked_values(text: str, terms: Collection[str]) -> list[tuple[int, int, str]]:
    """Find the values that the terms ask for: where each starts and ends, and the term."""
    return [(*span, term) for term in VALUE_TERMS if term in terms for span in _values(text, term)]


@lru_cache(maxsize=100_000)
def _terms(word: str, language: str) -> tuple[str, ...]:
    return (*word_terms(word, language), *further_terms(word))


def _coverage(worths: list[float]) -> float:
    first, second, *_ = sorted([*worths, 0], reverse=True)
    return first + _REPEAT_WORTH * second


def _opening_worth(ordinal: int) -> float:
    """A document's opening says what it is, whose it is and when it was made."""
    return _OPENING_WORTH / (1 + ordinal)


@lru_cache(maxsize=4096)
def _values(text: str, term: str) -> Sequence[tuple[int, int]]:
    return [(found.start, found.end) for found in FINDERS[VALUE_TERMS[term]](text)]


def _closest(text: str, rarities: Mapping[str, float], language: str) -> float:
    """Return the most weight of different terms that a short run of words holds."""
    words = enumerate(text.split())
    found = [(at, term) for at, word in words for term in word_terms(word, language) if term in rarities]
    runs = ({term for at, term in found if start <= at < start + _CLOSE_WORDS} for start, _ in found)
    return max((sum(rarities[term] for term in sorted(run)) for run in runs), default=0.0)
