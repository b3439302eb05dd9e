"""The served agent: it admits questions, and works on each for as long as its asker waits."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from fastapi import Request

from outrider.core.answer import Answer, DocumentAnswer, QuestionError
from outrider.core.errors import OutriderError, explain
from outrider.core.messages import ToolCall
from outrider.inference.policy import PolicySource
from outrider.rollouts.answering import Answerer, History
from outrider.rollouts.clock import describe_discreetly
from outrider.service.asking.feedback import Feedback
from outrider.service.schema import RequestError

logger = logging.getLogger(__name__)
MAX_QUESTIONS_AT_ONCE = 256
_FAILED = 424
"""Clients would repeat a 500, and the agent its tool calls."""
Result = TypeVar("Result")
Event = dict[str, Any]


class Work(Generic[Result]):
    """A question in hand. It is cancelled when its asker hangs up."""

    def __init__(self, run: Callable[["Work[Result]"], Awaitable[Result]], connection: Request) -> None:
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()
        self.task = asyncio.ensure_future(run(self))
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(connection))
        self.task.add_done_callback(self._end)

    def on_call(self, call: ToolCall) -> None:
        self._events.put_nowait({"event": "call", "name": call.name, "arguments": call.arguments})

    def on_progress(self, done: int, total: int) -> None:
        self._events.put_nowait({"event": "progress", "done": done, "total": total})

    async def events(self) -> AsyncIterator[Event]:
        while event := await self._events.get():
            yield event

    async def result(self) -> Result:
        """Raise `RequestError`, with a cause that anyone may read."""
        await asyncio.wait([self.task])
        if self.task.cancelled():
            raise RequestError(503, "the question was dropped: ask it again", retry_after=1)
        if error := self.task.exception():
            raise refusal_for(error, otherwise=_FAILED)
        return self.task.result()

    async def _cancel_on_hang_up(self, connection: Request) -> None:
        while (await connection.receive())["type"] != "http.disconnect":
            pass
        self.task.cancel()

    def _end(self, task: asyncio.Future[Result]) -> None:
        self._watcher.cancel()
        self._events.put_nowait(None)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, QuestionError):
            logger.warning("a question failed: %s", refusal_for(error, otherwise=_FAILED))


class ServedAgent:
    def __init__(self, name: str, answerer: Answerer, pool: PolicySource, feedback: Path) -> None:
        self.name, self.answerer, self.feedback = name, answerer, Feedback(feedback / name, answerer)
        self._policy = pool if answerer.needs_model else None
        self._working: set[asyncio.Future[Any]] = set()
        self._sweep: asyncio.Future[Any] | None = None
        self._is_draining = False

    async def ask(
        self, connection: Request, question: str, history: History, within: str | None
    ) -> Work[Answer]:
        await in_thread(self.answerer.check, question, within)
        return self._admit(
            lambda work: self.answerer.answer(
                question,
                self._policy,
                history=history,
                within=within,
                on_call=work.on_call,
                progress=work.on_progress,
                discreet=True,
            ),
            connection,
        )

    async def ask_each(self, connection: Request, question: str) -> Work[list[DocumentAnswer]]:
        await in_thread(self.answerer.check, question)
        if not self.answerer.has_documents:
            raise RequestError(422, "this agent has no documents")
        if self._sweep in self._working:
            raise RequestError(
                429, "another question is being asked of every document: wait for it to end", 30
            )
        work = self._admit(
            lambda work: self.answerer.answer_each(
                question, self._policy, progress=work.on_progress, discreet=True
            ),
            connection,
        )
        self._sweep = work.task
        return work

    async def drain(self) -> None:
        self._is_draining = True
        if self._working:
            await asyncio.wait(self._working)

    async def halt(self) -> None:
        for task in self._working:
            task.cancel()
        await self.drain()

    def _admit(self, run: Callable[[Work[Result]], Awaitable[Result]], connection: Request) -> Work[Result]:
        if self._is_draining:
            raise RequestError(503, "the service is shutting down", retry_after=5)
        if len(self._working) >= MAX_QUESTIONS_AT_ONCE:
            raise RequestError(429, f"{MAX_QUESTIONS_AT_ONCE} questions are being answered", retry_after=1)
        work = Work(run, connection)
        self._working.add(work.task)
        work.task.add_done_callback(self._working.discard)
        return work


async def in_thread(function: Callable[..., Result], *arguments: object) -> Result:
    """Call one of an answerer's blocking methods, which fail if its index can't be opened just now."""
    try:
        return await asyncio.to_thread(function, *arguments)
    except OutriderError as error:
        raise refusal_for(error, otherwise=503) from None


def refusal_for(error: BaseException, otherwise: int) -> RequestError:
    if isinstance(error, QuestionError):
        return RequestError(422, str(error))
    cause = explain(error) if isinstance(error, OutriderError) else describe_discreetly(error)
    return RequestError(otherwise, cause, retry_after=5 if otherwise == 503 else None)
