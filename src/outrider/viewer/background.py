"""Slow work, kept out of a page's way."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from outrider.core.errors import explain

Value = TypeVar("Value")
_MOST_KEPT = 64


@dataclass(frozen=True)
class BackgroundResult(Generic[Value]):
    """While the work is `pending`, any value or problem is that of the revision before."""

    value: Value | None = None
    problem: str = ""
    pending: bool = False


class Background:
    """`patience` is how many seconds a page waits for work. None waits to the end, as a report does."""

    def __init__(self, patience: float | None = 0.12) -> None:
        self._patience = patience
        self._changed, self._pages = threading.Condition(), 0
        self._work: dict[Hashable, tuple[Hashable, Future[BackgroundResult[Any]], BackgroundResult[Any]]] = {}

    @contextmanager
    def serving_a_page(self) -> Iterator[None]:
        with self._changed:
            self._pages += 1
        try:
            yield
        finally:
            with self._changed:
                self._pages -= 1
                self._changed.notify_all()

    def give_way(self) -> None:
        """Pause while a page is being made: threads share one interpreter lock."""
        with self._changed:
            self._changed.wait_for(lambda: not self._pages, timeout=1)

    def recall(
        self, name: Hashable, revision: Hashable, work: Callable[[], Value]
    ) -> BackgroundResult[Value]:
        """Do work once for each revision. Until it ends, give the last revision's result, if there is one."""
        with self._changed:
            known, future, last = self._work.pop(name, (None, None, BackgroundResult(pending=True)))
            if started := future is None or (future.done() and known != revision):
                last = future.result() if future else last
                known, future = revision, _start(work)
            assert future is not None
            self._work[name] = known, future, last
            if len(self._work) > _MOST_KEPT:
                del self._work[next(iter(self._work))]
        wait([future], self._patience if started or self._patience is None else 0)
        return future.result() if future.done() and known == revision else replace(last, pending=True)


def _start(work: Callable[[], Value]) -> Future[BackgroundResult[Value]]:
    future: Future[BackgroundResult[Value]] = Future()

    def run() -> None:
        try:
            future.set_result(BackgroundResult(work()))
        except (
            Exception
        ) as error:  # The run may be damaged in any way. The page says how, and shows the rest.
            future.set_result(BackgroundResult(problem=explain(error)))

    # An executor's threads would hold up Ctrl-C.
    threading.Thread(target=run, daemon=True).start()
    return future
