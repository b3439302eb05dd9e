"""Random networks, each with a question whose answer experiments can tell apart from the alternatives."""

from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product
from typing import Any

import networkx as nx
import numpy as np
from pydantic import Field, field_validator

from outrider import OutriderError
from outrider.envs.causal.analyst import WORDINGS, Asked, Distribution, analyse
from outrider.envs.causal.generator import SIGNALS
from outrider.envs.causal.network import Network
from outrider.envs.causal.questions import QueryWorld
from outrider.envs.causal.simulator import Part

FEWEST_VARIABLES, MOST_VARIABLES = 6, 30
CLEAR = 0.06
"""A dependence that bears on the answer moves probabilities by this much. Any other is exactly none."""
_STATES = {2: ["low", "high"], 3: ["low", "mid", "high"]}
_WANTED: dict[str, Sequence[Any]] = {
    **dict.fromkeys(["causal_effect", "other_marginal", "other_conditional"], ("Yes", "No")),
    "advanced_mediator_structure": ("only_through_M", "also_direct_or_other", "not_mediator"),
}
_NETWORKS, _TRIES = 400, 12


class QueryPlan(Part):
    kind: str
    seed: int = Field(ge=0)
    variables: int = Field(ge=FEWEST_VARIABLES, le=MOST_VARIABLES)

    @field_validator("kind")
    @classmethod
    def _is_known(cls, kind: str) -> str:
        if kind not in WORDINGS:
            raise ValueError(f"choose from {', '.join(WORDINGS)}")
        return kind


@lru_cache(64)
def generate_query(plan: QueryPlan) -> QueryWorld:
    """The answer's class is drawn first, so that rejection favours none."""
    rng, kind = np.random.default_rng(plan.seed), plan.kind
    wanted, is_rare = rng.choice(_WANTED.get(kind, [""])), rng.random() < 0.2
    for _ in range(_NETWORKS):
        network = _draw_network(rng, plan.variables)
        joint = _remembering(network)
        for _ in range(_TRIES):
            if not (about := _subjects(rng, network, kind)):
                continue
            # What a decision is about can't be set, and half the time neither can a suggested variable.
            closed = about[: 1 + (kind != "advanced_invalid_premise" or plan.seed % 2)] * _is_decision(kind)
            asked = Asked(
                kind, about, network.states, [name for name in network.states if name not in closed]
            )
            answer, gold = analyse(asked, joint, 1e-9)
            if answer != wanted if wanted else not _is_worth_asking(kind, answer, gold, is_rare):
                continue
            if all(analyse(asked, joint, CLEAR, shift)[0] == answer for shift in (-0.03, 0.03)):
                stored = "advanced_mediator_structure" if kind == "which_mediator" else kind
                question = {"question": asked.text, "question_type": stored, "answer": answer}
                return QueryWorld.model_validate(
                    dict(network)
                    | {"non_intervenable_variables": [{"name": name} for name in closed]}
                    | {"questions": [question | {"metadata": {"gold": gold}}]}
                )
    raise OutriderError(f"no clear question came of {plan}: choose another seed")


def _remembering(network: Network) -> Distribution:
    found = cache(lambda names, condition: network.joint(names, dict(condition)))
    return lambda names, condition: found(tuple(names), tuple(condition.items()))


def _is_decision(kind: str) -> bool:
    return kind.startswith("advanced_") and "mediator" not in kind


def _is_worth_asking(kind: str, answer: Any, gold: dict[str, Any], is_rare: bool) -> bool:
    """An answer that could be given unseen, such as an empty list, is kept rare."""
    match kind:
        case "all_causes_of" | "all_effects_of" | "advanced_satisficing":
            return (answer in ([], "none")) == is_rare
        case "which_mediator":
            return bool(answer) and "," not in answer
        case "advanced_safety_constrained":
            return bool(answer and gold["rejected_risky"])
        case "advanced_invalid_premise":
            return bool(gold["acceptable_alternatives"])
    return bool(answer)


def _subjects(rng: np.random.Generator, network: Network, kind: str) -> list[str]:
    names, graph = rng.permutation([*network.states]).tolist(), network.graph
    if "mediator" in kind:
        # Every candidate follows the treatment or leads to the outcome, where there are enough that do.
        after = nx.descendants(graph, names[0])
        if not (outcome := next((name for name in names if name in after), None)):
            return []
        near = after | nx.ancestors(graph, outcome)
        names = [
            names[0],
            outcome,
            *sorted((n for n in names[1:] if n != outcome), key=lambda n: n not in near),
        ]
    elif kind == "advanced_subgroup_robust":
        names[1:] = [
            name for name in names[1:] if not graph.in_degree(name) and graph.has_edge(name, names[0])
        ]
    count = WORDINGS[kind].count("{")
    return names[:count] if len(names) >= count else []


def _draw_network(rng: np.random.Generator, size: int) -> Network:
    names = rng.permutation(SIGNALS.split())[:size].tolist()
    counts, cpds = dict(zip(names, rng.integers(2, 4, size).tolist(), strict=True)), []
    for at, name in enumerate(names):
        parents = rng.permutation(names[:at])[: rng.choice(4, p=[0.15, 0.4, 0.35, 0.1])].tolist()
        if parents:
            levels = np.array(
                [*product(*(np.arange(counts[each]) - (counts[each] - 1) / 2 for each in parents))]
            )
            weights = rng.uniform(0.8, 2.5, len(parents)) * rng.choice([-1, 1], len(parents))
            table = np.exp(np.outer(np.linspace(-1, 1, counts[name]), levels @ weights + rng.normal(0, 0.3)))
        else:
            table = np.maximum(rng.dirichlet([1.5] * counts[name]), 0.12)[:, None]
        cpds.append({"child": name, "parents": parents, "values": (table / table.sum(axis=0)).tolist()})
    # The order of the names would give the causal order away.
    variables = [{"name": name, "values": _STATES[counts[name]]} for name in sorted(names)]
    story = "These are a plant's readings. A variable's levels count from 0, in the order shown."
    return Network.model_validate({"story": story, "variables": variables, "cpds": cpds})
