"""A process that compares answers: a JSON pair on each line in, and true, false or null out.

The limit is on processor time, so neither a queue nor a busy machine can fail a right answer. The kernel
enforces it, since one huge power never returns to Python. A fresh fork then takes over, with no new imports.
"""

import json
import logging
import os
import random
import re
import resource
import signal
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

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

# mypy: disable-error-code="import-untyped"


_DIGITS = 60
# Its own removal of units would take the t from 5t, and all that follows a \text.
_NORMALISATION = NormalizationConfig(
    basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none", equations=False
)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+\.?\d*)[eE]([-+]?\d+)$")
MAX_EXTRA_BYTES = 2**30


def main(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    # The parser's and SymPy's first uses are slow, and no answer should pay for them.
    _equivalent(r"\frac{\sqrt{2}}{2} + (x+1)^2", r"x^2 + 2x + 1 + \sin(\pi/4)")
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (-signal.SIGPROF, -signal.SIGSEGV):
            sys.exit(status)
        print("null", file=replies, flush=True)
    _serve(seconds, replies)


def _equivalent(reference: str, answer: str) -> bool:
    """Give math-verify's verdict, less the matches that its tolerances let through."""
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


def _serve(seconds: float, replies: TextIO) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_EXTRA_BYTES, resource.RLIM_INFINITY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = _equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
