"""Problems that are generated, each one line of Python to solve, or read from a file like GSM8K or MATH."""

import math
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from outrider import Task
from outrider.envs.math.grading import MAX_ANSWER_CHARS, tidy
from outrider.envs.problem_set import RowError, field, problem_id
from outrider.final_answer import marked_answer

_CALCULATION = re.compile(r"<<([^<>=]*)=[^<>]*>>")


@dataclass(frozen=True)
class Family:
    """`{0}`, `{1}`, ... in `code` and `wordings` are numbers drawn from `ranges`."""

    ranges: list[tuple[int, int]]
    solve: Callable[..., int | Fraction]
    code: str
    wordings: list[str]


_FAMILIES = {
    "product": Family(
        [(113, 9999), (23, 999)],
        lambda a, b: a * b,
        "print({0}*{1})",
        [
            "What is {0} times {1}?",
            "A field is {0} m long and {1} m wide. What is its area in square metres?",
            "A mill fills {0} sacks a day. How many does it fill in {1} days?",
        ],
    ),
    "stock": Family(
        [(24, 480), (36, 960), (101, 800)],
        lambda a, b, c: a * b - c,
        "print({0}*{1}-{2})",
        [
            "A shop has {0} boxes of {1} nails and sells {2} nails. How many are left?",
            "A hall has {0} rows of {1} seats, and {2} are empty. How many are taken?",
        ],
    ),
    "bill": Family(
        [(12, 99), (13, 499), (12, 99), (13, 499)],
        lambda a, b, c, d: a * b + c * d,
        "print({0}*{1}+{2}*{3})",
        [
            "What do {0} chairs at ${1} and {2} desks at ${3} cost in all?",
            "A train runs {0} trips of {1} km and {2} trips of {3} km. How many km is that?",
        ],
    ),
    "quotient": Family(
        [(10_000, 999_999), (13, 97)],
        lambda a, b: a // b,
        "print({0}//{1})",
        ["How many full crates do {0} eggs fill, at {1} to a crate?", "Divide {0} by {1} and round down."],
    ),
    "remainder": Family(
        [(10_000, 999_999), (101, 997)],
        lambda a, b: a % b,
        "print({0}%{1})",
        [
            "What is the remainder when {0} is divided by {1}?",
            "{0} coins are shared equally among {1} people. How many are left over?",
        ],
    ),
    "power remainder": Family(
        [(2, 99), (11, 999), (101, 997)],
        pow,
        "print(pow({0},{1},{2}))",
        ["Find {0}^{1} mod {2}.", "What remainder does {0} to the power {1} leave on division by {2}?"],
    ),
    "common multiple": Family(
        [(24, 999), (24, 999)],
        math.lcm,
        "import math; print(math.lcm({0},{1}))",
        [
            "Find the least common multiple of {0} and {1}.",
            "Two bells ring every {0} and {1} seconds. How many seconds pass between their ringing together?",
        ],
    ),
    "choices": Family(
        [(14, 140), (3, 6)],
        math.comb,
        "import math; print(math.comb({0},{1}))",
        [
            "From {0} players, how many different teams of {1} can be picked?",
            "A set has {0} elements. How many of its subsets have {1}?",
        ],
    ),
    "series": Family(
        [(11, 199), (200, 999)],
        lambda a, b: (a + b) * (b - a + 1) // 2,
        "print(sum(range({0},{1}+1)))",
        ["Add up the integers from {0} to {1}.", "Pages {0} to {1} are torn out. Sum their page numbers."],
    ),
    "digit sum": Family(
        [(3, 99), (12, 99)],
        lambda a, b: sum(map(int, str(a**b))),
        "print(sum(map(int,str({0}**{1}))))",
        ["What is the sum of the digits of {0}^{1}?", "Write out {0} to the power {1} and add its digits."],
    ),
    "polynomial": Family(
        [(2, 49), (11, 99), (12, 199)],
        lambda a, b, x: a * x**2 + b * x,
        "x={2}; print({0}*x**2+{1}*x)",
        ["Let f(x) = {0}x^2 + {1}x. Find f({2}).", "Evaluate {0}x^2 + {1}x at x = {2}."],
    ),
    "equation": Family(
        [(12, 99), (101, 999), (1000, 9999)],
        lambda a, b, c: Fraction(c - b, a),
        "from fractions import Fraction; print(Fraction({2}-{1},{0}))",
        ["Solve {0}x + {1} = {2} exactly.", "{0} times a number, plus {1}, is {2}. Give the number exactly."],
    ),
}


def draw_problem(dice: random.Random) -> Task | None:
    """Return None if the answer happens to be a number in the question."""
    topic, family = dice.choice(list(_FAMILIES.items()))
    numbers = [dice.randint(*span) for span in family.ranges]
    prompt, code = dice.choice(family.wordings).format(*numbers), family.code.format(*numbers)
    if (answer := str(family.solve(*numbers))) in re.findall(r"\d+", prompt):
        return None
    # The order is left out, so that 12 times 13 and 13 times 12 can't be in different splits.
    id = problem_id(topic, sorted(numbers))
    hidden = {"answer": answer, "code": code, "must_be_worked_out": True}
    return Task(id=id, prompt=prompt, hidden=hidden, topic=topic)


def parse_row(id: str, row: Mapping[str, Any]) -> Task:
    prompt, answer = field(row, "problem", "question", "prompt"), field(row, "answer", "final_answer")
    solution = field(row, "solution") or ""
    if not prompt:
        raise RowError("no problem: give its text in 'problem' or 'question'")
    if answer and "####" in answer:
        working, _, answer = answer.rpartition("####")
        solution = f"{working}\\boxed{{{answer.strip()}}}" if working.strip() else solution
    answer = marked_answer(answer or solution) or answer
    if not answer or not tidy(answer):
        raise RowError("no answer: give it in 'answer', or in \\boxed{} in 'solution'")
    if len(answer) > MAX_ANSWER_CHARS:
        raise RowError(f"the answer has over {MAX_ANSWER_CHARS} characters: give the final answer alone")
    hidden = {"answer": answer.strip()}
    if tidy(marked_answer(solution) or "") == tidy(answer):
        hidden["solution"] = _CALCULATION.sub("", solution)
        if steps := _CALCULATION.findall(solution):
            hidden["code"] = f"print({', '.join(steps)})"
    topic = field(row, "topic", "subject", "type")
    return Task(id=id, prompt=prompt, hidden=hidden, topic=topic)
