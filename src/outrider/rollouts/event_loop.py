"""The process's one event loop, on a thread of its own.

An environment's clients and locks are tied to the loop that first used them, so every batch runs on the
same one. The caller's thread stays free to see Ctrl-C, and to notice code that blocks the loop.
"""

import asyncio
import os
import sys
import threading
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import PurePath
from typing import Any, TypeVar

from outrider.core.errors import OutriderError
from outrider.rollouts.threads import EpisodeThread, fulfil

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

Result = TypeVar("Result")
_TICK = 0.2
_starting: dict[int, threading.Lock] = {}
"""A lock for each process, since a fork may copy one that is held."""


class _DaemonThreads(ThreadPoolExecutor):
    """For `asyncio.to_thread`. The stock pool is joined at exit, so one hung call would hang the process."""

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()
        threading.Thread(target=fulfil, args=(partial(fn, *args, **kwargs), future), daemon=True).start()
        return future


@cache
def _started_loop(process: int) -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    """Keyed by process, since a fork has none of its parent's threads."""
    loop = new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    thread = threading.Thread(target=loop.run_forever, name="outrider-loop", daemon=True)
    thread.start()
    return loop, thread


def run_to_end(work: Awaitable[Result], tool_timeout: float = float("inf")) -> Result:
    """Wait for work on the loop. Ctrl-C cancels it and lets it clean up; a second one doesn't wait."""
    with _starting.setdefault(process := os.getpid(), threading.Lock()):
        loop, thread = _started_loop(process)
    if threading.current_thread() is thread:
        raise OutriderError("an async tool can't start a run of its own: use asyncio.to_thread")
    result: Future[Result] = Future()
    tasks: list[asyncio.Task[None]] = []

    async def run() -> None:
        try:
            result.set_result(await work)
        except BaseException as error:  # Even an exit must end up with the caller, and spare the loop.
            result.set_exception(error)

    loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(run())))
    try:
        _watch(result, loop, thread, tool_timeout)
    except BaseException as error:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        if not isinstance(error, OutriderError):
            _watch(result, loop, thread, tool_timeout)
        raise
    return result.result()


def _watch(
    result: Future[Any], loop: asyncio.AbstractEventLoop, thread: threading.Thread, tool_timeout: float
) -> None:
    """Wait for the result. No deadline can fire while an `async` tool holds the loop, so this stands in."""
    responded, stalled = threading.Event(), 0.0
    loop.call_soon_threadsafe(responded.set)
    while wait([result], _TICK).not_done:
        stalled += _TICK
        if responded.is_set():
            responded.clear()
            loop.call_soon_threadsafe(responded.set)
            stalled = 0.0
        elif stalled > tool_timeout and (place := _blocking_code(thread)):
            _started_loop.cache_clear()
            raise OutriderError(
                f"{place} blocked every episode for over {tool_timeout:g} s: "
                "await its slow call, or make it a plain `def`, which runs on a thread"
            )


def _blocking_code(thread: threading.Thread) -> str | None:
    """Name the environment's coroutine that the loop is running, if it is running one."""
    called = None
    for frame, line in traceback.walk_stack(sys._current_frames()[thread.ident or 0]):
        if frame.f_code is EpisodeThread.call.__code__:
            return called
        called = f"async {frame.f_code.co_name} ({PurePath(frame.f_code.co_filename).name}, line {line})"
    return None


@asynccontextmanager
async def side_by_side() -> AsyncIterator[asyncio.TaskGroup]:
    """Run tasks together. The first failure cancels the rest, and is raised alone."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
