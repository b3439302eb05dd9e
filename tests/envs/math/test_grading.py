import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.envs.math.grading import Verdict, Verifiers, as_number, final_answer, grade, tidy
from outrider.final_answer import marked_answer

PADDING = " That took some work to check." * 14
EQUAL = [
    ("1000", "1,000"),
    (r"\$32,\!348", "32348.00"),
    (r"\frac{1}{3}", "0.3333333"),
    ("18", "18.000000000000004"),
    ("18", "$18 dollars"),
    ("18", "x = 18"),
    ("18", r"9 \times 2 = 18"),
    ("x=5", "5"),
    ("0.00002", "2e-5"),
    ("-7/2", r"-\dfrac{7}{2}"),
    (r"3\frac{1}{2}", "3.5"),
    (r"75^\circ", "75 degrees"),
    (r"15\mbox{ cm}^2", "15"),
    (r"15\mbox{ cm}^2", "15 square centimeters"),
    ("5 feet", "5 ft"),
    (r"10\%", "10"),
    (r"10\%", "0.1"),
    (r"2\sqrt{2}", "sqrt(8)"),
    (r"4\sqrt{2}", r"4\sqrt(2)"),
    (r"\frac{\sqrt{3}}{3}", r"\frac1{\sqrt3}"),
    (r"\sqrt{2}+\sqrt{3}", r"\sqrt{5+2\sqrt{6}}"),
    (r"\frac{1}{2^{99}}", r"2^{-99}"),
    (r"1-\frac{1}{\mathrm{e}}", r"1-e^{-1}"),
    (r"2\pi", "6.2831853"),
    ("(x+1)^2", "x**2 + 2*x + 1"),
    ("6 - 5i", "-5i+6"),
    ("3x - y + 13 = 0", "y = 3x + 13"),
    ("1,-2", "-2, 1"),
    (r"1 \pm \sqrt{2}", r"1+\sqrt{2}, 1-\sqrt{2}"),
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3, \pi/2)"),
    ("(1,2,3)", "(1, 4/2, 3)"),
    (r"(2,\infty)", "x > 2"),
    (r"x \in [-2,7]", "[-2, 7]"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(3,\infty) \cup (-\infty,2)"),
    (r"\begin{pmatrix} 1/5 \\ 2 \end{pmatrix}", r"\begin{bmatrix}0.2\\2\end{bmatrix}"),
    (r"\text{(C)}", "C"),
    (r"\text{east}", "East"),
    ("52_8", "52"),
]
UNEQUAL = [
    # math-verify 0.9.0 accepts these four.
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
    ("4", r"4\sqrt(2)"),
    (r"1-\frac{1}{\mathrm{e}}", r"1+\frac{1}{\mathrm{e}}"),
    ("3*x-1*y+13=0", "3x + 4y + 14=0"),
    (r"(1, 2^{-99})", r"(1, 2^{-98})"),
    (r"x = 2^{-99}", r"x = 2^{-98}"),
    (r"2^{-99} x", r"2^{-98} x"),
    (r"1 + 2^{-99}", "1"),
    ("0.0000001", "0.0000002"),
    (r"10^{-7}", "0.0000002"),
    ("1000000", "1000000.4"),
    (r"\frac{1}{3}", "0.33"),
    ("5", "5t"),
    (r"15\text{ cm}", "15 km"),
    ("3 hours", r"3 \text{ minutes}"),
    ("5", "5 sin x"),
    ("5", "5 million"),
    ("5", "4 or 5"),
    ("5", r"5 \text{ or } 6"),
    ("5", "2 3"),
    ("23", "2 3"),
    ("5", "-5"),
    ("5", "5!"),
    ("0", "5x - 7y + 4 = 0"),
    ("(-2,1)", "1,-2"),
    ("(3,4]", "(3,4)"),
    ("3R^2", "3r^2"),
    (r"\text{east}", "seat"),
    ("52_8", "52_9"),
]


@pytest.fixture(scope="module")
def verifiers():
    with closing(Verifiers(seconds=2)) as opened:
        yield opened


@pytest.mark.parametrize(("reference", "answer"), EQUAL)
def test_equal_answers_are_accepted(verifiers, reference, answer):
    assert grade(reference, answer, verifiers) is Verdict.RIGHT


@pytest.mark.parametrize(("first", "second"), UNEQUAL)
def test_unequal_answers_are_refused_both_ways(verifiers, first, second):
    assert grade(first, second, verifiers) is Verdict.WRONG
    assert grade(second, first, verifiers) is Verdict.WRONG


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("42", True),
        ("**42**", True),
        (r"So \boxed{42}." + PADDING, True),
        ("The answer is 42." + PADDING, True),
        ("6 times 7.\n**Final Answer:** $42$", True),
        ("6 times 7\n#### 42", True),
        ("She has $42.", True),
        ("So we get $42$ in all.", True),
        (r"I thought \boxed{41}, but it is \boxed{42}", True),
        (r"\boxed{\text{42 apples}}", True),
        (r"\boxed{42} is wrong. It is \boxed{41}", False),
        (r"\boxed{41} or \boxed{42}", False),
        ("It is 41 or 42.", False),
        ("It is not 42.", False),
        (r"It is 42 \sqrt{3}", False),
        ("It is x + 42", False),
        ("She has -$42.", False),
        ("The answer is that Ann's well-kept jar holds 42 pins.", True),
        ("40 41 42", False),
        (r"\boxed{42", False),
        ("", False),
    ],
)
def test_only_the_one_final_answer_is_graded(verifiers, reply, right):
    assert (grade("42", final_answer(reply), verifiers) is Verdict.RIGHT) == right


def test_a_burst_from_threads_is_graded_right_around_a_runaway(verifiers):
    pairs = [(f"{2 * n}/2", f"{n - 1} + 1") for n in range(2, 202)]
    pairs.insert(20, ("1", "9^{9^{9^{9}}}"))
    with ThreadPoolExecutor(50) as threads:
        verdicts = list(threads.map(lambda pair: grade(*pair, verifiers), pairs))
    assert verdicts.pop(20) is Verdict.TOO_COSTLY
    assert verdicts == [Verdict.RIGHT] * 200


def test_a_dead_worker_is_an_error_and_is_replaced(verifiers):
    assert grade("2", "1+1", verifiers) is Verdict.RIGHT
    for worker in verifiers._running:
        os.killpg(worker.pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="worker ended"):
        grade("3", "1+2", verifiers)
    assert grade("3", "1+2", verifiers) is Verdict.RIGHT


@given(st.fractions(), st.fractions())
def test_ratios_are_compared_exactly_with_no_worker(first, second):
    written = rf"{'-' * (second < 0)}\frac{{{abs(second.numerator) * 3}}}{{{second.denominator * 3}}}"
    assert (grade(str(first), written, None) is Verdict.RIGHT) == (first == second)
    assert grade(str(second), written, None) is Verdict.RIGHT


@given(st.integers(-(10**15), 10**15))
def test_thousands_separators_are_read(number):
    for separator in ",", r",\!", "{,}":
        assert as_number(tidy(f"{number:,}".replace(",", separator))) == Fraction(number)


@given(st.lists(st.sampled_from([*"{}$\\ .,1x\n", r"\boxed{", r"\text{", "answer is", "sqrt("])).map("".join))
def test_any_text_is_read_and_a_last_box_wins(text):
    assert isinstance(tidy(final_answer(text)), str)
    assert marked_answer(text + "}" * len(text) + r" Then \boxed{\frac{1}{\{2\}}}") == r"\frac{1}{\{2\}}"
