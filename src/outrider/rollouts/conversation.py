"""Gets one episode's replies from any kind of policy, through the recorder if it has tokens."""

import json
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from outrider.core.digest import derive_seed
from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode, Stop
from outrider.core.errors import ContextFullError, PolicyError, explain
from outrider.core.messages import Message, with_call_ids
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Completion, Policy, Reply, Sampling, TokenPolicy
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.event_loop import side_by_side
from outrider.rollouts.limits import Limits
from outrider.rollouts.recorder import Recorder
from outrider.rollouts.threads import EpisodeThread

_Said = tuple[Reply, Completion | None]
TextScript = Callable[[Callable[[str], bool]], str]
"""Writes a text, given a test of whether one is short enough."""


class Move(NamedTuple):
    """A reply, its tokens, the limit that cut it off, and what an oracle made of it."""

    message: Message
    completion: Completion | None
    cut_by: Stop | None
    is_forced: bool
    reward: float | None = None


class Conversation:
    """Adds the tokens of each reply, and their cost, to the episode."""

    def __init__(
        self,
        policy: Policy,
        environment: Environment,
        tools: Sequence[Tool],
        episode: Episode,
        worker: EpisodeThread,
        limits: Limits,
        temperature: float,
    ) -> None:
        self._policy, self._environment, self._tools = policy, environment, tools
        self._episode, self._worker = episode, worker
        self.window = min(limits.max_context_tokens, policy.window or limits.max_context_tokens)
        self._sampling = Sampling(temperature, limits.max_reply_tokens, limits.stop)
        self._script: Script | None = None
        self._recorder = Recorder(policy.format, tools, self.window, episode.spans) if policy.format else None
        self._before_last_turn = self._recorder
        self._estimate = SizeEstimate(tools)

    @property
    def reply_tokens(self) -> int:
        allowance = self._policy.format.reply_allowance if self._policy.format else 0
        return self._sampling.max_tokens or self._environment.max_reply_tokens + allowance

    def size(self, view: Sequence[Message]) -> int:
        """Count a prompt's tokens, or estimate them if the policy has no format."""
        return self._recorder.size(view) if self._recorder else self._estimate.tokens(view)

    async def propose(self, view: Sequence[Message], forced_start: str | None, count: int) -> list[Move]:
        """Return `count` replies to one prompt, or raise `ContextFullError`. `keep` records them."""
        episode = self._episode
        self._before_last_turn = self._recorder.fork(self._tools) if self._recorder else None
        prompt = self._recorder.prompt(view, forced_start or "") if self._recorder else []
        replies = await self._together(
            [self._reply(view, len(prompt), forced_start, candidate) for candidate in range(count)]
        )
        episode.prompt_tokens += len(prompt) or sum(reply.prompt_tokens for reply, _ in replies)
        moves = []
        for reply, completion in replies:
            episode.completion_tokens += len(completion.ids) if completion else reply.completion_tokens
            window_full = completion is not None and len(prompt) + len(completion.ids) >= self.window
            cut_by = (Stop.CONTEXT_LIMIT if window_full else Stop.REPLY_LIMIT) if reply.cut_off else None
            message = with_call_ids(reply.message, episode.turns)
            moves.append(Move(message, completion, cut_by, is_forced=forced_start is not None))
        return moves

    def keep(self, moves: Sequence[Move]) -> None:
        """Record the tokens of proposed moves. The conversation goes on from the last."""
        *others, played = moves
        if self._recorder and played.completion:
            rivals = [(move.completion, move.reward) for move in others if move.completion]
            self._recorder.record(played.completion, played.message, played.reward, rivals)

    async def aside(self, view: Sequence[Message], start: str, tokens: int, script: TextScript) -> str:
        """Get a text that begins with `start`, and is no turn. Its tokens are a branch, and are trained on.

        `view` adds to the last turn's prompt. In a demonstration, `script` writes the text.
        """
        policy, episode = self._policy, self._episode
        seed = derive_seed(self._environment.rollout.seed, episode.sample, episode.turns, "aside")
        sampling = Sampling(self._sampling.temperature, tokens, seed=seed)
        if isinstance(policy, ChatPolicy):
            # A model that reasons may spend a short limit before it writes a word.
            for attempt in sampling, replace(sampling, max_tokens=None):
                with _blaming_policy():
                    reply = await policy.chat(view, self._tools, attempt, must_answer=True)
                episode.prompt_tokens += reply.prompt_tokens
                episode.completion_tokens += reply.completion_tokens
                if reply.message.content.strip() or not reply.cut_off:
                    break
            return f"{start} {reply.message.content.strip().removeprefix(start).lstrip()}"
        assert self._before_last_turn is not None
        assert policy.format is not None
        format = policy.format
        recorder = self._before_last_turn.fork(self._tools)
        prompt = recorder.prompt(view, start)
        if isinstance(policy, TokenPolicy):
            with _blaming_policy():
                completion = await recorder.sample(policy, sampling, tokens)
        else:
            room = min(tokens, self.window - len(prompt))
            text = script(lambda text: len(_forced_reply(format, text, start)) <= room)
            completion = Completion(_forced_reply(format, text, start), None, "end")
        message = recorder.fork(()).read(completion)
        recorder.record(completion, message)
        episode.prompt_tokens += len(prompt)
        episode.completion_tokens += len(completion.ids)
        return message.content

    async def _together(self, replies: Sequence[Coroutine[Any, Any, _Said]]) -> list[_Said]:
        if len(replies) == 1:
            return [await replies[0]]
        # The engine batches what is in flight. The episode has one place, and each other reply needs one.
        extra = [-1] * (len(replies) - 1)
        self._policy.reserve(len(extra))
        async with side_by_side() as group:
            tasks = [group.create_task(reply) for reply in replies]
            for task in tasks:
                task.add_done_callback(lambda _: self._policy.reserve(extra.pop() if extra else 0))
        return [task.result() for task in tasks]

    async def _reply(
        self, view: Sequence[Message], prompt_length: int, forced_start: str | None, candidate: int
    ) -> _Said:
        policy, episode, sampling = self._policy, self._episode, self._sampling
        place = (episode.turns, candidate) if candidate else (episode.turns,)
        seed = derive_seed(self._environment.rollout.seed, episode.sample, *place)
        if isinstance(policy, TokenPolicy):
            assert self._recorder is not None
            default = self._environment.max_reply_tokens
            sampling = replace(sampling, seed=seed, pattern=self._pattern(policy.format, forced_start))
            with _blaming_policy():
                completion = await self._recorder.sample(policy, sampling, default)
            message = self._recorder.read(completion, sampling.stop)
            return Reply(message, cut_off=completion.finish == "length"), completion
        if isinstance(policy, ChatPolicy):
            shown = tuple(episode.messages) if policy.needs_whole_history else view
            sampling = replace(sampling, turn=episode.turns)
            with _blaming_policy():
                reply = await policy.chat(shown, self._tools, sampling, must_answer=forced_start is not None)
            self._estimate.learn(view, reply.prompt_tokens)
        else:
            reply = await self._demonstrate()
        return reply, self._transcribe(reply.message, prompt_length, forced_start)

    def _pattern(self, format: ChatFormat, forced_start: str | None) -> str | None:
        if self._sampling.temperature or not (grammar := self._environment.reply_grammar()):
            return None
        if forced_start:
            return grammar.answer
        return format.reply_pattern(grammar, self._environment.answer_prefix or "", self._tools)

    async def _demonstrate(self) -> Reply:
        observation = self._episode.messages[-1].content if self._script else None
        self._script = self._script or await self._worker.call(self._environment.demonstrate)
        if self._script is None:
            raise PolicyError("the environment has no demonstration for this task")
        reply: Reply = await self._worker.call(Demonstrator.advance, self._script, observation)
        return reply

    def _transcribe(
        self, message: Message, prompt_length: int, forced_start: str | None
    ) -> Completion | None:
        """Return the tokens that would have said a scripted message."""
        if self._policy.format is None or self._recorder is None:
            return None
        if forced_start:
            ids = _forced_reply(self._policy.format, message.content, forced_start)
        else:
            ids = self._recorder.write_reply(message)
        if prompt_length + len(ids) > self.window:
            raise ContextFullError
        if isinstance(self._policy, ChatPolicy) and len(ids) > self.reply_tokens:
            # Another model said it. Ours would be cut off, so it must not learn to say it.
            raise PolicyError(f"a reply is over the limit of {self.reply_tokens} tokens (max_reply_tokens)")
        return Completion(ids, None, "end")


def _forced_reply(format: ChatFormat, text: str, start: str) -> list[int]:
    return [*format.encode(format.escape(text.removeprefix(start))), format.end_id]


@contextmanager
def _blaming_policy() -> Iterator[None]:
    try:
        yield
    except ContextFullError:
        raise
    except Exception as error:
        raise PolicyError(explain(error)) from error


_MESSAGE_BYTES = 16
_USUAL, _FEWEST, _MOST = 1 / 3, 1 / 8, 1 / 2
"""Tokens for each byte."""


class SizeEstimate:
    """Starts at three bytes a token, and then follows what the endpoint reports, if that is credible."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools, self._tokens_per_byte, self._overhead = tools, _USUAL, 0.0

    def tokens(self, messages: Sequence[Message]) -> int:
        return round(self._overhead + self._bytes(messages) * self._tokens_per_byte)

    def learn(self, messages: Sequence[Message], reported_tokens: int) -> None:
        if reported_tokens <= 0 or not messages:
            return
        size = self._bytes(messages)
        # Too few, and the server leaves out what it cached or cut. Too many, and it adds text of its own.
        self._tokens_per_byte = (
            _USUAL if reported_tokens < size * _FEWEST else min(reported_tokens / size, _MOST)
        )
        self._overhead = max(0.0, reported_tokens - size * self._tokens_per_byte)

    def _bytes(self, messages: Sequence[Message]) -> int:
        texts = [json.dumps(tool.schema(), default=str) for tool in self._tools]
        for message in messages:
            texts += [message.content, *(f"{call.name}{call.arguments}" for call in message.tool_calls)]
        return sum(len(text.encode()) + _MESSAGE_BYTES for text in texts)
