"""The one agent loop. Training, evaluation, demonstrations and `ask` all play their episodes here."""

import asyncio
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from outrider.core.environment import Environment
from outrider.core.episode import Episode, Reward, Stop
from outrider.core.errors import ContextFullError, PolicyError, ToolError, explain, raised_at, suggest
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.policies.calls import UNREADABLE
from outrider.policies.policy import Policy
from outrider.rollouts.limits import Limits
from outrider.rollouts.speaker import Speaker
from outrider.rollouts.worker import DeadlineError, EpisodeWorker


async def run_episode(
    environment: Environment, policy: Policy, limits: Limits, temperature: float, *, scored: bool = True
) -> Episode:
    """Play the environment's task to a named stop. A failure is recorded in the episode, never raised."""
    play = _Play(environment, policy, limits, temperature)
    episode, started = play.episode, time.monotonic()
    deadline = asyncio.timeout(limits.episode_timeout)
    blame = Stop.ENVIRONMENT_ERROR
    try:
        async with deadline:
            await play.hook(environment.setup)
            episode.stop = await play.converse()
            blame = Stop.SCORE_ERROR
            if scored:
                episode.reward = _checked(await play.hook(environment.score, episode))
    except Exception as error:
        if deadline.expired():
            episode.stop, episode.error = Stop.TIME_LIMIT, f"not done in {limits.episode_timeout:g} s"
        elif blame is Stop.SCORE_ERROR or not isinstance(error, DeadlineError | PolicyError):
            episode.stop, episode.error = blame, _describe(error)
        else:
            episode.stop = Stop.POLICY_ERROR if isinstance(error, PolicyError) else Stop.TOOL_TIMEOUT
            episode.error = str(error)
    finally:
        await play.clean_up()
    episode.seconds = time.monotonic() - started
    return episode


class _Play:
    def __init__(self, environment: Environment, policy: Policy, limits: Limits, temperature: float) -> None:
        task = environment.task
        self.episode = Episode(
            task_id=task.id, sample=environment.rollout.sample, topic=task.topic, cluster=task.cluster
        )
        self._environment, self._policy, self._limits = environment, policy, limits
        self._temperature = temperature
        if limits.max_turns:
            # Its prompt and its reward may depend on the limit.
            vars(environment)["max_turns"] = limits.max_turns
        self._worker = EpisodeWorker(limits.tool_timeout)

    async def hook(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a part of the environment. One that it has not replaced is trivial, and needs no thread."""
        if getattr(method, "__func__", method) in vars(Environment).values():
            return method(*arguments)
        return await self._worker.call(method, *arguments)

    async def converse(self) -> Stop:
        environment, episode, messages = self._environment, self.episode, self.episode.messages
        tools = {tool.name: tool for tool in await self.hook(environment.list_tools)}
        speaker = Speaker(
            self._policy,
            environment,
            [*tools.values()],
            episode,
            self._worker,
            self._limits,
            self._temperature,
        )
        messages += _opening(environment)
        while True:
            out_of_turns = episode.turns >= (self._limits.max_turns or environment.max_turns)
            if out_of_turns and environment.answer_prefix is None:
                return Stop.TURN_LIMIT
            view = await self.hook(environment.rewrite_history, tuple(messages))
            try:
                reply, cut_by = await speaker.speak(view, environment.answer_prefix if out_of_turns else None)
            except ContextFullError:
                return Stop.CONTEXT_LIMIT
            if out_of_turns:
                episode.answer = reply.content.strip() or None
                return Stop.TURN_LIMIT
            if not reply.tool_calls:
                response = await self.hook(environment.user_reply, reply.content.strip())
                if response is None:
                    episode.answer = reply.content.strip()
                    return cut_by or Stop.ANSWERED
                messages.append(Message(role="user", content=response))
            elif cut_by:
                return cut_by
            for position, call in enumerate(reply.tool_calls):
                if not environment._ended:
                    result = await self._run(call, position, tools)
                    messages.append(Message(role="tool", content=self._bounded(result), tool_call_id=call.id))
            if environment._ended:
                return Stop.FINISHED

    async def clean_up(self) -> None:
        try:
            await self.hook(self._environment.teardown)
        except Exception as error:
            if self.episode.error is None:
                self.episode.stop, self.episode.reward = Stop.ENVIRONMENT_ERROR, None
                self.episode.error = _describe(error)
        finally:
            self._worker.close()

    async def _run(self, call: ToolCall, position: int, tools: Mapping[str, Tool]) -> str:
        try:
            if position >= self._limits.max_calls_per_turn:
                raise ToolError(f"a turn may hold {self._limits.max_calls_per_turn} calls")
            if call.name not in tools and (call.error is None or call.name != UNREADABLE):
                raise ToolError(f"there is no tool {call.name!r}: {suggest(call.name, tools)}")
            if call.error is not None:
                raise ToolError(call.error)
            arguments = tools[call.name].check(call.arguments)
        except ToolError as error:
            self.episode.calls.append(call.model_copy(update={"error": str(error)}))
            return f"Error: {error}"
        self.episode.calls.append(call)
        try:
            result = await self._worker.call(tools[call.name].function, **arguments)
        except ToolError as error:
            return f"Error: {error}"
        if isinstance(result, str):
            return result
        return json.dumps(to_jsonable_python(result, fallback=str), ensure_ascii=False)

    def _bounded(self, result: str) -> str:
        limit = self._limits.max_result_chars
        return (
            result
            if len(result) <= limit
            else f"{result[:limit]}\n(cut: {len(result) - limit} more characters)"
        )


def _opening(environment: Environment) -> list[Message]:
    prompt = environment.task.prompt
    messages = [Message(role="user", content=prompt)] if isinstance(prompt, str) else list(prompt)
    if not environment.instructions:
        return messages
    own = [messages.pop(0).content] if messages and messages[0].role == "system" else []
    return [Message(role="system", content="\n\n".join([environment.instructions, *own])), *messages]


def _checked(reward: object) -> Reward:
    if not isinstance(reward, Reward):
        raise TypeError(f"score returned {reward!r}: return a Reward")
    if not all(map(math.isfinite, [reward.value, *reward.parts.values(), *reward.metrics.values()])):
        raise ValueError(f"the reward is not finite: {reward!r}")
    return reward


def _describe(error: Exception) -> str:
    """Name the error and the line that raised it, which is all that a stored episode can keep."""
    if isinstance(error, DeadlineError):
        return str(error)
    return explain(error) + raised_at(error)
