"""The fixed population of campaigns. The dimensions are TRACE's; most values and all rates are ours."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray

from outrider.envs.ads.causes import Slice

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
