"""Where a training's episodes come from."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.inference.engine import Engine
from outrider.inference.policy import Policy
from outrider.inference.scripted import Demonstrator, ScriptedPolicy
from outrider.rollouts.cluster import ClusterPlayer, Workers
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Job, plan_rollouts
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.sft import Recording

NO_LOGPROBS = (
    "the back end gave no log-probabilities at this temperature: set rl.temperature = 1, "
    "or start vLLM with --logprobs-mode processed_logprobs"
)


class Sampler(ABC):
    """With `rl.max_lag`, `sample` also runs on a second thread. All else is called from the trainer's."""

    has_demonstration: bool

    def __init__(self, learner: Learner, config: TrainConfig) -> None:
        self._learner, self._model, self._config = learner, learner.model, config
        self._published: int | None = None

    def publish(self) -> None:
        """Have the model, as it is now, give every reply that starts from here on."""
        if self._published != (version := self._model.version):
            self._send(version)
            self._published = version

    @abstractmethod
    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        """Play the demonstration on training tasks, and return the episodes in their order."""

    def replay(self, tasks: Sequence[Task], recordings: Mapping[str, Recording]) -> list[Episode]:
        """Play each task with its recorded replies, and return the episodes in their order."""
        raise NotImplementedError

    @abstractmethod
    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: Callable[[Episode], object],
    ) -> None:
        """Play the published model, and hand over each episode as it ends. Only RL has a `step`."""

    @abstractmethod
    def interrupt(self) -> None:
        """Make a `sample` that is running on another thread raise."""

    def make_room(self) -> None:  # noqa: B027
        """Hear that updates come next. A sampler on the trainer's card gives up its memory until its turn."""

    def close(self) -> None:  # noqa: B027
        """Let go of the samplers."""

    @abstractmethod
    def _send(self, version: int) -> None:
        """Bring the model's weights to whatever samples."""

    def _export(self, folder: Path) -> None:
        """Write what a sampler needs. A pool takes a whole model's folder as well as an adapter's."""
        self._learner.save_weights(folder)


_DEMONSTRATIONS_AT_ONCE = 8
_Play = Callable[[Task, RolloutId], Awaitable[Episode]]


class PlayingSource(Sampler):
    """A source that has the environment itself, and plays it in this process or on Ray's workers."""

    def __init__(
        self, environment: OpenEnvironment, learner: Learner, config: TrainConfig, workers: Workers | None
    ) -> None:
        super().__init__(learner, config)
        self.has_demonstration = environment.has_demonstration
        self._environment, self._workers = environment, workers
        self._streams: list[asyncio.Task[Any]] = []

    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        demonstrator = Demonstrator(self._model.format, self._model.window)
        player = self._player(demonstrator, self._config.limits_at(None), 0.0)
        return self._play(plan_rollouts(tasks, 1, self._config.seed), player.episode, _DEMONSTRATIONS_AT_ONCE)

    def replay(self, tasks: Sequence[Task], recordings: Mapping[str, Recording]) -> list[Episode]:
        async def play(task: Task, rollout: RolloutId) -> Episode:
            script = ScriptedPolicy(recordings[task.id].replies)
            script.format, script.window = self._model.format, self._model.window
            return await self._player(script, self._config.limits_at(None), 0.0).episode(task, rollout)

        return self._play([(task, recordings[task.id].rollout) for task in tasks], play)

    def close(self) -> None:
        if judge := self._environment.judge:
            run_to_end(judge.disconnect())

    def interrupt(self) -> None:
        # Each is cancelled once, so that its episodes can clean up.
        streams, self._streams = self._streams, []
        for stream in streams:
            stream.get_loop().call_soon_threadsafe(stream.cancel)

    def _player(self, policy: Policy, limits: Limits, temperature: float) -> ClusterPlayer:
        at_once = self._config.concurrency
        return ClusterPlayer(self._environment, policy, limits, temperature, at_once, workers=self._workers)

    def _play(self, jobs: Sequence[Job], play: _Play, at_once: float = math.inf) -> list[Episode]:
        played: dict[str, Episode] = {}
        self._stream(jobs, play, lambda episode: played.update({episode.task_id: episode}), at_once)
        return [played[task.id] for task, _ in jobs]

    def _stream(
        self,
        jobs: Sequence[Job],
        play: _Play,
        on_episode: Callable[[Episode], object],
        at_once: float = math.inf,
    ) -> None:
        """Unlike a `Player`'s, this leaves the judge connected, so it may run beside another."""
        slots, judge = asyncio.Semaphore(int(min(at_once, self._config.concurrency))), self._environment.judge

        async def play_one(job: Job) -> None:
            async with slots:
                on_episode(episode := await play(*job))
                if judge and episode.error:
                    judge.check_usable()

        async def play_all() -> None:
            if stream := asyncio.current_task():
                self._streams = [*(each for each in self._streams if not each.done()), stream]
            try:
                async with asyncio.TaskGroup() as group:
                    for job in jobs:
                        group.create_task(play_one(job))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

        run_to_end(play_all(), self._config.limits.tool_timeout)


class LocalSource(PlayingSource):
    """Samples from the trainer's own weights, so it can't run beside an update."""

    def __init__(
        self, environment: OpenEnvironment, learner: Learner, config: TrainConfig, workers: Workers | None
    ) -> None:
        super().__init__(environment, learner, config, workers)
        self._engine = Engine(learner.model, max_batch=config.concurrency)

    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: Callable[[Episode], object],
    ) -> None:
        player = self._player(self._engine, self._config.limits_at(step), temperature)
        player.stream(plan_rollouts(tasks, samples, self._config.seed, step), on_episode)

    def _send(self, version: int) -> None:
        """The engine has them already."""
