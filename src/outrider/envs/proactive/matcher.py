"""Matching by rule, one to one: a prediction covers at most one gold triple, and a repeat covers none."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from outrider.envs.proactive.brief import Triple
from outrider.envs.proactive.spelling import fold, key
from outrider.envs.proactive.vocabulary import Domain

_BILINGUAL = re.compile(r"([^()]+)\(([^()]+)\)\s*")
_CHINESE = re.compile("[\u4e00-\u9fff]")


def match(
    predicted: Sequence[Triple], gold: Sequence[Triple], domain: Domain | None = None
) -> dict[int, int]:
    """Map gold triples to the predictions that state them, by position. A domain adds its synonyms."""
    stating = defaultdict(list)
    for at, triple in enumerate(gold):
        for spelling in product(*_spellings(triple, domain)):
            stating[spelling].append(at)
    found: dict[int, int] = {}
    for at, triple in enumerate(predicted):
        candidates = stating.pop(tuple(map(key, triple)), [])
        if unmatched := [candidate for candidate in candidates if candidate not in found]:
            found[unmatched[0]] = at
    return found


def _spellings(triple: Triple, domain: Domain | None) -> list[set[str]]:
    heads, relations, tails = ({text, *_halves(text)} for text in triple)
    for aspect in domain.aspects.values() if domain else ():
        if triple.relation in aspect.label.values():
            relations |= {f"{verb}{name}" for name in aspect.names for verb in ("", "has ", "is ")}
            tails |= {
                word for value in aspect.values if triple.tail in value.values() for word in value.values()
            }
            if aspect.unit:
                number = re.sub(r"\D", "", triple.tail)
                tails |= {number + unit for unit in ("", *aspect.unit.values())}
    return [set(map(key, texts)) for texts in (heads, relations, tails)]


def _halves(name: str) -> tuple[str, ...]:
    """Split a name that is given in both languages, as in `杭州 (Hangzhou)`."""
    parts = _BILINGUAL.fullmatch(fold(name))
    if parts and sum(bool(_CHINESE.search(part)) for part in parts.groups()) == 1:
        return tuple(part for part in parts.groups() if key(part)[:1].isalpha())
    return ()
