"""From a plan to a case whose cause the tables show. The steps are TRACE's, and the thresholds ours."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from outrider.envs.ads.simulator import (
    CAUSES,
    DAYS,
    DIFFICULTIES,
    FLAT,
    HALF,
    RATES,
    SLICES,
    Cause,
    DifficultyName,
    Floats,
    Intervention,
    Observed,
    Slice,
    draw_intervention,
    make_campaign,
    simulate,
)

BASELINE, SECOND_HALF, LAST_WEEK = slice(0, HALF), slice(HALF, DAYS), slice(DAYS - HALF // 2, DAYS)
_SINGLES = [row for row, conditions in enumerate(SLICES) if len(conditions) == 1]
_SMALLEST_SHARE = 0.03
# The true cause must be clear, and no rival even faint. The gap leaves room for other ways to measure.
CLEAR, FAINT = 0.15, 0.10
_SLIGHT = 0.02
_LEAST_LEAD = 1.15
_LEAST_SIGNAL_TO_NOISE = 1.0
_SOURCE_TABLES = {"budget": "budget_log", "stock": "inventory"}
CAMPAIGNS = {"train": range(100, 700), "dev": range(700, 850), "test": range(850, 1000)}
_SLICE_SIZES: dict[str, Literal[1, 2]] = {"segment_mix": 1, "one_attribute": 1, "two_attributes": 2}
_MAX_DRAWS = 1000


class CasePlan(BaseModel):
    """A task's hidden part. Its slice, strength, onset and data all follow from this."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cause: str
    slice_size: Literal[0, 1, 2]
    difficulty: DifficultyName
    seed: int = Field(ge=0)
    campaign: int = Field(ge=0)
    number: int = Field(ge=0)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.cause not in (known := DIFFICULTIES[self.difficulty].causes):
            raise ValueError(f"cause must be one of {', '.join(known)}")
        sizes = {"segment_mix": [1], "segment_specific": [1, 2]}.get(CAUSES[self.cause].level, [0])
        if self.slice_size not in sizes:
            raise ValueError(f"slice_size must be {' or '.join(map(str, sizes))} for {self.cause}")
        return self

    @property
    def stratum(self) -> str:
        level = CAUSES[self.cause].level
        return (
            ("one_attribute", "two_attributes")[self.slice_size - 1] if level == "segment_specific" else level
        )


def plan_split(split: str, count: int, difficulty: DifficultyName, seed: int) -> Iterator[CasePlan]:
    """Space strata evenly and take their causes in turn, so that the first N tasks are balanced for any N."""
    settings, dice = DIFFICULTIES[difficulty], random.Random(f"ads {seed} {split}")
    places = sorted(((n + 0.5) / size, name) for name, size in settings.mix.items() for n in range(size))
    turns = {}
    for stratum in settings.mix:
        level = "segment_specific" if "attribute" in stratum else stratum
        turns[stratum] = cycle([name for name in settings.causes if CAUSES[name].level == level])
    for number, (_, stratum) in enumerate(islice(cycle(places), count)):
        yield CasePlan(
            cause=next(turns[stratum]),
            slice_size=_SLICE_SIZES.get(stratum, 0),
            difficulty=difficulty,
            seed=seed,
            campaign=dice.choice(CAMPAIGNS[split]),
            number=number,
        )


@dataclass(frozen=True)
class CaseVerdict:
    """`evidence` has the change in each metric of the signature; `excluded`, what rules out each rival."""

    rejection: str | None
    evidence: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    """Only `observed` reaches the agent. `truth` and `verdict` stand for TRACE's three hidden tables."""

    observed: Observed
    truth: Intervention
    verdict: CaseVerdict
    rejections: tuple[str, ...]


def generate(plan: CasePlan) -> Case:
    campaign, settings = make_campaign(plan.seed, plan.campaign), DIFFICULTIES[plan.difficulty]
    rejections: list[str] = []
    for draw in range(1, _MAX_DRAWS + 1):
        dice = np.random.default_rng([plan.seed, plan.campaign, plan.number, draw])
        truth = draw_intervention(CAUSES[plan.cause], plan.slice_size, settings, dice)
        observed = simulate(campaign, truth, settings, dice)
        verdict = verify(observed, truth)
        if verdict.rejection is None:
            return Case(observed, truth, verdict, tuple(rejections))
        rejections.append(verdict.rejection)
    raise RuntimeError(f"none of {_MAX_DRAWS} draws of {plan.cause} in {campaign.name} could be diagnosed")


def verify(observed: Observed, label: Intervention) -> CaseVerdict:
    cause = label.cause
    half, week = MetricChanges(observed, SECOND_HALF), MetricChanges(observed, LAST_WEEK)
    evidence = {}
    if cause.signature:
        if rejection := _undetectable(label, half, week):
            return CaseVerdict(rejection)
        seen = _measure(cause, label.slice, week)
        evidence = {metric: seen[metric] for metric in cause.signature}
    excluded = {}
    for rival in CAUSES.values():
        if rival.signature and rival is not cause:
            reasons = [_absence(rival, _likeliest(rival, each), each, FAINT) for each in (week, half)]
            if reasons[0] is None or reasons[1] is None:
                return CaseVerdict(f"rival: {rival.name}")
            excluded[rival.name] = reasons[0]
    return CaseVerdict(None, evidence, excluded)


class MetricChanges:
    """What changed since the baseline, measured from the visible tables with no knowledge of the cause.

    A change is a difference of logarithms. A rate is compared with what each segment's own baseline predicts,
    so that a move of traffic between segments does not pass for a change within them.
    `whole` maps a metric to its change. `inside` and `outside` map it to a change for each of `SLICES`.
    """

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


def _undetectable(label: Intervention, half: MetricChanges, week: MetricChanges) -> str | None:
    cause, where = label.cause, label.slice
    # A late or slow onset leaves part of the second half untouched, so its last week carries the test.
    for changes, least in (half, CLEAR if label.onset == "immediate" else CLEAR / 2), (week, CLEAR):
        if reason := _absence(cause, where, changes, least):
            return f"signature: {reason}"
    primary = next(iter(cause.signature))
    signal = abs(_measure(cause, where, week)[primary])
    if _likeliest(cause, week) != where or (cause.level == "segment_specific" and week.lead < _LEAST_LEAD):
        return "slice: another explains the change as well"
    if cause.level == "segment_specific" and signal < _LEAST_SIGNAL_TO_NOISE * week.daily_noise(
        where, primary
    ):
        return "noise: the slice varies as much from day to day"
    confounders = [week.whole["demand"]]
    if cause.level == "segment_specific":
        confounders += [week.beyond(where, metric) for metric in RATES]
    else:
        confounders += [week.whole[metric] for metric in RATES if not cause.effects.get(metric)]
    return "confounder: it is as strong as the signal" if signal <= max(map(abs, confounders)) else None


def _likeliest(cause: Cause, changes: MetricChanges) -> Slice:
    if cause.level == "segment_mix":
        return changes.mover()
    return changes.suspect if cause.level == "segment_specific" else frozenset()


def _measure(cause: Cause, where: Slice, changes: MetricChanges) -> dict[str, float]:
    """Read the metrics at a cause's own level."""
    if cause.level == "segment_mix":
        return changes.unadjusted | {"share": changes.within(where)["impressions"]}
    return changes.within(where) if cause.level == "segment_specific" else changes.whole


def _absence(cause: Cause, where: Slice, changes: MetricChanges, least: float) -> str | None:
    """Say why the tables do not show this cause, or return None if they do."""
    seen = _measure(cause, where, changes)
    (primary, direction), *companions = cause.signature.items()
    if seen[primary] * direction < least:
        return "primary metric"
    if cause.dimensions and not cause.can_act_on(where):
        return "dimension"
    if cause.level == "campaign_wide" and not changes.is_everywhere(primary):
        return "signal level"
    if cause.level == "segment_mix" and abs(changes.within(changes.suspect)["cpc"]) >= FAINT:
        return "signal level"
    for metric, expected in companions:
        moved = FAINT if metric in _SOURCE_TABLES else _SLIGHT
        if abs(seen[metric]) >= FAINT if expected == FLAT else seen[metric] * expected < moved:
            return (
                f"source table {_SOURCE_TABLES[metric]}"
                if metric in _SOURCE_TABLES
                else f"companion {metric}"
            )
    return None
