"""What BM25 cannot see inside one document: how close the words stand, where, and the values beside them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache

from outrider.corpus.analyser import word_terms
from outrider.corpus.keywords import Scored
from outrider.corpus.questions.values import FINDERS

CANDIDATES = 12
VALUE_WORTH = 5.0
"""What a passage gains by stating the kind of value that a query asks for: about one rare word's worth."""
VALUE_TERMS = {"date": "date", "durat": "duration"}
"""Stemmed terms that ask for a kind of value. Agents stored by 0.1 depend on them."""
_OPENING_SHARE = 0.3
"""The most that its place may add to a score, so that an opening never wins on a weak match."""
_OPENING_WORTH = 3.0
_CLOSENESS_SHARE = 0.4
_CLOSE_WORDS = 12


def rerank(
    scored: Iterable[Scored],
    texts: Mapping[int, str],
    first: int,
    rarities: Mapping[str, float],
    language: str,
    value_terms: Collection[str],
) -> list[Scored]:
    """Order passages of the document that starts at position `first`."""
    ranked = []
    for position, score in scored:
        text = texts[position]
        score += _CLOSENESS_SHARE * _closest(text, rarities, language)
        score += VALUE_WORTH * bool(asked_values(text, value_terms))
        score += min(_opening_worth(position - first), _OPENING_SHARE * score)
        ranked.append((position, round(score, 3)))
    return sorted(ranked, key=lambda hit: (-hit[1], hit[0]))


def _opening_worth(ordinal: int) -> float:
    """A document's opening says what it is, whose it is and when it was made."""
    return _OPENING_WORTH / (1 + ordinal)


def asked_values(text: str, terms: Collection[str]) -> list[tuple[int, int, str]]:
    """Find the values that the terms ask for: where each starts and ends, and the term."""
    return [(*span, term) for term in VALUE_TERMS if term in terms for span in _values(text, term)]


@lru_cache(maxsize=4096)
def _values(text: str, term: str) -> Sequence[tuple[int, int]]:
    return [(found.start, found.end) for found in FINDERS[VALUE_TERMS[term]](text)]


def _closest(text: str, rarities: Mapping[str, float], language: str) -> float:
    """Return the most weight of different terms that a short run of words holds."""
    words = enumerate(text.split())
    found = [(at, term) for at, word in words for term in word_terms(word, language) if term in rarities]
    runs = ({term for at, term in found if start <= at < start + _CLOSE_WORDS} for start, _ in found)
    return max((sum(rarities[term] for term in sorted(run)) for run in runs), default=0.0)
