"""What diagnoses look at: a run's metrics, and the outcomes of a bounded number of its episodes."""

import re
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from outrider.core.nesting import flattened
from outrider.rollouts.store import Run

MAX_EPISODES = 512
RECENT_STEPS = 5
_ABSTENTION = re.compile(r"(answer:\s*)?i (don['’]t|do not) know\W*", re.IGNORECASE)
_OUTCOMES = """SELECT json_extract(episode, '$.stop'), json_extract(episode, '$.error'),
    json_extract(episode, '$.reward.success'), json_extract(episode, '$.reward.metrics.abstained'),
    json_extract(episode, '$.answer') FROM episodes WHERE rowid IN ({}) AND json_valid(episode)"""
_LATEST = f"""SELECT rowid FROM episodes WHERE phase = ?1
    AND step > (SELECT max(step) FROM episodes WHERE phase = ?1) - {RECENT_STEPS}
    ORDER BY step DESC LIMIT {MAX_EPISODES}"""
# The stride is odd, so that it doesn't fall in step with the usual numbers of samples and topics.
_SPREAD = f"""SELECT rowid FROM episodes WHERE phase = ?1 AND 0 = rowid % (1 |
    (SELECT (count(*) + {MAX_EPISODES - 1}) / {MAX_EPISODES} FROM episodes WHERE phase = ?1))"""

Steps = list[dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    stop: str
    error: str | None
    success: bool
    abstained: bool


@dataclass(frozen=True)
class Vitals:
    """`outcomes` are a training's latest, or spread evenly over an evaluation."""

    is_training: bool
    steps: Steps
    dev_checks: Steps
    outcomes: list[Outcome]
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
    def scored(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.error is None]

    def share(self, count: int, total: int) -> str:
        which = "recent episodes" if self.is_training else "episodes examined"
        return f"{count} of {total} {which} ({count / total:.0%})"


def series(steps: Steps, name: str) -> list[float]:
    return [step[name] for step in steps if step.get(name) is not None]


def ends(values: list[float]) -> tuple[float, float]:
    """Return the means of the first few values and of the last few, which never overlap."""
    count = min(RECENT_STEPS, len(values) // 2)
    return fmean(values[:count]), fmean(values[-count:])


def _outcomes(run: Run, which: str, phase: str) -> list[Outcome]:
    return [
        Outcome(stop, error, bool(success), _abstains(answer) if abstained is None else bool(abstained))
        for stop, error, success, abstained, answer in run.select(_OUTCOMES.format(which), phase)
    ]


def _abstains(answer: str | None) -> bool:
    """For an environment whose reward has no metric `abstained`."""
    return bool(answer and _ABSTENTION.fullmatch(answer))
