"""A sampler plays a training's rollouts with the latest weights."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from outrider.core.episode import Episode
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.evaluation.evaluate import EvalSettings, evaluate_into
from outrider.inference.endpoint import Endpoint
from outrider.inference.engine import Engine
from outrider.inference.policy import PolicySource
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.cluster import Workers
from outrider.rollouts.loading import Hint, OpenEnvironment
from outrider.rollouts.replay import StoredReplies
from outrider.rollouts.runner import OnEpisode, Rollout, Runner, plan_rollouts
from outrider.training.backtracking import Backtracker, untried_routes
from outrider.training.config import TrainConfig
from outrider.training.learner import Learner
from outrider.training.mixture import MixedRunner, Mixture
from outrider.training.task_samplers import environment_of

_DEMONSTRATIONS_AT_ONCE = 8
NO_LOGPROBS = (
    "the back end gave no log-probabilities at this temperature: set rl.temperature = 1, "
    "or start vLLM with --logprobs-mode processed_logprobs"
)


class Sampler(ABC):
    """With `rl.max_lag`, `sample` also runs on a second thread. All else is called from the trainer's."""

    has_demonstration: bool
    can_backtrack = False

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

    def replay(self, stored: Mapping[str, Episode], rollouts: Sequence[Rollout]) -> list[Episode]:
        """Play each rollout with the replies that are stored for its task, which gives them our tokens."""
        raise NotImplementedError

    def backtrack(
        self, tasks: Sequence[Task], groups: Mapping[str, Sequence[Episode]], count: int, step: int
    ) -> list[Episode]:
        """Play up to `count` further rollouts for each task, on routes that its group has not tried."""
        raise NotImplementedError

    def with_demonstration(self, tasks: Sequence[Task]) -> Sequence[Task]:
        """Leave out the tasks of a mixture's environments that have no demonstration."""
        return tasks

    def hint(self, task: Task, method: str) -> Hint | None:
        """Ask the environment what a turn reward needs to know of a task."""
        raise NotImplementedError

    def ask_teacher(self, teacher: Endpoint, tasks: Sequence[Task], out: Path, progress: Progress) -> None:
        """Have a teacher play training tasks, as an evaluation that can resume."""
        raise NotImplementedError

    @abstractmethod
    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: OnEpisode,
    ) -> None:
        """Play the published model, and hand over each episode as it ends. Only RL has a `step`."""

    def interrupt(self) -> None:  # noqa: B027
        """Make a `sample` that is running on another thread raise."""

    def make_room(self) -> None:  # noqa: B027
        """Hear that updates come next. A sampler on the trainer's card gives up its memory until its turn."""

    def close(self) -> None:  # noqa: B027
        """Let go of the samplers."""

    @abstractmethod
    def _send(self, version: int) -> None:
        """Bring the model's weights to whatever samples."""


class LocalSampler(Sampler):
    """It has the environment itself, and plays it in this process or on Ray's workers.

    By default it samples from the trainer's own weights, and so can't run beside an update.
    """

    def __init__(
        self,
        environment: OpenEnvironment,
        learner: Learner,
        config: TrainConfig,
        workers: Workers | None,
        policy: PolicySource | None = None,
    ) -> None:
        super().__init__(learner, config)
        self.has_demonstration = environment.has_demonstration
        self._policy = policy or Engine(learner.model, max_batch=config.concurrency)
        self.can_backtrack = policy is None
        demonstrator = Demonstrator(self._model.format, self._model.window)
        limits, at_once = config.limits_at(None), min(_DEMONSTRATIONS_AT_ONCE, config.concurrency)
        self._scripts = MixedRunner(environment, demonstrator, limits, concurrency=at_once, workers=workers)

    def demonstrate(self, tasks: Sequence[Task]) -> list[Episode]:
        return self._scripts.play(plan_rollouts(tasks, 1, self._config.seed))

    def replay(self, stored: Mapping[str, Episode], rollouts: Sequence[Rollout]) -> list[Episode]:
        async def play(rollout: Rollout) -> Episode:
            replies = StoredReplies(stored[rollout.task.id], self._model.format, self._model.window)
            return await replace(self._scripts, policy=replies).episode(rollout)

        return replace(self._scripts, concurrency=self._config.concurrency).play(rollouts, play)

    def backtrack(
        self, tasks: Sequence[Task], groups: Mapping[str, Sequence[Episode]], count: int, step: int
    ) -> list[Episode]:
        rl, engine = self._config.rl, self._policy
        assert isinstance(engine, Engine)
        routes = {
            (task.id, sample): route
            for task in tasks
            for sample, route in enumerate(untried_routes(groups[task.id], count), rl.group_size)
        }
        runner = self._runner(rl.temperature, step)

        async def play(rollout: Rollout) -> Episode:
            policy = Backtracker(engine, routes[rollout.task.id, rollout.id.sample])
            return await replace(runner, policy=policy).episode(rollout)

        planned = plan_rollouts(tasks, rl.group_size + count, self._config.seed, step)
        return runner.play([each for each in planned if (each.task.id, each.id.sample) in routes], play)

    def with_demonstration(self, tasks: Sequence[Task]) -> Sequence[Task]:
        if not isinstance(mixture := self._scripts.environment, Mixture):
            return tasks
        return [task for task in tasks if mixture.members[environment_of(task.id)].has_demonstration]

    def hint(self, task: Task, method: str) -> Hint | None:
        return self._scripts.environment.hint(task, method)

    def ask_teacher(self, teacher: Endpoint, tasks: Sequence[Task], out: Path, progress: Progress) -> None:
        # Lengths in the student's tokens are checked when the replies are played again.
        limits = self._config.limits.model_copy(update={"max_reply_tokens": None, "stop": ()})
        settings = EvalSettings(split="train", seed=self._config.seed, limits=limits).sized_for(teacher)
        environment, workers = self._scripts.environment, self._scripts.workers
        evaluate_into(out, environment, teacher, teacher.name, tasks, settings, progress, workers)

    def sample(
        self,
        split: str,
        tasks: Sequence[Task],
        samples: int,
        temperature: float,
        step: int | None,
        on_episode: OnEpisode,
    ) -> None:
        rollouts = plan_rollouts(tasks, samples, self._config.seed, step)
        self._stream(self._runner(temperature, step), rollouts, on_episode)

    def _runner(self, temperature: float, step: int | None) -> Runner:
        config, environment, workers = self._config, self._scripts.environment, self._scripts.workers
        limits = config.limits_at(step)
        return MixedRunner(
            environment, self._policy, limits, temperature, config.concurrency, workers=workers
        )

    def _stream(self, runner: Runner, rollouts: Sequence[Rollout], on_episode: OnEpisode) -> None:
        runner.stream(rollouts, on_episode)

    def _send(self, version: int) -> None:
        """The engine has them already."""
