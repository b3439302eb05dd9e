"""Reading an answer's decision, TRACE's reward for it, and TRACE's table of metrics for a run."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from math import comb
from statistics import fmean

from outrider import Episode, Reward
from outrider.envs.ads.simulator import Cause, Slice
from outrider.final_answer import json_objects

_OBJECT = re.compile(r'\{(?=\s*")')
_DECISION = re.compile(r'"decision"\s*:\s*(?=\{)')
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
        metrics["jaccard"] = len(decision.slice & _fold(where)) / len(decision.slice | _fold(where))
        attribution = _CREDIT_FOR_CAUSE + (1 - _CREDIT_FOR_CAUSE) * metrics["jaccard"]
    parts = {
        "attribution": _ATTRIBUTION * attribution,
        "full": _FULL * (attribution == 1),
        "format": _FORMAT * metrics["parsed"],
    }
    return Reward(
        value=round(sum(parts.values()), 12), success=attribution == 1, parts=parts, metrics=metrics
    )


@dataclass(frozen=True)
class RootCause:
    """The cause is in upper case, and the slice is case-folded."""

    cause: str
    slice: Slice


def read_decision(answer: str | None) -> RootCause | None:
    """Return the last object under `decision` that names a cause, or else the last bare one."""
    for start in _DECISION, _OBJECT:
        for found in reversed(list(json_objects(answer or "", start))):
            if isinstance(cause := found.get("root_cause"), str) and cause.strip():
                return RootCause("_".join(cause.upper().split()), _read_slice(found.get("driver_segments")))
    return None


def diagnosis_metrics(episodes: Iterable[Episode]) -> dict[str, float]:
    """Return Cause@k and FullAttr@k for each k that every task has samples for, and the other means.

    Failed episodes are left out, and so is a mean that no episode contributes to.
    """
    outcomes: dict[str, dict[str, list[bool]]] = {
        "cause": defaultdict(list),
        "full_attribution": defaultdict(list),
    }
    values = defaultdict(list)
    for episode in episodes:
        if reward := episode.reward:
            outcomes["cause"][episode.task_id].append(reward.metrics["cause"] == 1)
            outcomes["full_attribution"][episode.task_id].append(reward.success)
            values["tool_calls"].append(float(len(episode.calls) - episode.bad_calls))
            for name in reward.metrics.keys() - {"cause"}:
                values[name].append(reward.metrics[name])
    at_k = {
        f"{name}@{k}": fmean(
            1 - comb(tries.count(False), k) / comb(len(tries), k) for tries in tasks.values()
        )
        for name, tasks in outcomes.items()
        for k in range(1, min(map(len, tasks.values()), default=0) + 1)
    }
    return at_k | {name: fmean(values[name]) for name in sorted(values)}


def _fold(conditions: Slice) -> Slice:
    return frozenset((name.strip().casefold(), value.strip().casefold()) for name, value in conditions)


def _read_slice(given: object) -> Slice:
    """Take a list of `{"geo": "US"}`, `{"dimension": "geo", "value": "US"}` or `"geo=US"`, or one alone."""
    pairs: list[tuple[str, str]] = []
    for item in given if isinstance(given, list) else [given]:
        if isinstance(item, str) and item.count("=") == 1:
            name, value = item.split("=")
            pairs.append((name, value))
        elif not isinstance(item, dict) or not all(isinstance(value, str) for value in item.values()):
            return frozenset()
        elif item.keys() >= {"dimension", "value"}:
            pairs.append((item["dimension"], item["value"]))
        else:
            pairs += item.items()
    return _fold(frozenset(pairs))
