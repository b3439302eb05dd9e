"""Triple and node F1, from which predictions support which gold triples."""

from collections.abc import Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet

from outrider import Reward
from outrider.envs.proactive.brief import Triple
from outrider.envs.proactive.spelling import key

Support = Mapping[int, AbstractSet[int]]
"""For each covered gold triple, the predictions that cover it, all by position."""
PADDING_COST = 0.5


def reward_for(
    predicted: Sequence[Triple], gold: Sequence[Triple], support: Support, unasked: AbstractSet[int]
) -> Reward:
    """Score a graph. `unasked` predictions are true, so they are charged as padding and not as errors."""
    supporting = [predicted[at] for at in set().union(*support.values())]
    claimed = [triple for at, triple in enumerate(predicted) if at not in unasked]
    covered = [gold[at] for at in support]
    triples = _f1("triple", _share(len(supporting), len(claimed)), _share(len(covered), len(gold)))
    nodes = _f1("node", _share(_nodes(supporting), _nodes(claimed)), _share(_nodes(covered), _nodes(gold)))
    f1 = triples["triple_f1"]
    parts = {"triple_f1": f1, "padding": 0.0 - PADDING_COST * f1 * _share(len(unasked), len(predicted))}
    return Reward(
        value=sum(parts.values()),
        success=f1 == 1 and not unasked,
        parts=parts,
        metrics=triples | nodes | {"triples": len(predicted)},
    )


def _f1(name: str, precision: float, recall: float) -> dict[str, float]:
    f1 = _share(2 * precision * recall, precision + recall)
    return {f"{name}_precision": precision, f"{name}_recall": recall, f"{name}_f1": f1}


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def _nodes(triples: Iterable[Triple]) -> int:
    return len({key(name) for triple in triples for name in (triple.head, triple.tail)})
