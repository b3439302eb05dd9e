"""Small bugs for Python source: each changes a few characters of one line inside a function."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from outrider.envs.repair.patches import lines_of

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
