"""The one agent loop. Training, evaluation, demonstrations and `ask` all play their episodes here."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_jsonable_python

from outrider.core.environment import Environment, TimeLimits
from outrider.core.episode import Episode, Event, EventKind, Reward, Stop
from outrider.core.errors import ContextFullError, PolicyError
from outrider.core.messages import Message, ToolCall, encodable
from outrider.core.tools import Tool
from outrider.policies.policy import Policy
from outrider.rollouts.calling import run_call
from outrider.rollouts.limits import Limits
from outrider.rollouts.passage import Passage
from outrider.rollouts.speaker import Speaker
from outrider.rollouts.worker import DeadlineError, EpisodeWorker

_DEFAULT_HOOKS = frozenset(filter(callable, vars(Environment).values()))


async def run_episode(
    environment: Environment,
    policy: Policy,
    limits: Limits,
    temperature: float,
    *,
    scored: bool = True,
    passage: Passage | None = None,
) -> Episode:
    """Play the environment's task to a named stop. A failure is recorded in the episode, never raised."""
    passage = passage or Passage()
    play = _Play(environment, policy, limits, temperature, passage)
    episode, deadline = play.episode, passage.start(limits.episode_timeout)
    blame = Stop.ENVIRONMENT_ERROR
    try:
        async with deadline:
            await play.traced_hook("setup", environment.setup)
            await passage.enter("run")
            episode.stop = await play.converse()
            blame = Stop.SCORE_ERROR
            if scored:
                await passage.enter("score")
                episode.reward = _checked(await play.traced_hook("score", environment.score, episode))
    except Exception as error:
        if deadline.expired():
            episode.stop, episode.error = Stop.TIME_LIMIT, f"not done in {limits.episode_timeout:g} s"
        elif blame is Stop.SCORE_ERROR or not isinstance(error, DeadlineError | PolicyError):
            episode.stop, episode.error = blame, play.describe(error)
        else:
            episode.stop = Stop.POLICY_ERROR if isinstance(error, PolicyError) else Stop.TOOL_TIMEOUT
            episode.error = str(error)
    finally:
        passage.is_ending = True
        await play.clean_up()
    episode.seconds = passage.seconds
    return episode


class _Play:
    def __init__(
        self, environment: Environment, policy: Policy, limits: Limits, temperature: float, passage: Passage
    ) -> None:
        task = environment.task
        self.episode = Episode(
            task_id=task.id, sample=environment.rollout.sample, topic=task.topic, cluster=task.cluster
        )
        self._environment, self._policy, self._limits = environment, policy, limits
        self._temperature, self._passage = temperature, passage
        if limits.max_turns:
            # Its prompt and its reward may depend on the limit.
            vars(environment)["max_turns"] = limits.max_turns
        vars(environment)["time_limits"] = TimeLimits(limits.tool_timeout, limits.episode_timeout)
        self._worker = EpisodeWorker(limits.tool_timeout)

    async def hook(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a part of the environment. One that it has not replaced is trivial, and needs no thread."""
        return method(*arguments) if _is_default(method) else await self._worker.call(method, *arguments)

    async def traced_hook(self, kind: EventKind, method: Callable[..., Any], *arguments: Any) -> Any:
        if _is_default(method):
            return method(*arguments)
        with self._traced(kind):
            return await self._worker.call(method, *arguments)

    def describe(self, error: Exception) -> str:
        return str(error) if isinstance(error, DeadlineError) else self._passage.describe(error)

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
            forced_start = environment.answer_prefix if out_of_turns else None
            try:
                with self._traced("model"):
                    reply, cut_by = await speaker.speak(view, forced_start)
            except ContextFullError:
                return Stop.CONTEXT_LIMIT
            self._passage.observe(reply)
            if out_of_turns:
                episode.answer = reply.content.strip() or None
                return Stop.TURN_LIMIT
            if not reply.tool_calls:
                response = await self.traced_hook("user", environment.user_reply, reply.content.strip())
                if response is None:
                    episode.answer = reply.content.strip()
                    return cut_by or Stop.ANSWERED
                messages.append(Message(role="user", content=response))
            elif cut_by:
                return cut_by
            for position, call in enumerate(reply.tool_calls):
                if not environment._ended:
                    result = await self._run(call, position, tools)
                    messages.append(Message(role="tool", content=result, tool_call_id=call.id))
            if environment._ended:
                return Stop.FINISHED

    async def clean_up(self) -> None:
        try:
            await self.hook(self._environment.teardown)
        except Exception as error:
            if self.episode.error is None:
                self.episode.stop, self.episode.reward = Stop.ENVIRONMENT_ERROR, None
                self.episode.error = self.describe(error)
        finally:
            self._worker.close()

    async def _run(self, call: ToolCall, position: int, tools: Mapping[str, Tool]) -> str:
        if position >= (most := self._limits.max_calls_per_turn):
            call = call.model_copy(update={"error": f"a turn may hold {most} calls"})
        # Listed first, so that an episode that fails in a tool shows the call.
        self.episode.calls.append(call)
        with self._traced("tool", call.name):
            self.episode.calls[-1], result = await run_call(call, tools, self._worker, self._limits)
        return result

    @contextmanager
    def _traced(self, kind: EventKind, name: str = "") -> Iterator[None]:
        environment, start = self._environment, self._passage.seconds
        try:
            yield
        finally:
            changes = []
            if environment._changes:
                changes = to_jsonable_python(encodable(list(environment._changes)), fallback=str)
                environment._changes = ()
            seconds = round(self._passage.seconds - start, 4)
            event = Event(kind=kind, name=name, start=round(start, 4), seconds=seconds, changes=changes)
            self.episode.trace.append(event)


def _is_default(method: Callable[..., Any]) -> bool:
    return getattr(method, "__func__", None) in _DEFAULT_HOOKS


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
    if not reward.is_finite:
        raise ValueError(f"the reward is not finite: {reward!r}")
    return reward
