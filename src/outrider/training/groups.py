"""Gathering one step's groups: draw tasks, play them, and refill while too few have signal."""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from statistics import fmean

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.training.advantages import has_signal
from outrider.training.config import TrainConfig
from outrider.training.context import Training
from outrider.training.sampler import Sampler
from outrider.training.state import TaskMemory, Visit
from outrider.training.task_samplers import SAMPLERS, MixedSampler


@dataclass(frozen=True)
class StepGroups:
    """A group for each task, and the task sampler's memory after them, which counts once they are trained."""

    tasks: list[Task]
    groups: list[list[Episode]]
    memory: TaskMemory
    metrics: dict[str, float]

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group]


class GroupCollector:
    def __init__(self, sampler: Sampler, tasks: Sequence[Task], config: TrainConfig) -> None:
        self._sampler, self._rl = sampler, config.rl
        self._tasks = (MixedSampler if config.mixture else SAMPLERS[config.rl.task_sampler])(tasks, config)

    def collect(self, step: int, memory: TaskMemory) -> StepGroups:
        rl, memory = self._rl, memory.fork()
        groups: dict[str, list[Episode]] = {}
        drawn: list[Task] = []
        useful = rounds = 0
        while rounds <= rl.refill and useful < rl.tasks_per_step:
            # As many as should fill the gap at this step's rate so far, and never more than at first.
            needed = math.ceil((rl.tasks_per_step - useful) * (len(groups) + 1) / (useful + 1))
            if not (tasks := self._tasks.draw(memory, min(needed, rl.tasks_per_step), step, groups.keys())):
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
                    self._tasks.observe(memory, task_id, visit)
                    useful += visit.signal
        metrics = {"groups": len(groups), "rounds": rounds, **self._tasks.describe(memory)}
        return StepGroups(drawn, list(groups.values()), memory, metrics)

    def _play(self, tasks: Sequence[Task], step: int) -> dict[str, list[Episode]]:
        episodes: list[Episode] = []
        self._sampler.sample("train", tasks, self._rl.group_size, self._rl.temperature, step, episodes.append)
        groups: dict[str, list[Episode]] = {task.id: [] for task in tasks}
        for episode in sorted(episodes, key=lambda episode: episode.sample):
            groups[episode.task_id].append(episode)
        return groups


_SECONDS_BETWEEN_INTERRUPTS = 0.2


class Prefetcher:
    """Asynchronous training: while one step is trained, the next `rl.max_lag` are sampled.

    A task counts as played only when its step's memory reaches the checkpoint. Steps that were sampled ahead
    and never trained leave no mark, so a resumed run draws their tasks again.
    """

    def __init__(self, training: Training, collector: GroupCollector) -> None:
        self._sampler, self._state, self._collector = training.sampler, training.state, collector
        self._max_lag = training.config.rl.max_lag
        self._last_step = training.config.budget.step_limit or math.inf
        self._memory = self._state.task_memory
        self._ahead: deque[Future[StepGroups]] = deque()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outrider-sampling")

    def next_step(self) -> StepGroups:
        """Publish the model, and return the groups for the step that follows the state."""
        step = self._state.steps + 1
        self._sampler.publish()
        if not self._max_lag:
            groups = self._collect(step)
            self._sampler.make_room()
            return groups
        # A step is ordered only once the weights are new enough for it, so none is ever too stale to use.
        while (later := step + len(self._ahead)) <= min(step + self._max_lag, self._last_step):
            self._ahead.append(self._thread.submit(self._collect, later))
        groups = self._ahead[0].result()
        self._ahead.popleft()
        return groups

    def close(self) -> None:
        """End the sampling that will not be trained on."""
        self._thread.shutdown(wait=False, cancel_futures=True)
        while running := [future for future in self._ahead if not future.done()]:
            # Again and again, since it may be between two rounds.
            self._sampler.interrupt()
            wait(running, _SECONDS_BETWEEN_INTERRUPTS)

    def _collect(self, step: int) -> StepGroups:
        groups = self._collector.collect(step, self._memory)
        self._memory = groups.memory
        return groups
