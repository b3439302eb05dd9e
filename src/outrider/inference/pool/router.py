"""Decides where each episode's calls go, and when: an episode keeps its seat, and waits in turn for one."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count

from outrider.core.errors import PolicyError
from outrider.inference.backend import Weights
from outrider.inference.connection import PassingError
from outrider.inference.pool.backends import Member


@dataclass(eq=False, slots=True)
class Placement:
    """One episode's place. `shunned` are the back ends that have failed its present call."""

    waiting: Callable[[], AbstractContextManager[object]]
    member: Member | None = None
    preferred: Member | None = None
    shunned: tuple[Member, ...] = ()
    has_started: bool = False
    has_ended: bool = False
    queueing: asyncio.Lock = field(default_factory=asyncio.Lock)


class Router:
    def __init__(self, balance: bool) -> None:
        self.members: dict[str, Member] = {}
        self.weights = Weights()
        self.holds: set[str] = set()
        """The reasons why no call may start."""
        self.is_closed = False
        self._balance, self._placements = balance, count(1)
        self._queue: deque[tuple[Placement, asyncio.Future[None], float]] = deque()
        self._released, self._drained = asyncio.Event(), asyncio.Event()
        self._running = 0

    def is_live(self, member: Member | None) -> bool:
        return member is not None and member.serving is self.weights

    def live(self) -> list[Member]:
        return [member for member in self.members.values() if member.serving is self.weights]

    async def start_call(self, seat: Placement) -> Member:
        """Return the back end for the episode's next call, which counts as running until `end_call`."""
        if self.holds or not (self.is_live(seat.member) or (not self._queue and self._place(seat))):
            with seat.waiting():
                async with seat.queueing:
                    await self._wait(seat)
        member = seat.member
        if member is None:
            raise PolicyError("the episode has ended")
        if not member.running:
            member.quiet_since = time.monotonic()
        member.running += 1
        self._running += 1
        return member

    def end_call(self, member: Member) -> None:
        member.running -= 1
        self._running -= 1
        if not self._running:
            self._drained.set()

    def leave(self, seat: Placement) -> None:
        self._vacate(seat)
        self.dispatch()

    def dispatch(self) -> None:
        """Placement those who wait. Call this whenever a seat or a back end comes or goes."""
        while self._queue:
            seat, turn, _ = self._queue[0]
            if not turn.done():
                if not (self.is_closed or self._place(seat)):
                    return
                turn.set_result(None)
            self._queue.popleft()

    def give_up(self, queued_before: float, problem: str) -> None:
        for _, turn, queued in self._queue:
            if queued < queued_before and not turn.done():
                turn.set_exception(PassingError(problem))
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

    async def _wait(self, seat: Placement) -> None:
        while not seat.has_ended:
            if self.is_closed:
                raise PolicyError("the back ends have been closed")
            if self.holds:
                await self._released.wait()
            elif self.is_live(seat.member):
                return
            else:
                self._vacate(seat)
                turn = asyncio.get_running_loop().create_future()
                # An episode that lost its back end goes before those that have not begun.
                join = self._queue.appendleft if seat.has_started else self._queue.append
                join((seat, turn, time.monotonic()))
                self.dispatch()
                await turn

    def _place(self, seat: Placement) -> bool:
        """Placement the episode if there is room, and say whether it need wait no longer."""
        if seat.has_ended or self.is_live(seat.member):
            return True
        live = self.live()
        willing = [member for member in live if member not in seat.shunned] or live
        free = [member for member in willing if member.episodes < member.capacity]
        if not free:
            return False
        self._vacate(seat)
        free = [seat.preferred] if seat.preferred and seat.preferred in free else free
        chosen = min(free, key=lambda it: (self._balance * it.episodes / it.capacity, it.last_placed))
        seat.member, seat.has_started = chosen, True
        chosen.last_placed = next(self._placements)
        chosen.episodes += 1
        chosen.backend.reserve(1)
        return True

    def _vacate(self, seat: Placement) -> None:
        if seat.member is not None:
            seat.member.episodes -= 1
            seat.member.backend.reserve(-1)
            seat.member = None
