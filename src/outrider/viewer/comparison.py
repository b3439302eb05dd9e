"""Two runs on the same tasks: the paired difference, and the tasks on which they part."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean

from outrider.core.episode import Episode, Reward
from outrider.evaluation.compare import Comparison, check_same_tasks, other_differences, pair
from outrider.viewer.background import Background
from outrider.viewer.episode_index import Filter, IndexEntry
from outrider.viewer.runs import HeldOut

_AT_ONCE = 500
_REWARDS = {"success": Reward(value=1, success=True), "failure": Reward(value=0), "error": None}


@dataclass(frozen=True)
class Pairing:
    """`ahead` lists, for the first run and then the second, the tasks that it solves more often."""

    comparison: Comparison
    ahead: tuple[list[str], list[str]]


def pairing(first: HeldOut, second: HeldOut, background: Background) -> Pairing:
    check_same_tasks(tasks := _tasks(first), _tasks(second))
    before: dict[str, float] = {}
    after: dict[str, float] = {}
    comparison = pair(_outcomes(first, before, background), _outcomes(second, after, background))
    leads = {task: after[task] - rate for task, rate in before.items() if after.get(task, rate) != rate}
    old, new = (side.run.manifest.model_dump() for side in (first, second))
    rest = {
        "other_differences": other_differences(old, new),
        "unpaired": max(0, len(tasks) - comparison.tasks),
    }
    return Pairing(
        comparison.model_copy(update=rest),
        (
            [task for task, lead in leads.items() if lead < 0],
            [task for task, lead in leads.items() if lead > 0],
        ),
    )


def _tasks(side: HeldOut) -> dict[str, str]:
    return dict(side.run.database.select("SELECT id, digest FROM tasks WHERE split = ?", side.split).rows)


def _outcomes(side: HeldOut, rates: dict[str, float], background: Background) -> Iterator[Episode]:
    """Yield episodes with only what pairing reads, and note each task's success rate on the way."""
    for task, entries in groupby(_entries(side, background), key=lambda entry: entry.task_id):
        episodes = [
            Episode(task_id=task, cluster=each.cluster, reward=_REWARDS[each.outcome]) for each in entries
        ]
        if successes := [episode.reward.success for episode in episodes if episode.reward]:
            rates[task] = fmean(successes)
        yield from episodes


def _entries(side: HeldOut, background: Background) -> Iterator[IndexEntry]:
    index = side.run.episodes
    ids = index.find(Filter(phase=side.phase, step=side.step))
    for start in range(0, len(ids), _AT_ONCE):
        if start:
            background.give_way()
        yield from index.entries(ids[start : start + _AT_ONCE])
