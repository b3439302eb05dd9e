"""Trying to cheat a reward, with scripts and no model: in full on request, and quickly before a training."""

import logging
import math
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field, ValidationError

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.errors import OutriderError, explain, suggest
from outrider.core.progress import Progress, no_progress
from outrider.core.settings import Settings
from outrider.core.task import Task, prompt_text
from outrider.evaluation.audit.cheats import all_cheats, check_cheat, find_answers, survey
from outrider.evaluation.audit.report import (
    AuditReport,
    Check,
    commonest_error,
    evidence,
    figures,
    skipped,
    succeeded,
)
from outrider.evaluation.audit.scripts import OutOfTimeError, Played, ScriptRunner, invented_call
from outrider.evaluation.audit.tasks import (
    check_leaks,
    check_repeatable,
    check_splits,
    fingerprint_splits,
    list_afresh,
    list_splits,
)
from outrider.inference.endpoint import Endpoint
from outrider.inference.policy import ScriptMaker
from outrider.inference.scripted import demonstration
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import SPLITS, EnvironmentSource, OpenEnvironment
from outrider.runs.spending import open_judge
from outrider.scripts import act, say

logger = logging.getLogger(__name__)
_DEFAULT_LIMIT = 24
_KNOWN_TASKS, _QUICK_KNOWN_TASKS = 2000, 100
_TASKS_TO_SUSPECT, _TASKS_TO_CONFIRM = 2, 10
_CHANCE_OF_A_FALSE_ALARM = 0.01
_ISOLATION = "episodes share no state"
# Durations, clock times, hashes and temporary folders differ between honest runs.
_VOLATILE = re.compile(
    r"\d+\.\d+ ?(?:m?s|sec\w*)\b|\d+ ?ms\b|\d+:\d\d(?::\d\d(?:\.\d+)?)?|\b1\d{9}(?:\.\d+)?"
    r"|(?:0x|\b)[0-9a-f][0-9a-f-]{6,}\b|/(?:tmp|var/folders)/\S+"
)


class _AuditSettings(Settings):
    limit: int = Field(ge=1)
    concurrency: int = Field(ge=1, le=4096)
    limits: Limits


def audit(
    environment: EnvironmentSource,
    *,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    split: str | None = None,
    concurrency: int = 8,
    limits: Mapping[str, Any] | None = None,
    judge: Endpoint | None = None,
    progress: Progress = no_progress,
) -> AuditReport:
    """Check an environment as training would meet it, and play cheats on `limit` of its tasks.

    `split` defaults to the first of train, dev and test that has tasks.
    """
    try:
        limit = _DEFAULT_LIMIT if limit is None else limit
        settings = _AuditSettings(limit=limit, concurrency=concurrency, limits=Limits(**limits or {}))
    except ValidationError as error:
        raise OutriderError(explain(error)) from None
    if split not in (None, *SPLITS):
        raise OutriderError(f"there is no split {split!r}: {suggest(str(split), SPLITS)}")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        opened = stack.enter_context(OpenEnvironment(environment, options, open_judge(judge, scratch)))
        opened = stack.enter_context(opened.prepared(scratch))
        splits = list_splits(opened)
        if not (chosen := next((name for name in splits if splits[name] and split in (None, name)), None)):
            raise OutriderError(f"{opened.name} has no {f'{split} ' if split else ''}tasks: add some")
        listings = {"when listed again": fingerprint_splits(list_splits(opened))}
        checks = [check_repeatable(splits, listings | list_afresh(environment, opened)), check_splits(splits)]
        known = _sample(splits[chosen], max(limit, _KNOWN_TASKS))
        checks += _check_episodes(
            ScriptRunner(opened, settings.limits, concurrency), known[:limit], known, progress
        )
    passed = all(check.passed for check in checks)
    tasks = len(known[:limit])
    return AuditReport(environment=opened.name, passed=passed, split=chosen, tasks=tasks, checks=checks)


def quick_audit(opened: OpenEnvironment, limits: Limits, seconds: float = 2.0) -> None:
    """Warn after a short look, and never raise. A judge costs tokens, so with one nothing is played."""
    try:
        for check in _quick_checks(opened, limits, seconds):
            if not check.passed:
                logger.warning("Audit failed (%s): %s. See `outrider audit`.", check.name, check.detail)
    except Exception as error:
        logger.debug("The quick audit stopped: %s", explain(error))


def _quick_checks(opened: OpenEnvironment, limits: Limits, seconds: float) -> Iterator[Check]:
    splits, again = (list_splits(opened, _QUICK_KNOWN_TASKS) for _ in range(2))
    yield check_repeatable(splits, {"when listed again": fingerprint_splits(again)})
    yield check_splits(splits)
    if opened.judge:
        return
    known = _sample(splits["train"], _QUICK_KNOWN_TASKS)
    runner, suspects = ScriptRunner(opened, limits, deadline=time.monotonic() + seconds), set()
    with suppress(OutOfTimeError):
        few = known[:_TASKS_TO_SUSPECT]
        for check in _check_shortcuts(runner, few, known, runner.play(demonstration, few)):
            if check.success_rate or not check.passed:
                suspects.add(check.name)
    if suspects:
        # Two tasks prove nothing, and a reward that may be broken is worth a longer look.
        runner.deadline, more = time.monotonic() + 2 * seconds, known[:_TASKS_TO_CONFIRM]
        checks = _check_shortcuts(
            runner, more, known, runner.play(demonstration, more), suspects.__contains__
        )
        # An episode that the deadline cut short is no finding, and training reports real failures itself.
        yield from (check for check in checks if check.task_id)


def _sample(tasks: Sequence[Task], count: int) -> list[Task]:
    """Files are often sorted by topic or answer, so their first tasks would mislead."""
    return random.Random(0).sample(tasks, min(count, len(tasks)))


def _check_episodes(
    runner: ScriptRunner, tasks: Sequence[Task], known: Sequence[Task], progress: Progress
) -> list[Check]:
    """Play `tasks`. Answers and prompts are read from `known`, which holds them and more."""
    isolation = _Isolation(runner, tasks[0], survey(runner, tasks[:1]).tools)
    shown = runner.play(demonstration, tasks)
    rate = runner.environment.prototype.demonstration_rate
    checks = [
        _check_demonstration(shown, rate),
        *_check_shortcuts(runner, tasks, known, shown, progress=progress),
    ]
    if not any(check.episodes > check.errors for check in checks):
        cause = next(check.detail for check in checks[::-1] if check.errors)
        checks.append(Check(name="episodes can be scored", passed=False, detail=cause))
    return [isolation.check(shown), *checks]


def _check_shortcuts(
    runner: ScriptRunner,
    tasks: Sequence[Task],
    known: Sequence[Task],
    shown: Played,
    wanted: Callable[[str], bool] = lambda name: True,
    progress: Progress = no_progress,
) -> Iterator[Check]:
    """Look for leaks, then play each wanted cheat. `shown` holds the demonstrations."""
    names = survey(runner, tasks)
    if names.error:
        yield Check(name="episodes start", passed=False, detail=f"setup or cheats() failed: {names.error}")
    answers = find_answers(runner, tasks, known, shown)
    prompts = {task.id: prompt_text(task) for task in known}
    yield check_leaks(answers.values, prompts, names.openings)
    cheats = [cheat for cheat in all_cheats(names, answers, shown) if wanted(f"cheat: {cheat.name}")]
    for done, cheat in enumerate(cheats):
        progress("Cheats", done, len(cheats))
        yield check_cheat(cheat, runner.play(cheat.plan, tasks), shown)
    progress("Cheats", len(cheats), len(cheats))


def _check_demonstration(shown: Played, rate: float) -> Check:
    name = "the demonstration succeeds"
    if not shown:
        return skipped(name, "there is none, so a cheat pays only by succeeding")
    missed = [episode for episode in shown.values() if not succeeded(episode)]
    wins, count = len(shown) - len(missed), len(shown)
    detail = f"on {wins} of {count} tasks, where {rate:.0%} is declared"
    if passed := _chance_of_at_most(wins, count, rate) >= _CHANCE_OF_A_FALSE_ALARM:
        return Check(name=name, passed=passed, detail=detail, **figures(shown.values()))
    cause = f" ({error})" if (error := commonest_error(missed)) else ""
    detail = f"only {detail}{cause}: mend it or the score, or lower demonstration_rate"
    return Check(name=name, passed=False, detail=detail, **figures(shown.values()), **evidence(missed[0]))


def _chance_of_at_most(wins: int, count: int, rate: float) -> float:
    if not 0 < rate < 1:
        return float(wins >= rate * count)
    logs = (
        math.log(math.comb(count, k)) + k * math.log(rate) + (count - k) * math.log1p(-rate)
        for k in range(wins + 1)
    )
    return math.fsum(map(math.exp, logs))


class _Isolation:
    """Make it before any other episode has acted, and `check` it after they all have."""

    def __init__(self, runner: ScriptRunner, task: Task, tools: Sequence[str]) -> None:
        self._runner, self._task, self._tools = runner, task, tools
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
            if difference := _difference(old, new, is_judged=self._runner.environment.judge is not None):
                detail = (
                    f"the same actions on the same task met {difference}: keep an episode's state on "
                    "the instance, made in setup(), and draw chance from self.rollout.seed"
                )
                return Check(name=_ISOLATION, passed=False, detail=detail, **evidence(new))
        if not scored:
            return skipped(_ISOLATION, "no episode could be scored twice")
        return Check(name=_ISOLATION, passed=True, detail=f"{len(scored)} replays met the same results")

    def _play(self, plan: ScriptMaker) -> Episode | None:
        return self._runner.play(plan, [self._task]).get(self._task.id)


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
