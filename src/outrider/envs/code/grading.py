"""Grading a solution in a fresh sandbox that holds neither the tests nor their expected values."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from outrider import OutriderError
from outrider.envs.code import bridge
from outrider.envs.code.problems import SOLUTION, Problem
from outrider.sandbox import Sandbox, SandboxLimits

_BRIDGE = Path(bridge.__file__).read_text(encoding="utf-8")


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
        with TemporaryDirectory(prefix="outrider-pipes-") as folder:
            for pipe in Path(folder, "calls"), Path(folder, "replies"):
                os.mkfifo(pipe)
                pipe.chmod(0o666)  # A sandbox may run as another user. The folder keeps out everyone else.
            with (
                ThreadPoolExecutor(1) as thread,
                self._sandbox(self.limits, Path(folder)) as theirs,
                self._sandbox(self.limits, Path(folder)) as ours,
            ):
                theirs.write(SOLUTION, solution)
                timeout = self.clock_seconds
                serving = thread.submit(theirs.run, self._python("-c", _BRIDGE, SOLUTION), timeout=timeout)
                result = ours.run(["python", "-c", _BRIDGE], stdin=job, timeout=timeout)
                serving.result()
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
            deadline = monotonic() + self.clock_seconds
            for given, expected in zip(problem.inputs, problem.outputs, strict=True):
                result = box.run(self._python(SOLUTION), given, timeout=max(deadline - monotonic(), 0.001))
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
