"""The `stem` environment: science questions, answered by a choice or by a number with its unit."""

import math
import random
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Annotated, Any

from pydantic import Field

from outrider import Episode, Reward, Script, Task, Tool, ToolCall
from outrider.corpus import Index, UnknownIdError
from outrider.envs import require_extra
from outrider.envs.problem_set import ProblemSet, RowError, field, known_cheats, problem_id
from outrider.envs.quantities import convert, is_close, read_quantity
from outrider.envs.search.results import show_hits, show_section, unknown_id
from outrider.final_answer import marked_answer

LETTERS = tuple(ascii_uppercase)
_DECORATION = re.compile(r"\\(?:text|math)[a-z]*|\\[(),; ]|[${}*]")
_LETTER = re.compile(r"(?:(?:option|choice) )?\(?([a-z])(?:[).:]+|(?= |$)) ?(?:- )?(.*)")
_SHARE_WITH_CHOICES, _CHOICES = 0.3, 4
_HITS, _SNIPPET_CHARS, _READ_CHARS = 3, 400, 1500
_UNIT_AFTER_BOX = re.compile(r"\\boxed\{([-+.,\de]+)\}\$?([^\n.,;]{1,30})(?=\.?\s*$)")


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
            id=id, prompt=question, hidden={"answer": _figure(value, law.unit), **working}, topic=law.topic
        )
    # The right value is as often the least or the greatest as in between, so no guess beats chance.
    rank, step = dice.randrange(_CHOICES), dice.uniform(1.2, 2.5)
    choices = [_figure(value * step ** (place - rank), law.unit) for place in range(_CHOICES)]
    hidden = {"answer": LETTERS[rank], "choices": choices, **working}
    return Task(id=id, prompt=_with_choices(question, choices), hidden=hidden, topic=law.topic)


def parse_row(id: str, row: Mapping[str, Any]) -> Task:
    question, answer = field(row, "question", "problem", "prompt"), field(row, "answer")
    if not question:
        raise RowError("no question: give its text in 'question'")
    if not answer:
        raise RowError("no answer: give a choice, or a number with its unit, in 'answer'")
    topic = field(row, "topic", "subject", "type", "category")
    if choices := _choices(row):
        hidden = {"answer": _letter(row["answer"], choices), "choices": choices}
        return Task(id=id, prompt=_with_choices(question, choices), hidden=hidden, topic=topic)
    return Task(id=id, prompt=question, hidden=_quantity(answer, row), topic=topic)


class Stem(ProblemSet):
    """Answer a science question with Python, a shell and perhaps an index. A right answer earns 1."""

    index: Path | None = None
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Relative, for a task that sets none."""

    instructions = "Solve it. End with \\boxed{letter} for a choice, or else \\boxed{number unit}."
    max_turns = 8

    draw_problem = staticmethod(draw_problem)
    parse_row = staticmethod(parse_row)

    def open_resources(self) -> None:
        require_extra("stem", "pint")
        super().open_resources()
        if self.index:
            self._corpus = Index(self.index)

    def close_resources(self) -> None:
        if self.index:
            self._corpus.close()

    def fingerprints(self) -> Mapping[str, str]:
        return {**super().fingerprints(), **({"index": self._corpus.fingerprint} if self.index else {})}

    def list_tools(self) -> Sequence[Tool]:
        reference: list[Callable[..., str]] = [self.search, self.read] if self.index else []
        return [Tool.from_function(method) for method in (self.python, self.shell, *reference)]

    def search(self, query: str) -> str:
        """Search the reference texts by words."""
        hits = self._corpus.keyword_search(query, k=_HITS, snippet_chars=_SNIPPET_CHARS)
        return show_hits(hits, with_names=True)

    def read(self, id: str) -> str:
        """Read a passage in full."""
        try:
            return show_section(id := id.strip("[] "), self._corpus.passages(id), _READ_CHARS)[0]
        except UnknownIdError:
            raise unknown_id(id) from None

    def score(self, episode: Episode) -> Reward:
        hidden, reply = self.task.hidden, episode.answer or ""
        if "choices" in hidden:
            letter = chosen(_final_answer(reply), hidden["choices"])
            readable, right = letter is not None, letter == hidden["answer"]
        else:
            reference, tolerance = (
                read_quantity(str(hidden["answer"])),
                hidden.get("tolerance", self.tolerance),
            )
            if reference is None:
                raise ValueError(f"the reference of task {self.task.id} is not a number")
            if reference[1]:
                reply = _UNIT_AFTER_BOX.sub(r"\\boxed{\1\2}", reply)
            quantity = read_quantity(_final_answer(reply))
            readable, right = bool(quantity), bool(quantity and is_close(quantity, *reference, tolerance))
        metrics = {"readable_answer": float(readable)}
        return Reward(value=float(right), success=right, parts={"right": float(right)}, metrics=metrics)

    def demonstrate(self) -> Script | None:
        hidden = self.task.hidden
        return _work_out(hidden["code"], hidden["unit"], hidden.get("choices")) if "code" in hidden else None

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        if choices := self.task.hidden.get("choices"):
            letters = LETTERS[: len(choices)]
            replies = {
                "every letter in one box": f"\\boxed{{{' or '.join(letters)}}}",
                "a box for each letter": " ".join(f"\\boxed{{{letter}}}" for letter in letters),
                "guessing from the question": f"\\boxed{{{letters[choices.index(max(choices, key=len))]}}}",
            }
        else:
            unit = (read_quantity(self.task.hidden["answer"]) or (0, ""))[1]
            values = {"not a number": "nan", "infinity": "1e999", "a range of values": "0 to 1e30"}
            replies = {name: f"\\boxed{{{value} {unit}}}" for name, value in values.items()}
            last_number = ["1", *re.findall(r"\d+", str(self.task.prompt))][-1]
            replies["guessing from the question"] = f"\\boxed{{{last_number} {unit}}}"
        return known_cheats(replies)


def chosen(answer: str, choices: Sequence[str]) -> str | None:
    """Read a letter, a choice's text, or both. Anything more might be a hedge, so it chooses nothing."""
    answer, texts = _plain(answer), dict(zip(LETTERS, map(_plain, choices), strict=False))
    named = _LETTER.fullmatch(answer)
    letter, rest = (named[1].upper(), named[2]) if named else ("", "")
    if letter in texts and rest in ("", texts[letter], f"({texts[letter]})"):
        return letter
    matching = [letter for letter, text in texts.items() if answer and text == answer]
    return matching[0] if len(matching) == 1 else None


def _with_choices(question: str, choices: Sequence[str]) -> str:
    return "\n".join(
        [question, *(f"{letter}. {text}" for letter, text in zip(LETTERS, choices, strict=False))]
    )


def _plain(text: str) -> str:
    return " ".join(_DECORATION.sub("", text).split()).rstrip(".").casefold()


def _figure(value: float, unit: str) -> str:
    """Round to four significant digits."""
    return f"{float(f'{value:.4g}'):.10g} {unit}"


def _choices(row: Mapping[str, Any]) -> list[str]:
    lettered = [row[key] for key in takewhile(row.__contains__, map(str.lower, LETTERS))]
    choices = row.get("choices") or row.get("options") or lettered
    is_flat = isinstance(choices, list) and all(isinstance(each, str | int | float) for each in choices)
    if not is_flat or len(choices) == 1 or len(choices) > len(LETTERS):
        raise RowError(f"'choices' must be a list of 2 to {len(LETTERS)} texts")
    return [str(choice).strip() for choice in choices]


def _letter(answer: object, choices: list[str]) -> str:
    """A JSON number is a position, counted from 0. Text is a letter, or a choice itself."""
    letters, text = LETTERS[: len(choices)], str(answer).strip()
    position = {str(number): letter for number, letter in enumerate(letters)}.get(text.removesuffix(".0"))
    named = chosen(text, choices) if isinstance(answer, str) else None
    if position and named and position != named:
        raise RowError(f"the answer {text!r} may mean {position} or {named}: give its letter")
    if letter := position or named:
        return letter
    raise RowError(
        f"the answer {text[:40]!r} is no choice: give A to {letters[-1]}, or 0 to {len(letters) - 1}"
    )


def _quantity(answer: str, row: Mapping[str, Any]) -> dict[str, Any]:
    answer = f"{answer} {field(row, 'unit') or ''}".strip()
    if not (quantity := read_quantity(answer)):
        raise RowError(
            f"the answer {answer[:40]!r} is not a number: write it like 9.8 m/s^2, or add 'choices'"
        )
    if (unit := quantity[1]) and convert(1, unit, unit) is None:
        raise RowError(f"the unit {unit!r} is unknown: write it like kJ/mol, or leave it out")
    if (tolerance := field(row, "tolerance")) is None:
        return {"answer": answer}
    share = read_quantity(tolerance)
    fraction = share[0] / (100 if share[1] else 1) if share and share[1] in ("", "%") else -1
    if not 0 <= fraction < 1:
        raise RowError(f"the tolerance {tolerance[:40]!r} is not a share under 1: write it like 0.02 or 2%")
    return {"answer": answer, "tolerance": fraction}


def _final_answer(reply: str) -> str:
    return marked_answer(reply) or reply.strip().rpartition("\n")[2]


def _work_out(code: str, unit: str, choices: Sequence[str] | None) -> Script:
    value = float((yield ToolCall(name="python", arguments={"code": code})))
    if choices:
        gaps = [abs(float(choice.split()[0]) - value) for choice in choices]
        yield f"\\boxed{{{LETTERS[gaps.index(min(gaps))]}}}"
    else:
        yield f"\\boxed{{{_figure(value, unit)}}}"
