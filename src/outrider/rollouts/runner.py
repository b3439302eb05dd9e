"""The one way to play many episodes: here, or on Ray's workers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from outrider.core.digest import derive_seed
from outrider.core.environment import RolloutId
from outrider.core.episode import Episode, Stop
from outrider.core.task import Task
from outrider.inference.policy import Policy, PolicySource
from outrider.rollouts.event_loop import run_to_end, side_by_side
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import require_logprobs, require_oracle, run_episode
from outrider.rollouts.tracing import trace

if TYPE_CHECKING:
    from outrider.rollouts.clock import ServiceClock
    from outrider.rollouts.cluster import Workers

Item = TypeVar("Item")
OnEpisode = Callable[[Episode], object]


class Rollout(NamedTuple):
    """One attempt at a task, yet to be played. Its record is an `Episode`."""

    task: Task
    id: RolloutId


def plan_rollouts(tasks: Iterable[Task], samples: int, seed: int, step: int | None = None) -> list[Rollout]:
    """Plan a group of rollouts for each task. Seeds depend on no order or timing."""
    return [
        Rollout(task, RolloutId(sample, group_seed, step))
        for task in tasks
        for group_seed in [derive_seed(seed, step, task.id)]
        for sample in range(samples)
    ]


@dataclass(frozen=True)
class Runner:
    """An environment and a policy, with the terms on which they meet."""

    environment: OpenEnvironment
    policy: PolicySource
    limits: Limits
    temperature: float = 0.0
    concurrency: int = 32
    scored: bool = True
    workers: "Workers | None" = None

    def __post_init__(self) -> None:
        require_oracle(self.environment.cls, self.limits)
        # This runs off the event loop, where a pool that is in use must not be touched.
        if self.scored and self.environment.prototype.needs_logprobs:
            with self.policy.lease() as policy:
                require_logprobs(self.environment.prototype, policy)

    def play(
        self, rollouts: Sequence[Rollout], play: Callable[[Rollout], Awaitable[Episode]] | None = None
    ) -> list[Episode]:
        """Return the rollouts' episodes, in the rollouts' order. `play` takes the place of `episode`."""
        finished: list[Episode] = []
        run_to_end(self.play_each(rollouts, play or self.episode, finished.append), self.limits.tool_timeout)
        by_place = {(episode.task_id, episode.sample): episode for episode in finished}
        return [by_place[task.id, id.sample] for task, id in rollouts]

    def stream(self, rollouts: Iterable[Rollout], on_episode: OnEpisode) -> None:
        """Hand over each episode as it ends. If `on_episode` raises, the others are cancelled."""
        run_to_end(self.play_each(rollouts, self.episode, on_episode), self.limits.tool_timeout)

    async def episode(self, rollout: Rollout) -> Episode:
        with self.policy.lease() as policy:

            async def begin() -> Policy:
                return policy

            terms = self.limits, self.temperature, self.workers
            return await play_rollout(self.environment, rollout, begin, *terms, scored=self.scored)

    async def play_each(
        self, items: Iterable[Item], play: Callable[[Item], Awaitable[Episode]], on_episode: OnEpisode
    ) -> None:
        """Keep `concurrency` episodes in flight. Items are taken only as places come free."""
        # The engine waits for every episode that has a place, so there are no more places than can be played.
        most = min(self.concurrency, self.workers.capacity) if self.workers else self.concurrency
        first = list(islice(later := iter(items), most))
        waiting, judge = chain(first, later), self.environment.judge

        async def take_turns() -> None:
            for item in waiting:
                episode = await play(item)
                if episode.stop is Stop.POLICY_ERROR:
                    await self.policy.check_usable(episode.error or "")
                on_episode(episode)
                if judge and episode.error:
                    judge.check_usable()
                # An episode may never have waited, and Ctrl-C is only seen at a wait.
                await asyncio.sleep(0)

        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.policy.disconnect)
            if judge:
                await stack.enter_async_context(judge.connected())
            group = await stack.enter_async_context(side_by_side())
            for _ in first:
                self.policy.reserve(1)
                group.create_task(take_turns()).add_done_callback(lambda _: self.policy.reserve(-1))


async def play_rollout(
    environment: OpenEnvironment,
    rollout: Rollout,
    begin: Callable[[], Awaitable[Policy]],
    limits: Limits,
    temperature: float,
    workers: "Workers | None",
    *,
    scored: bool = True,
    clock: "ServiceClock | None" = None,
) -> Episode:
    """Play one episode, here or on a worker. `begin` gives the policy, and again if the worker is lost."""
    terms, policies = (limits, temperature), []

    async def begin_noted() -> Policy:
        policies.append(await begin())
        return policies[-1]

    if workers:
        episode = await workers.play(environment, *rollout, begin_noted, *terms, scored=scored, clock=clock)
    else:
        instance = environment.instance(*rollout)
        episode = await run_episode(instance, await begin_noted(), *terms, scored=scored, clock=clock)
    trace(episode, environment.name, policies[-1], rollout.id.step)
    return episode
