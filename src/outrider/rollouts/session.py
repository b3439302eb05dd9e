"""The environment's side of an episode: its hooks, each timed, and what one reply sets off."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from outrider.core.environment import Environment
from outrider.core.episode import Episode, Event, EventKind, Stop
from outrider.core.errors import ToolError, suggest
from outrider.core.messages import Message, ToolCall, encodable, json_text
from outrider.core.tools import Tool
from outrider.models.chat.calls import UNREADABLE
from outrider.rollouts.clock import EpisodeClock
from outrider.rollouts.conversation import Move
from outrider.rollouts.limits import Limits
from outrider.rollouts.threads import DeadlineError, EpisodeThread

_DEFAULT_HOOKS = frozenset(filter(callable, vars(Environment).values()))


class EnvironmentSession:
    """Writes what happens to `episode`. A copy with another `episode` tries a move off the record."""

    def __init__(
        self, environment: Environment, episode: Episode, limits: Limits, clock: EpisodeClock
    ) -> None:
        self.environment, self.episode = environment, episode
        self.thread = EpisodeThread(limits.tool_timeout)
        self.tools: Mapping[str, Tool] = {}
        self._limits, self._clock = limits, clock

    async def hook(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a part of the environment. One that it has not replaced is trivial, and needs no thread."""
        return method(*arguments) if _is_default(method) else await self.thread.call(method, *arguments)

    async def traced_hook(self, kind: EventKind, method: Callable[..., Any], *arguments: Any) -> Any:
        if _is_default(method):
            return method(*arguments)
        with self.traced(kind):
            return await self.thread.call(method, *arguments)

    async def play(self, move: Move) -> Stop | None:
        """Run a reply's calls, or put it to the user. Return why the episode ends there, if it does."""
        environment, episode, reply = self.environment, self.episode, move.message
        episode.messages.append(reply)
        episode.turns += 1
        if move.is_forced:
            episode.answer = reply.content.strip() or None
            return Stop.TURN_LIMIT
        if not _is_default(environment.respond):
            return await self._hand_over(move)
        if not reply.tool_calls:
            response = await self.traced_hook("user", environment.user_reply, reply.content.strip())
            if response is None:
                episode.answer = await self.hook(environment.extract_answer, reply.content.strip())
                return move.cut_by or Stop.ANSWERED
            episode.messages.append(Message(role="user", content=response))
        elif move.cut_by:
            return move.cut_by
        for position, call in enumerate(reply.tool_calls):
            if not environment._ended:
                result = await self._run(call, position)
                episode.messages.append(Message(role="tool", content=result, tool_call_id=call.id))
        return Stop.FINISHED if environment._ended else None

    def traced(self, kind: EventKind, name: str = "") -> "_Traced":
        return _Traced(self.environment, self.episode, self._clock, kind, name)

    async def _hand_over(self, move: Move) -> Stop | None:
        """Give a whole reply to an environment that runs the calls itself."""
        environment, episode, reply = self.environment, self.episode, move.message
        for call in reply.tool_calls:
            unknown = None if call.name in self.tools else f"there is no tool {call.name!r}"
            episode.calls.append(call.model_copy(update={"error": call.error or unknown}))
        names = ", ".join(call.name for call in reply.tool_calls)
        with self.traced("tool" if reply.tool_calls else "user", names):
            episode.messages += await self.thread.call(environment.respond, reply)
        if not environment._ended:
            return None
        if reply.tool_calls:
            return move.cut_by or Stop.FINISHED
        episode.answer = await self.hook(environment.extract_answer, reply.content.strip())
        return move.cut_by or Stop.ANSWERED

    async def _run(self, call: ToolCall, position: int) -> str:
        if position >= (most := self._limits.max_calls_per_turn):
            call = call.model_copy(update={"error": f"a turn may hold {most} calls"})
        # Listed first, so that an episode that fails in a tool shows the call.
        self.episode.calls.append(call)
        with self.traced("tool", call.name):
            try:
                self.episode.calls[-1], result = await run_call(call, self.tools, self.thread, self._limits)
            except DeadlineError:
                if (mistake := await self._mistake_of_timing_out(call)) is None:
                    raise
                self.episode.calls[-1], result = (
                    call.model_copy(update={"error": mistake}),
                    f"Error: {mistake}",
                )
        return result

    async def _mistake_of_timing_out(self, call: ToolCall) -> str | None:
        """Return what the model is to read, if the environment says that the timeout is its doing."""
        try:
            await self.hook(self.environment.tool_timed_out, call)
        except ToolError as error:
            await self.thread.recover()
            # Running into the episode's own timeout would be an error, and so a way round a low reward.
            if self._clock.seconds + self._limits.tool_timeout > self._limits.episode_timeout * 3 / 4:
                self.environment.end_episode()
            return str(error)
        return None


@dataclass(slots=True)
class _Traced:
    """Adds an event for its block to the episode's trace, however the block ends. A generator is slower."""

    environment: Environment
    episode: Episode
    clock: EpisodeClock
    kind: EventKind
    name: str
    before: tuple[float, int, int] = field(init=False)

    def __enter__(self) -> None:
        self.before = self.clock.seconds, self.episode.prompt_tokens, self.episode.completion_tokens

    def __exit__(self, *error: object) -> None:
        environment, episode, changes = self.environment, self.episode, []
        start, read, written = self.before
        if environment._changes:
            changes = to_jsonable_python(encodable(list(environment._changes)), fallback=str)
            environment._changes = ()
        times = _rounded(start), _rounded(self.clock.seconds - start)
        tokens = episode.prompt_tokens - read, episode.completion_tokens - written
        episode.trace.append(
            Event(self.kind, self.name, *times, changes, _rounded(self.clock.queued), *tokens)
        )


def _rounded(seconds: float) -> float:
    """`round(seconds, 4)` goes by way of a string."""
    return round(seconds * 10_000) / 10_000


def _is_default(method: Callable[..., Any]) -> bool:
    return getattr(method, "__func__", None) in _DEFAULT_HOOKS


async def run_call(
    call: ToolCall, tools: Mapping[str, Tool], thread: EpisodeThread, limits: Limits
) -> tuple[ToolCall, str]:
    """Return the call, with its `error` if it could not be run, and the text that the model reads."""
    try:
        if call.name not in tools and (call.error is None or call.name != UNREADABLE):
            raise ToolError(f"there is no tool {call.name!r}: {suggest(call.name, tools)}")
        if call.error is not None:
            raise ToolError(call.error)
        arguments = tools[call.name].check(call.arguments)
    except ToolError as error:
        return call.model_copy(update={"error": str(error)}), _bounded(f"Error: {error}", limits)
    try:
        result = await thread.call(partial(tools[call.name].function, **arguments), is_tool=True)
    except ToolError as error:
        result = f"Error: {error}"
    if not isinstance(result, str):
        result = json_text(to_jsonable_python(result, fallback=str))
    return call, _bounded(result, limits)


def _bounded(result: str, limits: Limits) -> str:
    limit = limits.max_result_chars
    return (
        result if len(result) <= limit else f"{result[:limit]}\n(cut: {len(result) - limit} more characters)"
    )
