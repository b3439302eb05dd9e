"""The driver's side: it keeps the workers alive, gives them episodes, and answers their calls."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import count
from typing import Any

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode, Stop
from outrider.core.errors import OutriderError, explain
from outrider.core.task import Task
from outrider.inference.policy import Policy
from outrider.rollouts.clock import EpisodeClock, ServiceClock, Stage
from outrider.rollouts.cluster.channel import Channel, ChannelLostError
from outrider.rollouts.cluster.startup import Cluster, connect_to_ray
from outrider.rollouts.cluster.worker import EpisodeRequest, PackedEnvironment, WorkerActor
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment

logger = logging.getLogger(__name__)
ATTEMPTS = 3
PATIENCE_SECONDS = 300.0
_MAX_FAILED_STARTS = 3
_CLOSING_SECONDS = 30.0
_UNLIMITED = 1 << 20


@contextmanager
def open_workers(
    cluster: Cluster | None,
    environments: Sequence[OpenEnvironment],
    limits: Limits,
    concurrency: int,
    *,
    waits_forever: bool = False,
) -> Iterator["Workers | None"]:
    """Open the environments on workers, if there is a cluster. A service outwaits the loss of them all."""
    if cluster is None:
        yield None
        return
    with connect_to_ray(cluster) as ray:
        size = cluster.workers or min(int(ray.cluster_resources().get("CPU", 0)), concurrency)
        if not size:
            raise OutriderError(
                f"Ray at {cluster.address} has no CPU: add a node, or give --ray-workers to wait for some"
            )
        workers = Workers(ray, environments, size, cluster.slots or _UNLIMITED, limits.tool_timeout)
        logger.info("Starting %d Ray workers.", size)
        try:
            run_to_end(workers.start(waits_forever))
            yield workers
        finally:
            run_to_end(workers.close())


@dataclass(eq=False)
class _ReadyWorker:
    channel: Channel
    slots_taken: int = 0


class Workers:
    """Ray actors that play episodes. Each that is lost is asked for again. Use it from the one event loop."""

    def __init__(
        self, ray: Any, environments: Sequence[OpenEnvironment], size: int, slots: int, tool_timeout: float
    ) -> None:
        self.capacity = size * slots
        """The episodes that all workers together have slots for."""
        self._ray, self._slots, self._tool_timeout = ray, slots, tool_timeout
        self._requests = _WorkerRequests(environments, ray.cloudpickle.dumps)
        self._environments = [PackedEnvironment.of(each, ray.cloudpickle.dumps) for each in environments]
        self._folder = os.getcwd()  # noqa: PTH109
        options = {"num_cpus": 1, "max_concurrency": 4, "scheduling_strategy": "SPREAD"}
        self._actors = ray.remote(enable_task_events=False, **options)(WorkerActor)
        self._tasks: list[asyncio.Task[None]] = []
        self._wanted, self._placed = size, 0
        """The workers that have not been given up on, and those of them that Ray has found a CPU for."""
        self._ready: list[_ReadyWorker] = []
        self._problem: str | None = None
        """Why the latest worker was given up on."""
        self._all_lost: OutriderError | None = None
        self._queue, self._changed, self._has_started = asyncio.Lock(), asyncio.Event(), asyncio.Event()

    @property
    def alive(self) -> int:
        return len(self._ready)

    async def start(self, waits_forever: bool) -> None:
        """Return when one worker is ready. The others join as they come."""
        self._tasks = [asyncio.create_task(self._keep_one_alive()) for _ in range(self._wanted)]
        while not self._has_started.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_started.wait(), PATIENCE_SECONDS)
            if not self._placed:
                self._problem = self._problem or (
                    f"Ray found no free CPU for a worker in {PATIENCE_SECONDS:g} s: see `ray status`"
                )
                break
        if self._problem:
            raise OutriderError(self._problem)
        if not waits_forever:
            self._tasks.append(asyncio.create_task(self._give_up_when_alone()))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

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
        clock: ServiceClock | None = None,
    ) -> Episode:
        """`begin` gives each attempt its policy. Nothing of a lost attempt is ever heard of again.

        The last attempt has a worker to itself, so an episode that kills its worker fails alone.
        """
        terms = environment.name, task, rollout, limits, temperature, scored, clock is not None
        for attempt in range(1, ATTEMPTS + 1):
            policy = await begin()
            async with self._slot(alone=attempt == ATTEMPTS) as channel:
                with self._requests.open(policy, clock) as (key, format_key):
                    if clock:
                        clock.on_wait = partial(channel.tell, "set_waiting", key)
                    traits = policy.window, policy.needs_whole_history, policy.gives_logprobs
                    request = EpisodeRequest(key, *terms, _demonstrator(policy), format_key, *traits)
                    try:
                        episode: Episode = await channel.call("play", request)
                        return episode
                    except ChannelLostError as error:
                        cause = f"its Ray worker was lost {ATTEMPTS} times, at last with: {error}"
        return Episode(
            task_id=task.id,
            sample=rollout.sample,
            topic=task.topic,
            cluster=task.cluster,
            stop=Stop.ENVIRONMENT_ERROR,
            error=cause,
        )

    @asynccontextmanager
    async def _slot(self, alone: bool) -> AsyncIterator[Channel]:
        """First come, first served, each on the worker that has the fewest episodes."""
        needed = self._slots if alone else 1
        async with self._queue:
            while True:
                if self._all_lost:
                    raise self._all_lost
                worker = min(self._ready, key=lambda each: each.slots_taken, default=None)
                if worker and worker.slots_taken + needed <= self._slots:
                    break
                self._changed.clear()
                await self._changed.wait()
        worker.slots_taken += needed
        try:
            yield worker.channel
        finally:
            worker.slots_taken -= needed
            self._changed.set()

    async def _give_up_when_alone(self) -> None:
        alone = 0.0
        while True:
            await asyncio.sleep(step := PATIENCE_SECONDS / 300)
            alone = 0.0 if self._placed else alone + step
            if alone >= PATIENCE_SECONDS or not self._wanted:
                cause = f"none came in {PATIENCE_SECONDS:g} s" if self._wanted else self._problem
                message = f"every Ray worker is lost, so the run has stopped and can resume: {cause}"
                self._all_lost = OutriderError(message)
                self._changed.set()

    async def _keep_one_alive(self) -> None:
        failures = 0
        while failures < _MAX_FAILED_STARTS:
            actor = self._actors.remote()
            try:
                await self._use_until_lost(actor)
                failures = 0
            except OutriderError as error:
                failures, problem = _MAX_FAILED_STARTS, str(error)
            except Exception as error:
                failures, problem = failures + 1, f"a Ray worker failed to start: {_cause(error)}"
            finally:
                with suppress(Exception):
                    await asyncio.to_thread(self._ray.kill, actor)
        if self._has_started.is_set():
            logger.warning("%s. The other workers go on without it.", problem)
        self._problem, self._wanted = problem, self._wanted - 1
        self._has_started.set()

    async def _use_until_lost(self, actor: Any) -> None:
        host = await actor.host.remote()
        self._placed += 1
        try:
            if problem := await actor.open.remote(self._environments, self._folder, version("outrider")):
                raise OutriderError(f"the Ray worker on {host} can't play: {problem}")
            await self._carry_packets(actor, host)
        finally:
            self._placed -= 1

    async def _carry_packets(self, actor: Any, host: str) -> None:
        async def send() -> None:
            while True:
                await actor.deliver.remote(await channel.outgoing())

        async def fetch() -> None:
            while not isinstance(packets := await actor.collect.remote(self._tool_timeout), str):
                channel.receive(packets)
            raise OutriderError(packets)

        channel = Channel(self._requests, self._ray.cloudpickle.dumps)
        self._ready.append(worker := _ReadyWorker(channel))
        self._all_lost = None
        self._changed.set()
        self._has_started.set()
        cause = None
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(send())
                group.create_task(fetch())
        except ExceptionGroup as errors:
            cause = _cause(errors.exceptions[0])
            logger.warning("A Ray worker on %s is lost, and its episodes run again: %s", host, cause)
        finally:
            self._ready.remove(worker)
            await channel.close(cause or "the workers were closed")
            if cause is None:
                with suppress(Exception):
                    await asyncio.wait_for(actor.close.remote(), _CLOSING_SECONDS)


class _WorkerRequests:
    """Its coroutines are what workers may ask for: the policy, the judge, and a place in a queue."""

    def __init__(self, environments: Sequence[OpenEnvironment], dumps: Callable[[Any], bytes]) -> None:
        self._judges = {environment.name: environment.judge for environment in environments}
        self._dumps, self._keys = dumps, count()
        self._attempts: dict[int, tuple[Policy, EpisodeClock | None]] = {}
        self._reserved: Counter[int] = Counter()
        self._formats: dict[int, object] = {}
        self._packed: dict[int, bytes] = {}

    @contextmanager
    def open(self, policy: Policy, clock: EpisodeClock | None) -> Iterator[tuple[int, int | None]]:
        """Answer for one attempt at an episode. Yield its key, and that of its chat format."""
        key, format_key = next(self._keys), None
        if policy.format is not None:
            self._formats[format_key := id(policy.format)] = policy.format
        self._attempts[key] = policy, clock
        try:
            yield key, format_key
        finally:
            del self._attempts[key]
            # A lost worker gives nothing back.
            if reserved := self._reserved.pop(key, 0):
                policy.reserve(-reserved)

    async def format(self, key: int) -> bytes:
        if key not in self._packed:
            self._packed[key] = await asyncio.to_thread(self._dumps, self._formats[key])
        return self._packed[key]

    async def ask_policy(self, key: int, method: str, *arguments: Any) -> Any:
        return await getattr(self._attempts[key][0], method)(*arguments)

    async def reserve(self, key: int, episodes: int) -> None:
        self._attempts[key][0].reserve(episodes)
        self._reserved[key] += episodes

    async def enter(self, key: int, stage: Stage) -> None:
        if clock := self._attempts[key][1]:
            await clock.enter(stage)

    async def ask_judge(self, environment: str, method: str, question: Any, named: Mapping[str, Any]) -> Any:
        return await getattr(self._judges[environment], method)(question, **named)


def _demonstrator(policy: Policy) -> Policy | None:
    if not policy.is_demonstration:
        return None
    bare = copy(policy)
    bare.format = None
    return bare


def _cause(error: Exception) -> str:
    """Ray's messages run to many lines. The last says the most."""
    if isinstance(error, OutriderError):
        return explain(error)
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line[:300]}"
