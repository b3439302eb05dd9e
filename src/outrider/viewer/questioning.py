"""Questions put to trained agents, answered one at a time on a thread while a page watches."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from outrider.core.errors import OutriderError, explain
from outrider.core.messages import Message
from outrider.envs.search.serving import Answer
from outrider.runs.store import RUN
from outrider.viewer.records import Stamp, stamp_of
from outrider.viewer.runs import ShownRun

if TYPE_CHECKING:
    from outrider.search.ask import Agent

MOST_KEPT, MOST_WAITING = 50, 4


@dataclass
class Exchange:
    number: int
    run: str
    question: str
    within: str
    status: str = "Waiting for an earlier question"
    messages: Sequence[Message] = ()
    answer: Answer | None = None
    problem: str = ""

    @property
    def is_over(self) -> bool:
        return bool(self.answer or self.problem)


class Questioning:
    """One model is in memory at a time."""

    def __init__(self) -> None:
        self.exchanges: dict[int, Exchange] = {}
        # A page that was left open across a restart must not show the answer to another question.
        self._numbers, self._turn = count(time.time_ns() // 10**6), threading.Lock()
        self._agent: tuple[tuple[Path, Stamp, Stamp], Agent] | None = None

    def close(self) -> None:
        if self._agent and not self._turn.locked():
            self._agent[1].close()

    def ask(self, run: ShownRun, index: Path, question: str, within: str) -> Exchange:
        recent = list(self.exchanges.values())
        if sum(not exchange.is_over for exchange in recent) >= MOST_WAITING:
            raise OutriderError(f"{MOST_WAITING} questions are waiting: ask again once one is answered")
        exchange = Exchange(next(self._numbers), run.slug, question, within)
        self.exchanges = {each.number: each for each in [*recent, exchange][-MOST_KEPT:]}
        threading.Thread(target=self._answer, args=(exchange, run.folder, index), daemon=True).start()
        return exchange

    def _answer(self, exchange: Exchange, run: Path, index: Path) -> None:
        def watch(messages: Sequence[Message]) -> None:
            exchange.messages = messages

        with self._turn:
            try:
                exchange.status = "Loading the model"
                agent = self._load(run, index)
                exchange.status = "Searching"
                exchange.answer = agent.ask(exchange.question, within=exchange.within or None, watch=watch)
            except Exception as error:
                exchange.problem = explain(error)

    def _load(self, run: Path, index: Path) -> "Agent":
        from outrider.search.ask import Agent

        # A training that is still going may have kept a better rung since.
        version = run, stamp_of(run / "adapter"), stamp_of(RUN.manifest_path(run))
        if self._agent and self._agent[0] != version:
            self._agent[1].close()
            self._agent = None
        self._agent = self._agent or (version, Agent(run, index=index))
        return self._agent[1]
