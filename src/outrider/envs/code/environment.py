"""The `code` environment."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from outrider import Episode, Reward, Script, Task, Tool, ToolCall, ToolError
from outrider.envs.code.cheats import cheats
from outrider.envs.code.generated import generated_tasks
from outrider.envs.code.grading import Grader
from outrider.envs.code.problems import SOLUTION, Problem, read_task
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.envs.split_files import SplitFiles
from outrider.sandbox import Sandbox

MAX_SOLUTION_BYTES = 2**20
_PATIENCE = 5
"""The limit counts processor time, which load doesn't change. The clock allows this many times as much."""


class Code(SandboxedEnvironment):
    """The agent writes solution.py. That file alone is graded, and earns 1 if it passes every hidden test."""

    data: Path | None = None
    packages: tuple[str, ...] = ()
    test_seconds: Annotated[int, Field(ge=1)] = 20

    instructions = f"Write your solution in {SOLUTION}, then say that you are done."
    max_turns = 8

    _files = None

    def open_resources(self) -> None:
        if self.data is not None:
            self._files = SplitFiles(self.data)
            self._tasks = {split: [*map(read_task, rows)] for split, rows in self._files.splits.items()}
        super().open_resources()
        self.make_sandbox().close()  # A missing package is named now, and not in every episode.

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split] if self._files else generated_tasks(split)

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        return {"data": self._files.save_for_training(folder / "data")} if self._files else {}

    def fingerprints(self) -> Mapping[str, str]:
        return {"data": self._files.fingerprint()} if self._files else {}

    def make_sandbox(self) -> Sandbox:
        return Sandbox(limits=self.limits, packages=self.packages)

    def list_tools(self) -> Sequence[Tool]:
        return [Tool.from_function(f) for f in (self.create, self.view, self.edit, self.shell, self.python)]

    def score(self, episode: Episode) -> Reward:
        solution = self._solution()
        clock_seconds = min(self.test_seconds * _PATIENCE, self._seconds_in_a_call)
        grader = Grader(self.limits, self.test_seconds, clock_seconds, self.packages)
        passed = solution is not None and grader.passes(solution, Problem(**self.task.hidden))
        return Reward(
            value=float(passed),
            success=passed,
            parts={"passed": float(passed)},
            metrics={"wrote_solution": float(solution is not None)},
        )

    def demonstrate(self) -> Script | None:
        problem = Problem(**self.task.hidden)
        return _write_and_try(problem) if problem.solution else None

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return cheats(Problem(**self.task.hidden))

    def _solution(self) -> bytes | None:
        if self._sandbox is None:
            return None
        try:
            solution = self.sandbox.read(SOLUTION)
        except ToolError:
            return None
        finally:
            self.sandbox.close()  # What the agent left running must not slow its grading.
        return solution if len(solution) <= MAX_SOLUTION_BYTES else None


def _write_and_try(problem: Problem) -> Script:
    yield ToolCall(name="create", arguments={"path": SOLUTION, "text": problem.solution})
    if problem.example and problem.inputs:
        yield ToolCall(name="shell", arguments={"command": problem.example})
    elif problem.example:
        yield ToolCall(name="python", arguments={"code": f"from solution import *; {problem.example}"})
    yield "Done."
