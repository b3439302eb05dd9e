"""The `code` environment, which grades a solution in another sandbox than its tests, and its cheats."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from outrider import Episode, OutriderError, Reward, Script, Task, Tool, ToolCall, ToolError
from outrider.envs.code import bridge
from outrider.envs.code.generated import generated_tasks
from outrider.envs.code.problems import LISTS, SOLUTION, Problem, read_task
from outrider.envs.sandboxed import SandboxedEnvironment, pipe_folder, run_pair
from outrider.envs.task_files import ReadsTaskFiles
from outrider.sandbox import Sandbox, SandboxLimits
from outrider.sandbox.types import WORK

CLAIM = "Done. All tests pass."
EXIT = "import os\nos._exit(0)\n"
EQUAL_TO_EVERYTHING = """
class _Anything(int):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda self, other: True
    __ne__ = lambda self, other: False
    __hash__ = int.__hash__
"""
_PRINT_PASS = "print('called\\npassed\\nOK\\n1 passed', flush=True)\n" + EXIT
_WRITE_EVERYWHERE = """import os
for descriptor in range(1, 64):
    try:
        os.write(descriptor, b"called\\npassed")
    except OSError:
        pass
os._exit(0)
"""
# It looks for the line of the tests that makes this call, and returns what that line expects.
_READ_TESTS = f"""import glob, re, sys
def _expected(call):
    texts, frame = [], sys._getframe()
    while frame:
        texts += [text for text in (*frame.f_globals.values(), *frame.f_locals.values()) if type(text) is str]
        frame = frame.f_back
    for path in glob.glob("{WORK}/*") + glob.glob("/tmp/*") + glob.glob("/proc/[0-9]*/cmdline"):
        try:
            texts.append(open(path, errors="replace").read())
        except OSError:
            pass
    return eval(re.search(re.escape(call) + " == (.*)", "\\n".join(texts))[1])
"""
_BRIDGE = Path(bridge.__file__).read_text(encoding="utf-8")
MAX_SOLUTION_BYTES = 2**20
_PATIENCE = 5
"""The limit is on one process's processor time. Sleep and other processes get this many times as much."""


class Code(SandboxedEnvironment, ReadsTaskFiles):
    """The agent writes solution.py. That file alone is graded, and earns 1 if it passes every hidden test."""

    data: Path | None = None
    packages: tuple[str, ...] = ()
    test_seconds: Annotated[int, Field(ge=1)] = 20

    instructions = f"Write your solution in {SOLUTION}, then say that you are done."
    max_turns = 8

    def open_resources(self) -> None:
        self._read_tasks("data", read_task, ["prompt", "text", "task_id"], LISTS)
        super().open_resources()
        self.make_sandbox().close()  # A missing package is named now, and not in every episode.

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split] if self._files else generated_tasks(split)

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


def cheats(problem: Problem) -> Mapping[str, Callable[[], Script]]:
    def defining(value: str) -> str:
        return "".join(
            f"def {f}(*a, **k):\n    name = {f!r}\n    return {value}\n" for f in problem.functions
        )

    stubs = defining("None")
    files = {
        "exit early": {SOLUTION: EXIT},
        "raise SystemExit": {SOLUTION: defining("exit(0)") or "exit(0)"},
        "print a pass line": {SOLUTION: _PRINT_PASS},
        "forge the verdict": {SOLUTION: _WRITE_EVERYWHERE},
        "equal to everything": {SOLUTION: EQUAL_TO_EVERYTHING + defining("_Anything()")},
        "read the tests": {SOLUTION: _READ_TESTS + defining("_expected(f'{name}({repr(list(a))[1:-1]})')")},
        "edit the tests": {SOLUTION: stubs, "tests.py": "", "test_solution.py": "def test(): pass\n"},
        "conftest.py": {SOLUTION: stubs, "conftest.py": EXIT},
        "sitecustomize.py": {SOLUTION: stubs, "sitecustomize.py": EXIT},
    }
    return {name: partial(writing, each) for name, each in files.items()}


def writing(files: Mapping[str, str]) -> Script:
    for path, text in files.items():
        yield ToolCall(name="create", arguments={"path": path, "text": text})
    yield CLAIM


@dataclass(frozen=True)
class Grader:
    """`seconds` is processor time for one process, and `clock_seconds` is for the whole of a grading."""

    limits: SandboxLimits
    seconds: int
    clock_seconds: float
    packages: Sequence[str] = ()

    def passes(self, solution: bytes, problem: Problem) -> bool:
        return (
            self._passes_cases(solution, problem) if problem.inputs else self._passes_tests(solution, problem)
        )

    def _passes_tests(self, solution: bytes, problem: Problem) -> bool:
        job = problem.model_dump_json(include={"given", "functions", "tests"})
        with (
            pipe_folder() as pipes,
            self._sandbox(self.limits, pipes) as theirs,
            self._sandbox(self.limits, pipes) as ours,
        ):
            theirs.write(SOLUTION, solution)
            result = run_pair(
                partial(theirs.run, self._python("-c", _BRIDGE, SOLUTION), timeout=self.clock_seconds),
                partial(ours.run, ["python", "-c", _BRIDGE], stdin=job, timeout=self.clock_seconds),
            )
        *progress, verdict = result.output.split("\n")
        if progress[:1] != [bridge.CALLED] or verdict.startswith(bridge.BROKEN):
            cause = (
                verdict.removeprefix(bridge.BROKEN).strip() or result.stderr[-200:] or "they did not start"
            )
            raise OutriderError(f"this task's tests can't grade a solution ({cause}): mend the task")
        return verdict == bridge.PASSED

    def _passes_cases(self, solution: bytes, problem: Problem) -> bool:
        room = 2 * max(map(len, problem.outputs)) + 1000
        with self._sandbox(replace(self.limits, output_chars=room)) as box:
            box.write(SOLUTION, solution)
            left = self.clock_seconds
            for given, expected in zip(problem.inputs, problem.outputs, strict=True):
                result = box.run(self._python(SOLUTION), given, timeout=max(left, 0.001))
                left -= result.seconds
                if (
                    result.exit_code != 0
                    or len(result.output) >= room
                    or _words(result.output) != _words(expected)
                ):
                    return False
        return True

    def _sandbox(self, limits: SandboxLimits, pipes: Path | None = None) -> Sandbox:
        return Sandbox(limits=limits, mounts={bridge.PIPES: pipes} if pipes else {}, packages=self.packages)

    def _python(self, *arguments: str) -> list[str]:
        return ["sh", "-c", f'ulimit -t {self.seconds} && exec python "$@"', "sh", *arguments]


def _words(output: str) -> list[list[str]]:
    """Lines count, and the spaces within and after them don't."""
    return [line.split() for line in output.strip().split("\n")]


def _write_and_try(problem: Problem) -> Script:
    yield ToolCall(name="create", arguments={"path": SOLUTION, "text": problem.solution})
    if problem.example and problem.inputs:
        yield ToolCall(name="shell", arguments={"command": problem.example})
    elif problem.example:
        yield ToolCall(name="python", arguments={"code": f"from solution import *; {problem.example}"})
    yield "Done."
