"""Where a training's episodes come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.replay import Recording

NO_LOGPROBS = (
    "the back end gave no log-probabilities at this temperature: set rl.temperature = 1, "
    "or start vLLM with --logprobs-mode processed_logprobs"
)


class EpisodeSource(ABC):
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
