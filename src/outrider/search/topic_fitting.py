"""Finding the topics that training questions share, and fitting each one's model of its evidence."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from outrider.corpus import Index
from outrider.corpus.answering.candidates import Candidate
from outrider.corpus.answering.topics import (
    FEATURES,
    FORMS,
    Floats,
    Topics,
    claim,
    feature_weight,
    features,
    gist,
)
from outrider.corpus.values import parse_yes_no
from outrider.search.examples import SPAN_KINDS, Example

_LEAST_DOCUMENTS = 5
"""A topic is asked of this many documents, so that it never learns one document's answer."""
_MOST_TOPICS, _MOST_EXAMPLES = 100, 400
_ALIKE_QUESTIONS, _ALIKE_EVIDENCE = 0.8, 0.6
_MOST_OVERLAP = 0.3
_EVIDENCE_DECAY, _VERDICT_DECAY = 0.02, 0.02

Group = list[Example]


def fit_topics(index: Index, examples: Sequence[Example]) -> Topics | None:
    """Return None if no question recurs."""
    groups = _merge_by_evidence(_group_by_wording(index, [each for each in examples if _document(each)]))
    if not groups:
        return None
    queries = [sorted({each.naming.query for each in group}) for group in groups]
    counts = Counter(term for asked in queries for term in _usual_terms(index, asked))
    frame = frozenset(term for term, count in counts.items() if count >= max(3, 0.3 * len(groups)))
    fitted = [_fit_evidence(group[:_MOST_EXAMPLES]) for group in groups]
    return Topics(
        frame,
        np.stack([gist(index, query, frame) for asked in queries for query in asked]),
        np.array([topic for topic, asked in enumerate(queries) for _ in asked], np.int64),
        np.array([claim(index, query, frame) for asked in queries for query in asked], np.int64),
        np.stack([weights for weights, _ in fitted]),
        np.array([absence for _, absence in fitted], np.float32),
        np.stack([_fit_verdict(group) for group in groups]),
        np.stack([_forms(group) for group in groups]),
    )


def _document(example: Example) -> str:
    """Return the one document that a question is about, or nothing."""
    documents = example.question.documents
    return documents[0] if len(documents) == 1 and example.naming.documents else ""


def _documents(group: Group) -> set[str]:
    return set(map(_document, group))


def _may_merge(one: Collection[str], other: set[str]) -> bool:
    """Questions that are asked of the same documents ask for different things, however alike they sound."""
    return len(other.intersection(one)) <= _MOST_OVERLAP * min(len(one), len(other))


def _usual_terms(index: Index, queries: Sequence[str]) -> list[str]:
    counts = Counter(term for query in queries for term in set(index.terms(query)))
    return [term for term, count in counts.items() if count >= 0.1 * len(queries)]


def _group_by_wording(index: Index, examples: Sequence[Example]) -> list[Group]:
    by_query: dict[str, Group] = defaultdict(list)
    for example in examples:
        by_query[" ".join(index.terms(example.naming.query))].append(example)
    groups: list[Group] = []
    leaders = np.empty((len(by_query), len(index.embed("load"))), np.float32)
    for group in sorted(by_query.values(), key=len, reverse=True):
        vector = index.embed(group[0].naming.query)
        likeness = leaders[: len(groups)] @ vector
        alike = sorted(np.flatnonzero(likeness >= _ALIKE_QUESTIONS), key=lambda at: -likeness[at])
        # Two wordings that are both common are left for their evidence to join.
        is_rare = len(group) < _LEAST_DOCUMENTS
        if is_rare and alike:
            groups[alike[0]] += group
        else:
            leaders[len(groups)] = vector
            groups.append(list(group))
    groups = [group for group in groups if len(_documents(group)) >= _LEAST_DOCUMENTS]
    return sorted(groups, key=len, reverse=True)[:_MOST_TOPICS]


def _merge_by_evidence(groups: list[Group]) -> list[Group]:
    """Join wordings of one request, which are known by their evidence."""
    profiles = list(map(_profile, groups))
    likeness = {(a, b): float(profiles[a] @ profiles[b]) for a, b in combinations(range(len(groups)), 2)}
    home = list(range(len(groups)))
    for a, b in sorted(likeness, key=likeness.__getitem__, reverse=True):
        one, other = groups[home[a]], groups[home[b]]
        is_alike = likeness[a, b] >= _ALIKE_EVIDENCE and _forms(one).round() @ _forms(
            other
        ).round() >= _is_plain(one)
        if is_alike and one is not other and _may_merge(_documents(one), _documents(other)):
            one += other
            home = [home[a] if at == home[b] else at for at in home]
    return [groups[at] for at in sorted(set(home))]


def _is_plain(group: Group) -> bool:
    return bool(_forms(group)[:2].max() > 0.5)


def _profile(group: Group) -> Floats:
    """Weigh the features that are commoner in a group's evidence than in the rest of its documents."""
    sums, counts = np.zeros((2, FEATURES), np.float32), np.ones((2, 1), np.float32)
    for example in group[:40]:
        for candidate in example.pool.candidates:
            row = int(example.holds(candidate.passage.id))
            sums[row, features(candidate)] += 1
            counts[row] += 1
    others, evidence = sums / counts
    profile: Floats = np.maximum(evidence - others, 0) * (sums[1] >= 2)
    return profile / (float(np.linalg.norm(profile)) or 1)


def _forms(group: Group) -> Floats:
    def form(example: Example) -> str:
        if example.question.kind == "yesno":
            return "yes" if parse_yes_no(example.question.answer) else "no"
        return "span" if example.question.kind in SPAN_KINDS else "sentences"

    counts = Counter(form(each) for each in group if each.evidence)
    return np.array([counts[name] / (counts.total() or 1) for name in FORMS], np.float32)


class _Rows:
    """Passages as a sparse matrix, over the features that they have."""

    def __init__(self, candidates: Sequence[Candidate]) -> None:
        present = [features(candidate) for candidate in candidates]
        self.columns, places = np.unique(np.concatenate(present), return_inverse=True)
        lengths = np.array(list(map(len, present)))
        self._starts = np.cumsum(lengths) - lengths
        self._values = np.repeat([feature_weight(length) for length in lengths], lengths)
        self._values[self._starts] = 1
        self._places, self._lengths = places, lengths

    def times(self, weights: Tensor) -> Tensor:
        """The product, with a gradient."""
        rows = self

        class Product(torch.autograd.Function):
            @staticmethod
            def forward(_: object, weights: Tensor) -> Tensor:
                terms = weights.detach().numpy()[rows._places] * rows._values
                return torch.from_numpy(np.add.reduceat(terms, rows._starts))

            @staticmethod
            def backward(_: object, gradient: Tensor) -> Tensor:
                terms = np.repeat(gradient.numpy(), rows._lengths) * rows._values
                return torch.from_numpy(np.bincount(rows._places, terms, len(rows.columns)))

        product: Tensor = Product.apply(weights)
        return product

    def spread(self, weights: Tensor) -> Floats:
        everything = np.zeros(FEATURES, np.float32)
        everything[self.columns] = weights.detach().numpy()
        return everything


def _fit_evidence(group: Group) -> tuple[Floats, float]:
    """Fit a softmax over each question's passages and "none of them", on top of the first stage's scores."""
    group = [e for e in group if not e.evidence or any(e.holds(c.passage.id) for c in e.pool.candidates)]
    if not any(each.pool.candidates for each in group):
        return np.zeros(FEATURES, np.float32), 0.0
    rows = _Rows([candidate for each in group for candidate in each.pool.candidates])
    sizes = [len(each.pool.candidates) for each in group]
    inside = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    base = torch.from_numpy(np.concatenate([each.pool.scores for each in group])).double()
    right = torch.zeros_like(inside).masked_scatter(
        inside, torch.tensor([each.holds(c.passage.id) for each in group for c in each.pool.candidates])
    )
    right = torch.cat([right, ~right.any(1, keepdim=True)], 1)
    weights = torch.zeros(len(rows.columns), dtype=torch.float64, requires_grad=True)
    absence = torch.zeros(1, dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        scores = torch.full(inside.shape, -1e4, dtype=torch.float64).masked_scatter(
            inside, base + rows.times(weights)
        )
        logs = torch.cat([scores, absence.expand(len(group), 1)], 1).log_softmax(1)
        decay = _EVIDENCE_DECAY * (weights.square().sum() + absence.square().sum())
        return decay - logs.masked_fill(~right, -1e4).logsumexp(1).sum()

    _minimise(loss, [weights, absence])
    return rows.spread(weights), float(absence.detach())


def _fit_verdict(group: Group) -> Floats:
    pairs = [
        (candidate, bool(parse_yes_no(each.question.answer)))
        for each in group
        if each.question.kind == "yesno"
        for candidate in each.pool.candidates
        if each.holds(candidate.passage.id)
    ]
    if not pairs:
        return np.zeros(FEATURES, np.float32)
    rows, signs = (
        _Rows([candidate for candidate, _ in pairs]),
        torch.tensor([2.0 * yes - 1 for _, yes in pairs]),
    )
    weights = torch.zeros(len(rows.columns), dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        misses = torch.nn.functional.softplus(-signs * rows.times(weights))
        return misses.sum() + _VERDICT_DECAY * weights.square().sum()

    _minimise(loss, [weights])
    return rows.spread(weights)


def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimizer = torch.optim.LBFGS(parameters, max_iter=25, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value.detach()

    optimizer.step(closure)
