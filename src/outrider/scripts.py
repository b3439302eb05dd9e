"""Scripted agents that ignore what they are told, for environments' cheats and the audit's."""

from collections.abc import Iterable

from outrider.core.environment import Script
from outrider.core.messages import ToolCall


def say(text: str) -> Script:
    """No script runs out, since a simulated user may keep replying."""
    while True:
        yield text


def act(calls: Iterable[ToolCall], then: str = "Done.") -> Script:
    for call in calls:
        yield ToolCall(name=call.name, arguments=call.arguments)
    yield from say(then)
