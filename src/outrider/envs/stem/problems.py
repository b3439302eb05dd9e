"""Generated questions: a law to recall, often a unit to convert, and a figure to calculate."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from outrider import Task
from outrider.envs.problem_set import problem_id
from outrider.envs.stem.choices import LETTERS, with_choices

_SHARE_WITH_CHOICES, _CHOICES = 0.3, 4


@dataclass(frozen=True)
class Law:
    """`{0}`, `{1}`, ... in `question` and `formula` are numbers drawn from `ranges`."""

    topic: str
    question: str
    ranges: list[tuple[int, int]]
    formula: str
    solve: Callable[..., float]
    unit: str


# fmt: off
_LAWS = [
    Law("physics", "A {0} kg cart moves at {1} km/h. What is its kinetic energy?",
        [(12, 990), (11, 130)], "0.5*{0}*({1}/3.6)**2", lambda m, v: m * (v / 3.6) ** 2 / 2, "J"),
    Law("physics", "A stone is thrown down at {0} m/s from {1} m up (g = 9.81 m/s^2). How fast does it land?",
        [(2, 30), (11, 400)], "({0}**2+2*9.81*{1})**0.5", lambda u, h: math.sqrt(u * u + 19.62 * h), "m/s"),
    Law("physics", "A {0} g mass hangs on a spring of {1} N/m. What is its period?",
        [(50, 990), (11, 400)], "2*3.14159*({0}/1000/{1})**0.5",
        lambda m, k: math.tau * math.sqrt(m / 1000 / k), "s"),
    Law("physics", "A converging lens of focal length {0} cm is {1} cm from a lamp. How far is the image?",
        [(5, 40), (45, 200)], "1/(1/{0}-1/{1})", lambda f, u: f * u / (u - f), "cm"),
    Law("engineering", "Resistors of {0} and {1} ohms are in parallel across {2} V. What current flows?",
        [(11, 470), (11, 470), (3, 240)], "{2}/{0}+{2}/{1}", lambda a, b, v: v * (a + b) / (a * b), "A"),
    Law("engineering", "A rod {0} mm in diameter carries {1} kN. What is the stress in it?",
        [(8, 80), (2, 300)], "{1}*1000/(3.14159*{0}**2/4)", lambda d, f: 4000 * f / (math.pi * d * d), "MPa"),
    Law("engineering", "How long does a {0} W heater take to warm {1} g of water (4.18 J/g/K) by {2} K?",
        [(150, 2400), (120, 990), (11, 80)], "{1}*4.18*{2}/{0}", lambda p, m, t: 4.18 * m * t / p, "s"),
    Law("chemistry", "What is the pressure of {0} mol of an ideal gas in {1} L at {2} °C?",
        [(2, 30), (11, 400), (5, 300)], "{0}*8.314*({2}+273.15)/{1}",
        lambda n, v, t: n * 8.314462 * (t + 273.15) / v, "kPa"),
    Law("chemistry", "{0} g of a salt of {1} g/mol makes {2} mL of solution. What is its concentration?",
        [(2, 60), (40, 250), (100, 990)], "{0}/{1}/({2}/1000)", lambda m, w, v: 1000 * m / (w * v), "mol/L"),
    Law("chemistry", "An isotope has a half-life of {0} days. How much of {1} mg is left after {2} days?",
        [(11, 90), (20, 900), (20, 150)], "{1}*0.5**({2}/{0})", lambda h, m, t: m * 2 ** (-t / h), "mg"),
    Law("biology", "A culture of {0} mg doubles every {1} minutes. What is its mass after {2} hours?",
        [(2, 90), (25, 240), (2, 6)], "{0}*2**({2}*60/{1})", lambda m, d, t: m * 2 ** (60 * t / d), "mg"),
    Law("biology", "An enzyme has Vmax {0} mmol/min and Km {1} mM. What is its rate at {2} mM of substrate?",
        [(11, 400), (5, 90), (2, 120)], "{0}*{2}/({1}+{2})", lambda v, k, s: v * s / (k + s), "mmol/min"),
]
# fmt: on


def draw_problem(dice: random.Random) -> Task:
    law = dice.choice(_LAWS)
    numbers = [dice.randint(*span) for span in law.ranges]
    id, question, value = problem_id(law.formula, numbers), law.question.format(*numbers), law.solve(*numbers)
    working = {"code": f"print({law.formula.format(*numbers)})", "unit": law.unit}
    if dice.random() >= _SHARE_WITH_CHOICES:
        return Task(
            id=id, prompt=question, hidden={"answer": figure(value, law.unit), **working}, topic=law.topic
        )
    # The right value is as often the least or the greatest as in between, so no guess beats chance.
    rank, step = dice.randrange(_CHOICES), dice.uniform(1.2, 2.5)
    choices = [figure(value * step ** (place - rank), law.unit) for place in range(_CHOICES)]
    hidden = {"answer": LETTERS[rank], "choices": choices, **working}
    return Task(id=id, prompt=with_choices(question, choices), hidden=hidden, topic=law.topic)


def figure(value: float, unit: str) -> str:
    """Round to four significant digits."""
    return f"{float(f'{value:.4g}'):.10g} {unit}"
