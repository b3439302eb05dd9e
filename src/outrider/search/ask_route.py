"""`POST /v1/ask`: a trained search agent, deployed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, nullcontext
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from pydantic_core import to_json

from outrider.core.errors import OutriderError, explain
from outrider.core.messages import Message
from outrider.corpus.retrieval.following import Following
from outrider.envs.search.serving import ServedSearch
from outrider.inference.policy import PolicySource
from outrider.rollouts.clock import EpisodeClock
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import run_episode
from outrider.search.answerer import environment_for
from outrider.search.report import PIPELINE_POLICY
from outrider.service.routes import JSON_LINES
from outrider.service.schema import RequestError, Storable, json_line

MAX_QUESTIONS_AT_ONCE = 256


class AskRequest(Storable):
    question: str = Field(max_length=10_000)
    within: str | None = Field(default=None, max_length=1000, description="A file's name, or an id.")


class _CallWatcher(EpisodeClock):
    def __init__(self) -> None:
        super().__init__()
        self.events: asyncio.Queue[dict[str, Any]] = asyncio.Queue()

    def observe(self, message: Message) -> None:
        for call in message.tool_calls:
            self.events.put_nowait({"event": "call", "name": call.name, "arguments": call.arguments})


def ask_router(following: Following[OpenEnvironment], pool: PolicySource, limits: Limits) -> APIRouter:
    router = APIRouter(tags=["ask"])
    playing: set[asyncio.Task[None]] = set()

    async def play(environment: ServedSearch, clock: _CallWatcher) -> None:
        try:
            with nullcontext(PIPELINE_POLICY) if environment.no_agent else pool.lease() as policy:
                episode = await run_episode(environment, policy, limits, 0.0, scored=False, clock=clock)
            answer = await asyncio.to_thread(environment.answer, episode)
            clock.events.put_nowait({"event": "answer", **dict(answer)})
        except Exception as error:
            clock.events.put_nowait({"event": "error", "detail": explain(error)})

    async def stream(clock: _CallWatcher, player: asyncio.Task[None]) -> AsyncIterator[bytes]:
        try:
            while (event := await clock.events.get())["event"] == "call":
                yield json_line(to_json(event).decode())
            yield json_line(to_json(event).decode())
        finally:
            player.cancel()

    @router.post("/v1/ask", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
    async def ask(body: AskRequest) -> Response:
        """JSON Lines: a `call` event for each search, then the `answer` with its quotes, or an `error`."""
        with ExitStack() as held:
            try:
                search = await asyncio.to_thread(held.enter_context, following.current())
            except OutriderError as error:
                raise RequestError(503, str(error), retry_after=5) from None
            try:
                environment = await asyncio.to_thread(environment_for, search, body.question, body.within)
            except OutriderError as error:
                raise RequestError(422, str(error)) from None
            if len(playing) >= MAX_QUESTIONS_AT_ONCE:
                raise RequestError(
                    429, f"{MAX_QUESTIONS_AT_ONCE} questions are being answered", retry_after=1
                )
            playing.add(player := asyncio.create_task(play(environment, clock := _CallWatcher())))
            release = held.pop_all().close
        player.add_done_callback(playing.discard)
        player.add_done_callback(lambda _: release())
        return StreamingResponse(stream(clock, player), media_type=JSON_LINES)

    return router
