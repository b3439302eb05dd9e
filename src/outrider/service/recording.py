"""An episode that someone else's agent drives: each call to the model joins it where its history fits."""

from collections.abc import Sequence
from dataclasses import replace

from pydantic import BaseModel

from outrider.core.digest import derive_seed
from outrider.core.episode import Episode, Span
from outrider.core.messages import Message, with_call_ids
from outrider.core.tools import Tool
from outrider.inference.policy import Policy, Prompt, Reply, Sampling
from outrider.rollouts.recorder import Recorder

DEFAULT_REPLY_TOKENS = 1024


class Turn(BaseModel):
    """What one call added to an episode."""

    reply: Message
    spans: list[Span]


class Transcript:
    """Calls may overlap, repeat, or belong to sub-agents. One that fits no earlier call starts a branch.

    The episode's `messages` are those of the latest call. Its spans hold every call.
    """

    def __init__(self, episode: Episode, policy: Policy, window: int, seed: int) -> None:
        self._episode, self._policy, self._seed = episode, policy, seed
        self._window = min(window, policy.window or window)
        self._recorders = [Recorder(policy.format, (), self._window, episode.spans)] if policy.format else []
        self._said: dict[str, Message] = {}
        self.calls = 0
        self.turns: list[Turn] = []
        self._spans_in_turns = 0

    def restore(self, turns: Sequence[Turn], calls: int) -> None:
        """Take back stored turns. The next call starts a branch, since the template may have changed."""
        self.calls = calls
        for turn in turns:
            self._episode.spans += turn.spans
            self._add_turn(turn.reply)

    def _add_turn(self, reply: Message) -> None:
        self._said[_echo(reply)] = reply
        self.turns.append(Turn(reply=reply, spans=self._episode.spans[self._spans_in_turns :]))
        self._spans_in_turns = len(self._episode.spans)

    async def reply(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, may_call: bool
    ) -> Reply:
        """Sample and record one reply, or raise `ContextFullError` or `PolicyError`."""
        episode, number = self._episode, self.calls
        self.calls += 1
        sampling = replace(sampling, seed=derive_seed(self._seed, episode.sample, number))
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

    async def _recorded(self, request: Prompt, number: int) -> Reply:
        longest = max(self._recorders, key=lambda recorder: recorder.leads_to(request.messages))
        recorder = longest.fork(request.tools)
        recorder.prompt(request.messages)
        reply = await self._policy.reply(recorder.with_tokens(request, DEFAULT_REPLY_TOKENS))
        message, completion = reply.message, reply.completion
        assert completion is not None
        if message.tool_calls and (request.must_answer or any(call.error for call in message.tool_calls)):
            # The API has no place for a broken call, so it reaches the agent as the text that it is.
            message = recorder.fork(()).read(completion, request.sampling.stop)
        message = with_call_ids(message, number)
        recorder.record(completion, message)
        self._recorders.append(recorder)
        return replace(reply, message=message)


def _echo(message: Message) -> str:
    """Return what any client keeps of a message."""
    return message.model_dump_json(exclude={"reasoning"})
