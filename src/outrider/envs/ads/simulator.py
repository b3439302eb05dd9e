"""Causes, campaigns and their simulated days. Names and signatures are TRACE's, and the numbers are ours."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations, product
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Level = Literal["campaign_wide", "segment_mix", "segment_specific", "no_signal"]
Slice = frozenset[tuple[str, str]]
"""The segments that meet every one of some (dimension, value) conditions."""
UP, FLAT, DOWN = 1, 0, -1
DifficultyName = Literal["easy", "medium", "standard", "hard"]
Onset = Literal["immediate", "delayed", "ramping"]
Floats = NDArray[np.float64]
RATES = ("ctr", "cvr", "cpc")
# Each value's multipliers of CTR, CVR and CPC.
DIMENSIONS: dict[str, dict[str, tuple[float, float, float]]] = {
    "ad_product": {"product": (1, 1.1, 1), "brand": (1.1, 0.9, 1.1), "display": (0.8, 0.9, 0.8)},
    "targeting_type": {"keyword": (1.1, 1.1, 1.1), "category": (0.9, 1, 0.9), "auto": (1, 0.9, 0.9)},
    "match_type": {"exact": (1.15, 1.15, 1.1), "phrase": (1, 1, 1), "loose": (0.85, 0.85, 0.9)},
    "placement": {
        "TOP_OF_SEARCH": (1.4, 1.1, 1.3),
        "REST_OF_SEARCH": (0.9, 1, 0.9),
        "PRODUCT_PAGE": (0.75, 0.9, 0.8),
    },
    "price_band": {"low": (1.1, 1.2, 0.8), "mid": (1, 1, 1), "high": (0.9, 0.8, 1.2)},
    "audience": {
        "returning": (1.5, 1.5, 1.2),
        "shoppers": (1.25, 1.2, 1.1),
        "similar": (0.65, 0.6, 0.9),
        "broad": (0.55, 0.5, 0.8),
    },
    "device": {"mobile": (1.1, 0.9, 0.95), "desktop": (0.95, 1.15, 1.1), "tablet": (0.9, 1, 0.9)},
    "geo": {"US": (1, 1.1, 1.2), "UK": (1, 1, 1), "DE": (0.95, 1, 0.9), "JP": (1.05, 0.9, 0.85)},
}
DRIVERS = ("placement", "audience", "device", "geo")
WEAK_AUDIENCES = ("similar", "broad")
SLICES: tuple[Slice, ...] = tuple(
    frozenset(zip(names, values, strict=True))
    for size in (1, 2)
    for names in combinations(DRIVERS, size)
    for values in product(*(DIMENSIONS[name] for name in names))
)
"""Every slice that a cause can act on."""
# CTR, CVR, CPC and the value of an order.
_VERTICALS = {
    "beauty": (0.020, 0.12, 0.9, 24),
    "electronics": (0.016, 0.08, 1.4, 95),
    "grocery": (0.024, 0.15, 0.6, 16),
    "home": (0.018, 0.09, 1.0, 48),
    "sports": (0.017, 0.09, 0.9, 42),
    "toys": (0.022, 0.11, 0.7, 28),
}
# A strategy leans towards the segments that are high in CTR, CVR or CPC, by these powers.
_STRATEGIES = {"fixed": (0, 0, 0), "clicks": (0.3, 0, -0.3), "conversions": (0, 0.3, 0), "rank": (0, 0, 0.6)}
_BUDGET_HEADROOM = (2.8, 3.6)
HALF = 14
DAYS = 2 * HALF
Counts = NDArray[np.int64]
_WEEK = np.array([0.98, 1.0, 0.99, 0.97, 0.95, 1.04, 1.07])
_FIRST_MONDAY = np.datetime64("2025-01-06")
_MARKET_DRIFT = 0.3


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


@dataclass(frozen=True)
class Campaign:
    """Arrays run over its active segments. `rates` has a row each for CTR, CVR and CPC, quality included."""

    name: str
    advertiser: str
    vertical: str
    budget: float
    volume: float
    order_value: float
    segments: dict[str, NDArray[np.str_]]
    weights: Floats
    rates: Floats
    members: Floats
    """A row for each of `SLICES`, with 1 for the segments in it."""


@dataclass(frozen=True)
class Intervention:
    cause: Cause
    slice: Slice
    strength: float
    onset: Onset
    delay: int = 0

    def course(self) -> Floats:
        """Return the strength on each day."""
        since = np.arange(DAYS) - HALF - self.delay + 1.0
        progress: Floats = np.clip(since / HALF if self.onset == "ramping" else since, 0, 1)
        return self.strength * progress


@dataclass(frozen=True)
class Observed:
    """All that the agent's tables hold. Arrays run over days, and the first five over segments too."""

    impressions: Counts
    clicks: Counts
    orders: Counts
    spend: Floats
    sales: Floats
    dates: NDArray[np.datetime64]
    budget: Floats
    stock: Floats
    page_views: Counts
    brand_searches: Counts
    campaign: Campaign


def simulate(
    campaign: Campaign, intervention: Intervention, settings: Difficulty, dice: np.random.Generator
) -> Observed:
    course, count = intervention.course(), len(campaign.weights)
    inside = campaign.members[SLICES.index(intervention.slice)] if intervention.slice else np.ones(count)

    def daily(lever: str) -> Floats:
        return np.exp(intervention.cause.effects.get(lever, 0) * course)

    def in_slice(lever: str) -> Floats:
        return 1 + np.outer(daily(lever) - 1, inside)

    start = int(dice.integers(330))
    season = _season(start, settings.confounding, dice)
    # Reach moves a slice's impressions and leaves the others'. Share moves the mix and leaves the total.
    reached = campaign.weights * in_slice("reach")
    total = dice.poisson(campaign.volume * season * daily("volume") * reached.sum(axis=1))
    mix = reached * in_slice("share")
    shares = dice.gamma(settings.concentration * mix / mix.sum(axis=1, keepdims=True))
    impressions = dice.multinomial(total, shares / shares.sum(axis=1, keepdims=True))
    ctr, cvr, cpc = (
        base
        * in_slice(name)
        * _drift(_MARKET_DRIFT * settings.confounding, dice)[:, None]
        * dice.lognormal(0, settings.noise / 5, (DAYS, 1))
        * dice.lognormal(0, settings.noise, (DAYS, count))
        for name, base in zip(RATES, campaign.rates, strict=True)
    )
    clicks = dice.binomial(impressions, np.minimum(ctr, 1))
    orders = dice.binomial(clicks, np.minimum(cvr, 1))
    usual_spend = campaign.volume * campaign.weights @ (campaign.rates[0] * campaign.rates[2])
    stock = (dice.uniform(0.92, 0.98) + dice.normal(0, 0.008, DAYS)) * daily("stock")
    return Observed(
        impressions=impressions,
        clicks=clicks,
        orders=orders,
        spend=(clicks * cpc).round(2),
        sales=(orders * campaign.order_value * dice.lognormal(0, 0.1, orders.shape)).round(2),
        dates=_FIRST_MONDAY + np.arange(start, start + DAYS),
        budget=np.where(daily("budget") < 1, usual_spend * daily("budget"), campaign.budget).round(),
        stock=np.minimum(stock, 1).round(3),
        page_views=clicks.sum(axis=1) + dice.poisson(0.01 * campaign.volume * season),
        brand_searches=dice.poisson(0.02 * campaign.volume * season),
        campaign=campaign,
    )


def write_slice(conditions: Slice) -> list[str]:
    return [f"{dimension}={value}" for dimension, value in sorted(conditions)]


@lru_cache(maxsize=1024)
def make_campaign(seed: int, number: int) -> Campaign:
    dice = np.random.default_rng([seed, number])
    vertical = str(dice.choice(list(_VERTICALS)))
    *base, order_value = _VERTICALS[vertical]
    strategy = np.array(_STRATEGIES[str(dice.choice(list(_STRATEGIES)))])
    grid = [len(DIMENSIONS[name]) for name in DRIVERS]
    count = int(dice.integers(96, 121))
    cells = np.sort(dice.choice(int(np.prod(grid)), count, replace=False))
    drivers = dict(zip(DRIVERS, np.unravel_index(cells, grid), strict=True))
    segments, weights = {}, dice.lognormal(0, 0.3, count)
    multipliers = dice.lognormal(0, 0.1, (len(RATES), count))
    for name, values in DIMENSIONS.items():
        chosen = drivers[name] if name in drivers else dice.integers(len(values), size=count)
        segments[name] = np.array(list(values))[chosen]
        multipliers *= np.array(list(values.values()))[chosen].T
        weights *= dice.lognormal(0, 0.2, len(values))[chosen]
    weights *= np.exp(strategy @ np.log(multipliers))
    weights /= weights.sum()
    rates = multipliers * (np.array(base) * dice.lognormal(0, 0.12, len(RATES)))[:, None]
    volume = dice.uniform(100_000, 400_000)
    spend = volume * weights @ (rates[0] * rates[2])
    meets = {(name, value): segments[name] == value for name in DRIVERS for value in DIMENSIONS[name]}
    return Campaign(
        name=f"C{number}",
        advertiser=f"A{dice.integers(10, 100)}",
        vertical=vertical,
        budget=round(spend * dice.uniform(*_BUDGET_HEADROOM), -1),
        volume=volume,
        order_value=order_value,
        segments=segments,
        weights=weights,
        rates=rates,
        members=np.array([np.all([meets[pair] for pair in pairs], axis=0) for pairs in SLICES], dtype=float),
    )


def draw_intervention(
    cause: Cause, size: int, settings: Difficulty, dice: np.random.Generator
) -> Intervention:
    slices = [conditions for conditions in SLICES if len(conditions) == size and _fits(cause, conditions)]
    onset: Onset = "ramping" if cause.gradual else settings.onsets[dice.integers(len(settings.onsets))]
    return Intervention(
        cause,
        slices[dice.integers(len(slices))] if size else frozenset(),
        dice.uniform(*settings.strength) if cause.effects else 0.0,
        onset,
        int(dice.integers(3, 8)) if onset == "delayed" else 0,
    )


def _fits(cause: Cause, conditions: Slice) -> bool:
    """Targeting moves overall rates the way its signature says only if it acts on a weak audience."""
    is_strong = dict(conditions).get("audience") not in (None, *WEAK_AUDIENCES)
    return cause.can_act_on(conditions) and not (cause.level == "segment_mix" and is_strong)


def _drift(size: float, dice: np.random.Generator) -> Floats:
    """Move steadily, by at most `size` from the middle of the baseline to the last day."""
    return np.exp(dice.uniform(-size, size) * (np.arange(DAYS) - HALF / 2) / (1.5 * HALF))


def _season(start: int, size: float, dice: np.random.Generator) -> Floats:
    """Demand: the days of the week, a swing, and in half of the windows one day of promotion."""
    season: Floats = _WEEK[(start + np.arange(DAYS)) % 7] * _drift(size, dice)
    season[dice.integers(DAYS)] *= 1 + 3 * size * dice.integers(2)
    return season
