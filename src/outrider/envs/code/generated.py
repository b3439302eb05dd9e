"""Generated tasks: keep some items of a list, change each, and sum them up, in a function or a program."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from outrider import Task
from outrider.envs.code.problems import SOLUTION, Problem

CASES = 8
SIZES = {"train": 2000, "dev": 200, "test": 200}
Step = tuple[str, str]
"""Words and their code. `K` stands for a number, and `L` for a letter."""
_LETTERS = "aeinost"
_WORDS = (
    "a an at ant east eat in into is it nest net no nose note oats on one onion sea season sent so "
    "station stone tea ten tennis test tie tin to toast tone"
)
_LISTS: tuple[Step, ...] = (
    ("as a list", "[{}]"),
    ("as a sorted list", "sorted({})"),
    ("as a list in reverse order", "[{}][::-1]"),
    ("as a sorted list without repeats", "sorted(set({}))"),
    ("as a list, cut to the first K", "[{}][:K]"),
)
_NAMES = ("pick", "select", "gather", "collect", "extract", "choose", "sift", "screen", "keep", "take")


@dataclass(frozen=True)
class _Domain:
    parameter: str
    filters: tuple[Step, ...]
    changes: tuple[Step, ...]
    results: tuple[Step, ...]
    draw: Callable[[Random], Any]


_NUMBERS = _Domain(
    "numbers",
    filters=(
        ("above K", "x > K"),
        ("below K", "x < K"),
        ("of at least K", "x >= K"),
        ("of at most K", "x <= K"),
        ("other than K", "x != K"),
        ("that are even", "x % 2 == 0"),
        ("that are odd", "x % 2 == 1"),
        ("that K divides", "x % K == 0"),
    ),
    changes=(
        ("", "x"),
        ("each plus K", "x + K"),
        ("each minus K", "x - K"),
        ("each times K", "x * K"),
        ("each modulo K", "x % K"),
        ("each squared", "x * x"),
    ),
    results=(*_LISTS, ("added up", "sum({})")),
    draw=lambda random: random.randint(0, 12),
)
_TEXTS = _Domain(
    "words",
    filters=(
        ("longer than K letters", "len(x) > K"),
        ("shorter than K letters", "len(x) < K"),
        ("that contain 'L'", "'L' in x"),
        ("without 'L'", "'L' not in x"),
        ("that start with 'L'", "x.startswith('L')"),
        ("that end with 'L'", "x.endswith('L')"),
    ),
    changes=(
        ("", "x"),
        ("each in upper case", "x.upper()"),
        ("each spelled backwards", "x[::-1]"),
        ("each cut to K letters", "x[:K]"),
        ("each with 'L' removed", "x.replace('L', '')"),
    ),
    results=(*_LISTS, ("joined by spaces", "' '.join({})"), ("joined by hyphens", "'-'.join({})")),
    draw=lambda random: random.choice(_WORDS.split()),
)


def generated_tasks(split: str) -> Iterator[Task]:
    for number, function in enumerate(functions(split)):
        is_program = number % 4 == 3
        prompt, problem = _program(function) if is_program else _function(function)
        yield problem.task(f"{split}-{number}", prompt, topic="program" if is_program else "function")


@dataclass(frozen=True)
class Function:
    """A function of one list, whose body is one expression. `arguments` are its test cases."""

    name: str
    parameter: str
    description: str
    expression: str
    arguments: tuple[list[Any], ...]

    def source(self, documented: bool = False) -> str:
        docstring = f'    """Return {self.description}."""\n' if documented else ""
        return f"def {self.name}({self.parameter}):\n{docstring}    return {self.expression}\n"

    def results(self) -> list[Any]:
        """Work out each case. The expression comes from the tables above, and never from a model."""
        function = eval(f"lambda {self.parameter}: {self.expression}")
        return [function(argument) for argument in self.arguments]

    def calls(self) -> list[str]:
        return [f"{self.name}({argument!r})" for argument in self.arguments]


def functions(split: str) -> Iterator[Function]:
    """Yield a split's functions. An expression decides its split, so no two splits share one."""
    random, seen = Random(split), set[str]()
    while len(seen) < SIZES[split]:
        function = random_function(random, split)
        if function.expression not in seen:
            seen.add(function.expression)
            yield function


def random_function(random: Random, split: str) -> Function:
    while True:
        domain = random.choice([_NUMBERS, _TEXTS])
        keep, change, result = (
            _filled(random.choice(steps), random)
            for steps in (domain.filters, domain.changes, domain.results)
        )
        expression = result[1].format(f"{change[1]} for x in {domain.parameter} if {keep[1]}")
        if _split_of(expression) != split:
            continue
        phrases = f"the {domain.parameter} {keep[0]}", change[0], result[0]
        # The first case is the one that a prompt shows, so it is short.
        lengths = [4] + [random.randint(6, 14) for _ in range(CASES - 1)]
        function = Function(
            random.choice(_NAMES),
            domain.parameter,
            ", ".join(filter(None, phrases)),
            expression,
            tuple([domain.draw(random) for _ in range(length)] for length in lengths),
        )
        results = function.results()
        if results[0] and len(set(map(repr, results))) > CASES // 2:
            return function


def _filled(step: Step, random: Random) -> Step:
    number, letter = str(random.randint(2, 9)), random.choice(_LETTERS)
    words, code = (text.replace("K", number).replace("L", letter) for text in step)
    return words, code


def _split_of(expression: str) -> str:
    return {0: "dev", 1: "test"}.get(hashlib.sha256(expression.encode()).digest()[0] % 8, "train")


def _function(function: Function) -> tuple[str, Problem]:
    calls, results = function.calls(), function.results()
    prompt = (
        f"Write {function.name}({function.parameter}), which returns {function.description}.\n"
        f"Example: {calls[0]} is {results[0]!r}"
    )
    return prompt, Problem(
        tests="".join(f"assert {call} == {result!r}\n" for call, result in zip(calls, results, strict=True)),
        functions=[function.name],
        solution=function.source(),
        example=calls[0],
    )


def _program(function: Function) -> tuple[str, Problem]:
    inputs = [" ".join(map(str, argument)) for argument in function.arguments]
    outputs = [str(result) for result in function.results()]
    reading = "list(map(int, input().split()))" if function.parameter == "numbers" else "input().split()"
    prompt = (
        f"Write a program that reads a line of {function.parameter} and prints {function.description}.\n"
        f"Example: for {inputs[0]} it prints {outputs[0]}"
    )
    return prompt, Problem(
        inputs=[f"{line}\n" for line in inputs],
        outputs=outputs,
        solution=f"{function.parameter} = {reading}\nprint({function.expression})\n",
        example=f"echo {inputs[0]} | python {SOLUTION}",
    )
