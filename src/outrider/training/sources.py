"""Where a training's episodes come from: this process, or a rollout service."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.policies.engine import Engine
from outrider.policies.model import LanguageModel
from outrider.policies.scripted import Demonstrator
from outrider.rollouts.batch import Player, plan_jobs
from outrider.rollouts.loading import OpenEnvironment
from outrider.training.config import TrainConfig


class EpisodeSource(ABC):
    has_demonstration: bool

    @abstractmethod
    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        """Play the demonstration on training tasks, and return the episodes in their order."""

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
        """Play the model as it is now, and hand over each episode as it ends."""


class LocalSource(EpisodeSource):
    def __init__(self, environment: OpenEnvironment, model: LanguageModel, config: TrainConfig) -> None:
        self.has_demonstration = environment.has_demonstration
        self._environment, self._model, self._config = environment, model, config
        self._engine = Engine(model, max_batch=config.concurrency)

    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        demonstrator = Demonstrator(self._model.format, self._model.window)
        player = Player(self._environment, demonstrator, self._config.limits, concurrency=8)
        return player.play(plan_jobs(tasks, 1, self._config.seed))

    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: Callable[[Episode], object],
    ) -> None:
        config = self._config
        player = Player(self._environment, self._engine, config.limits, temperature, config.concurrency)
        player.stream(plan_jobs(tasks, samples, config.seed, step), on_episode)
