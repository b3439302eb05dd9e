"""The difficulty settings, all ours but for the standard mix of tasks, which is that of TRACE's test set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from outrider.envs.ads.causes import CAUSES

DifficultyName = Literal["easy", "medium", "standard", "hard"]
Onset = Literal["immediate", "delayed", "ramping"]


@dataclass(frozen=True)
class Difficulty:
    mix: Mapping[str, int]
    """How many tasks of each stratum there are in a round."""
    causes: tuple[str, ...]
    onsets: tuple[Onset, ...]
    """Those of the causes that are not gradual by nature."""
    strength: tuple[float, float]
    """The range of a cause's effect on the logarithm of its primary metric."""
    concentration: float
    """The day-to-day stability of the segments' shares."""
    noise: float
    """The spread of a segment's daily rates."""
    confounding: float
    """The size of the season's swing, and so of the market's drift and of promotion days."""


_STANDARD = Difficulty(
    mix={"campaign_wide": 30, "segment_mix": 21, "one_attribute": 115, "two_attributes": 49, "no_signal": 20},
    causes=tuple(CAUSES),
    onsets=("immediate", "delayed", "ramping"),
    strength=(0.25, 0.6),
    concentration=6000,
    noise=0.08,
    confounding=0.08,
)
_MEDIUM = replace(
    _STANDARD,
    mix={"campaign_wide": 4, "segment_mix": 3, "one_attribute": 4, "no_signal": 1},
    onsets=("immediate",),
    strength=(0.45, 0.7),
    concentration=20_000,
    noise=0.04,
    confounding=0.02,
)
DIFFICULTIES: dict[DifficultyName, Difficulty] = {
    "easy": replace(
        _MEDIUM,
        mix={"campaign_wide": 4, "one_attribute": 2, "no_signal": 1},
        causes=(
            "BID_INCREASE",
            "BUDGET_CAP",
            "PAGE_DEGRADATION",
            "OUT_OF_STOCK",
            "CREATIVE_FATIGUE",
            "COMPETITIVE_PRESSURE",
            "NO_SIGNAL",
        ),
    ),
    "medium": _MEDIUM,
    "standard": _STANDARD,
    "hard": replace(
        _STANDARD,
        mix={"campaign_wide": 3, "segment_mix": 2, "one_attribute": 4, "two_attributes": 9, "no_signal": 2},
        onsets=("delayed", "ramping"),
        strength=(0.2, 0.35),
        concentration=3500,
        noise=0.12,
        confounding=0.14,
    ),
}
