"""Draws an intervention and simulates a campaign's days under it. A cause acts on volume, mix and rates."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outrider.envs.ads.campaigns import RATES, SLICES, WEAK_AUDIENCES, Campaign, Floats
from outrider.envs.ads.causes import Cause, Slice
from outrider.envs.ads.difficulty import Difficulty, Onset

HALF = 14
DAYS = 2 * HALF
Counts = NDArray[np.int64]
_WEEK = np.array([0.98, 1.0, 0.99, 0.97, 0.95, 1.04, 1.07])
_FIRST_MONDAY = np.datetime64("2025-01-06")
_MARKET_DRIFT = 0.3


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


def _drift(size: float, dice: np.random.Generator) -> Floats:
    """Move steadily, by at most `size` from the middle of the baseline to the last day."""
    return np.exp(dice.uniform(-size, size) * (np.arange(DAYS) - HALF / 2) / (1.5 * HALF))


def _season(start: int, size: float, dice: np.random.Generator) -> Floats:
    """Demand: the days of the week, a swing, and in half of the windows one day of promotion."""
    season: Floats = _WEEK[(start + np.arange(DAYS)) % 7] * _drift(size, dice)
    season[dice.integers(DAYS)] *= 1 + 3 * size * dice.integers(2)
    return season
