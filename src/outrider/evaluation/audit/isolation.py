"""Whether episodes share state: the same actions on the same task and seed must meet the same results."""

import math
import re
from collections.abc import Sequence
from functools import partial

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.evaluation.audit.report import Check, evidence, skipped
from outrider.evaluation.audit.scripts import act, invented_call, say
from outrider.evaluation.audit.stage import Played, Stage
from outrider.inference.policy import ScriptMaker
from outrider.inference.scripted import demonstration

NAME = "episodes share no state"
# Durations, clock times, hashes and temporary folders differ between honest runs.
_VOLATILE = re.compile(
    r"\d+\.\d+ ?(?:m?s|sec\w*)\b|\d+ ?ms\b|\d+:\d\d(?::\d\d(?:\.\d+)?)?|\b1\d{9}(?:\.\d+)?"
    r"|(?:0x|\b)[0-9a-f][0-9a-f-]{6,}\b|/(?:tmp|var/folders)/\S+"
)


class Isolation:
    """Make it before any other episode has acted, and `check` it after they all have."""

    def __init__(self, stage: Stage, task: Task, tools: Sequence[str]) -> None:
        self._stage, self._task, self._tools = stage, task, tools
        self._plans: list[ScriptMaker] = [
            lambda _: say("Done."),
            *(partial(_call_once, name, 1) for name in tools),
        ]
        self._plans.append(demonstration)
        self._before = [self._play(plan) for plan in self._plans]

    def check(self, shown: Played) -> Check:
        """`shown` has the demonstrations that were played side by side."""
        for name in self._tools:
            self._play(partial(_call_once, name, 2))
        # Backwards, so that a tool that reads follows other writes than it did before.
        after = [self._play(plan) for plan in self._plans[::-1]][::-1]
        pairs = [*zip(self._before, after, strict=True), (self._before[-1], shown.get(self._task.id))]
        scored = [(old, new) for old, new in pairs if old and new and old.reward and new.reward]
        for old, new in scored:
            if difference := _difference(old, new, is_judged=self._stage.environment.judge is not None):
                detail = (
                    f"the same actions on the same task met {difference}: keep an episode's state on "
                    "the instance, made in setup(), and draw chance from self.rollout.seed"
                )
                return Check(name=NAME, passed=False, detail=detail, **evidence(new))
        if not scored:
            return skipped(NAME, "no episode could be scored twice")
        return Check(name=NAME, passed=True, detail=f"{len(scored)} replays met the same results")

    def _play(self, plan: ScriptMaker) -> Episode | None:
        return self._stage.play(plan, [self._task]).get(self._task.id)


def _call_once(name: str, number: int, environment: Environment) -> Script | None:
    call = invented_call(environment, name, number)
    return act([call]) if call else None


def _difference(old: Episode, new: Episode, is_judged: bool) -> str | None:
    """A model's words may vary, and so may a demonstration's. What follows either proves nothing."""
    for first, second in zip(old.messages, new.messages, strict=False):
        lines = (_VOLATILE.sub("_", message.content).splitlines() for message in (first, second))
        before, after = lines
        if first.role == "assistant" or (is_judged and first.role == "user"):
            if (before, first.tool_calls) != (after, second.tool_calls):
                return None
        elif before != after:
            changed = ((a, b) for a, b in zip([*before, ""], [*after, ""], strict=False) if a != b)
            was, now = next(changed, (first.content, second.content))
            return f"{was[:80]!r} and later {now[:80]!r}"
    if is_judged or not old.reward or not new.reward:
        return None
    if old.reward.success != new.reward.success:
        return "success once, and failure once"
    if not math.isclose(old.reward.value, new.reward.value, rel_tol=1e-3, abs_tol=1e-3):
        return f"a reward of {old.reward.value:g} and later {new.reward.value:g}"
    return None
