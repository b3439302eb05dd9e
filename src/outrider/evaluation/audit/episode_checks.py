"""The checks that play episodes, in their order."""

import math
from collections.abc import Callable, Iterator, Sequence

from outrider.core.progress import Progress, no_progress
from outrider.core.task import Task
from outrider.evaluation.audit.answers import find_answers
from outrider.evaluation.audit.cheats import all_cheats, check_cheat, prompt_text, survey
from outrider.evaluation.audit.isolation import Isolation
from outrider.evaluation.audit.leaks import check_leaks
from outrider.evaluation.audit.report import Check, commonest_error, evidence, figures, skipped, succeeded
from outrider.evaluation.audit.stage import Played, Stage
from outrider.inference.scripted import demonstration

_CHANCE_OF_A_FALSE_ALARM = 0.01


def check_episodes(
    stage: Stage, tasks: Sequence[Task], known: Sequence[Task], progress: Progress
) -> list[Check]:
    """Play `tasks`. Answers and prompts are read from `known`, which holds them and more."""
    isolation = Isolation(stage, tasks[0], survey(stage, tasks[:1]).tools)
    shown = stage.play(demonstration, tasks)
    rate = stage.environment.prototype.demonstration_rate
    checks = [
        _check_demonstration(shown, rate),
        *check_shortcuts(stage, tasks, known, shown, progress=progress),
    ]
    if not any(check.episodes > check.errors for check in checks):
        cause = next(check.detail for check in checks[::-1] if check.errors)
        checks.append(Check(name="episodes can be scored", passed=False, detail=cause))
    return [isolation.check(shown), *checks]


def check_shortcuts(
    stage: Stage,
    tasks: Sequence[Task],
    known: Sequence[Task],
    shown: Played,
    wanted: Callable[[str], bool] = lambda name: True,
    progress: Progress = no_progress,
) -> Iterator[Check]:
    """Look for leaks, then play each wanted cheat. `shown` holds the demonstrations."""
    names = survey(stage, tasks)
    if names.error:
        yield Check(name="episodes start", passed=False, detail=f"setup or cheats() failed: {names.error}")
    answers = find_answers(stage, tasks, known, shown)
    prompts = {task.id: prompt_text(task) for task in known}
    yield check_leaks(answers.values, prompts, names.openings)
    cheats = [cheat for cheat in all_cheats(names, answers, shown) if wanted(f"cheat: {cheat.name}")]
    for done, cheat in enumerate(cheats):
        progress("Cheats", done, len(cheats))
        yield check_cheat(cheat, stage.play(cheat.plan, tasks), shown)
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
