"""Naming what is wrong with a run, with the evidence and the settings to try."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel

from outrider.core.display import Block, Shown, Table
from outrider.core.episode import Stop
from outrider.core.settings import flattened
from outrider.runs.store import Run

MAX_EPISODES = 512
_RECENT_STEPS = 5
_ABSTENTION = re.compile(r"(answer:\s*)?i (don['’]t|do not) know\W*", re.IGNORECASE)
_OUTCOMES = """SELECT json_extract(episode, '$.stop'), json_extract(episode, '$.error'),
    json_extract(episode, '$.reward.success'), json_extract(episode, '$.reward.metrics.abstained'),
    json_extract(episode, '$.answer') FROM episodes WHERE rowid IN ({}) AND json_valid(episode)"""
_LATEST = f"""SELECT rowid FROM episodes WHERE phase = ?1
    AND step > (SELECT max(step) FROM episodes WHERE phase = ?1) - {_RECENT_STEPS}
    ORDER BY step DESC LIMIT {MAX_EPISODES}"""
# The stride is odd, so that it doesn't fall in step with the usual numbers of samples and topics.
_SPREAD = f"""SELECT rowid FROM episodes WHERE phase = ?1 AND 0 = rowid % (1 |
    (SELECT (count(*) + {MAX_EPISODES - 1}) / {MAX_EPISODES} FROM episodes WHERE phase = ?1))"""
_Steps = list[dict[str, Any]]
_FEWEST_EPISODES = 16
_FEWEST_STEPS = 3
_MASTERY = 0.85
_WIDE_GAP = 0.2
_LIMITS = {
    Stop.TURN_LIMIT: "limits.max_turns",
    Stop.REPLY_LIMIT: "limits.max_reply_tokens",
    Stop.CONTEXT_LIMIT: "limits.max_context_tokens",
}
_TIMEOUTS = {Stop.TOOL_TIMEOUT: "limits.tool_timeout", Stop.TIME_LIMIT: "limits.episode_timeout"}


class Diagnosis(BaseModel):
    """One trouble. `name` is stable, and `settings` are the keys of a training's config behind `advice`."""

    name: str
    title: str
    evidence: str
    advice: str
    settings: list[str]

    def __str__(self) -> str:
        return f"{self.title}: {self.evidence} {self.advice}"


class _Diagnoses(list[Diagnosis], Shown):
    def blocks(self) -> Iterator[Block]:
        rows = [(each.title, each.evidence, each.advice) for each in self]
        headers = "Trouble", "Evidence", "Advice"
        yield Table(headers, rows, as_line="{}: {} {}".format) if rows else "No trouble was found."


def diagnose(run: Run | str | Path) -> list[Diagnosis]:
    """Return a run's troubles as it stands now, causes before their effects. A healthy run has none."""
    stats = RunStats.of(run if isinstance(run, Run) else Run(run))
    checks = _errors, _gap, _cut_off, _abstention, _no_success, _entropy, _equal_groups, _reward_only
    return _Diagnoses(found for check in checks if (found := check(stats)))


@dataclass(frozen=True)
class _Outcome:
    stop: str
    error: str | None
    success: bool
    abstained: bool


@dataclass(frozen=True)
class RunStats:
    """`outcomes` are a training's latest, or spread evenly over an evaluation."""

    is_training: bool
    steps: _Steps
    dev_checks: _Steps
    outcomes: list[_Outcome]
    is_aided: bool = False
    """Whether an oracle picked training's moves, so that its successes are not the model's own."""

    @classmethod
    def of(cls, run: Run) -> Self:
        if is_training := run.manifest["kind"] != "eval":
            outcomes = _outcomes(run, _LATEST, "rl") or _outcomes(run, _LATEST, "dev")
        else:
            outcomes = _outcomes(run, _SPREAD, "eval")
        dev_checks = [check for check in run.metrics("dev") if check.get("success_rate") is not None]
        is_aided = bool(flattened(run.manifest.get("config", {})).get("rl.process_rewards"))
        return cls(is_training, run.metrics("rl"), dev_checks, outcomes, is_aided)

    @property
    def scored(self) -> list[_Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is None]

    def share(self, count: int, total: int) -> str:
        which = "recent episodes" if self.is_training else "episodes examined"
        return f"{count} of {total} {which} ({count / total:.0%})"


def _errors(run: RunStats) -> Diagnosis | None:
    failed = [outcome for outcome in run.outcomes if outcome.error is not None]
    if len(failed) < max(3, 0.1 * len(run.outcomes)):
        return None
    stop = Counter(outcome.stop for outcome in failed).most_common(1)[0][0]
    cause = Counter(outcome.error for outcome in failed if outcome.stop == stop).most_common(1)[0][0]
    if setting := _TIMEOUTS.get(Stop(stop)):
        advice = f"Raise {_spelled(run, setting)}, or lower {_spelled(run, 'concurrency')}."
    else:
        where = "the model's back end" if stop == Stop.POLICY_ERROR else "the environment"
        advice = f"Mend this in {where}; if load is the cause, lower {_spelled(run, 'concurrency')}."
    return Diagnosis(
        name="errors",
        title="Many errors",
        evidence=f"{run.share(len(failed), len(run.outcomes))} failed, mostly with: {cause!s:.200}.",
        advice=advice,
        settings=[setting, "concurrency"] if setting else ["concurrency"],
    )


def _gap(run: RunStats) -> Diagnosis | None:
    # Rounding in bf16 gives a small, steady gap, and a sampler that lags drifts by what was learned since.
    for name, harmless in ("gap", 0.05), ("drift", _WIDE_GAP):
        if len(gaps := _series(run.steps, name)) >= _FEWEST_STEPS:
            first, last = _ends(gaps)
            if last >= max(harmless, min(2 * first, _WIDE_GAP)):
                break
    else:
        return None
    return Diagnosis(
        name="sampler_gap",
        title="The sampler and the trainer disagree",
        evidence=f"their log-probabilities differ by {last:.3f} a token, from {first:.3f} at the start.",
        advice="Set rl.max_lag=0 and precision=fp32, and check that every back end loads each new adapter.",
        settings=["rl.max_lag", "precision"],
    )


def _cut_off(run: RunStats) -> Diagnosis | None:
    stops = Counter(each.stop for each in run.scored if each.stop in _LIMITS and not each.success)
    if len(run.scored) < _FEWEST_EPISODES or stops.total() < 0.3 * len(run.scored):
        return None
    stop = Stop(stops.most_common(1)[0][0])
    advice, settings = f"Raise {_spelled(run, _LIMITS[stop])}", [_LIMITS[stop]]
    if stop is Stop.CONTEXT_LIMIT:
        advice += f", or shorten what the model sees with {_spelled(run, 'limits.context')}."
        settings.append("limits.context")
    else:
        advice += ". If the transcripts ramble or loop, the model needs a warm start instead."
    return Diagnosis(
        name="cut_off",
        title="Episodes are cut off by a limit",
        evidence=f"{run.share(stops.total(), len(run.scored))} failed at a limit, mostly {stop}.",
        advice=advice,
        settings=settings,
    )


def _abstention(run: RunStats) -> Diagnosis | None:
    count = sum(outcome.abstained and not outcome.success for outcome in run.scored)
    if len(run.scored) < _FEWEST_EPISODES or count < 0.5 * len(run.scored):
        return None
    return Diagnosis(
        name="abstention",
        title="Collapse into abstention",
        evidence=f"{run.share(count, len(run.scored))} abstained on a task that has an answer.",
        advice="Pay abstaining barely more than a wrong answer (in search, -o abstain_reward=-1), "
        "and raise warm_start.demonstrations so that trying succeeds more often.",
        settings=["warm_start.demonstrations"],
    )


def _no_success(run: RunStats) -> Diagnosis | None:
    count = sum(outcome.success for outcome in run.scored)
    if len(run.scored) < 2 * _FEWEST_EPISODES or count > 0.01 * len(run.scored):
        return None
    mends = "give the environment a demonstration and raise warm_start.demonstrations, add easier tasks"
    return Diagnosis(
        name="no_success",
        title="No successes to learn from" if run.is_training else "No successes",
        evidence=f"{run.share(count, len(run.scored))} succeeded.",
        advice=f"Check that `score` sets `success`. To train from here, {mends}, or raise rl.group_size.",
        settings=["warm_start.demonstrations", "rl.group_size"],
    )


def _entropy(run: RunStats) -> Diagnosis | None:
    if len(entropies := _series(run.steps, "entropy")) < 2 * _FEWEST_STEPS:
        return None
    (first, last), recent = _ends(entropies), run.steps[-_RECENT_STEPS:]
    success, signal = fmean(_series(recent, "success")), fmean(_series(recent, "signal"))
    # Entropy is low after any warm start, and falls with mastery. It is a trouble once exploring has ended.
    if last >= first / 5 or _is_mastered(run, success) or signal >= 0.2:
        return None
    return Diagnosis(
        name="entropy_collapse",
        title="Entropy collapse",
        evidence=f"entropy fell from {first:.3f} to {last:.3f}, with success at {success:.0%} "
        f"and {signal:.0%} of groups left with a signal.",
        advice="Lower rl.learning_rate, raise rl.temperature, or set rl.kl=0.01.",
        settings=["rl.learning_rate", "rl.temperature", "rl.kl"],
    )


def _equal_groups(run: RunStats) -> Diagnosis | None:
    recent = run.steps[-2 * _RECENT_STEPS :]
    if len(recent) < _FEWEST_STEPS or (signal := fmean(_series(recent, "signal"))) >= 0.05:
        return None
    if _is_mastered(run, success := fmean(_series(recent, "success"))):
        advice = (
            "These tasks are mastered: add harder ones, or seek out the rest with rl.task_sampler "
            "and rl.refill."
        )
        settings = ["rl.task_sampler", "rl.refill"]
    else:
        advice = (
            "Raise rl.temperature or rl.group_size, seek out tasks whose rewards vary with rl.task_sampler "
            "and rl.refill, or lower rl.min_spread if they differ only a little."
        )
        settings = ["rl.temperature", "rl.group_size", "rl.task_sampler", "rl.refill", "rl.min_spread"]
    return Diagnosis(
        name="equal_groups",
        title="All groups have equal rewards",
        evidence=f"{signal:.0%} of groups had a signal in the last {len(recent)} steps, "
        f"with success at {success:.0%}.",
        advice=advice,
        settings=settings,
    )


def _reward_only(run: RunStats) -> Diagnosis | None:
    if len(checks := run.dev_checks) < 2:
        return None
    rewards = _series([s for s in run.steps if checks[0]["step"] < s["step"] <= checks[-1]["step"]], "reward")
    if (third := len(rewards) // 3) < _FEWEST_STEPS:
        return None
    early, late = rewards[:third], rewards[-third:]
    # From the differences between neighbours, since a variance would take the rise itself for noise.
    noise = math.sqrt(fmean((b - a) ** 2 for a, b in pairwise(rewards)) / third)
    before, after = checks[0]["success_rate"], fmean(_series(checks[len(checks) // 2 :], "success_rate"))
    if fmean(late) - fmean(early) <= 3 * noise + 1e-9 or after > before or after >= _MASTERY:
        return None
    return Diagnosis(
        name="reward_without_success",
        title="Reward is rising and held-out success is not",
        evidence=f"reward rose from {fmean(early):+.2f} to {fmean(late):+.2f}, "
        f"and success on dev went from {before:.0%} to {after:.0%}.",
        advice="Run `outrider audit` and read the best-paid failures: the reward may pay for something else. "
        "If it is sound, add training tasks or set rl.kl=0.01; raise dev.tasks to rule out chance.",
        settings=["rl.kl", "dev.tasks"],
    )


def _series(steps: _Steps, name: str) -> list[float]:
    return [step[name] for step in steps if step.get(name) is not None]


def _ends(values: list[float]) -> tuple[float, float]:
    """Return the means of the first few values and of the last few, which never overlap."""
    count = min(_RECENT_STEPS, len(values) // 2)
    return fmean(values[:count]), fmean(values[-count:])


def _outcomes(run: Run, which: str, phase: str) -> list[_Outcome]:
    return [
        _Outcome(stop, error, bool(success), _abstains(answer) if abstained is None else bool(abstained))
        for stop, error, success, abstained, answer in run.select(_OUTCOMES.format(which), phase)
    ]


def _abstains(answer: str | None) -> bool:
    """For an environment whose reward has no metric `abstained`."""
    return bool(answer and _ABSTENTION.fullmatch(answer))


def _is_mastered(run: RunStats, success_in_training: float) -> bool:
    if run.is_aided:
        return bool(run.dev_checks) and run.dev_checks[-1]["success_rate"] >= _MASTERY
    return success_in_training >= _MASTERY


def _spelled(run: RunStats, setting: str) -> str:
    """An evaluation takes as a flag what a training takes as a setting."""
    return setting if run.is_training else "--" + setting.removeprefix("limits.").replace("_", "-")
