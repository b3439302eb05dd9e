"""math-verify's verdict on two whole expressions, less the matches that its tolerances let through."""

# mypy: disable-error-code="import-untyped"

import random
import re
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig, normalize_latex
from math_verify import verify
from math_verify.grader import (
    get_pct_val,
    is_assignment_relation,
    is_equation,
    should_treat_as_complex,
    take_last_relation,
)

_DIGITS = 60
# Its own removal of units would take the t from 5t, and all that follows a \text.
_NORMALISATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*)[eE]([-+]?\d+)$")


def equivalent(reference: str, answer: str) -> bool:
    try:
        expected, found = _parse(reference), _parse(answer)
        return bool(
            expected is not None
            and found is not None
            and not _differ(expected, found)
            and verify(expected, found, timeout_seconds=None, allow_set_relation_comp=True)
        )
    except Exception:  # SymPy has no one error for an expression that makes no sense.
        return False


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    """Parse all of it or none. `math_verify.parse` settles for any part that it can read."""
    latex = normalize_latex(_SCIENTIFIC.sub(r"\1 \\times 10^{\2}", latex), _NORMALISATION)
    # The parser would add two numbers that stand side by side.
    if re.search(r"(?<![\^_])(?<!\\frac)\b\d+ +\d+(?![\d/])", latex):
        return None
    try:
        return latex2sympy(
            latex.replace("%", r"\%").replace(r"\\%", r"\%"),
            is_real=not should_treat_as_complex(latex),
            normalization_config=None,
            conversion_config=ConversionConfig(lowercase_symbols=False),
        )
    except Exception:
        return None


def _differ(expected: Any, found: Any) -> bool:
    """Say whether the two are certainly unequal, by their shape or their values."""
    if is_equation(found) and not is_equation(expected):
        last = take_last_relation(found)
        if not is_assignment_relation(found) and last.lhs.free_symbols:
            return True
    expected, found = _unnamed(expected, found), _unnamed(found, expected)
    if isinstance(expected, sympy.FiniteSet) and isinstance(found, sympy.Tuple | sympy.Interval):
        return True
    wanted, given = _members(expected), _members(found)
    if wanted is None or given is None:
        return _is_value(expected) and _is_value(found) and _values_differ(expected, found)
    if isinstance(expected, sympy.FiniteSet | sympy.Union):
        return any(all(_differ(one, other) for other in given) for one in wanted)
    return len(wanted) != len(given) or any(map(_differ, wanted, given))


def _unnamed(expression: Any, other: Any) -> Any:
    """Take the 5 from x = 5, unless it faces an equation of another form."""
    if not is_equation(expression):
        return expression
    last = take_last_relation(expression)
    return last.rhs if not is_equation(other) or take_last_relation(other).lhs == last.lhs else expression


def _members(expression: Any) -> list[Any] | None:
    if isinstance(expression, sympy.Interval):
        return [expression.start, expression.end]
    if isinstance(expression, sympy.MatrixBase):
        return list(expression)
    if isinstance(expression, sympy.FiniteSet | sympy.Tuple | sympy.Union):
        return list(getattr(expression, "_unsorted_args", expression.args))
    return None


def _is_value(expression: Any) -> bool:
    return isinstance(expression, sympy.Expr) and not expression.is_Matrix


def _values_differ(expected: Any, found: Any) -> bool:
    """Compare at one point, relatively. math-verify takes any two values under 1e-15 to be equal."""
    if (get_pct_val(expected) is None) != (get_pct_val(found) is None) and (
        get_pct_val(expected, expected) == get_pct_val(found, found)
    ):
        return False
    point = {
        symbol: sympy.Rational(random.Random(str(symbol)).randrange(1001, 2000), 997)
        for symbol in expected.free_symbols | found.free_symbols
    }
    first, second = (side.subs(point).doit() for side in (expected, found))
    size, gap = abs(first.evalf(_DIGITS)), abs((first - second).evalf(_DIGITS))
    if not (size.is_Number and gap.is_Number and size.is_finite and gap.is_finite):
        return False
    if expected.has(sympy.Float) or found.has(sympy.Float):
        return bool(gap > 2e-6 * size)
    # A zero that SymPy can't prove comes back as a tiny bound.
    return bool(gap > 1e-100 * (size or 1))
