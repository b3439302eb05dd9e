"""An episode's clock. It hears of each stage, and stops while the episode waits in a queue."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from outrider.core.errors import explain, raised_at
from outrider.core.messages import Message

Stage = Literal["setup", "run", "score"]


class EpisodeClock:
    """By itself it never waits. The service's subclass queues for each stage."""

    def __init__(self) -> None:
        self.is_ending = False
        """True during clean-up, which a cancellation must not interrupt."""
        self.queued = 0.0
        self._started = time.monotonic()
        self._deadline: asyncio.Timeout | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def start(self, seconds: float) -> asyncio.Timeout:
        """Start the clock, and return the deadline to play under."""
        self._started, self._deadline = time.monotonic(), asyncio.timeout(seconds)
        return self._deadline

    @contextmanager
    def waiting(self) -> Iterator[None]:
        deadline, began = self._deadline, time.monotonic()
        if deadline is None or deadline.expired() or (due := deadline.when()) is None:
            yield
            return
        deadline.reschedule(None)
        try:
            yield
        finally:
            waited = time.monotonic() - began
            self._started += waited
            self.queued += waited
            deadline.reschedule(due + waited)

    async def enter(self, stage: Stage) -> None:
        """Leave the last stage for this one."""

    def observe(self, message: Message) -> None:
        """See each reply as it is made."""

    def describe(self, error: Exception) -> str:
        """Name an environment's error and the line that raised it, which is all that an episode keeps."""
        return explain(error) + raised_at(error)


class ServiceClock(EpisodeClock):
    """The clock of an episode that others ask for and read. A worker that plays it hears of each wait."""

    def __init__(self) -> None:
        super().__init__()
        self.on_wait: Callable[[bool], object] = lambda is_waiting: None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        (tell := self.on_wait)(True)
        try:
            with super().waiting():
                yield
        finally:
            tell(False)

    def describe(self, error: Exception) -> str:
        return describe_discreetly(error)


def describe_discreetly(error: BaseException) -> str:
    """Leave out the message, which may quote a task's hidden data."""
    return f"{type(error).__name__}{raised_at(error)}: `outrider eval` shows its message"
