"""Playing many episodes at once."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from outrider.core.digest import derive_seed
from outrider.core.environment import RolloutId
from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.inference.policy import Policy
from outrider.rollouts.cluster.workers import Workers
from outrider.rollouts.event_loop import play_in_lanes, run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import require_logprobs, require_oracle, run_episode

Job = tuple[Task, RolloutId]


def plan_rollouts(tasks: Iterable[Task], samples: int, seed: int, step: int | None = None) -> list[Job]:
    """Plan a group of rollouts for each task. Seeds depend on no order or timing."""
    return [
        (task, RolloutId(sample, group_seed, step))
        for task in tasks
        for group_seed in [derive_seed(seed, step, task.id)]
        for sample in range(samples)
    ]


@dataclass(frozen=True)
class Runner:
    """An environment and a policy, with the terms on which they meet."""

    environment: OpenEnvironment
    policy: Policy
    limits: Limits
    temperature: float = 0.0
    concurrency: int = 32
    scored: bool = True

    def __post_init__(self) -> None:
        require_oracle(self.environment.cls, self.limits)
        if self.scored:
            require_logprobs(self.environment.prototype, self.policy)

    def play(self, jobs: Sequence[Job]) -> list[Episode]:
        """Return the jobs' episodes, in the jobs' order."""
        finished: dict[tuple[str, int], Episode] = {}
        self.stream(jobs, lambda episode: finished.update({(episode.task_id, episode.sample): episode}))
        return [finished[task.id, rollout.sample] for task, rollout in jobs]

    def stream(self, jobs: Sequence[Job], on_episode: Callable[[Episode], object]) -> None:
        """Hand over each episode as it ends. If `on_episode` raises, the others are cancelled."""
        run_to_end(self._stream(jobs, on_episode), self.limits.tool_timeout)

    async def episode(self, task: Task, rollout: RolloutId) -> Episode:
        environment = self.environment.instance(task, rollout)
        return await run_episode(environment, self.policy, self.limits, self.temperature, scored=self.scored)

    async def _stream(self, jobs: Sequence[Job], on_episode: Callable[[Episode], object]) -> None:
        plays, lanes = (self.episode(*job) for job in jobs), min(self.concurrency, len(jobs))
        try:
            await play_in_lanes(plays, on_episode, lanes, self.environment.judge, self.policy.reserve)
        finally:
            await self.policy.disconnect()


@dataclass(frozen=True)
class ClusterPlayer(Runner):
    """With no `workers` it plays in this process."""

    workers: Workers | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.workers:
            # The engine would wait for episodes that have no slot to play in.
            object.__setattr__(self, "concurrency", min(self.concurrency, self.workers.capacity))

    async def episode(self, task: Task, rollout: RolloutId) -> Episode:
        if self.workers is None:
            return await super().episode(task, rollout)

        async def begin() -> Policy:
            return self.policy

        return await self.workers.play(
            self.environment, task, rollout, begin, self.limits, self.temperature, scored=self.scored
        )
