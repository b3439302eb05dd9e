"""One episode that someone else's agent drives, whichever API it speaks."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate

from pydantic import BaseModel

from outrider.core.digest import derive_seed, digest
from outrider.core.episode import Event, Span
from outrider.core.messages import Message, with_call_ids
from outrider.inference.policy import Prompt, Reply, Sampling
from outrider.inference.pool.pool import Pool
from outrider.rollouts.conversation import SizeEstimate
from outrider.rollouts.limits import Limits
from outrider.rollouts.recorder import Recorder
from outrider.rollouts.tracing import trace
from outrider.service.schema import ServedEpisode
from outrider.service.wire import ModelAnswer, ModelCall

_DEFAULT_REPLY_TOKENS = 1024
UNANSWERED = "the agent gave up on a call before the model had answered it"


class Head(BaseModel):
    """All of an open recording but its turns, which are stored one by one."""

    episode: ServedEpisode
    temperature: float
    seed: int
    calls: int = 0
    failure: str | None = None
    """Why the latest call got no reply, if it got none."""


class _Remembered(BaseModel):
    """The conversation before a reply, as what it `adds` to an earlier one, so each message is kept once."""

    id: str
    follows: str
    adds: list[Message]


class StoredTurn(BaseModel):
    """What one call added to an episode."""

    reply: Message
    spans: list[Span]
    remembered: _Remembered | None = None


class OpenRecording:
    """Each call to the model joins the episode where its history fits.

    Calls may overlap, repeat, or belong to sub-agents. One that fits no earlier call starts a branch, as does
    the first after a restart, since the template may have changed. The episode's `messages` are those of the
    latest call, and its spans hold every call.
    """

    def __init__(
        self, head: Head, turns: Sequence[StoredTurn], pool: Pool, limits: Limits, expire: Callable[[], None]
    ) -> None:
        self.head, self._limits, self._lease = head, limits, ExitStack()
        self._policy = policy = self._lease.enter_context(pool.lease())
        episode, window = head.episode, min(filter(None, [limits.max_context_tokens, policy.window]))
        self._recorders = [Recorder(policy.format, (), window, episode.spans)] if policy.format else []
        self._said: dict[str, Message] = {}
        """Each reply by its echo, and by its place, since the same words may follow other reasoning."""
        self._conversations: dict[str, list[Message]] = {}
        self.turns: list[StoredTurn] = []
        self._spans_in_turns = 0
        for turn in turns:
            episode.spans += turn.spans
            self._add_turn(turn.reply, turn.remembered)
        self.stored_turns, self.calls_running, self.is_ending = len(turns), 0, False
        # Its clock stands still while the service is down.
        self._began = time.monotonic() - episode.seconds
        self._expiry = asyncio.get_running_loop().call_later(limits.episode_timeout - episode.seconds, expire)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def failure(self) -> str | None:
        return UNANSWERED if self.calls_running else self.head.failure

    async def reply(self, call: ModelCall) -> ModelAnswer:
        """Sample and record one reply, or raise `ContextFullError` or `PolicyError`."""
        episode, number, limits = self.head.episode, self.head.calls, self._limits
        self.head.calls += 1
        longest = min(filter(None, [call.max_tokens, limits.max_reply_tokens]), default=None)
        seed = derive_seed(self.head.seed, episode.sample, number)
        sampling = Sampling(self.head.temperature, longest, call.stop + limits.stop, seed)
        history = self._as_said(call.messages)
        request = Prompt(call.messages, call.tools, sampling, must_answer=not call.may_call)
        episode.trace.append(event := Event("model", "", round(self.seconds, 4), 0.0, []))
        try:
            if self._recorders:
                reply = await self._recorded(replace(request, messages=history), number)
            else:
                reply = await self._policy.reply(request)
        finally:
            event.seconds = round(max(0.0, self.seconds - event.start), 4)
        event.prompt_tokens, event.completion_tokens = reply.prompt_tokens, reply.completion_tokens
        id = secrets.token_hex(12)
        self._add_turn(reply.message, self._remembered(id, call.to_remember))
        episode.messages = [*history, reply.message]
        self._said[_places(episode.messages)[-1]] = reply.message
        episode.calls += reply.message.tool_calls
        episode.answer = None if reply.message.tool_calls else reply.message.content.strip()
        episode.turns += 1
        episode.prompt_tokens += reply.prompt_tokens
        episode.completion_tokens += reply.completion_tokens
        return ModelAnswer(reply, id, self._stop_string(reply, call.stop))

    def size(self, call: ModelCall) -> int:
        """Count the tokens that the call's prompt would have. For a chat endpoint it is an estimate."""
        if not self._recorders:
            return SizeEstimate(call.tools).tokens(call.messages)
        history = self._as_said(call.messages)
        return self._leading_to(history).fork(call.tools).size(history)

    def recall(self, id: str) -> Sequence[Message] | None:
        return self._conversations.get(id)

    def rest_if_idle(self, calls: int) -> None:
        if calls == self.head.calls and not self.calls_running:
            self._policy.rest()

    def trace(self, ended: ServedEpisode) -> None:
        trace(ended, "recorded", self._policy)

    def close(self) -> None:
        self._expiry.cancel()
        self._lease.close()

    def _as_said(self, messages: Sequence[Message]) -> list[Message]:
        """Clients drop reasoning when they send a reply back, which is no reason to begin a branch."""
        return [
            self._said.get(place) or self._said.get(_echo(each), each) if each.role == "assistant" else each
            for each, place in zip(messages, _places(messages), strict=True)
        ]

    def _leading_to(self, messages: Sequence[Message]) -> Recorder:
        return max(self._recorders, key=lambda recorder: recorder.leads_to(messages))

    async def _recorded(self, request: Prompt, number: int) -> Reply:
        recorder = self._leading_to(request.messages).fork(request.tools)
        recorder.prompt(request.messages)
        reply = await self._policy.reply(recorder.with_tokens(request, _DEFAULT_REPLY_TOKENS))
        message, completion = reply.message, reply.completion
        assert completion is not None
        if message.tool_calls and (request.must_answer or any(call.error for call in message.tool_calls)):
            # No API has a place for a broken call, so it reaches the agent as the text that it is.
            message = recorder.fork(()).read(completion, request.sampling.stop)
        message = with_call_ids(message, number)
        recorder.record(completion, message)
        self._recorders.append(recorder)
        return replace(reply, message=message)

    def _stop_string(self, reply: Reply, strings: Sequence[str]) -> str | None:
        if not (self._policy.format and reply.completion and reply.completion.finish == "stop"):
            return None
        text = self._policy.format.decode(reply.completion.ids)
        return min((each for each in strings if each in text), key=text.index, default=None)

    def _remembered(self, id: str, messages: Sequence[Message] | None) -> _Remembered | None:
        if messages is None:
            return None
        history, known = self._as_said(messages), self._conversations
        follows = next((key for key in reversed(known) if history[: len(known[key])] == known[key]), "")
        return _Remembered(id=id, follows=follows, adds=history[len(known.get(follows, ())) :])

    def _add_turn(self, reply: Message, remembered: _Remembered | None) -> None:
        spans = self.head.episode.spans
        self._said[_echo(reply)] = reply
        if remembered:
            earlier = self._conversations.get(remembered.follows, ())
            self._conversations[remembered.id] = [*earlier, *remembered.adds, reply]
        self.turns.append(StoredTurn(reply=reply, spans=spans[self._spans_in_turns :], remembered=remembered))
        self._spans_in_turns = len(spans)


def _places(messages: Sequence[Message]) -> list[str]:
    """Name each message by all that a client keeps of the conversation up to its end."""
    return [*accumulate(map(_echo, messages), digest, initial="")][1:]


def _echo(message: Message) -> str:
    """Return what any client keeps of a message. Some sort a call's arguments."""
    return json.dumps(message.model_dump(exclude={"reasoning"}), sort_keys=True)
