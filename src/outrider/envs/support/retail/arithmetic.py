"""The calculator: numbers, + - * / and brackets. Parsed, never evaluated as code."""

import ast
import math
import operator
import re

from outrider import ToolError

MAX_CHARACTERS = 500
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_USAGE = f"write up to {MAX_CHARACTERS} characters of numbers, + - * / and brackets"


def calculate(expression: str) -> float:
    """Return the value, rounded to cents."""
    if len(expression) > MAX_CHARACTERS or not re.fullmatch(r"[0-9.+\-*/()\s]+", expression):
        raise ToolError(_USAGE)
    try:
        tree = ast.parse(" ".join(expression.split()), mode="eval")
        if not math.isfinite(value := _value(tree.body)):
            raise OverflowError
    except ZeroDivisionError:
        raise ToolError("division by zero") from None
    except OverflowError:
        raise ToolError("the result is too large") from None
    except (SyntaxError, RecursionError, MemoryError):
        raise ToolError(_USAGE) from None
    return round(value, 2)


def _value(node: ast.expr) -> float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.UnaryOp(op=sign, operand=operand):
            return -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left=left, op=kind, right=right) if type(kind) in _OPERATORS:
            return float(_OPERATORS[type(kind)](_value(left), _value(right)))
    raise SyntaxError
