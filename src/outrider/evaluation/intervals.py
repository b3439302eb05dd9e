"""95% intervals that respect related tasks, and the unbiased estimate of pass@k."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

RESAMPLES = 2000
_Z = 1.959964

Interval = tuple[float, float]


def rate_interval(outcomes: Sequence[float], clusters: Sequence[Hashable], tasks: int) -> Interval:
    """Resample clusters. Near 0 or 1 that is too narrow, so the result also covers Wilson's interval."""
    low, high = resample_mean(outcomes, clusters)
    wilson_low, wilson_high = wilson(math.fsum(outcomes) / len(outcomes), tasks)
    return min(low, wilson_low), max(high, wilson_high)


def difference_interval(differences: Sequence[float], clusters: Sequence[Hashable]) -> Interval:
    """Resample clusters of paired differences, each between -1 and 1.

    Where few pairs differ that is too narrow, so the result also covers Agresti and Min's interval.
    """
    low, high = resample_mean(differences, clusters)
    # Their two imagined pairs: half a gain, half a loss, and one unchanged.
    count = len(differences) + 2
    mean = math.fsum(differences) / count
    spread = _Z * math.sqrt(((math.fsum(value**2 for value in differences) + 1) / count - mean**2) / count)
    return max(-1.0, min(low, mean - spread)), min(1.0, max(high, mean + spread))


def resample_mean(values: Sequence[float], clusters: Sequence[Hashable]) -> Interval:
    """The percentile bootstrap of a mean, drawing whole clusters. A lone cluster is drawn by value."""
    members = defaultdict(list)
    for cluster, value in zip(clusters, values, strict=True):
        members[cluster].append(value)
    groups = list(members.values()) if len(members) > 1 else [[value] for value in values]
    # Clusters with equal totals and sizes are interchangeable, so one multinomial draw is a resample.
    kinds, counts = np.unique(
        [(math.fsum(group), len(group)) for group in groups], axis=0, return_counts=True
    )
    draws = np.random.default_rng(0).multinomial(len(groups), counts / len(groups), size=RESAMPLES)
    totals, sizes = (draws @ kinds).T
    low, high = np.quantile(totals / sizes, [0.025, 0.975])
    return float(low), float(high)


def wilson(rate: float, count: int) -> Interval:
    centre = rate + _Z**2 / (2 * count)
    spread = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return 0.0 if rate == 0 else (centre - spread) / scale, 1.0 if rate == 1 else (centre + spread) / scale


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that k of a task's samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)
