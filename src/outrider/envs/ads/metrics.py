"""TRACE's table of metrics, from a run's episodes."""

from collections import defaultdict
from collections.abc import Iterable
from math import comb
from statistics import fmean

from outrider import Episode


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
