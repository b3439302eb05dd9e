"""Which back end each episode's calls go to, when they may start, and which back ends are alive."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import count

from outrider.core.errors import OutriderError, PolicyError, explain
from outrider.inference.backend import Backend, TokenBackend, Weights
from outrider.inference.connection import PROBE_TIMEOUT, TransientError
from outrider.inference.kinds import BackendKind
from outrider.inference.pool.witness import TOLERANCE, Witness, distance, take_witness

logger = logging.getLogger(__name__)
TICK = 1.0
QUIET_SECONDS = 5.0
OUTAGE_SECONDS = 120.0


@dataclass(eq=False)
class PooledBackend:
    """A back end in a pool. It takes calls only while `serving` is the pool's present weights."""

    id: str
    kind: BackendKind
    backend: Backend
    capacity: int
    serving: Weights | None = None
    problem: str = ""
    is_doubted: bool = False
    """Whether it has been lost since anyone vouched for its base weights."""
    witness: Witness | None = None
    """What it replied once its base weights had been replaced."""
    is_confirmed: bool = False
    """Whether it has replied the same since it was last idle, or last dropped a call."""
    confirming: asyncio.Lock = field(default_factory=asyncio.Lock)
    was_down_in_a_pause: bool = False
    probe: asyncio.Task[None] | None = None
    quiet_since: float = 0.0
    last_placed: int = 0
    running: int = 0
    episodes: int = 0
    requests: int = 0
    failures: int = 0
    seconds: float = 0.0
    tokens: int = 0

    def vouch_for_weights(self) -> None:
        self.witness = None
        self.is_doubted = self.is_confirmed = self.was_down_in_a_pause = False


@dataclass(eq=False, slots=True)
class Placement:
    """One episode's place. `shunned` are the back ends that have failed its present call."""

    waiting: Callable[[], AbstractContextManager[object]]
    member: PooledBackend | None = None
    preferred: PooledBackend | None = None
    shunned: tuple[PooledBackend, ...] = ()
    has_started: bool = False
    has_ended: bool = False
    queueing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Router:
    """An episode stays on one back end, for its cache, and waits in turn when none has room."""

    def __init__(self, balance: bool) -> None:
        self.members: dict[str, PooledBackend] = {}
        self.weights = Weights()
        self.holds: set[str] = set()
        """The reasons why no call may start."""
        self.is_closed = False
        self._balance, self._placements = balance, count(1)
        self._queue: deque[tuple[Placement, asyncio.Future[None], float]] = deque()
        self._released, self._drained = asyncio.Event(), asyncio.Event()
        self._running = 0

    def is_live(self, member: PooledBackend | None) -> bool:
        return member is not None and member.serving is self.weights

    def live(self) -> list[PooledBackend]:
        return [member for member in self.members.values() if member.serving is self.weights]

    async def start_call(self, placement: Placement) -> PooledBackend:
        """Return the back end for the episode's next call, which counts as running until `end_call`."""
        if self.holds or not (self.is_live(placement.member) or (not self._queue and self._place(placement))):
            with placement.waiting():
                async with placement.queueing:
                    await self._wait(placement)
        member = placement.member
        if member is None:
            raise PolicyError("the episode has ended")
        if not member.running:
            member.quiet_since, member.is_confirmed = time.monotonic(), False
        member.running += 1
        self._running += 1
        return member

    def end_call(self, member: PooledBackend) -> None:
        member.running -= 1
        self._running -= 1
        if not self._running:
            self._drained.set()

    def leave(self, placement: Placement) -> None:
        self._vacate(placement)
        self.dispatch()

    def dispatch(self) -> None:
        """Place those who wait. Call this whenever an episode or a back end comes or goes."""
        while self._queue:
            placement, turn, _ = self._queue[0]
            if not turn.done():
                if not (self.is_closed or self._place(placement)):
                    return
                turn.set_result(None)
            self._queue.popleft()

    def give_up(self, queued_before: float, problem: str) -> None:
        for _, turn, queued in self._queue:
            if queued < queued_before and not turn.done():
                turn.set_exception(TransientError(problem))
        self.dispatch()

    async def hold(self, reason: str, seconds: float) -> None:
        """Start no more calls, and wait for those that are running. On `TimeoutError` the hold stays."""
        self.holds.add(reason)
        self._released.clear()
        try:
            async with asyncio.timeout(seconds):
                while self._running:
                    self._drained.clear()
                    await self._drained.wait()
        except TimeoutError:
            raise TimeoutError(f"{self._running} model calls are still running after {seconds:g} s") from None

    def release(self, reason: str) -> None:
        self.holds.discard(reason)
        if not self.holds:
            self._released.set()

    def close(self) -> None:
        self.is_closed = True
        self._released.set()
        self.dispatch()

    async def _wait(self, placement: Placement) -> None:
        while not placement.has_ended:
            if self.is_closed:
                raise PolicyError("the back ends have been closed")
            if self.holds:
                await self._released.wait()
            elif self.is_live(placement.member):
                return
            else:
                self._vacate(placement)
                turn = asyncio.get_running_loop().create_future()
                # An episode that lost its back end goes before those that have not begun.
                join = self._queue.appendleft if placement.has_started else self._queue.append
                join((placement, turn, time.monotonic()))
                self.dispatch()
                await turn

    def _place(self, placement: Placement) -> bool:
        """Place the episode if there is room, and say whether it need wait no longer."""
        if placement.has_ended or self.is_live(placement.member):
            return True
        live = self.live()
        willing = [member for member in live if member not in placement.shunned] or live
        free = [member for member in willing if member.episodes < member.capacity]
        if not free:
            return False
        self._vacate(placement)
        free = [placement.preferred] if placement.preferred and placement.preferred in free else free
        chosen = min(free, key=lambda it: (self._balance * it.episodes / it.capacity, it.last_placed))
        placement.member, placement.has_started = chosen, True
        chosen.last_placed = next(self._placements)
        chosen.episodes += 1
        chosen.backend.reserve(1)
        return True

    def _vacate(self, placement: Placement) -> None:
        if placement.member is not None:
            placement.member.episodes -= 1
            placement.member.backend.reserve(-1)
            placement.member = None


class Health:
    """Finds out which back ends are dead, and brings them back. One that is answering is never probed.

    A server that restarts drops weights that replaced its own. So while it holds such weights it is pinged
    when idle, which any restart outlasts, and it must repeat its witness before it gets calls again.
    """

    def __init__(self, router: Router) -> None:
        self._router = router
        self.prompt: Sequence[int] = ()
        self._watcher: asyncio.Task[None] | None = None
        self._last_served = time.monotonic()

    def start(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def examine(self, member: PooledBackend) -> None:
        """Decide whether a back end that failed a call is dead. All who ask at once share one probe."""
        await asyncio.wait([self._start_probe(member, thorough=True)])

    async def confirm(self, member: PooledBackend) -> None:
        """Raise `TransientError` unless the back end still has the weights that replaced its own."""
        if not self._could_lose_weights(member) or not isinstance(member.backend, TokenBackend):
            return
        async with member.confirming:
            if not self._router.is_live(member):
                raise TransientError(member.problem)
            if member.is_confirmed:
                return
            weights, witness = self._router.weights, await take_witness(member.backend, self.prompt)
            if weights is not self._router.weights:
                return
            member.witness = member.witness or witness
            if distance(member.witness, witness) > TOLERANCE:
                self._mark_dead(member, "its replies have changed, as after a restart")
                raise TransientError(member.problem)
            member.is_confirmed = True

    async def take_witnesses(self) -> None:
        """Do so as soon as weights are vouched for, but not in a pause, when engines may be asleep."""
        if not self._router.holds:
            with suppress(TimeoutError):
                async with asyncio.timeout(PROBE_TIMEOUT):
                    new = (member for member in self._router.live() if member.witness is None)
                    await asyncio.gather(*map(self.confirm, new), return_exceptions=True)

    def sweep(self) -> None:
        router, now = self._router, time.monotonic()
        for member in router.members.values():
            if member.was_down_in_a_pause and not router.holds:
                self._mark_dead(member, member.problem)
            if not router.is_live(member):
                if not self._may_have_lost_its_weights(member):
                    self._start_probe(member, thorough=True)
            elif (member.running and now - member.quiet_since > QUIET_SECONDS) or (
                not member.running and self._could_lose_weights(member)
            ):
                self._start_probe(member, thorough=False)
        if router.holds or router.live():
            self._last_served = now
        elif now - self._last_served > OUTAGE_SECONDS:
            causes = "; ".join(member.problem for member in router.members.values()) or "add one"
            router.give_up(now - OUTAGE_SECONDS, f"no back end was live for {OUTAGE_SECONDS:g} s: {causes}")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self.sweep()

    def _could_lose_weights(self, member: PooledBackend) -> bool:
        return self._router.weights.replaced and member.kind != "embedded" and member.backend.can_restart

    def _may_have_lost_its_weights(self, member: PooledBackend) -> bool:
        """A server that restarts reads its weights from disk, and so drops those that a trainer sent it."""
        weights = self._router.weights
        return weights.replaced and not weights.folder and member.is_doubted

    def _start_probe(self, member: PooledBackend, thorough: bool) -> asyncio.Task[None]:
        if member.probe is None or member.probe.done():
            member.probe = asyncio.create_task(self._probe(member, thorough))
        return member.probe

    async def _probe(self, member: PooledBackend, thorough: bool) -> None:
        router, weights, quiet_since = self._router, self._router.weights, member.quiet_since
        try:
            await member.backend.ping()
            if thorough:
                await member.backend.check(weights)
                if weights.folder and (weights is not router.weights or "publish" in router.holds):
                    return  # Loading these would overwrite the newer ones.
                await member.backend.load(weights)
                if weights.folder:
                    member.vouch_for_weights()
        except Exception as error:
            if not isinstance(error, OutriderError):
                logger.exception("Probing the back end %s went wrong.", member.id)
            if weights is router.weights and (thorough or member.quiet_since == quiet_since):
                await self._lose(member, explain(error))
            return
        member.quiet_since = time.monotonic()
        if thorough and weights is router.weights and not router.is_live(member):
            logger.info("The back end %s is ready.", member.id)
            member.serving = weights
            router.dispatch()

    def _mark_dead(self, member: PooledBackend, problem: str) -> None:
        member.problem = problem
        member.was_down_in_a_pause = bool(self._router.holds) and self._could_lose_weights(member)
        if not self._router.holds and member.serving is not None:
            member.serving, member.is_doubted = None, True
            if self._may_have_lost_its_weights(member):
                member.problem += " (it may have lost the trainer's weights: add it again once it has them)"
            logger.warning("The back end %s is dead: %s", member.id, member.problem)
            self._router.dispatch()

    async def _lose(self, member: PooledBackend, problem: str) -> None:
        self._mark_dead(member, problem)
        if member.running:
            # Calls to a frozen server would otherwise hold their episodes, and any pause, for minutes.
            await member.backend.disconnect()
