"""The page Ask: questions put to a run's agent, answered one at a time on a thread while a page watches."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from fastapi import APIRouter, Form, HTTPException, Response
from fastapi.responses import RedirectResponse

from outrider import Answer
from outrider.core.errors import OutriderError, explain
from outrider.core.messages import Message
from outrider.runs.store import RUN
from outrider.viewer.database import Stamp, stamp_of
from outrider.viewer.runs import ShownRun
from outrider.viewer.search.episodes import Links
from outrider.viewer.search.sources import SourceFinder
from outrider.viewer.state import Viewer
from outrider.viewer.transcript import turns_of

if TYPE_CHECKING:
    from outrider.search.ask import Agent

_MOST_KEPT, _MOST_WAITING = 50, 4
_MOST_FILES = 200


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


class QuestionQueue:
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
        if sum(not exchange.is_over for exchange in recent) >= _MOST_WAITING:
            raise OutriderError(f"{_MOST_WAITING} questions are waiting: ask again once one is answered")
        exchange = Exchange(next(self._numbers), run.slug, question, within)
        self.exchanges = {each.number: each for each in [*recent, exchange][-_MOST_KEPT:]}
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


def can_answer(run: ShownRun) -> bool:
    is_trained = run.holds("adapter") or run.holds("evaluations")
    return run.manifest.identity.environment == "search" and is_trained


def ask_routes(viewer: Viewer, finder: SourceFinder, queue: QuestionQueue) -> APIRouter:
    router = APIRouter(prefix="/runs/{slug}/ask")

    def trained_run(slug: str) -> ShownRun:
        if not can_answer(run := viewer.run(slug)):
            raise HTTPException(404, "This run has no trained search agent.")
        return run

    @router.get("")
    def ask_page(slug: str, number: int = 0, again: bool = False, like: str = "") -> Response:
        """`again` puts the question back in the form. `like` is a part of the names of the files to offer."""
        run = trained_run(slug)
        exchanges = [each for each in queue.exchanges.values() if each.run == slug]
        exchange = next((each for each in exchanges if each.number == number), None)
        # Read before the rest, which the agent's thread goes on changing.
        is_over = exchange is None or exchange.is_over
        answer = exchange.answer if exchange and is_over else None
        sources, check = finder.sources(run), None
        if answer and sources.value:
            quotes = {citation.id: citation.quote for citation in answer.citations}
            check = sources.value.check_citations(None, list(quotes), sources.value.outdated(quotes))
        cited = [citation.id for citation in answer.citations] if answer else []
        names = sources.value.file_names if sources.value else []
        return viewer.page(
            "search/ask.html",
            run=run,
            exchange=exchange,
            is_forgotten=bool(number) and exchange is None,
            again=exchange if again else None,
            files=list(islice((name for name in names if like.casefold() in name.casefold()), _MOST_FILES)),
            has_more_files=len(names) > _MOST_FILES or sources.pending,
            is_over=is_over,
            answer=answer,
            earlier=exchanges[::-1],
            turns=[turn for turn in turns_of(exchange.messages) if turn.calls] if exchange else [],
            sources=sources,
            check=check,
            links=Links(f"/runs/{slug}/document", cited=cited, stale=check.stale if check else ()),
        )

    @router.post("")
    def ask(
        slug: str,
        question: Annotated[str, Form(max_length=10_000)],
        within: Annotated[str, Form(max_length=1000)] = "",
    ) -> Response:
        run = trained_run(slug)
        exchange = queue.ask(run, finder.index_of(run).path, question, within.strip())
        return RedirectResponse(f"/runs/{slug}/ask?number={exchange.number}", 303)

    return router
