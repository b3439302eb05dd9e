"""A policy written as code, for tests and demonstrations."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from outrider.core.digest import digest, source_code
from outrider.core.environment import Environment, Script
from outrider.core.errors import PolicyError
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Policy, Prompt, Reply, Sampling, ScriptMaker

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
            return Reply(as_message(self._script(messages)))
        if (turn := sampling.turn) >= len(self._script):
            raise PolicyError(f"the script has no action for turn {turn + 1}")
        return Reply(as_message(self._script[turn]))


def demonstration(environment: Environment) -> Script | None:
    return environment.demonstrate()


class Demonstrator(Policy):
    """Plays each episode from a script. With a `format`, the tokens that would have said it are recorded."""

    is_demonstration = True

    def __init__(
        self,
        format: "ChatFormat | None" = None,
        window: int | None = None,
        script: ScriptMaker = demonstration,
    ) -> None:
        self.format, self.window, self._script = format, window, script

    async def reply(self, prompt: Prompt) -> Reply:
        assert prompt.follow is not None
        return Reply(await prompt.follow(self._script))


def as_message(action: Action) -> Message:
    if isinstance(action, str):
        return Message(role="assistant", content=action)
    return Message(role="assistant", tool_calls=(action,)) if isinstance(action, ToolCall) else action
