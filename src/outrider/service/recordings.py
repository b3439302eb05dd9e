"""The recording proxy: an agent's own calls to the model, kept as a trainable episode."""

import asyncio
import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from outrider.core.episode import Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.policies.connection import PassingError
from outrider.policies.policy import Policy, Reply, Sampling
from outrider.rollouts.limits import Limits
from outrider.rollouts.pool import Pool
from outrider.rollouts.transcript import Transcript
from outrider.service import chat_api
from outrider.service.ledger import Ledger
from outrider.service.schema import Outcome, Recording, RecordingRequest, RequestError, ServedEpisode
from outrider.service.state import State

MAX_OPEN = 4096
MAX_CALLS = 1000
_IDLE_SECONDS = 2
_UNANSWERED = "the agent gave up on a call before the model had answered it"


@dataclass
class _Open:
    episode: ServedEpisode
    transcript: Transcript
    temperature: float
    policy: Policy
    lease: ExitStack
    began: float = field(default_factory=time.monotonic)
    expiry: asyncio.TimerHandle = field(init=False)
    failure: str | None = None
    """Why the latest call got no reply, if it got none."""
    calls_running: int = 0

    def rest_if_idle(self, calls: int) -> None:
        if calls == self.transcript.calls and not self.calls_running:
            self.policy.rest()


class Recordings:
    """An open recording lives in memory, until its outcome is posted or the episode timeout passes."""

    def __init__(self, state: State, pool: Pool, limits: Limits) -> None:
        self._state, self._pool, self._limits = state, pool, limits
        self._open: dict[str, _Open] = {}

    def start(self, request: RecordingRequest) -> str:
        if len(self._open) >= MAX_OPEN:
            raise RequestError(429, f"{MAX_OPEN:,} recordings are open: end some", retry_after=5)
        id, lease = secrets.token_urlsafe(24), ExitStack()
        group = request.task_id if request.group is None else request.group
        episode = ServedEpisode(task_id=request.task_id, sample=request.sample, group=group)
        seed = secrets.randbits(31) if request.seed is None else request.seed
        policy = lease.enter_context(self._pool.lease())
        transcript = Transcript(episode, policy, self._limits.max_context_tokens, seed)
        recording = self._open[id] = _Open(episode, transcript, request.temperature, policy, lease)
        recording.expiry = asyncio.get_running_loop().call_later(
            self._limits.episode_timeout, self._close, id
        )
        return id

    def find(self, id: str) -> _Open:
        if id not in self._open:
            raise RequestError(
                404, "there is no such open recording: it has ended, expired, or met a restart"
            )
        return self._open[id]

    async def reply(self, id: str, request: chat_api.ChatRequest, connection: Request) -> Reply:
        recording = self.find(id)
        if recording.transcript.calls >= MAX_CALLS:
            raise RequestError(400, f"a recording may hold {MAX_CALLS:,} calls")
        caps = request.max_completion_tokens or request.max_tokens, self._limits.max_reply_tokens
        stop = request.stop_strings() + self._limits.stop
        sampling = Sampling(recording.temperature, min(filter(None, caps), default=None), stop)
        messages = [message.message() for message in request.messages]
        recording.calls_running += 1
        number = recording.transcript.calls + 1
        try:
            reply = await recording.transcript.reply(
                messages, request.offered_tools(), sampling, may_call=request.tool_choice != "none"
            )
        except ContextFullError:
            raise
        except PolicyError as error:
            recording.failure = explain(error)
            if isinstance(error, PassingError):
                raise RequestError(503, recording.failure, retry_after=1) from None
            raise RequestError(424, recording.failure) from None
        except Exception as error:  # Templates raise what they like for turns or schemas that they refuse.
            cause = error if isinstance(error, OutriderError) else type(error).__name__
            raise RequestError(400, f"the model's template can't render this request: {cause}") from None
        finally:
            recording.calls_running -= 1
            loop = asyncio.get_running_loop()
            loop.call_later(_IDLE_SECONDS, recording.rest_if_idle, recording.transcript.calls)
        if not await connection.is_disconnected():
            recording.failure = None
        elif number == recording.transcript.calls:
            recording.failure = _UNANSWERED
        return reply

    async def end(self, id: str, outcome: Outcome) -> bytes:
        """Store the episode and return it. The same call again returns what was stored."""
        if recording := self._open.get(id):
            episode, reward = recording.episode, outcome.reward
            episode.seconds = time.monotonic() - recording.began
            failure = _UNANSWERED if recording.calls_running else recording.failure
            if error := failure or outcome.error:
                # An agent that lost its model did not fail at its task, whatever reward it was then given.
                stop = Stop.POLICY_ERROR if failure else Stop.ENVIRONMENT_ERROR
                ending: dict[str, Any] = {"stop": stop, "error": error}
            else:
                ending = {"reward": Reward(value=reward) if isinstance(reward, float) else reward}
            await self._state.call(Ledger.add_recording, id, episode.model_copy(update=ending).line())
            self._close(id)
        return await self.stored(id)

    async def stored(self, id: str) -> bytes:
        if line := await self._state.call(Ledger.recording, id):
            return line
        self.find(id)
        raise RequestError(409, "the recording is still open: post its reward first")

    def _close(self, id: str) -> None:
        if recording := self._open.pop(id, None):
            recording.expiry.cancel()
            recording.lease.close()


def recording_router(recordings: Recordings, model: str) -> APIRouter:
    router = APIRouter(prefix="/v1/recordings", tags=["recordings"])

    @router.post("", status_code=201)
    async def start_recording(request: Request, body: RecordingRequest | None = None) -> Recording:
        id = recordings.start(body or RecordingRequest())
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
