"""Whether an answer equals the reference. Notation is read here, and only algebra goes to a worker."""

import os
import re
from collections.abc import Callable
from enum import StrEnum
from fractions import Fraction
from functools import lru_cache
from math import isclose

from outrider.envs.quantities import convert
from outrider.envs.subprocess_pool import SubprocessPool
from outrider.final_answer import marked_answer

MAX_ANSWER_CHARS = 1000
_SPELLINGS = {
    "−": "-",
    "×": r"\times ",
    "·": r"\cdot ",
    "π": r"\pi ",
    "∞": r"\infty ",
    "√": r"\sqrt",
    "**": "^",
}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"\\\\", r"\\\\ "),
        (r"\\?\$|[€£]|(?<!\\)\\[()\[\]!]|\\displaystyle|\\(?:left|right)(?![a-z])", ""),
        (r"(?<!\\)\\[,;: ]|~", " "),
        (r"\\[dt]frac", r"\\frac"),
        (r"\\(?:mathrm|text)\{([ei])\}", r" \1"),
        (r"\\(?:mbox|mathrm|mathbf|text(?:bf|it|rm|normal))\b", r"\\text"),
        (r"(?<![\\a-zA-Z])(sqrt|pi)(?![a-zA-Z])", r"\\\1"),
        (r"\\sqrt\s*\(((?:[^()]|\([^()]*\))*)\)", r"\\sqrt{\1}"),
        (r"\\sqrt\s*(\d+)", r"\\sqrt{\1}"),
        (r"\\%", "%"),
        (r"\s+", " "),
        (r"^ |[ .]+$", ""),
    ]
]
_DEGREES = re.compile(r" ?(?:\^ ?\{? ?\\circ ?\}?|°)$")
_UNIT = re.compile(
    r"(?:(?<=[\d}])|(?<=\\pi))"
    r"(?: ?\\text ?\{([a-zA-Z ./]+)\}| ((?:[a-zA-Z]{3}|[ckm]m\b|kg\b|ft\b)[a-zA-Z ]*))(?:\^\{?[23]\}?)?$"
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:or|not|least|most|half|halves|thirds?|(?:four|fif|ten)ths?|dozens?|hundred\w*|thousand\w*"
    r"|(?:any|every)thing but|except|never|maybe|perhaps|than(?=  |\W*$)"
    r"|\w+illions?|squared|cubed|factorial|plus|minus|negative|root|sin|cos|tan|log|exp|pi|abc|[xyz]+)\b",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?")
_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?"
_RATIO = re.compile(r"([-+]?)(?:(\d+) ?/ ?(\d+)|\\frac ?\{(\d+)\} ?\{(\d+)\})", re.ASCII)
_WHOLE_PART = re.compile(r"^\d+(?: ?(?=\\frac)| (?=\d+/))")
_WORDS = re.compile(r"\\text ?\{ ?\(?([a-zA-Z][a-zA-Z ]*?)\)? ?\}|\(([A-Z])\)|([a-zA-Z][a-zA-Z ]{3,})")
_PROSE = re.compile(r"(?<![\\{a-zA-Z])[a-zA-Z]{2,} +[a-zA-Z]{2,}|^[a-zA-Z]{2,}[,:]? ")
_MATHS = re.compile(r"[^a-zA-Z .,:;!'’*$€£-]|-(?![a-zA-Z])|(?<![\w'’])[b-zB-HJ-Z]\b|n['’]t\b")
_QUANTITY = re.compile(r"\$([^$]+)\$(?!\d)|\\\((.+?)\\\)|(?<![\w^\\{])(-?\.?\d[^\s]*)")
MAX_WORKERS = 4
_BASE = re.compile(r"([0-9A-F.]*\d[0-9A-F.]*) ?_ ?\{?(\d+)\}?")
_SPACE_THAT_MEANS_NOTHING = re.compile(r"(?<!\d) | (?!\d)")


class Verifiers(SubprocessPool):
    """The processes that run math-verify."""

    def __init__(self, seconds: float) -> None:
        size = min(MAX_WORKERS, max(1, (os.cpu_count() or 1) // 2))
        super().__init__("math-verify", ["-m", "outrider.envs.math.worker", str(seconds)], size)
        self.equal: Callable[[tuple[str, str]], bool | None] = lru_cache(maxsize=4096)(self.ask)
        """Compare a reference with an answer, or return None if that outran the limits."""


class Verdict(StrEnum):
    RIGHT = "right"
    WRONG = "wrong"
    TOO_COSTLY = "too_costly"


def grade(reference: str, answer: str, verifiers: Verifiers) -> Verdict:
    (reference, wanted), (answer, unit) = _value_and_unit(reference), _value_and_unit(answer)
    if wanted and unit and unit != wanted and not isclose(convert(1, unit, wanted) or 1, 1):
        return Verdict.WRONG
    equal = _plainly_equal(reference, answer)
    if equal is None:
        equal = verifiers.equal((reference, answer))
    return Verdict.TOO_COSTLY if equal is None else Verdict.RIGHT if equal else Verdict.WRONG


def final_answer(reply: str) -> str:
    """Return the marked answer, or else the last line. Of a sentence, return its only quantity."""
    answer = marked_answer(reply)
    answer = reply.strip().rpartition("\n")[2] if answer is None else answer
    if len(answer) > MAX_ANSWER_CHARS:
        return ""
    found = {"".join(groups).rstrip(".,!*") for groups in _QUANTITY.findall(answer)}
    words = _QUANTITY.sub(" ", answer)
    is_sentence = _PROSE.search(answer) and not _MATHS.search(words) and not _CHANGES_THE_VALUE.search(words)
    return found.pop() if is_sentence and len(found) == 1 else answer


def tidy(answer: str) -> str:
    """Drop what only decorates a value, its unit included."""
    return _value_and_unit(answer)[0]


def as_words(answer: str) -> str | None:
    """Read a tidy answer that is a name or a choice, which must not be taken for a product of letters."""
    words = _WORDS.fullmatch(answer)
    return words and "".join(filter(None, words.groups())).casefold()


def is_copied(answer: str, problem: str, reference: str) -> bool:
    """Say whether an answer is only the expression that the problem asks to compute or to simplify."""
    said, asked, wanted = (
        re.sub(r"\\left|\\right|[\s{}$]", "", each) for each in (answer, problem, reference)
    )
    return (
        said in asked and wanted not in asked and sorted(said) != sorted(wanted) and not is_worked_out(answer)
    )


def is_worked_out(answer: str) -> bool:
    """Say whether an answer ends in a number, and not in a calculation that is still to be done."""
    value = tidy(tidy(answer).rpartition("=")[2])
    return as_number(_WHOLE_PART.sub("", value)) is not None


def as_number(answer: str) -> Fraction | None:
    """Read a tidy answer that is an integer, a decimal or a ratio of integers."""
    if re.fullmatch(_DECIMAL, answer, re.ASCII):
        return Fraction(answer)
    if (ratio := _RATIO.fullmatch(answer)) and (below := int(ratio[3] or ratio[5])):
        return Fraction(int(ratio[1] + (ratio[2] or ratio[4])), below)
    return None


@lru_cache(maxsize=4096)
def _value_and_unit(answer: str) -> tuple[str, str]:
    answer = re.sub(r"^\*\*(.*)\*\*\.?$", r"\1", answer.strip())
    for spelling, latex in _SPELLINGS.items():
        answer = answer.replace(spelling, latex)
    for pattern, replacement in _REWRITES:
        answer = pattern.sub(replacement, answer)
    answer = re.sub(r"^\\text ?\{([^{}]*\d[^{}]*)\}$", r"\1", answer)
    name = ""
    if (unit := _UNIT.search(answer)) and not _CHANGES_THE_VALUE.search(unit[1] or unit[2]):
        answer = answer[: unit.start()] + "%" * ("percent" in unit[0])
        name = (unit[1] or unit[2]).strip(" .")
    answer = _DEGREES.sub("", answer).strip()
    return answer.replace(",", "") if _THOUSANDS.fullmatch(answer) else answer, name


def _plainly_equal(reference: str, answer: str) -> bool | None:
    """Return None if it takes algebra to tell."""
    if not answer:
        return False
    if _SPACE_THAT_MEANS_NOTHING.sub("", reference) == _SPACE_THAT_MEANS_NOTHING.sub("", answer):
        return True
    if as_words(reference) or as_words(answer):
        return (as_words(reference) or reference.casefold()) == (as_words(answer) or answer.casefold())
    # math-verify drops a numeral's base. The question names it, so the digits alone will do.
    based, given = _BASE.fullmatch(reference), _BASE.fullmatch(answer)
    if based or given:
        return bool(based and (given.groups() == based.groups() if given else answer == based[1]))
    expected, found = as_number(reference), as_number(answer)
    if expected is None or found is None:
        return None
    if "." not in reference + answer:
        return expected == found
    return abs(expected - found) <= min(Fraction(5, 10**7), abs(expected) * Fraction(2, 10**6))
