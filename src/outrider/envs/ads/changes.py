"""What changed since the baseline, measured from the visible tables with no knowledge of the cause.

A change is a difference of logarithms. A rate is compared with what each segment's own baseline predicts,
so that a move of traffic between segments does not pass for a change within them.
"""

import numpy as np

from outrider.envs.ads.campaigns import RATES, SLICES, Floats
from outrider.envs.ads.causes import Slice
from outrider.envs.ads.simulator import DAYS, HALF, Observed

BASELINE, SECOND_HALF, LAST_WEEK = slice(0, HALF), slice(HALF, DAYS), slice(DAYS - HALF // 2, DAYS)
_SINGLES = [row for row, conditions in enumerate(SLICES) if len(conditions) == 1]
_SMALLEST_SHARE = 0.03


class Changes:
    """`whole` maps a metric to its change. `inside` and `outside` map it to a change for each of `SLICES`."""

    def __init__(self, observed: Observed, window: slice) -> None:
        self._members = members = observed.campaign.members
        self._fractions = {
            "impressions": (observed.impressions, np.ones(observed.impressions.shape)),
            "ctr": (observed.clicks, observed.impressions),
            "cvr": (observed.orders, observed.clicks),
            "cpc": (observed.spend, observed.clicks),
        }
        daily = {"budget": observed.budget, "stock": observed.stock, "demand": observed.brand_searches}
        self.whole = {
            name: float(np.log(values[window].mean() / values[BASELINE].mean()))
            for name, values in daily.items()
        }
        self.unadjusted: dict[str, float] = {}
        self.inside: dict[str, Floats] = {}
        self.outside: dict[str, Floats] = {}
        for name, (top, bottom) in self._fractions.items():
            top_before, bottom_before = top[BASELINE].sum(axis=0), bottom[BASELINE].sum(axis=0)
            actual, exposure = top[window].sum(axis=0), bottom[window].sum(axis=0)
            expected = exposure * top_before / np.maximum(bottom_before, 1)
            self.whole[name] = float(np.log(actual.sum() / expected.sum()))
            before = top_before.sum() / bottom_before.sum()
            self.unadjusted[name] = float(np.log(actual.sum() / exposure.sum() / before))
            self.inside[name] = _log_ratio(members @ actual, members @ expected)
            self.outside[name] = _log_ratio((1 - members) @ actual, (1 - members) @ expected)
        clicks = observed.clicks[BASELINE].sum(axis=0)
        share = members @ clicks / clicks.sum()
        # The variance between a slice and the rest is greatest for the very slice that was changed.
        spread = self.contrast("ctr") ** 2 + self.contrast("cpc") ** 2
        explained = np.where(share >= _SMALLEST_SHARE, share * (1 - share) * spread, 0)
        second, best = np.argsort(explained)[-2:]
        self.suspect: Slice = SLICES[best]
        self.lead = float(explained[best] / explained[second])

    def contrast(self, metric: str) -> Floats:
        return self.inside[metric] - self.outside[metric]

    def within(self, conditions: Slice) -> dict[str, float]:
        """Return a slice's changes, less those of the rest of the campaign."""
        row = SLICES.index(conditions)
        return {metric: float(self.contrast(metric)[row]) for metric in self.inside}

    def beyond(self, conditions: Slice, metric: str) -> float:
        return float(self.outside[metric][SLICES.index(conditions)])

    def mover(self) -> Slice:
        """Return the placement or audience whose share of impressions moved most."""
        rows = [row for row in _SINGLES if dict(SLICES[row]).keys() <= {"placement", "audience"}]
        return SLICES[rows[np.abs(self.contrast("impressions")[rows]).argmax()]]

    def is_everywhere(self, metric: str) -> bool:
        """Say whether every value of every dimension has at least half of the campaign's change."""
        whole = self.whole[metric]
        return metric not in self.inside or bool(
            (self.inside[metric][_SINGLES] * whole >= whole**2 / 2).all()
        )

    def daily_noise(self, conditions: Slice, metric: str) -> float:
        """Return the standard deviation of a slice's metric over the days of the baseline."""
        members = self._members[SLICES.index(conditions)]
        top, bottom = (values[BASELINE] @ members for values in self._fractions[metric])
        return float(_log_ratio(top, bottom).std(ddof=1))

    def notable(self, least: float) -> list[tuple[str, str, Slice]]:
        """List each metric that moved, which way, and in which one-attribute slice (empty if everywhere)."""
        found: list[tuple[str, str, Slice]] = []
        local = self.within(self.suspect)
        for metric in ("budget", "stock", "impressions", *RATES):
            if abs(change := self.whole[metric]) >= least and self.is_everywhere(metric):
                found.append((metric, "up" if change > 0 else "down", frozenset()))
            elif (
                metric in ("ctr", "cpc") and len(self.suspect) == 1 and abs(change := local[metric]) >= least
            ):
                found.append((metric, "up" if change > 0 else "down", self.suspect))
        return found


def _log_ratio(top: Floats, bottom: Floats) -> Floats:
    """A slice may be empty."""
    return np.log((top + 1e-9) / (bottom + 1e-9))
