"""What the phases of one training share: its run, learner, sampler, state and clock."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from outrider.core.episode import Episode
from outrider.core.progress import Progress
from outrider.models.model import LanguageModel
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.sampler import Sampler
from outrider.training.state import TrainState
from outrider.training.teacher import Teacher


@dataclass
class Fitting:
    """All that SFT on chats needs."""

    run: Run
    learner: Learner
    config: TrainConfig
    state: TrainState
    progress: Progress
    update_trackers: Callable[[], None]
    _started: float = field(init=False)

    def __post_init__(self) -> None:
        self._started = time.monotonic() - self.state.seconds

    @property
    def model(self) -> LanguageModel:
        return self.learner.model

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def record(self, phase: str, step: int, episodes: Iterable[Episode], metrics: Mapping[str, Any]) -> None:
        self.run.add(phase, step, episodes, metrics)
        self.update_trackers()

    def save(self) -> None:
        self.state.seconds = self.seconds
        self.learner.save(self.run.folder, self.state)


@dataclass
class Training(Fitting):
    sampler: Sampler
    teacher: Teacher | None = None
