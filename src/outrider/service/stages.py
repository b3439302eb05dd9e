"""Set-up, run and scoring, each with its own queue and its own limit."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext

from outrider.core.judge import JudgeError
from outrider.rollouts.clock import Stage
from outrider.rollouts.cluster.proxies import SharedClock
from outrider.service.metrics import Metrics


class StageQueue:
    """A number of slots, given out first come, first served."""

    def __init__(self, stage: Stage, slots: int, metrics: Metrics) -> None:
        self.slots, self.active, self.waiting = slots, 0, 0
        self._free = asyncio.Semaphore(slots)
        self._wait_seconds = metrics.wait_seconds.labels(stage)
        self._work_seconds = metrics.work_seconds.labels(stage)
        metrics.active.labels(stage).set_function(lambda: self.active)
        metrics.waiting.labels(stage).set_function(lambda: self.waiting)

    @property
    def is_full(self) -> bool:
        return self._free.locked()

    async def take(self) -> float:
        """Wait for a slot, and return when it was given."""
        began = time.monotonic()
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.active += 1
        self._wait_seconds.observe((now := time.monotonic()) - began)
        return now

    def give_back(self, taken: float) -> None:
        self.active -= 1
        self._free.release()
        self._work_seconds.observe(time.monotonic() - taken)


class StagedClock(SharedClock):
    """Takes an episode through the queues. Call `leave` however it ends."""

    def __init__(self, queues: Mapping[Stage, StageQueue], on_set_up: Callable[[], None]) -> None:
        super().__init__()
        self.run_resources = ExitStack()
        """What is held only until scoring begins: the episode's place on a back end."""
        self._queues, self._on_set_up = queues, on_set_up
        self._held: tuple[StageQueue, float] | None = None
        self._is_set_up, self._attempts = False, 0

    async def enter(self, stage: Stage) -> None:
        # A set-up slot is kept until there is room to run, so that sandboxes can't pile up unused.
        if stage == "score":
            self.leave()
        with self.waiting() if self._queues[stage].is_full else nullcontext():
            taken = await self._queues[stage].take()
        if stage == "run":
            self._give_back()
        self._held = self._queues[stage], taken

    def describe(self, error: Exception) -> str:
        """A judge's status can quote no hidden data, and tells a refused key from a bad request."""
        status = re.search(r"answered \d{3}\b", str(error)) if isinstance(error, JudgeError) else None
        return f"JudgeError: the judge {status[0]}" if status else super().describe(error)

    def leave(self) -> None:
        self.run_resources.close()
        self._give_back()

    async def start_over(self) -> None:
        """Queue for set-up again, if the episode's worker was lost."""
        if self._attempts:
            self.leave()
            await self.enter("setup")
        self._attempts += 1

    def _give_back(self) -> None:
        if self._held:
            self._held[0].give_back(self._held[1])
            self._held = None
        if not self._is_set_up:
            self._is_set_up = True
            self._on_set_up()
