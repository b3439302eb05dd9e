"""The recording proxy: an agent's own calls to the model, kept as an episode that can be trained on."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from outrider.core.digest import derive_seed
from outrider.core.episode import Reward, Span, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.core.messages import Message, with_call_ids
from outrider.core.tools import Tool
from outrider.inference.connection import TransientError
from outrider.inference.policy import Prompt, Reply, Sampling
from outrider.inference.pool.pool import Pool
from outrider.rollouts.limits import Limits
from outrider.rollouts.recorder import Recorder
from outrider.service import chat_api
from outrider.service.scheduler import CircuitBreaker
from outrider.service.schema import Outcome, Recording, RecordingRequest, RequestError, ServedEpisode
from outrider.service.state import State, StateDatabase

MAX_OPEN = 4096
MAX_CALLS = 1000
_DEFAULT_REPLY_TOKENS = 1024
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


class _StoredTurn(BaseModel):
    """What one call added to an episode."""

    reply: Message
    spans: list[Span]


class _OpenRecording:
    """An episode that someone else's agent drives. Each call to the model joins it where its history fits.

    Calls may overlap, repeat, or belong to sub-agents. One that fits no earlier call starts a branch, as does
    the first after a restart, since the template may have changed. The episode's `messages` are those of the
    latest call, and its spans hold every call.
    """

    def __init__(
        self,
        head: _Head,
        turns: Sequence[_StoredTurn],
        pool: Pool,
        limits: Limits,
        expire: Callable[[], None],
    ) -> None:
        self.head, self._lease = head, ExitStack()
        self._policy = policy = self._lease.enter_context(pool.lease())
        episode, window = head.episode, min(filter(None, [limits.max_context_tokens, policy.window]))
        self._recorders = [Recorder(policy.format, (), window, episode.spans)] if policy.format else []
        self._said: dict[str, Message] = {}
        self.turns: list[_StoredTurn] = []
        self._spans_in_turns = 0
        for turn in turns:
            episode.spans += turn.spans
            self._add_turn(turn.reply)
        self.stored_turns, self.calls_running, self.is_ending = len(turns), 0, False
        # Its clock stands still while the service is down.
        self._began = time.monotonic() - episode.seconds
        self._expiry = asyncio.get_running_loop().call_later(limits.episode_timeout - episode.seconds, expire)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def failure(self) -> str | None:
        return _UNANSWERED if self.calls_running else self.head.failure

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, may_call: bool
    ) -> Reply:
        """Sample and record one reply, or raise `ContextFullError` or `PolicyError`."""
        episode, number = self.head.episode, self.head.calls
        self.head.calls += 1
        sampling = replace(sampling, seed=derive_seed(self.head.seed, episode.sample, number))
        # Clients drop reasoning when they send a reply back, which is no reason to begin a branch.
        history = [self._said.get(_echo(message), message) for message in messages]
        request = Prompt(messages, tools, sampling, must_answer=not may_call)
        if self._recorders:
            reply = await self._recorded(replace(request, messages=history), number)
        else:
            reply = await self._policy.reply(request)
        self._add_turn(reply.message)
        episode.messages = [*history, reply.message]
        episode.calls += reply.message.tool_calls
        episode.answer = None if reply.message.tool_calls else reply.message.content.strip()
        episode.turns += 1
        episode.prompt_tokens += reply.prompt_tokens
        episode.completion_tokens += reply.completion_tokens
        return reply

    def rest_if_idle(self, calls: int) -> None:
        if calls == self.head.calls and not self.calls_running:
            self._policy.rest()

    def close(self) -> None:
        self._expiry.cancel()
        self._lease.close()

    async def _recorded(self, request: Prompt, number: int) -> Reply:
        longest = max(self._recorders, key=lambda recorder: recorder.leads_to(request.messages))
        recorder = longest.fork(request.tools)
        recorder.prompt(request.messages)
        reply = await self._policy.reply(recorder.with_tokens(request, _DEFAULT_REPLY_TOKENS))
        message, completion = reply.message, reply.completion
        assert completion is not None
        if message.tool_calls and (request.must_answer or any(call.error for call in message.tool_calls)):
            # The API has no place for a broken call, so it reaches the agent as the text that it is.
            message = recorder.fork(()).read(completion, request.sampling.stop)
        message = with_call_ids(message, number)
        recorder.record(completion, message)
        self._recorders.append(recorder)
        return replace(reply, message=message)

    def _add_turn(self, reply: Message) -> None:
        spans = self.head.episode.spans
        self._said[_echo(reply)] = reply
        self.turns.append(_StoredTurn(reply=reply, spans=spans[self._spans_in_turns :]))
        self._spans_in_turns = len(spans)


class Recordings:
    """A recording is open until its outcome is posted or the episode timeout passes, across restarts.

    Each reply is stored before the agent gets it.
    """

    def __init__(self, state: State, pool: Pool, limits: Limits, breaker: CircuitBreaker) -> None:
        self._state, self._pool, self._limits, self._breaker = state, pool, limits, breaker
        self._open: dict[str, _OpenRecording] = {}
        self._expiring: set[asyncio.Task[None]] = set()

    async def resume(self, is_same_model: bool) -> None:
        for id, head, turns in await self._state.call(StateDatabase.open_recordings):
            self._add(id, _Head.model_validate_json(head), [*map(_StoredTurn.model_validate_json, turns)])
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
        id = secrets.token_urlsafe(24)
        head = _Head(episode=episode, temperature=request.temperature, seed=seed)
        try:
            await self._keep(id, self._add(id, head))
        except RequestError:
            self._close(id)
            raise
        return id

    def find(self, id: str) -> _OpenRecording:
        if id not in self._open:
            raise RequestError(404, "there is no such open recording: it has ended or expired")
        return self._open[id]

    async def reply(self, id: str, request: chat_api.ChatRequest, connection: Request) -> Reply:
        recording = self.find(id)
        if recording.head.calls >= MAX_CALLS:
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
            number = recording.head.calls + 1
            reply = await self._ask(recording, recording.reply(messages, tools, sampling, may_call=may_call))
            if not await connection.is_disconnected():
                recording.head.failure = None
            elif number == recording.head.calls:
                recording.head.failure = _UNANSWERED
            return reply
        finally:
            recording.calls_running -= 1
            loop = asyncio.get_running_loop()
            loop.call_later(_IDLE_SECONDS, recording.rest_if_idle, recording.head.calls)
            try:
                await self._keep(id, recording)
            except RequestError as error:
                recording.head.failure = str(error)
                raise

    async def _ask(self, recording: _OpenRecording, call: Awaitable[Reply]) -> Reply:
        try:
            reply = await call
        except ContextFullError:
            raise
        except PolicyError as error:
            failure = recording.head.failure = explain(error)
            self._breaker.failed(failure)
            if isinstance(error, TransientError):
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
        if line := await self._state.call(StateDatabase.recording, id):
            return line
        self.find(id)
        raise RequestError(409, "the recording is still open: post its reward first")

    def _add(self, id: str, head: _Head, turns: Sequence[_StoredTurn] = ()) -> _OpenRecording:
        self._open[id] = _OpenRecording(head, turns, self._pool, self._limits, partial(self._expire, id))
        return self._open[id]

    async def _keep(self, id: str, recording: _OpenRecording) -> None:
        if recording.is_ending or id not in self._open:
            return
        recording.head.episode.seconds = recording.seconds
        head = recording.head.model_copy(update={"failure": recording.failure})
        first, turns = recording.stored_turns, recording.turns
        new = {at: turn.model_dump_json() for at, turn in enumerate(turns[first:], first)}
        await self._state.call(
            StateDatabase.keep_open, id, head.model_dump_json(exclude={"episode": {"spans"}}), new
        )
        recording.stored_turns = max(recording.stored_turns, first + len(new))

    async def _end(self, id: str, **ending: Any) -> None:
        recording = self._open[id]
        episode = recording.head.episode.model_copy(update={"seconds": recording.seconds, **ending})
        recording.is_ending = True
        try:
            await self._state.call(StateDatabase.end_recording, id, episode.line())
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
            recording.close()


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


def _echo(message: Message) -> str:
    """Return what any client keeps of a message."""
    return message.model_dump_json(exclude={"reasoning"})
