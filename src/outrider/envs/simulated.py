"""The base of environments whose tasks come from a seeded simulator that knows each one's truth."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field

from outrider import Environment, Task, Tool, ToolError

BLANK = "(blank)"
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Kind = TypeVar("Kind")


class SimulatedEnvironment(Environment):
    seed: Annotated[int, Field(ge=0)] = 0
    """Another population of tasks."""
    train_tasks: Count = 4000
    """The size of the train split."""
    dev_tasks: Count = 200
    """The size of the dev split."""
    test_tasks: Count = 400
    """The size of the test split."""
    blank_results: bool = False
    """A control: every tool works, and its result is withheld."""

    added_options: ClassVar[Mapping[str, Any]] = {"blank_results": False}
    safeguards = ("blank_results",)

    def count(self, split: str) -> int:
        return {"train": self.train_tasks, "dev": self.dev_tasks, "test": self.test_tasks}[split]

    def draw(self, split: str, kinds: Sequence[Kind]) -> Iterator[tuple[str, Kind, int]]:
        """Yield each task's id, kind and seed. Kinds come in shuffled rounds, so a small split has all."""
        rng, order = random.Random(f"{self.seed} {split}"), [*kinds]
        for number in range(self.count(split)):
            if not (at := number % len(order)):
                rng.shuffle(order)
            yield f"{split}-{number}", order[at], rng.getrandbits(52)

    def offer(self, tools: Iterable[Tool]) -> list[Tool]:
        """Pass the tools through this in `list_tools`, for `blank_results`."""
        if not self.blank_results:
            return [*tools]
        return [replace(tool, function=partial(_blanked, tool.function)) for tool in tools]

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        return ["Tool results were blanked, as a control."] * self.blank_results


def _blanked(function: Callable[..., str], /, **arguments: Any) -> str:
    with suppress(ToolError):  # Its message may tell something too.
        function(**arguments)
    return BLANK
