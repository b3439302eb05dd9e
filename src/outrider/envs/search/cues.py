"""Learn from training questions which words lead a search to their evidence.

A question says "end the deal" where documents say "terminate". Questions that are worded alike have alike
evidence, so one set of words serves them all, and a model can learn it by heart.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import log, sqrt

import numpy as np
from numpy.typing import NDArray

from outrider.corpus import Index
from outrider.corpus.evidence import Evidence, EvidenceLocator
from outrider.corpus.questions import Question
from outrider.envs.search.wording import ordinary_words

_SUPPORT = 3
"""A word must come from this many documents, so that it never gives away one question's label."""
_ALIKE_WORDING = 0.6
_ALIKE_EVIDENCE = 0.7
_EXAMPLES = 200
_CANDIDATES = 40
_CUES = 7
_SOFTNESS = 1.5
_LEAST_GAIN = 0.005
_COMPARED = 200
"""A cap on the wordings that one term brings up for comparison, which keeps the work linear."""

Wording = tuple[str, ...]
Vector = Mapping[str, float]


@dataclass(frozen=True)
class _Example:
    words: list[str]
    quoted: list[str]
    evidence: Evidence


class Cues:
    """Not for several threads at once. What it returns never depends on the order of calls."""

    def __init__(self, index: Index, locator: EvidenceLocator, questions: Sequence[Question]) -> None:
        self._index = index
        self._terms = lru_cache(maxsize=100_000)(lambda word: tuple(index.terms(word)))
        self._rarity = lru_cache(maxsize=100_000)(self._term_rarity)
        self._counts_in = lru_cache(maxsize=1024)(self._count_terms)
        self._chosen: dict[tuple[Wording, ...], tuple[list[str], set[str]]] = {}
        examples = [
            _Example(
                ordinary_words(q.question), re.findall(r"[^\W\d_]{3,}", " ".join(q.evidence).lower()), found
            )
            for q in questions
            if q.evidence and q.kind != "absent"
            for found in locator.locate(q)
        ]
        self._asked = self._support((example.words, example) for example in examples)
        self._examples: dict[Wording, list[_Example]] = defaultdict(list)
        for example in examples:
            self._examples[self._wording(example.words)].append(example)
        self._total = len(examples)
        self._by_wording = _Neighbours({key: self._wording_vector(key) for key in self._examples})
        profiles = {
            key: self._profile(group) for key, group in self._examples.items() if len(group) >= _SUPPORT
        }
        self._by_evidence = _Neighbours(profiles)

    def query(self, question: str) -> list[str]:
        """Return the words to search a document with: those peculiar to this question, then the learned ones."""
        words = ordinary_words(question)
        family = self._by_wording.near(self._wording_vector(self._wording(words)), _ALIKE_WORDING)
        if family and family[0] in self._by_evidence.vectors:
            family += self._by_evidence.near(self._by_evidence.vectors[family[0]], _ALIKE_EVIDENCE)
        key = tuple(sorted(set(family)))
        if key not in self._chosen:
            self._chosen[key] = self._choose([e for wording in key for e in self._examples[wording]])
        cues, weighed = self._chosen[key]
        own = [word for word in words if not weighed.issuperset(self._terms(word))]
        return list(dict.fromkeys([*own[:_CUES], *cues])) if cues else words

    def _choose(self, examples: list[_Example]) -> tuple[list[str], set[str]]:
        """Add, one at a time, the word that most often lifts evidence to the top. Also return all those tried."""
        examples = examples[:: 1 + len(examples) // _EXAMPLES]
        profile = self._profile(examples)
        asked = self._support((example.words, example) for example in examples)
        terms = list(dict.fromkeys([*profile, *asked]))[: 2 * _CANDIDATES]
        if not terms:
            return [], set()
        tables = [self._term_scores(example.evidence, terms) for example in examples]
        starts = np.cumsum([0, *(len(holds) for _, holds in tables[:-1])])
        odds = np.exp(np.concatenate([scores for scores, _ in tables], axis=1) / _SOFTNESS)
        holds = np.concatenate([holds for _, holds in tables])
        chosen: list[int] = []
        best = 0.0
        while len(chosen) < min(_CUES, len(terms)):
            # A softmax over each document's passages, since counting wins alone fits noise.
            tried = odds * odds[chosen].prod(axis=0)
            wins = (np.add.reduceat(tried * holds, starts, 1) / np.add.reduceat(tried, starts, 1)).mean(
                axis=1
            )
            wins[chosen] = 0
            if wins.max() < best + _LEAST_GAIN:
                break
            best = wins.max()
            chosen.append(int(wins.round(9).argmax()))
        spellings: dict[str, str] = {}
        for word, _ in Counter(word for e in examples for word in (*e.words, *e.quoted)).most_common():
            if len(self._terms(word)) == 1:
                spellings.setdefault(self._terms(word)[0], word)
        return [spellings.get(terms[at], terms[at]) for at in chosen], set(terms)

    def _term_scores(
        self, evidence: Evidence, terms: list[str]
    ) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        """Estimate each term's BM25 score in each passage: far cheaper than a search for each choice."""
        ids, lengths, postings = self._counts_in(evidence.document.id)
        counts = np.zeros((len(terms), len(ids)))
        for row, term in enumerate(terms):
            np.add.at(counts[row], postings.get(term, []), 1)
        rarities = np.array([self._rarity(term) for term in terms])[:, None]
        scores = rarities * 2.2 * counts / (counts + 0.3 + 0.9 * lengths / lengths.mean())
        return scores, np.array([id in evidence.passages for id in ids])

    def _count_terms(self, document: str) -> tuple[list[str], NDArray[np.int64], dict[str, list[int]]]:
        passages = self._index.passages(document)
        postings = defaultdict(list)
        lengths = []
        for at, passage in enumerate(passages):
            terms = self._index.terms(f"{passage.section} {passage.text}")
            lengths.append(len(terms) + 1)
            for term in terms:
                postings[term].append(at)
        return [passage.id for passage in passages], np.array(lengths), postings

    def _support(self, texts: Iterable[tuple[list[str], _Example]]) -> dict[str, int]:
        """Count the documents behind each term, keeping the terms with enough, the commonest first."""
        documents = defaultdict(set)
        for words, example in texts:
            for word in dict.fromkeys(words):
                for term in self._terms(word):
                    documents[term].add(example.evidence.document.id)
        counts = Counter({term: len(ids) for term, ids in documents.items() if len(ids) >= _SUPPORT})
        return dict(counts.most_common())

    def _profile(self, examples: Sequence[_Example]) -> Vector:
        """Weigh the terms that are common in this evidence and rare in the corpus."""
        support = self._support((example.quoted, example) for example in examples)
        weights = {term: count * self._rarity(term) for term, count in support.items()}
        return dict(sorted(weights.items(), key=lambda item: -item[1])[:_CANDIDATES])

    def _wording(self, words: list[str]) -> Wording:
        return tuple(sorted({term for word in words for term in self._terms(word) if term in self._asked}))

    def _wording_vector(self, wording: Wording) -> Vector:
        return {term: log(1 + self._total / self._asked[term]) for term in wording}

    def _term_rarity(self, term: str) -> float:
        return log((self._index.passage_count + 1) / (self._index.passage_frequency(term) + 0.5))


class _Neighbours:
    """Finds sparse vectors by their cosine with another."""

    def __init__(self, vectors: Mapping[Wording, Vector]) -> None:
        self.vectors = {key: _unit(vector) for key, vector in vectors.items()}
        self._having: dict[str, list[Wording]] = defaultdict(list)
        for key, vector in vectors.items():
            for term in vector:
                self._having[term].append(key)

    def near(self, vector: Vector, least: float) -> list[Wording]:
        cosines: dict[Wording, float] = defaultdict(float)
        for term, weight in _unit(vector).items():
            for key in self._having.get(term, [])[:_COMPARED]:
                cosines[key] += weight * self.vectors[key][term]
        return sorted((key for key in cosines if cosines[key] >= least), key=lambda key: -cosines[key])


def _unit(vector: Vector) -> Vector:
    length = sqrt(sum(weight**2 for weight in vector.values())) or 1.0
    return {term: weight / length for term, weight in vector.items()}
