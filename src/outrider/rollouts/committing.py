"""Stores episodes in batches, on a thread, since each commit waits for the disk several times."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.rollouts.store import Run

PAUSE_SECONDS = 0.1
"""The time between commits. A kill loses the episodes that ended since the last, as it does those in play."""


@contextmanager
def committing(run: Run, phase: str) -> Iterator[Callable[[Episode], None]]:
    """Yield a function that takes episodes and raises once a commit has failed. Leaving stores the rest."""
    waiting: deque[Episode] = deque()
    failures: list[Exception] = []
    leaving = threading.Event()

    def commit_until_left() -> None:
        is_last = False
        try:
            while not is_last:
                is_last = leaving.wait(PAUSE_SECONDS)
                if batch := [waiting.popleft() for _ in range(len(waiting))]:
                    _commit(run, phase, batch)
        except Exception as error:
            failures.append(error)

    def add(episode: Episode) -> None:
        if failures:
            raise failures[0]
        waiting.append(episode)

    # No daemon, so that the last commit ends even if another Ctrl-C cuts short the wait for it.
    thread = threading.Thread(target=commit_until_left, name="outrider-commits", daemon=False)
    try:
        thread.start()
        yield add
    finally:
        leaving.set()
        thread.join()
        if failures:
            raise failures[0]


def _commit(run: Run, phase: str, batch: list[Episode]) -> None:
    try:
        run.add(phase, 0, batch)
    except OutriderError:
        # A disk that is too full for them all may have room for some.
        for episode in batch:
            run.add(phase, 0, [episode])
