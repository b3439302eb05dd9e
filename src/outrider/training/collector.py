"""Gathering one step's groups: draw tasks, play them, and refill while too few have signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.training.advantages import has_signal
from outrider.training.config import TrainConfig
from outrider.training.sources import EpisodeSource
from outrider.training.state import TaskMemory, Visit
from outrider.training.task_samplers import SAMPLERS


@dataclass(frozen=True)
class Harvest:
    """A group for each task, and the task sampler's memory after them, which counts once they are trained."""

    tasks: list[Task]
    groups: list[list[Episode]]
    memory: TaskMemory
    metrics: dict[str, float]

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]


class Collector:
    def __init__(self, source: EpisodeSource, tasks: Sequence[Task], config: TrainConfig) -> None:
        self._source, self._rl = source, config.rl
        self._sampler = SAMPLERS[config.rl.task_sampler](tasks, config)

    def collect(self, step: int, memory: TaskMemory) -> Harvest:
        rl, memory = self._rl, memory.model_copy(update={"visits": dict(memory.visits)})
        groups: dict[str, list[Episode]] = {}
        drawn: list[Task] = []
        useful = rounds = 0
        while rounds <= rl.refill and useful < rl.tasks_per_step:
            # As many as should fill the gap at this step's rate so far, and never more than at first.
            needed = math.ceil((rl.tasks_per_step - useful) * (len(groups) + 1) / (useful + 1))
            if not (tasks := self._sampler.draw(memory, min(needed, rl.tasks_per_step), step, groups.keys())):
                break
            played = self._play(tasks, step)
            drawn += tasks
            groups |= played
            rounds += 1
            if all(episode.error for group in played.values() for episode in group):
                break
            for task_id, group in played.items():
                if successes := [episode.reward.success for episode in group if episode.reward]:
                    visit = Visit(step=step, success=fmean(successes), signal=has_signal(group, rl))
                    self._sampler.observe(memory, task_id, visit)
                    useful += visit.signal
        metrics = {"groups": len(groups), "rounds": rounds, **self._sampler.describe(memory)}
        return Harvest(drawn, list(groups.values()), memory, metrics)

    def _play(self, tasks: Sequence[Task], step: int) -> dict[str, list[Episode]]:
        episodes: list[Episode] = []
        self._source.sample("train", tasks, self._rl.group_size, self._rl.temperature, step, episodes.append)
        groups: dict[str, list[Episode]] = {task.id: [] for task in tasks}
        for episode in sorted(episodes, key=lambda episode: episode.sample):
            groups[episode.task_id].append(episode)
        return groups
