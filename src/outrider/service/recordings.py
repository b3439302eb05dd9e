"""The recording proxy: an agent's own calls to the model, kept as a trainable episode."""

import asyncio
import secrets
import time
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from outrider.core.episode import Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.inference.connection import PassingError
from outrider.inference.policy import Policy, Reply, Sampling
from outrider.inference.pool.pool import Pool
from outrider.rollouts.limits import Limits
from outrider.service import chat_api
from outrider.service.breaker import Breaker
from outrider.service.ledger import Ledger
from outrider.service.recording import Transcript, Turn
from outrider.service.schema import Outcome, Recording, RecordingRequest, RequestError, ServedEpisode
from outrider.service.state import State

MAX_OPEN = 4096
MAX_CALLS = 1000
_IDLE_SECONDS = 2
_UNANSWERED = "the agent gave up on a call before the model had answered it"


class _Head(BaseModel):
    """All of an open recording but its turns, which are stored one by one."""

    episode: ServedEpisode
    temperature: float
    seed: int
    calls: int = 0
    failure: str | None = None
    """Why the latest call got no reply, if it got none."""


@dataclass
class _Open:
    head: _Head
    transcript: Transcript
    policy: Policy
    lease: ExitStack
    began: float
    expiry: asyncio.TimerHandle
    stored_turns: int = 0
    calls_running: int = 0
    is_ending: bool = False

    @property
    def failure(self) -> str | None:
        return _UNANSWERED if self.calls_running else self.head.failure

    def rest_if_idle(self, calls: int) -> None:
        if calls == self.transcript.calls and not self.calls_running:
            self.policy.rest()


class Recordings:
    """A recording is open until its outcome is posted or the episode timeout passes, across restarts.

    Each reply is stored before the agent gets it.
    """

    def __init__(self, state: State, pool: Pool, limits: Limits, breaker: Breaker) -> None:
        self._state, self._pool, self._limits, self._breaker = state, pool, limits, breaker
        self._open: dict[str, _Open] = {}
        self._expiring: set[asyncio.Task[None]] = set()

    async def resume(self, is_same_model: bool) -> None:
        for id, head, turns in await self._state.call(Ledger.open_recordings):
            recording = self._add(id, _Head.model_validate_json(head))
            recording.transcript.restore([*map(Turn.model_validate_json, turns)], recording.head.calls)
            recording.stored_turns = len(turns)
            if not is_same_model:
                await self._end(id, stop=Stop.POLICY_ERROR, error="the service restarted with another model")

    def close(self) -> None:
        for id in list(self._open):
            self._close(id)

    async def start(self, request: RecordingRequest) -> str:
        if len(self._open) >= MAX_OPEN:
            raise RequestError(429, f"{MAX_OPEN:,} recordings are open: end some", retry_after=5)
        group = request.task_id if request.group is None else request.group
        episode = ServedEpisode(task_id=request.task_id, sample=request.sample, group=group)
        seed = secrets.randbits(31) if request.seed is None else request.seed
        id, head = (
            secrets.token_urlsafe(24),
            _Head(episode=episode, temperature=request.temperature, seed=seed),
        )
        try:
            await self._keep(id, self._add(id, head))
        except RequestError:
            self._close(id)
            raise
        return id

    def find(self, id: str) -> _Open:
        if id not in self._open:
            raise RequestError(404, "there is no such open recording: it has ended or expired")
        return self._open[id]

    async def reply(self, id: str, request: chat_api.ChatRequest, connection: Request) -> Reply:
        recording = self.find(id)
        if recording.transcript.calls >= MAX_CALLS:
            raise RequestError(400, f"a recording may hold {MAX_CALLS:,} calls")
        caps = request.max_completion_tokens or request.max_tokens, self._limits.max_reply_tokens
        stop = request.stop_strings() + self._limits.stop
        sampling = Sampling(recording.head.temperature, min(filter(None, caps), default=None), stop)
        messages = [message.message() for message in request.messages]
        tools, may_call = request.offered_tools(), request.tool_choice != "none"
        recording.calls_running += 1
        try:
            # After a kill, this tells that the agent was left waiting.
            await self._keep(id, recording)
            number = recording.transcript.calls + 1
            reply = await self._ask(
                recording, recording.transcript.reply(messages, tools, sampling, may_call=may_call)
            )
            if not await connection.is_disconnected():
                recording.head.failure = None
            elif number == recording.transcript.calls:
                recording.head.failure = _UNANSWERED
            return reply
        finally:
            recording.calls_running -= 1
            loop = asyncio.get_running_loop()
            loop.call_later(_IDLE_SECONDS, recording.rest_if_idle, recording.transcript.calls)
            try:
                await self._keep(id, recording)
            except RequestError as error:
                recording.head.failure = str(error)
                raise

    async def _ask(self, recording: _Open, call: Awaitable[Reply]) -> Reply:
        try:
            reply = await call
        except ContextFullError:
            raise
        except PolicyError as error:
            failure = recording.head.failure = explain(error)
            self._breaker.failed(failure)
            if isinstance(error, PassingError):
                raise RequestError(503, failure, retry_after=1) from None
            raise RequestError(424, failure) from None
        except Exception as error:  # Templates raise what they like for turns or schemas that they refuse.
            cause = error if isinstance(error, OutriderError) else type(error).__name__
            raise RequestError(400, f"the model's template can't render this request: {cause}") from None
        self._breaker.succeeded()
        return reply

    async def end(self, id: str, outcome: Outcome) -> bytes:
        """Store the episode and return it. The same call again returns what was stored."""
        if recording := self._open.get(id):
            if failure := recording.failure:
                # An agent that lost its model did not fail at its task, whatever reward it was then given.
                await self._end(id, stop=Stop.POLICY_ERROR, error=failure)
            elif outcome.error:
                await self._end(id, stop=Stop.ENVIRONMENT_ERROR, error=outcome.error)
            else:
                reward = outcome.reward
                await self._end(id, reward=Reward(value=reward) if isinstance(reward, float) else reward)
        return await self.stored(id)

    async def stored(self, id: str) -> bytes:
        if line := await self._state.call(Ledger.recording, id):
            return line
        self.find(id)
        raise RequestError(409, "the recording is still open: post its reward first")

    def _add(self, id: str, head: _Head) -> _Open:
        """Its clock stands still while the service is down."""
        policy, used = (lease := ExitStack()).enter_context(self._pool.lease()), head.episode.seconds
        transcript = Transcript(head.episode, policy, self._limits.max_context_tokens, head.seed)
        expiry = asyncio.get_running_loop().call_later(self._limits.episode_timeout - used, self._expire, id)
        self._open[id] = _Open(head, transcript, policy, lease, time.monotonic() - used, expiry)
        return self._open[id]

    async def _keep(self, id: str, recording: _Open) -> None:
        if recording.is_ending or id not in self._open:
            return
        recording.head.episode.seconds = time.monotonic() - recording.began
        head = recording.head.model_copy(
            update={"failure": recording.failure, "calls": recording.transcript.calls}
        )
        first, turns = recording.stored_turns, recording.transcript.turns
        new = {at: turn.model_dump_json() for at, turn in enumerate(turns[first:], first)}
        await self._state.call(
            Ledger.keep_open, id, head.model_dump_json(exclude={"episode": {"spans"}}), new
        )
        recording.stored_turns = max(recording.stored_turns, first + len(new))

    async def _end(self, id: str, **ending: Any) -> None:
        recording = self._open[id]
        episode = recording.head.episode.model_copy(
            update={"seconds": time.monotonic() - recording.began, **ending}
        )
        recording.is_ending = True
        try:
            await self._state.call(Ledger.end_recording, id, episode.line())
        finally:
            recording.is_ending = False
        self._close(id)

    def _expire(self, id: str) -> None:
        async def expire() -> None:
            with suppress(RequestError, KeyError):
                await self._end(
                    id, stop=Stop.TIME_LIMIT, error=f"not done in {self._limits.episode_timeout:g} s"
                )
            self._close(id)

        self._expiring.add(task := asyncio.create_task(expire()))
        task.add_done_callback(self._expiring.discard)

    def _close(self, id: str) -> None:
        if recording := self._open.pop(id, None):
            recording.expiry.cancel()
            recording.lease.close()


def recording_router(recordings: Recordings, model: str) -> APIRouter:
    router = APIRouter(prefix="/v1/recordings", tags=["recordings"])

    @router.post("", status_code=201)
    async def start_recording(request: Request, body: RecordingRequest | None = None) -> Recording:
        id = await recordings.start(body or RecordingRequest())
        return Recording(id=id, base_url=f"{request.base_url}v1/recordings/{id}")

    @router.post("/{id}/chat/completions")
    async def complete_chat(id: str, body: chat_api.ChatRequest, request: Request) -> Response:
        try:
            whole = chat_api.completion(await recordings.reply(id, body, request), model)
        except ContextFullError:
            message = "the messages pass this model's maximum context length"
            error = {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded"}
            return JSONResponse({"error": error}, 400)
        if body.stream:
            return Response("".join(chat_api.as_stream(whole, body)), media_type="text/event-stream")
        return JSONResponse(whole)

    @router.get("/{id}/models")
    async def list_models(id: str) -> dict[str, Any]:
        recordings.find(id)
        return {"object": "list", "data": [{"id": model, "object": "model", "created": 0, "owned_by": ""}]}

    @router.post("/{id}/reward", response_model=ServedEpisode)
    async def end_recording(id: str, body: Outcome) -> Response:
        return Response(await recordings.end(id, body), media_type="application/json")

    @router.get("/{id}", response_model=ServedEpisode)
    async def read_recording(id: str) -> Response:
        return Response(await recordings.stored(id), media_type="application/json")

    return router
