"""Runs an environment's code under a deadline, without ever blocking the event loop."""

import asyncio
import atexit
import inspect
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

import psutil

_SECONDS_TO_RETURN = 5.0


class DeadlineError(Exception):
    """The environment's code did not return in time."""


class _Thread(threading.Thread):
    """A daemon, unlike an executor's thread, so a call that hangs can't keep the process alive."""

    def __init__(self) -> None:
        super().__init__(name="outrider-episode", daemon=True)
        self.jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.latest: Future[Any] = Future()
        self.start()

    def run(self) -> None:
        for job, future in iter(self.jobs.get, None):
            fulfil(job, future)


class EpisodeThread:
    """Gives one episode's blocking calls one thread, since things like SQLite connections are tied to one.

    While that thread is stuck in a call that was abandoned, another stands in.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._threads: list[_Thread] = []

    async def call(self, job: Callable[..., Any], /, *arguments: Any, is_tool: bool = False) -> Any:
        """A tool's processes are killed when it is abandoned. A hook's may serve others, so they wait."""
        deadline, began = asyncio.timeout(self._timeout), time.monotonic()
        try:
            async with deadline:
                try:
                    if inspect.iscoroutinefunction(job):
                        return await job(*arguments)
                    result = await self._on_thread(partial(job, *arguments), is_tool)
                    return await result if inspect.isawaitable(result) else result
                except asyncio.CancelledError:
                    kill_at_exit(time.monotonic() - began, self._stuck())
                    raise
        except TimeoutError:
            if not deadline.expired():
                raise
            name = getattr(job.func if isinstance(job, partial) else job, "__name__", "a tool")
            raise DeadlineError(f"{name} did not return within {self._timeout:g} s") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise RuntimeError("the environment awaited something that was cancelled") from None
        except SystemExit as error:
            raise RuntimeError(f"the environment called exit({error.code!r})") from None

    async def recover(self) -> None:
        """Give a call that was told to stop a moment to return, so that the next one has its thread."""
        until = time.monotonic() + min(self._timeout, _SECONDS_TO_RETURN)
        while self._stuck() and time.monotonic() < until:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def close(self) -> None:
        while self._threads:
            self._threads.pop().jobs.put(None)

    def _stuck(self) -> _Thread | None:
        return next((thread for thread in reversed(self._threads) if not thread.latest.done()), None)

    async def _on_thread(self, job: Callable[[], Any], is_tool: bool) -> Any:
        if not (thread := next((each for each in self._threads if each.latest.done()), None)):
            self._threads.append(thread := _Thread())
        earlier = children_of(thread) if is_tool else set()
        thread.latest = Future()
        thread.jobs.put((job, thread.latest))
        try:
            return await asyncio.wrap_future(thread.latest)
        except asyncio.CancelledError:
            if is_tool and not thread.latest.done():
                kill_children(thread, spared=earlier)
            raise


def fulfil(job: Callable[[], Any], future: Future[Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            # An awaited future can't carry an exit, nor the StopIteration of `next` on an empty iterator.
            is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)
            future.set_exception(error if is_ordinary else RuntimeError(f"the environment raised {error!r}"))


_TICK = 0.01
"""A process's start is rounded down to the kernel's clock tick."""
_periods: list[tuple[float, float]] = []
_threads: WeakSet[threading.Thread] = WeakSet()


def children_of(thread: threading.Thread) -> set[int]:
    """Return the processes that a thread has started. Only Linux says, so elsewhere there are none."""
    try:
        return set(map(int, Path(f"/proc/self/task/{thread.native_id}/children").read_bytes().split()))
    except OSError:
        return set()


def kill_children(thread: threading.Thread, spared: Collection[int] = ()) -> None:
    for pid in children_of(thread).difference(spared):
        with suppress(psutil.Error):
            _kill_tree(psutil.Process(pid))


def kill_at_exit(seconds: float, thread: threading.Thread | None) -> None:
    """Mark what was started in the last `seconds`, and all that a stuck thread goes on to start.

    They may be another episode's, or a server that all share, so they live for as long as this process.
    """
    end = time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time()
    _periods.append((end - seconds - _TICK, end - _TICK))
    if thread:
        _threads.add(thread)


@atexit.register
def _kill_marked() -> None:
    if not _periods:
        return
    sys.addaudithook(_forbid_new_processes)
    for thread in [*_threads]:
        if thread.is_alive():
            kill_children(thread)
    # On Linux psutil adds a boot time in whole seconds, which is too rough to compare with the wall clock.
    origin = psutil.boot_time() if sys.platform == "linux" else 0
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            began = child.create_time() - origin
            if any(start <= began <= end for start, end in _periods):
                _kill_tree(child)


def _forbid_new_processes(event: str, arguments: object) -> None:
    """Killing a process wakes the thread that waited for it, which may well start the next."""
    if event in ("subprocess.Popen", "os.system") and threading.current_thread().daemon:
        raise SystemExit


def _kill_tree(root: psutil.Process) -> None:
    # Listed first, since a dead parent's children are nobody's.
    for process in root, *root.children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
