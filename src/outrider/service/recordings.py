"""The recording proxy: an agent's own calls to the model, kept as an episode that can be trained on."""

import asyncio
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from outrider.core.episode import Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.inference.connection import TransientError
from outrider.inference.pool.pool import Pool
from outrider.rollouts.limits import Limits
from outrider.service import chat_api, messages_api, responses_api
from outrider.service.open_recording import UNANSWERED, Head, OpenRecording, StoredTurn
from outrider.service.scheduler import CircuitBreaker
from outrider.service.schema import Outcome, Recording, RecordingRequest, RequestError, ServedEpisode
from outrider.service.state import State, StateDatabase
from outrider.service.wire import CONTEXT_FULL, ModelAnswer, ModelCall

MAX_OPEN = 4096
MAX_CALLS = 1000
_IDLE_SECONDS = 2


class Recordings:
    """A recording is open until its outcome is posted or the episode timeout passes, across restarts.

    Each reply is stored before the agent gets it.
    """

    def __init__(self, state: State, pool: Pool, limits: Limits, breaker: CircuitBreaker) -> None:
        self._state, self._pool, self._limits, self._breaker = state, pool, limits, breaker
        self._open: dict[str, OpenRecording] = {}
        self._expiring: set[asyncio.Task[None]] = set()

    async def resume(self, is_same_model: bool) -> None:
        for id, head, turns in await self._state.call(StateDatabase.open_recordings):
            self._add(id, Head.model_validate_json(head), [*map(StoredTurn.model_validate_json, turns)])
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
        head = Head(episode=episode, temperature=request.temperature, seed=seed)
        try:
            await self._keep(id, self._add(id, head))
        except RequestError:
            self._close(id)
            raise
        return id

    def find(self, id: str) -> OpenRecording:
        if id not in self._open:
            raise RequestError(404, "there is no such open recording: it has ended or expired")
        return self._open[id]

    async def reply(self, id: str, call: ModelCall, connection: Request) -> ModelAnswer:
        recording = self.find(id)
        if recording.head.calls >= MAX_CALLS:
            raise RequestError(400, f"a recording may hold {MAX_CALLS:,} calls")
        recording.calls_running += 1
        try:
            # After a kill, this tells that the agent was left waiting.
            await self._keep(id, recording)
            number = recording.head.calls + 1
            answer = await self._ask(recording, call)
            if not await connection.is_disconnected():
                recording.head.failure = None
            elif number == recording.head.calls:
                recording.head.failure = UNANSWERED
            return answer
        finally:
            recording.calls_running -= 1
            loop = asyncio.get_running_loop()
            loop.call_later(_IDLE_SECONDS, recording.rest_if_idle, recording.head.calls)
            try:
                await self._keep(id, recording)
            except RequestError as error:
                recording.head.failure = str(error)
                raise

    def count_tokens(self, id: str, call: ModelCall) -> int:
        recording = self.find(id)
        with _refusing_bad_prompts():
            return recording.size(call)

    async def _ask(self, recording: OpenRecording, call: ModelCall) -> ModelAnswer:
        try:
            with _refusing_bad_prompts():
                answer = await recording.reply(call)
        except PolicyError as error:
            failure = recording.head.failure = explain(error)
            self._breaker.failed(failure)
            if isinstance(error, TransientError):
                raise RequestError(503, failure, retry_after=1) from None
            raise RequestError(424, failure) from None
        self._breaker.succeeded()
        return answer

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

    def _add(self, id: str, head: Head, turns: Sequence[StoredTurn] = ()) -> OpenRecording:
        self._open[id] = OpenRecording(head, turns, self._pool, self._limits, partial(self._expire, id))
        return self._open[id]

    async def _keep(self, id: str, recording: OpenRecording) -> None:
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
        if not recording.is_ending:
            recording.trace(episode)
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


@contextmanager
def _refusing_bad_prompts() -> Iterator[None]:
    try:
        yield
    except ContextFullError:
        raise RequestError(400, CONTEXT_FULL) from None
    except PolicyError:
        raise
    except Exception as error:  # Templates raise what they like for turns or schemas that they refuse.
        cause = error if isinstance(error, OutriderError) else type(error).__name__
        raise RequestError(400, f"the model's template can't render this request: {cause}") from None


def recording_router(recordings: Recordings, model: str) -> APIRouter:
    router = APIRouter(prefix="/v1/recordings", tags=["recordings"])

    @router.post("", status_code=201)
    async def start_recording(request: Request, body: RecordingRequest | None = None) -> Recording:
        id = await recordings.start(body or RecordingRequest())
        return Recording(id=id, base_url=f"{request.base_url}v1/recordings/{id}")

    @router.post("/{id}/reward", response_model=ServedEpisode)
    async def end_recording(id: str, body: Outcome) -> Response:
        return Response(await recordings.end(id, body), media_type="application/json")

    @router.get("/{id}", response_model=ServedEpisode)
    async def read_recording(id: str) -> Response:
        return Response(await recordings.stored(id), media_type="application/json")

    router.include_router(agents := _agent_router(recordings, model), prefix="/{id}")
    # Anthropic's SDK adds this to a base URL, and OpenAI's does not.
    router.include_router(agents, prefix="/{id}/v1", include_in_schema=False)
    return router


def _agent_router(recordings: Recordings, model: str) -> APIRouter:
    """The routes that the agent calls, which need no token."""
    router = APIRouter()

    @router.post("/chat/completions")
    async def complete_chat(id: str, body: chat_api.ChatRequest, request: Request) -> Response:
        whole = chat_api.completion((await recordings.reply(id, body.call(), request)).reply, model)
        return _send(whole, chat_api.as_stream(whole, body) if body.stream else None)

    @router.post("/responses")
    async def create_response(id: str, body: responses_api.ResponsesRequest, request: Request) -> Response:
        answer = await recordings.reply(id, body.call(recordings.find(id).recall), request)
        whole = responses_api.response(answer, body, model)
        return _send(whole, responses_api.as_stream(whole) if body.stream else None)

    @router.post("/responses/input_tokens")
    async def count_input_tokens(id: str, body: responses_api.ResponsesRequest) -> dict[str, Any]:
        count = recordings.count_tokens(id, body.call(recordings.find(id).recall))
        return {"object": "response.input_tokens", "input_tokens": count}

    @router.post("/messages")
    async def create_message(id: str, body: messages_api.MessagesRequest, request: Request) -> Response:
        body.refuse_prefill()
        whole = messages_api.message(await recordings.reply(id, body.call(), request), body, model)
        return _send(whole, messages_api.as_stream(whole) if body.stream else None)

    @router.post("/messages/count_tokens")
    async def count_message_tokens(id: str, body: messages_api.MessagesRequest) -> dict[str, Any]:
        return {"input_tokens": recordings.count_tokens(id, body.call())}

    @router.get("/models")
    async def list_models(id: str) -> dict[str, Any]:
        recordings.find(id)
        for_openai = {"id": model, "object": "model", "created": 0, "owned_by": ""}
        for_anthropic = {"type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"}
        return {"object": "list", "data": [for_openai | for_anthropic], "has_more": False}

    return router


def _send(whole: dict[str, Any], events: Iterable[str] | None) -> Response:
    if events is None:
        return Response(json.dumps(whole), media_type="application/json")
    return Response("".join(events), media_type="text/event-stream")
