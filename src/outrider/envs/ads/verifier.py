"""Keeps only cases whose cause the visible tables show. The steps are TRACE's, and the thresholds ours."""

from dataclasses import dataclass, field

from outrider.envs.ads.campaigns import RATES
from outrider.envs.ads.causes import CAUSES, FLAT, Cause, Slice
from outrider.envs.ads.changes import LAST_WEEK, SECOND_HALF, Changes
from outrider.envs.ads.simulator import Intervention, Observed

# The true cause must be clear, and no rival even faint. The gap leaves room for other ways to measure.
CLEAR, FAINT = 0.15, 0.10
_SLIGHT = 0.02
_LEAST_LEAD = 1.15
_LEAST_SIGNAL_TO_NOISE = 1.0
_SOURCE_TABLES = {"budget": "budget_log", "stock": "inventory"}


@dataclass(frozen=True)
class Verdict:
    """`evidence` has the change in each metric of the signature; `excluded`, what rules out each rival."""

    rejection: str | None
    evidence: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)


def verify(observed: Observed, label: Intervention) -> Verdict:
    cause = label.cause
    half, week = Changes(observed, SECOND_HALF), Changes(observed, LAST_WEEK)
    evidence = {}
    if cause.signature:
        if rejection := _undetectable(label, half, week):
            return Verdict(rejection)
        seen = _measure(cause, label.slice, week)
        evidence = {metric: seen[metric] for metric in cause.signature}
    excluded = {}
    for rival in CAUSES.values():
        if rival.signature and rival is not cause:
            reasons = [_absence(rival, _likeliest(rival, each), each, FAINT) for each in (week, half)]
            if reasons[0] is None or reasons[1] is None:
                return Verdict(f"rival: {rival.name}")
            excluded[rival.name] = reasons[0]
    return Verdict(None, evidence, excluded)


def _undetectable(label: Intervention, half: Changes, week: Changes) -> str | None:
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


def _likeliest(cause: Cause, changes: Changes) -> Slice:
    if cause.level == "segment_mix":
        return changes.mover()
    return changes.suspect if cause.level == "segment_specific" else frozenset()


def _measure(cause: Cause, where: Slice, changes: Changes) -> dict[str, float]:
    """Read the metrics at a cause's own level."""
    if cause.level == "segment_mix":
        return changes.unadjusted | {"share": changes.within(where)["impressions"]}
    return changes.within(where) if cause.level == "segment_specific" else changes.whole


def _absence(cause: Cause, where: Slice, changes: Changes, least: float) -> str | None:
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
