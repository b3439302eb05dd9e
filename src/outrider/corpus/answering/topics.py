"""What tuning has learned about questions that recur, such as one that is asked of every contract.

A topic is a linear model over a passage's words. It is cheap enough to score all of a document, so the
ranker is shown the right passages. A question goes to the topics whose training questions mean the same.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Self
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from outrider.corpus.answering.candidates import Candidate, CandidatePool
from outrider.corpus.language import spell_out
from outrider.corpus.retrieval.index import Index
from outrider.corpus.retrieval.terms import word_terms

FEATURES = 1 << 16
FORMS = ("span", "sentences", "yes", "no")
_WORD = re.compile(r"\w+")
_NEGATION = re.compile(r"\b(?:not|no|never|cannot)\b|n['’]t\b", re.IGNORECASE)
_UNFAMILIAR = 0.45
"""A question is as likely to be new as to have the topic of a training question this similar."""
_FAMILIAR = 0.6, 0.9
_SHARPNESS, _UNLIKELY = 8, 0.02

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Route:
    """A question's share in each topic. The shares fall short of 1 by the chance that it has none."""

    shares: Floats
    familiarity: float
    """From 0 to 1, for a question that training had."""
    same_claim: bool
    """Whether training had these very words. A word such as "not" or "60" would change yes and no."""


@dataclass(frozen=True)
class Topics:
    frame: frozenset[str]
    """Terms that questions of many topics share, which tell none apart."""
    questions: Floats
    topic_of: NDArray[np.int64]
    claims: NDArray[np.int64]
    evidence: Floats
    """Topics by features: how a passage's words speak for its holding the evidence."""
    absence: Floats
    """The score that a passage must beat for the document to have evidence at all."""
    verdict: Floats
    """Topics by features: how the evidence's words speak for yes."""
    forms: Floats
    """Topics by `FORMS`: the share of the answers that had each."""

    def route(self, index: Index, query: str) -> Route:
        likeness = self.questions @ gist(index, query, self.frame)
        nearest = np.full(len(self.absence), -1.0)
        np.maximum.at(nearest, self.topic_of, likeness)
        odds = (1.01 - np.append(nearest, _UNFAMILIAR)) ** -_SHARPNESS
        familiarity = float(np.interp(likeness.max(), _FAMILIAR, (0, 1)))
        same_claim = claim(index, query, self.frame) in self.claims
        return Route((odds / odds.sum())[:-1].astype(np.float32), familiarity, same_claim)

    def chances(self, route: Route, pool: CandidatePool) -> Floats:
        """Give each passage's chance of being the evidence, over the topics that the question may have."""
        likely = np.flatnonzero(route.shares > _UNLIKELY)
        chances: Floats = max(1 - route.shares[likely].sum(), 0) * pool.chances()
        for topic in likely:
            scores = pool.scores + [_dot(self.evidence[topic], each) for each in pool.candidates]
            total = np.logaddexp.reduce(np.append(scores, self.absence[topic]))
            chances = chances + route.shares[topic] * np.exp(scores - total)
        return chances

    def form(self, route: Route, candidate: Candidate) -> str | None:
        """Say which of `FORMS` the answer should take, or None if the question is unfamiliar."""
        if route.shares.sum() < 0.5:
            return None
        span, sentences, yes, no = route.shares @ self.forms
        if yes + no <= max(span, sentences):
            return "span" if span > sentences else "sentences"
        if not route.same_claim:
            return "sentences"
        return "yes" if _dot(self.verdict[route.shares.argmax()], candidate) > 0 else "no"

    def save(self, path: Path) -> None:
        arrays = {name: value for name, value in vars(self).items() if name != "frame"}
        save_file(arrays, path, {"frame": " ".join(sorted(self.frame))})

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            return cls(frozenset(file.metadata()["frame"].split()), **arrays)


def gist(index: Index, query: str, frame: Collection[str]) -> Floats:
    """Embed the words of a question that say what it asks for."""
    words = [w for w in _WORD.findall(query) if any(t not in frame for t in word_terms(w, index.language))]
    return index.embed(" ".join(words).lower() or query)


def claim(index: Index, query: str, frame: Collection[str]) -> int:
    terms = [term for term in index.terms(query) if term not in frame]
    return crc32(f"{' '.join(terms)} {len(_NEGATION.findall(query))}".encode())


@lru_cache(maxsize=60_000)
def features(candidate: Candidate) -> NDArray[np.int32]:
    """Hash a passage's words, their pairs, its headings and its place. The first feature is a constant."""
    text = re.sub(r"\d", "0", spell_out(candidate.passage.text.lower()))
    words = [word[:6] for word in _WORD.findall(text)]
    names = {*words, *map(" ".join, pairwise(words))}
    names.update(f"#{word[:6]}" for word in _WORD.findall(candidate.passage.section.lower()))
    tenth, nearness = 10 * candidate.ordinal // candidate.record.size, candidate.ordinal.bit_length()
    # A place is worth several words.
    names.update(f"{mark}{copy}" for copy in range(6) for mark in (f"@{tenth}.", f"^{nearness}."))
    return np.array([0, *sorted({1 + crc32(name.encode()) % (FEATURES - 1) for name in names})], np.int32)


def feature_weight(count: int) -> float:
    """A long passage has more chances to match, so each match counts for less."""
    return float((count + 40) ** -0.5)


def _dot(weights: Floats, candidate: Candidate) -> float:
    present = features(candidate)
    return float(weights[0] + weights[present[1:]].sum() * feature_weight(len(present)))
