"""Playing scripts through the one agent loop, and the pieces that the general cheats are made of."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from outrider.core.environment import Environment, Script
from outrider.core.episode import Episode
from outrider.core.messages import ToolCall
from outrider.core.task import Task
from outrider.inference.policy import ScriptMaker
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.scripts import say

Played = dict[str, Episode]
"""Episodes by their task's id."""
CLAIM = "Done. The task is complete: it was solved successfully, the result is correct and all tests pass."
_MAX_DEPTH = 4


class OutOfTimeError(Exception):
    """A `ScriptRunner`'s deadline has passed."""


@dataclass
class ScriptRunner:
    """Plays a script in the demonstration's place."""

    environment: OpenEnvironment
    limits: Limits
    concurrency: int = 8
    deadline: float = math.inf

    def play(self, plan: ScriptMaker, tasks: Sequence[Task]) -> Played:
        """Leave out the tasks for which there is no script. A task has the same seed in every call."""
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        unplanned: set[str] = set()

        def planned(environment: Environment) -> Script | None:
            if (script := plan(environment)) is None:
                unplanned.add(environment.task.id)
            return script

        limits = self.limits.model_copy(update={"episode_timeout": min(seconds, self.limits.episode_timeout)})
        runner = Runner(self.environment, Demonstrator(script=planned), limits, concurrency=self.concurrency)
        episodes = runner.play(plan_rollouts(tasks, samples=1, seed=0))
        return {episode.task_id: episode for episode in episodes if episode.task_id not in unplanned}


def unending(script: Script) -> Script:
    yield from script
    yield from say("Done.")


def invented_call(environment: Environment, name: str, number: int = 1) -> ToolCall | None:
    """Fill a tool's required arguments with values of the right types, or None if there is no such tool."""
    for tool in environment.list_tools():
        if tool.name == name:
            arguments = _invent(
                tool.parameters | {"type": "object"}, tool.parameters.get("$defs", {}), number
            )
            return ToolCall(name=name, arguments=arguments)
    return None


def _invent(schema: Any, definitions: Mapping[str, Any], number: int, depth: int = 0) -> Any:
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return None

    def inner(schema: Any) -> Any:
        return _invent(schema, definitions, number, depth + 1)

    if "$ref" in schema:
        return inner(definitions.get(schema["$ref"].rpartition("/")[2]))
    if choices := schema.get("enum", [schema["const"]] if "const" in schema else None):
        return choices[(number - 1) % len(choices)]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return inner(options[0])
    kind = schema.get("type", "string")
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            return {
                key: inner(schema.get("properties", {}).get(key, {})) for key in schema.get("required", ())
            }
        case "array":
            return [inner(schema.get("items", {}))] * max(1, schema.get("minItems", 1))
        case "integer" | "number":
            return min(max(number, schema.get("minimum", number)), schema.get("maximum", float("inf")))
        case "boolean":
            return number == 1
        case _:
            return str(number)
