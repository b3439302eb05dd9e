"""Small bugs for Python source, and the generated tasks: a tiny package with one, and a report of it."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from random import Random

from outrider import Task
from outrider.envs.code.generated import Function, functions, random_function
from outrider.envs.repair.patches import lines_of, write_diff
from outrider.envs.repair.tasks import Instance

_OPERATORS: dict[type[ast.AST], tuple[str, ...]] = {
    ast.Eq: ("==", "!="),
    ast.NotEq: ("!=", "=="),
    ast.Lt: ("<", "<=", ">"),
    ast.LtE: ("<=", "<", ">="),
    ast.Gt: (">", ">=", "<"),
    ast.GtE: (">=", ">", "<="),
    ast.Is: ("is", "is not"),
    ast.IsNot: ("is not", "is"),
    ast.In: ("in", "not in"),
    ast.NotIn: ("not in", "in"),
    ast.And: ("and", "or"),
    ast.Or: ("or", "and"),
    ast.Add: ("+", "-"),
    ast.Sub: ("-", "+"),
    ast.Mult: ("*", "+"),
    ast.Div: ("/", "//"),
    ast.FloorDiv: ("//", "/"),
}
"""An operator's spelling, and then what may replace it."""
_PAIRS = "min max", "any all", "upper lower", "startswith endswith", "lstrip rstrip", "append extend"
_OPPOSITES = {a: b for pair in _PAIRS for a, b in (pair.split(), pair.split()[::-1])} | {"sorted": "list"}
_PACKAGES = "sieve", "listkit", "tally", "rows", "batches", "picker"
_MODULES = "core", "filters", "views", "rules", "steps", "lists"
_LEAST_WRONG_CASES = 3
"""The report shows one, so returning that one's answer is no fix."""


def generated_tasks(split: str) -> Iterator[Task]:
    for number, function in enumerate(functions(split)):
        random = Random(f"{split}-{number}")
        if broken := _with_bug(function, random):
            prompt, instance = _instance(function, broken, _neighbours(function, random, split), random)
            yield instance.task(f"{split}-{number}", prompt)


@dataclass(frozen=True, order=True)
class Mutation:
    """The bytes from `start` to `end` of the line at index `line` become `text`."""

    line: int
    start: int
    end: int
    text: str

    def apply(self, source: str) -> str:
        lines = lines_of(source)
        line = lines[self.line].encode()
        lines[self.line] = (line[: self.start] + self.text.encode() + line[self.end :]).decode()
        return "".join(lines)


def mutations(source: str) -> list[Mutation]:
    """List the bugs that could be planted. A file that is not this Python's has none."""
    if re.search(r"\r(?!\n)|^\ufeff", source):  # Python would count its lines or columns otherwise.
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    lines = [line.encode() for line in lines_of(source)]
    functions = (
        node for node in ast.walk(module) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    )
    nodes = (node for function in functions for statement in function.body for node in _walk(statement))
    return sorted({mutation for node in nodes for mutation in _mutations_of(node, lines)})


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Leave out f-strings, inside which positions can't be trusted before Python 3.12."""
    if not isinstance(node, ast.JoinedStr):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _mutations_of(node: ast.AST, lines: list[bytes]) -> Iterator[Mutation]:
    match node:
        case ast.Compare(left, operators, others):
            for operator, pair in zip(operators, pairwise([left, *others]), strict=True):
                yield from _between(operator, *pair, lines)
        case ast.BoolOp(operator, values):
            for pair in pairwise(values):
                yield from _between(operator, *pair, lines)
        case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
            yield from _between(operator, left, right, lines)
        case ast.UnaryOp(ast.Not()) if lines[node.lineno - 1].startswith(b"not ", node.col_offset):
            yield Mutation(node.lineno - 1, node.col_offset, node.col_offset + len("not "), "")
        case ast.Constant(int(value)):
            text = str(not value if isinstance(value, bool) else value + 1)
            yield Mutation(node.lineno - 1, node.col_offset, node.end_col_offset or 0, text)
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name) as called) if name in _OPPOSITES:
            end = called.end_col_offset or 0
            yield Mutation((called.end_lineno or 0) - 1, end - len(name), end, _OPPOSITES[name])


def _between(operator: ast.AST, left: ast.expr, right: ast.expr, lines: list[bytes]) -> Iterator[Mutation]:
    if type(operator) in _OPERATORS and left.end_lineno == right.lineno:
        spelling, *others = _OPERATORS[type(operator)]
        start = lines[right.lineno - 1].find(spelling.encode(), left.end_col_offset, right.col_offset)
        if start >= 0:
            yield from (Mutation(right.lineno - 1, start, start + len(spelling), other) for other in others)


def _with_bug(function: Function, random: Random) -> Function | None:
    source, right = function.source(), function.results()
    candidates = mutations(source)
    for mutation in random.sample(candidates, len(candidates)):
        broken = replace(function, expression=mutation.apply(source).partition(" return ")[2].strip())
        if "list(set(" in broken.expression:  # Its results would differ from one process to the next.
            continue
        wrong = [a != b for a, b in zip(broken.results(), right, strict=True)]
        if wrong[0] and sum(wrong) >= _LEAST_WRONG_CASES:
            return broken
    return None


def _neighbours(function: Function, random: Random, split: str) -> list[Function]:
    found = {function.name: function}
    while len(found) < 3:
        other = random_function(random, split)
        if other.expression != function.expression:
            found.setdefault(other.name, other)
    return list(found.values())[1:]


def _instance(
    right: Function, broken: Function, others: list[Function], random: Random
) -> tuple[str, Instance]:
    package, (module, other_module) = random.choice(_PACKAGES), random.sample(_MODULES, 2)
    path, order = f"{package}/{module}.py", random.choice([1, -1])
    buggy, fixed = (
        "\n\n".join(function.source(documented=True) for function in [version, others[0]][::order])
        for version in (broken, right)
    )
    names = f"{right.name}, {others[0].name}"
    test_file = f"tests/test_{package}.py"
    tests = [f"from {package} import {names}, {others[1].name}\n", *map(_test, [right, *others])]
    imports = f"from .{module} import {names}\nfrom .{other_module} import {others[1].name}\n"
    files = {
        f"{package}/__init__.py": imports,
        path: buggy,
        f"{package}/{other_module}.py": others[1].source(documented=True),
        test_file: "\n\n".join(tests),
    }
    prompt = (
        f"{package}.{right.calls()[0]} gives {broken.results()[0]!r}, but should give {right.results()[0]!r}."
    )
    return prompt, Instance(
        files=files,
        patch=write_diff(path, buggy, fixed),
        failing=[f"{test_file}::test_{right.name}"],
        passing=[f"{test_file}::test_{other.name}" for other in others],
    )


def _test(function: Function) -> str:
    cases = zip(function.calls(), function.results(), strict=True)
    return f"def test_{function.name}():\n" + "".join(
        f"    assert {call} == {value!r}\n" for call, value in cases
    )
