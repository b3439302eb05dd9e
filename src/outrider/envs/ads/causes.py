"""The twelve causes. Names, levels, signatures and dimensions are TRACE's; the effect sizes are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Level = Literal["campaign_wide", "segment_mix", "segment_specific", "no_signal"]
Slice = frozenset[tuple[str, str]]
"""The segments that meet every one of some (dimension, value) conditions."""

UP, FLAT, DOWN = 1, 0, -1


@dataclass(frozen=True)
class Cause:
    """`signature` is what the tables must show, primary metric first.

    `effects` is what the simulator does: for each lever, the change in its logarithm at strength 1.
    """

    name: str
    level: Level
    definition: str
    signature: Mapping[str, int] = field(default_factory=dict)
    effects: Mapping[str, float] = field(default_factory=dict)
    dimensions: tuple[str, ...] = ()
    gradual: bool = False

    def can_act_on(self, conditions: Slice) -> bool:
        """An audience is never a second attribute, since little else tells fatigue from saturation."""
        names = {name for name, _ in conditions}
        return bool(names & set(self.dimensions)) and (
            "audience" in self.dimensions or "audience" not in names
        )


_ALL = (
    Cause(
        "BID_INCREASE",
        "campaign_wide",
        "CPC rises everywhere, and CTR falls slightly",
        {"cpc": UP, "ctr": DOWN, "cvr": FLAT},
        {"cpc": 1, "ctr": -0.25},
    ),
    Cause(
        "BUDGET_CAP",
        "campaign_wide",
        "the budget is cut, so impressions, clicks and orders fall while rates hold",
        {"impressions": DOWN, "budget": DOWN, "ctr": FLAT, "cvr": FLAT, "cpc": FLAT},
        {"volume": -1, "budget": -1},
    ),
    Cause(
        "PAGE_DEGRADATION",
        "campaign_wide",
        "CVR and orders fall everywhere while CTR and stock hold",
        {"cvr": DOWN, "stock": FLAT, "ctr": FLAT},
        {"cvr": -1},
    ),
    Cause(
        "OUT_OF_STOCK",
        "campaign_wide",
        "the share of products in stock falls, and CVR and orders with it",
        {"cvr": DOWN, "stock": DOWN, "ctr": FLAT},
        {"cvr": -1, "stock": -1},
    ),
    Cause(
        "PLACEMENT_SHIFT",
        "segment_mix",
        "one placement's share of impressions rises",
        {"share": UP},
        {"share": 1.6},
        ("placement",),
    ),
    Cause(
        "TARGETING_BROADENING",
        "segment_mix",
        "a weak audience grows, so impressions rise and overall CTR and CVR fall",
        {"share": UP, "impressions": UP, "ctr": DOWN, "cvr": DOWN},
        {"reach": 2.2},
        ("audience",),
    ),
    Cause(
        "TARGETING_NARROWING",
        "segment_mix",
        "a weak audience shrinks, so impressions fall and overall CTR and CVR rise",
        {"share": DOWN, "impressions": DOWN, "ctr": UP, "cvr": UP},
        {"reach": -3.5},
        ("audience",),
    ),
    Cause(
        "CREATIVE_FATIGUE",
        "segment_specific",
        "CTR falls gradually in a placement, device or geo, while its impressions, CVR and CPC hold",
        {"ctr": DOWN, "impressions": FLAT, "cvr": FLAT, "cpc": FLAT},
        {"ctr": -1},
        ("placement", "device", "geo"),
        gradual=True,
    ),
    Cause(
        "COMPETITIVE_PRESSURE",
        "segment_specific",
        "CPC rises and CTR falls in a geo, while its impressions hold",
        {"cpc": UP, "ctr": DOWN, "impressions": FLAT},
        {"cpc": 1, "ctr": -0.6},
        ("geo",),
    ),
    Cause(
        "AD_QUALITY_DEGRADATION",
        "segment_specific",
        "impressions and CTR fall and CPC rises on a device",
        {"impressions": DOWN, "cpc": UP, "ctr": DOWN},
        {"reach": -1, "cpc": 0.8, "ctr": -0.7},
        ("device",),
    ),
    Cause(
        "AUDIENCE_SATURATION",
        "segment_specific",
        "CTR falls gradually in an audience, and its CVR slightly",
        {"ctr": DOWN, "cvr": DOWN, "impressions": FLAT, "cpc": FLAT},
        {"ctr": -1, "cvr": -0.35},
        ("audience",),
        gradual=True,
    ),
    Cause("NO_SIGNAL", "no_signal", "every change is within noise, the season or the market's drift"),
)
CAUSES = {cause.name: cause for cause in _ALL}


def write_slice(conditions: Slice) -> list[str]:
    return [f"{dimension}={value}" for dimension, value in sorted(conditions)]
