"""Find the numbers, durations and dates that English text states, however they are spelled.

Every repetition in the patterns is bounded, so their time is linear in whatever a model writes.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from fractions import Fraction
from typing import Generic, NamedTuple, TypeVar

from dateutil.parser import parserinfo

Value = TypeVar("Value", bound=Hashable, covariant=True)


class Mention(NamedTuple, Generic[Value]):
    """A value, and where the text states it."""

    value: Value
    start: int
    end: int


class Amount(NamedTuple):
    """A number. `unit` is a currency sign, "%" or empty."""

    number: Fraction
    unit: str


class Duration(NamedTuple):
    """Three scales that do not convert: a month has no fixed number of days, nor a week of business days."""

    months: Fraction
    days: Fraction
    business_days: Fraction


def _numbered(words: str, start: int, step: int = 1) -> dict[str, int]:
    return {word: start + step * place for place, word in enumerate(words.split())}


_SMALL = _numbered(
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen",
    start=0,
)
_TENS = _numbered("twenty thirty forty fifty sixty seventy eighty ninety", start=20, step=10)
_ORDINALS = {"thirtieth": 30} | _numbered(
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth "
    "fifteenth sixteenth seventeenth eighteenth nineteenth twentieth",
    start=1,
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_SIGNS = {"usd": "$", "dollar": "$", "eur": "€", "euro": "€", "gbp": "£", "percent": "%"}
_DAYS = {"minute": Fraction(1, 1440), "hour": Fraction(1, 24), "day": Fraction(1), "week": Fraction(7)}
_MONTHS = {"month": 1, "quarter": 3, "year": 12, "decade": 120}
_CALENDAR = parserinfo()

_BELOW_100 = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(list(_SMALL)[1:10])})\b)?|{'|'.join(_SMALL)})\b"
_BELOW_1000 = rf"{_BELOW_100}(?:[ -]hundred\b(?:(?: and |[ -]){_BELOW_100})?)?"
_SCALE = rf" (?:{'|'.join(_SCALES)})\b"
_IN_WORDS = rf"\b{_BELOW_1000}(?:{_SCALE}(?:(?: and)? {_BELOW_1000})?){{0,3}}"
_IN_DIGITS = r"(?<![\w.])(?:(?:\d{1,3}(?:,\d{3}){1,9}(?!\d)|\d{1,30})(?:\.\d{1,30})?|\.\d{1,30})(?!\d)"
_FIGURE = rf"(?:{_IN_DIGITS}(?:{_SCALE})?|{_IN_WORDS})"

_AMOUNT = re.compile(
    rf"(?P<minus>(?<![\w%)])[-−–]|\bminus |\bnegative )?(?:(?P<before>[$€£¥]|\b(?:usd|eur|gbp)\b) ?)?"
    rf"(?P<inner_minus>(?<=[$€£¥])[-−–])?(?P<figure>{_FIGURE})(?![a-z])"
    r"(?: ?(?P<after>[%$€£¥]|(?:per ?cent|dollar|euro|usd|eur|gbp)(?=s?\b))s?)?",
    re.IGNORECASE | re.ASCII,
)
_DURATION = re.compile(
    rf"(?:(?P<figure>{_FIGURE})(?P<and_half> and a half)?(?: ?\( ?(?P<again>{_FIGURE}) ?\))?[ -]{{0,2}}"
    r"|\b(?P<half>half )?an? )"
    r"(?:(?:calendar|consecutive|full|additional|(?P<business>business|working))[ -])?"
    rf"(?P<unit>{'|'.join([*_DAYS, *_MONTHS])})s?\b",
    re.IGNORECASE | re.ASCII,
)
_MONTH = rf"\b(?P<month>{'|'.join(name for names in _CALENDAR.MONTHS for name in names)})(?![a-z])\.?"
# Text taken from a PDF often has spaces in a raised suffix: "19t h".
_SUFFIX = "(?: ?(?:s ?t|n ?d|r ?d|t ?h))?"
_DAY = rf"(?P<day>\d\d?{_SUFFIX}|(?:(?:twenty|thirty)[ -])?(?:{'|'.join(_ORDINALS)}))"
_DATES = [
    re.compile(pattern, re.IGNORECASE | re.ASCII)
    for pattern in (
        r"\b(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)(?!\d)(?:[T ]00:00(?::00)?Z?)?",
        r"\b(?P<either>(?P<month>\d\d?)(?P<mark>[-/.])(?P<day>\d\d?))(?P=mark)(?P<year>\d{4}|\d\d)\b",
        rf"{_MONTH}[ ,]{{0,3}}(?:the )?{_DAY}[ ,.]{{1,3}}(?P<year>\d{{4}})\b",
        rf"\b{_DAY}(?: day)?(?: of)?[ ,.-]{{1,2}}{_MONTH}[ ,-]{{0,3}}(?P<year>\d{{4}}|(?<=-)\d\d)\b",
    )
]


def find_amounts(text: str) -> list[Mention[Amount]]:
    """Find numbers such as `-5`, `$1,200.50`, `2.5 million` and `ten percent`."""
    found = []
    for match in _AMOUNT.finditer(text):
        sign = -1 if match["minus"] or match["inner_minus"] else 1
        unit = (match["before"] or match["after"] or "").lower().replace(" ", "")
        found.append(Mention(Amount(sign * _figure(match["figure"]), _SIGNS.get(unit, unit)), *match.span()))
    return found


def find_durations(text: str) -> list[Mention[Duration]]:
    """Find lengths of time such as `thirty (30) days`, `one-year` and `2 years and 6 months`."""
    found: list[Mention[Duration]] = []
    units = [*_DAYS, *_MONTHS]
    last_unit = 0
    for match in _DURATION.finditer(text):
        count = _figure(match["figure"]) if match["figure"] else Fraction(1, 2 if match["half"] else 1)
        count += Fraction(1, 2) if match["and_half"] else 0
        if match["again"] and _figure(match["again"]) != count:
            continue
        unit, start = match["unit"].lower(), match.start()
        days, none = count * _DAYS.get(unit, 0), Fraction(0)
        scales = [count * _MONTHS.get(unit, 0), *((none, days) if match["business"] else (days, none))]
        if found and units.index(unit) < last_unit and text[found[-1].end : start] in (" ", ", ", " and "):
            larger, start, _ = found.pop()
            scales = [a + b for a, b in zip(scales, larger, strict=True)]
        found.append(Mention(Duration(*scales), start, match.end()))
        last_unit = units.index(unit)
    return found


def find_dates(text: str) -> list[Mention[frozenset[date]]]:
    """Find whole dates. Each value is the set of its readings, which has two members for `03/04/2019`."""
    found = [
        Mention(readings, *match.span())
        for pattern in _DATES
        for match in pattern.finditer(text)
        if (readings := frozenset(_readings(match)))
    ]
    return sorted(found, key=lambda mention: mention.start)


def parse_yes_no(text: str) -> bool | None:
    """Read a reply that opens with yes or no, unless it also gives the other as an answer."""
    truth = {"yes": True, "true": True, "no": False, "false": False}
    opening = re.match(r"\W{0,9}(yes|true|no|false)\b", text := text.lower())
    if not opening:
        return None
    # In "Yes, no consent is needed" the second word qualifies a noun.
    later = re.findall(r"\b(yes|true|no|false)\b(?! (?!or\b|and\b)\w)", text[opening.end() :])
    return truth[opening[1]] if all(truth[word] == truth[opening[1]] for word in later) else None


FINDERS: dict[str, Callable[[str], Sequence[Mention[Hashable]]]] = {
    "date": find_dates,
    "duration": find_durations,
    "number": find_amounts,
}


def without(text: str, mentions: Sequence[Mention[Hashable]]) -> str:
    """Return what else the text says."""
    starts = [0, *(mention.end for mention in mentions)]
    ends = [*(mention.start for mention in mentions), len(text)]
    return " ".join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _figure(text: str) -> Fraction:
    total = group = Fraction(0)
    for word in re.split("[ -]", text.lower().replace(",", "")):
        if word in _SCALES:
            total, group = total + group * _SCALES[word], Fraction(0)
        elif word == "hundred":
            group *= 100
        elif word != "and":
            group += Fraction(_SMALL.get(word, _TENS.get(word, word)))
    return total + group


def _readings(match: re.Match[str]) -> Iterator[date]:
    year = int(match["year"])
    if len(match["year"]) == 2:
        # POSIX's fixed pivot. dateutil's moves with today's date, and a grade must not.
        year += 1900 if year >= 69 else 2000
    month = _CALENDAR.month(match["month"]) or int(match["month"])
    digits = re.match(r"\d+", match["day"])
    words = re.split("[ -]", match["day"].lower())
    day = int(digits[0]) if digits else sum(_TENS.get(word) or _ORDINALS[word] for word in words)
    with suppress(ValueError):
        yield date(year, month, day)
    if "either" in match.re.groupindex:
        with suppress(ValueError):
            yield date(year, day, month)
