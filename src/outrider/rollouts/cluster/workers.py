"""The driver's side: an episode is played on some worker, and again on another if that one is lost."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.inference.policy import ChatPolicy, Policy, TokenPolicy
from outrider.rollouts.cluster.actor import Order, PolicyKind
from outrider.rollouts.cluster.crew import Crew
from outrider.rollouts.cluster.desk import Desk
from outrider.rollouts.cluster.joining import Cluster, joined
from outrider.rollouts.cluster.link import LinkLostError
from outrider.rollouts.cluster.proxies import SharedClock
from outrider.rollouts.cluster.roster import Roster
from outrider.rollouts.cluster.shipping import Parcel
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment

logger = logging.getLogger(__name__)
ATTEMPTS = 3
_UNLIMITED = 1 << 20


class Workers:
    """Use it from the one event loop."""

    def __init__(self, desk: Desk, roster: Roster, capacity: int) -> None:
        self._desk, self._roster = desk, roster
        self.capacity = capacity
        """The episodes that all workers together have slots for."""

    @property
    def alive(self) -> int:
        return len(self._roster.members)

    async def play(
        self,
        environment: OpenEnvironment,
        task: Task,
        rollout: RolloutId,
        begin: Callable[[], Awaitable[Policy]],
        limits: Limits,
        temperature: float,
        *,
        scored: bool = True,
        clock: SharedClock | None = None,
    ) -> Episode:
        """`begin` gives each attempt its policy. Nothing of a lost attempt is ever heard of again.

        The last attempt has a worker to itself, so an episode that kills its worker fails alone.
        """
        terms = environment.name, task, rollout, limits, temperature, scored, clock is not None
        for attempt in range(1, ATTEMPTS + 1):
            policy = await begin()
            async with self._roster.slot(alone=attempt == ATTEMPTS) as worker:
                with self._desk.attending(policy, clock) as (key, format_key):
                    if clock:
                        clock.on_wait = partial(worker.link.tell, "set_waiting", key)
                    traits = _kind(policy), format_key, policy.window, policy.needs_whole_history
                    order = Order(key, *terms, *traits)
                    try:
                        episode: Episode = await worker.link.call("play", order)
                        return episode
                    except LinkLostError as error:
                        cause = f"its Ray worker was lost {ATTEMPTS} times, at last with: {error}"
        return Episode(
            task_id=task.id,
            sample=rollout.sample,
            topic=task.topic,
            cluster=task.cluster,
            stop=Stop.ENVIRONMENT_ERROR,
            error=cause,
        )


@contextmanager
def open_workers(
    cluster: Cluster | None,
    environments: Sequence[OpenEnvironment],
    limits: Limits,
    concurrency: int,
    *,
    waits_forever: bool = False,
) -> Iterator[Workers | None]:
    """Open the environments on workers, if there is a cluster. A service outwaits the loss of them all."""
    if cluster is None:
        yield None
        return
    with joined(cluster) as ray:
        count = cluster.workers or min(int(ray.cluster_resources().get("CPU", 0)), concurrency)
        if not count:
            raise OutriderError(
                f"Ray at {cluster.address} has no CPU: add a node, or give --ray-workers to wait for some"
            )
        dumps, slots = ray.cloudpickle.dumps, cluster.slots or _UNLIMITED
        desk, roster = Desk(environments, dumps), Roster(slots)
        crew = Crew(ray, [Parcel.of(each, dumps) for each in environments], desk, roster, limits.tool_timeout)
        logger.info("Starting %d Ray workers.", count)
        try:
            run_to_end(crew.start(count, waits_forever))
            yield Workers(desk, roster, count * slots)
        finally:
            run_to_end(crew.close())


def _kind(policy: Policy) -> PolicyKind:
    if isinstance(policy, TokenPolicy):
        return "logprobs" if policy.gives_logprobs else "tokens"
    return "chat" if isinstance(policy, ChatPolicy) else "demonstration"
