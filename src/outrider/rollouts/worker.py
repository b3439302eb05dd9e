"""Runs an environment's code under a deadline, without ever blocking the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class DeadlineError(Exception):
    """The environment's code did not return in time."""


class EpisodeWorker:
    """Gives one episode's blocking calls one thread, since things like SQLite connections are tied to one.

    The thread is a daemon, unlike an executor's, so a call that hangs can't keep the process alive.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] | None = None

    async def call(self, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        job = partial(function, *arguments, **named)
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                result = job() if inspect.iscoroutinefunction(function) else await self._on_thread(job)
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if not deadline.expired():
                raise
            name = getattr(function, "__name__", "a tool")
            raise DeadlineError(f"{name} did not return within {self._timeout:g} s") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("the environment awaited something that was cancelled") from None
        except SystemExit as error:
            raise RuntimeError(f"the environment called exit({error.code!r})") from None

    def close(self) -> None:
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None

    async def _on_thread(self, job: Callable[[], Any]) -> Any:
        if self._jobs is None:
            self._jobs = SimpleQueue()
            threading.Thread(target=_serve, args=(self._jobs,), name="outrider-episode", daemon=True).start()
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            # The thread may be stuck for good, so clean-up gets another.
            self.close()
            raise


def _serve(jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for job, future in iter(jobs.get, None):
        fulfil(job, future)


def fulfil(job: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            # An awaited future can't carry an exit, nor the StopIteration of `next` on an empty iterator.
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_ordinary else RuntimeError(f"the environment raised {error!r}"))
