"""A policy written as code, for tests and demonstrations."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from outrider.core.digest import digest, source_code
from outrider.core.environment import Script
from outrider.core.errors import PolicyError
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Policy, Reply, Sampling

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat

Action = str | ToolCall | Message


class ScriptedPolicy(ChatPolicy):
    """Plays a list of actions in order, or asks a function that sees the messages so far.

    An action is a string (a message), a `ToolCall`, or a whole assistant `Message`.
    """

    def __init__(self, script: Sequence[Action] | Callable[[Sequence[Message]], Action]) -> None:
        self._script, self.needs_whole_history = script, not callable(script)

    def fingerprint(self) -> str:
        if not callable(self._script):
            return digest(list(self._script))
        captured = (cell.cell_contents for cell in getattr(self._script, "__closure__", None) or ())
        return digest(
            source_code(self._script), [value for value in captured if isinstance(value, str | float | int)]
        )

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        if callable(self._script):
            return _reply(self._script(messages))
        if (turn := sampling.turn) >= len(self._script):
            raise PolicyError(f"the script has no action for turn {turn + 1}")
        return _reply(self._script[turn])


class Demonstrator(Policy):
    """Plays each episode from its environment's `demonstrate`, as the tokens that would have said it."""

    def __init__(self, format: "ChatFormat | None" = None, window: int | None = None) -> None:
        self.format, self.window = format, window

    @staticmethod
    def advance(script: Script, observation: str | None) -> Reply:
        """Run the script to its next action. It may block, so the loop calls this off the event loop."""
        try:
            return _reply(next(script) if observation is None else script.send(observation))
        except StopIteration:
            raise PolicyError("the demonstration gave up") from None


def _reply(action: Action) -> Reply:
    if isinstance(action, str):
        return Reply(Message(role="assistant", content=action))
    if isinstance(action, ToolCall):
        return Reply(Message(role="assistant", tool_calls=(action,)))
    return Reply(action)
