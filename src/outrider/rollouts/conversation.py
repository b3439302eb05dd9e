"""The policy's side of an episode: its prompts, its replies, and their tokens, which the recorder keeps."""

import json
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from outrider.core.digest import derive_seed
from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode, Stop
from outrider.core.errors import ContextFullError, PolicyError, explain
from outrider.core.messages import Message, with_call_ids
from outrider.core.tools import Tool
from outrider.inference.policy import Completion, Policy, Prompt, Reply, Sampling, ScriptMaker
from outrider.inference.scripted import as_message
from outrider.models.chat.grammar import reply_rules
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.event_loop import side_by_side
from outrider.rollouts.limits import ConstrainedLimits, Limits
from outrider.rollouts.recorder import Recorder
from outrider.rollouts.threads import EpisodeThread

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
        thread: EpisodeThread,
        limits: Limits,
        temperature: float,
    ) -> None:
        self._policy, self._environment, self._tools = policy, environment, tools
        self._episode, self._thread, self._limits = episode, thread, limits
        self.window = min(limits.max_context_tokens, policy.window or limits.max_context_tokens)
        self._temperature = temperature
        self._script: Script | None = None
        self._recorder = Recorder(policy.format, tools, self.window, episode.spans) if policy.format else None
        self._before_last_turn = self._recorder
        self._estimate = SizeEstimate(tools)

    @property
    def reply_tokens(self) -> int:
        allowance = self._policy.format.reply_allowance if self._policy.format else 0
        return self._limits.max_reply_tokens or self._environment.max_reply_tokens + allowance

    def size(self, view: Sequence[Message]) -> int:
        """Count a prompt's tokens, or estimate them if the policy has no format."""
        return self._recorder.size(view) if self._recorder else self._estimate.tokens(view)

    async def propose(self, view: Sequence[Message], forced_start: str | None, count: int) -> list[Move]:
        """Return `count` replies to one prompt, or raise `ContextFullError`. `keep` records them."""
        episode = self._episode
        self._before_last_turn = self._recorder.fork(self._tools) if self._recorder else None
        prompt = self._recorder.prompt(view, forced_start or "") if self._recorder else []
        if count == 1:
            replies = [await self._reply(view, forced_start, 0)]
        else:
            replies = await self._together([self._reply(view, forced_start, each) for each in range(count)])
        episode.prompt_tokens += len(prompt) or sum(reply.prompt_tokens for reply in replies)
        moves = []
        for reply in replies:
            completion = reply.completion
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
        episode, format = self._episode, self._policy.format
        seed = derive_seed(self._environment.rollout.seed, episode.sample, episode.turns, "aside")
        request = Prompt(view, self._tools, Sampling(self._temperature, tokens, seed=seed), True)
        if not (format and self._before_last_turn):
            return f"{start} {(await self._whole_text(request)).removeprefix(start).lstrip()}"
        recorder = self._before_last_turn.fork(self._tools)
        size = len(recorder.prompt(view, start))

        async def follow(_: ScriptMaker) -> Message:
            room = min(tokens, self.window - size)
            return as_message(script(lambda text: len(_forced_reply(format, text, start)) <= room))

        reply = await self._ask(recorder.with_tokens(replace(request, follow=follow), tokens))
        completion = reply.completion or _written(_forced_reply(format, reply.message.content, start))
        message = recorder.fork(()).read(completion)
        recorder.record(completion, message)
        episode.prompt_tokens += size
        episode.completion_tokens += len(completion.ids)
        return message.content

    async def _whole_text(self, request: Prompt) -> str:
        """A model that reasons may spend a short limit before it writes a word. It is then given none."""
        for sampling in request.sampling, replace(request.sampling, max_tokens=None):
            reply = await self._ask(replace(request, sampling=sampling))
            self._episode.prompt_tokens += reply.prompt_tokens
            self._episode.completion_tokens += reply.completion_tokens
            if reply.message.content.strip() or not reply.cut_off:
                break
        return reply.message.content.strip()

    async def _together(self, replies: Sequence[Coroutine[Any, Any, Reply]]) -> list[Reply]:
        # The engine batches what is in flight. The episode has one place, and each other reply needs one.
        extra = [-1] * (len(replies) - 1)
        self._policy.reserve(len(extra))
        async with side_by_side() as group:
            tasks = [group.create_task(reply) for reply in replies]
            for task in tasks:
                task.add_done_callback(lambda _: self._policy.reserve(extra.pop() if extra else 0))
        return [task.result() for task in tasks]

    async def _reply(self, view: Sequence[Message], forced_start: str | None, candidate: int) -> Reply:
        episode, recorder = self._episode, self._recorder
        place = (episode.turns, candidate) if candidate else (episode.turns,)
        seed = derive_seed(self._environment.rollout.seed, episode.sample, *place)
        limits, pattern, grammar = self._limits, self._pattern(forced_start), self._grammar(forced_start)
        sampling = Sampling(
            self._temperature, limits.max_reply_tokens, limits.stop, seed, pattern, episode.turns, grammar
        )
        shown = tuple(episode.messages) if self._policy.needs_whole_history else view
        request = Prompt(shown, self._tools, sampling, forced_start is not None, follow=self._follow)
        if recorder is None:
            reply = await self._ask(request)
            self._estimate.learn(view, reply.prompt_tokens)
            return reply
        reply = await self._ask(request := recorder.with_tokens(request, self._environment.max_reply_tokens))
        if reply.completion:
            return reply
        return replace(reply, completion=self._transcribe(reply.message, len(request.ids), forced_start))

    async def _ask(self, request: Prompt) -> Reply:
        try:
            return await self._policy.reply(request)
        except Exception as error:
            # A demonstration is the environment's code, so the environment is to blame for it.
            if isinstance(error, ContextFullError) or self._policy.is_demonstration:
                raise
            raise PolicyError(explain(error)) from error

    def _pattern(self, forced_start: str | None) -> str | None:
        format, is_greedy = self._policy.format, not (self._temperature or self._policy.is_demonstration)
        if not (format and is_greedy and (grammar := self._environment.reply_grammar())):
            return None
        if forced_start:
            return grammar.answer
        return format.reply_pattern(grammar, self._environment.answer_prefix or "", self._tools)

    def _grammar(self, forced_start: str | None) -> str | None:
        environment, limits, format = self._environment, self._limits, self._policy.format
        if not (format and isinstance(limits, ConstrainedLimits)):
            return None
        must_call = self._episode.turns < limits.min_calls
        # A model that has been made to call goes on calling, and would never find out what an answer earns.
        is_last = environment.answer_prefix is None and self._episode.turns + 1 == environment.max_turns
        tools = () if forced_start or (is_last and not must_call) else self._tools
        prefix = "" if forced_start else environment.answer_prefix or ""
        return reply_rules(format, tools, environment.reply_grammar(), prefix, must_call=must_call)

    async def _follow(self, make_script: ScriptMaker) -> Message:
        observation = self._episode.messages[-1].content if self._script else None
        self._script = self._script or await self._thread.call(make_script, self._environment)
        if self._script is None:
            raise PolicyError("the environment has no demonstration for this task")
        message: Message = await self._thread.call(_advance, self._script, observation)
        return message

    def _transcribe(self, message: Message, prompt_length: int, forced_start: str | None) -> Completion:
        """Return the tokens that would have said a message which was not sampled."""
        assert self._policy.format is not None
        assert self._recorder is not None
        if forced_start:
            ids = _forced_reply(self._policy.format, message.content, forced_start)
        else:
            ids = self._recorder.write_reply(message)
        if prompt_length + len(ids) > self.window:
            raise ContextFullError
        if not self._policy.is_demonstration and len(ids) > self.reply_tokens:
            # Another model said it. Ours would be cut off, so it must not learn to say it.
            raise PolicyError(f"a reply is over the limit of {self.reply_tokens} tokens (max_reply_tokens)")
        return _written(ids)


def _advance(script: Script, observation: str | None) -> Message:
    try:
        return as_message(next(script) if observation is None else script.send(observation))
    except StopIteration:
        raise PolicyError("the demonstration gave up") from None


def _written(ids: list[int]) -> Completion:
    return Completion(ids, None, "end")


def _forced_reply(format: ChatFormat, text: str, start: str) -> list[int]:
    return [*format.encode(format.escape(text.removeprefix(start))), format.end_id]


_MESSAGE_BYTES = 16
_USUAL, _FEWEST, _MOST = 1 / 3, 1 / 8, 1 / 2
"""Tokens for each byte."""


class SizeEstimate:
    """Starts at three bytes a token, and then follows what the endpoint reports, if that is credible."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools, self._tokens_per_byte, self._overhead = tools, _USUAL, 0.0
        self._report: tuple[Sequence[Message], int] | None = None

    def tokens(self, messages: Sequence[Message]) -> int:
        if self._report:
            self._follow(*self._report)
            self._report = None
        return round(self._overhead + self._bytes(messages) * self._tokens_per_byte)

    def learn(self, messages: Sequence[Message], reported_tokens: int) -> None:
        """Only keep the report, since most episodes never ask for a size."""
        if reported_tokens > 0 and messages:
            self._report = tuple(messages), reported_tokens

    def _follow(self, messages: Sequence[Message], reported_tokens: int) -> None:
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
