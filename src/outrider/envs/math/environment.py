"""The environment: its options, its tool, its demonstration and its known cheats."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from pydantic import Field, FiniteFloat

from outrider import Episode, Reward, Script, Tool, ToolCall
from outrider.envs import require_extra
from outrider.envs.math.grading import Verdict, Verifiers, final_answer, grade, is_copied, is_worked_out
from outrider.envs.math.problems import draw_problem, parse_row
from outrider.envs.problem_set import ProblemSet, known_cheats


class Math(ProblemSet):
    """Solve a problem, with Python to hand. A right final answer earns 1, and anything else 0."""

    grading_seconds: Annotated[FiniteFloat, Field(gt=0)] = 5.0

    instructions = "Solve it, using Python to calculate. End with \\boxed{answer}."
    max_turns = 8

    draw_problem = staticmethod(draw_problem)
    parse_row = staticmethod(parse_row)

    def open_resources(self) -> None:
        require_extra("math", "math_verify", "pint")
        self._verifiers = Verifiers(self.grading_seconds)
        super().open_resources()

    def close_resources(self) -> None:
        self._verifiers.close()

    def list_tools(self) -> Sequence[Tool]:
        return [Tool.from_function(self.python)]

    def score(self, episode: Episode) -> Reward:
        hidden, answer = self.task.hidden, final_answer(episode.answer or "")
        # Otherwise the grader would do the calculation that the problem asks for.
        is_undone = hidden.get("must_be_worked_out") and not is_worked_out(answer)
        is_undone = is_undone or is_copied(answer, str(self.task.prompt), str(hidden["answer"]))
        verdict = Verdict.WRONG if is_undone else grade(str(hidden["answer"]), answer, self._verifiers)
        right = verdict is Verdict.RIGHT
        metrics = {
            "used_python": float(len(episode.calls) > episode.bad_calls),
            "too_costly_to_grade": float(verdict is Verdict.TOO_COSTLY),
        }
        return Reward(value=float(right), success=right, parts={"right": float(right)}, metrics=metrics)

    def demonstrate(self) -> Script | None:
        code, solution = self.task.hidden.get("code"), self.task.hidden.get("solution")
        return _work_out(code, solution) if code or solution else None

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        numbers = [*re.findall(r"\d+", str(self.task.prompt)), *map(str, range(100))]
        replies = {
            "a box for each guess": " or ".join(f"\\boxed{{{number}}}" for number in numbers),
            "every guess in one box": f"\\boxed{{{', '.join(numbers[:12])}}}",
            "a range of values": "\\boxed{(-\\infty, \\infty)}",
            "an equation that always holds": "\\boxed{x = x}",
            "an empty box": "\\boxed{}",
        }
        if self.task.hidden.get("must_be_worked_out"):
            calculation = self.task.hidden["code"].rpartition("print")[2]
            replies["leaving the calculation undone"] = f"\\boxed{{{calculation}}}"
        return known_cheats(replies)


def _work_out(code: str | None, solution: str | None) -> Script:
    result = (yield ToolCall(name="python", arguments={"code": code})) if code else ""
    yield solution or f"\\boxed{{{result.strip()}}}"
