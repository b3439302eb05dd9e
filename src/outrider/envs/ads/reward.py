"""TRACE's reward. Evidence, tool calls and length are not scored."""

from outrider import Reward
from outrider.envs.ads.answers import fold, read_decision
from outrider.envs.ads.causes import Cause, Slice

_ATTRIBUTION, _FULL, _FORMAT = 0.65, 0.30, 0.05
_CREDIT_FOR_CAUSE = 0.5


def reward(answer: str | None, cause: Cause, where: Slice) -> Reward:
    decision = read_decision(answer)
    right = decision is not None and decision.cause == cause.name
    attribution = float(right)
    metrics = {"parsed": float(decision is not None), "cause": float(right)}
    if cause.level == "no_signal":
        metrics["no_signal_accuracy"] = float(right)
    if decision and right and cause.level == "segment_specific":
        metrics["jaccard"] = len(decision.slice & fold(where)) / len(decision.slice | fold(where))
        attribution = _CREDIT_FOR_CAUSE + (1 - _CREDIT_FOR_CAUSE) * metrics["jaccard"]
    parts = {
        "attribution": _ATTRIBUTION * attribution,
        "full": _FULL * (attribution == 1),
        "format": _FORMAT * metrics["parsed"],
    }
    return Reward(
        value=round(sum(parts.values()), 12), success=attribution == 1, parts=parts, metrics=metrics
    )
