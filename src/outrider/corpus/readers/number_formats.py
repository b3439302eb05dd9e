"""A spreadsheet's value as its number format shows it. A date has its year first, to be unambiguous."""

import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext

_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|\\.|[^;])*)')
_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]'
    r"|(?P<digits>(?i:general)|[#0?][#0?,.]*|\.[#0?]+)|(?P<sign>.)"
)
_CONDITION = re.compile(r"\[([<>]=?|=)(-?\d+\.?\d*)\]")
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq}

_BARE_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|(?P<digits>general|[#0][#0,.]*|\.[#0]+)|.', re.IGNORECASE
)
_CURRENCY = re.compile(r"[$€£¥]|\b(?:USD|EUR|GBP)\b")


def shown_value(value: object, style: str) -> str:
    codes = _LITERALS.sub("", style).lower()
    match value:
        case _ if value is None or codes == ";;;":
            return ""
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, style)
        case datetime() if "h" in codes:
            clock = shown_value(value.time(), style)
            return f"{value.date()} {clock}" if "d" in codes else clock
        case date():
            return value.strftime("%B %Y") if "d" not in codes and "y" in codes else value.isoformat()[:10]
        case time():
            return value.isoformat(
                "milliseconds" if "s.0" in codes else "seconds" if "s" in codes else "minutes"
            )
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            sign = "-" * (value.days < 0)
            if re.search(r"(?i)\[m+\]", style):
                return f"{sign}{minutes}" + f":{seconds:02}" * ("s" in codes)
            return f"{sign}{minutes // 60}:{minutes % 60:02}" + f":{seconds:02}" * ("s" in codes)
    return str(value)


def shown_serial(value: float, style: str) -> str:
    """A chart keeps a date as a count of days."""
    from openpyxl.styles.numbers import is_date_format
    from openpyxl.utils.datetime import from_excel

    return shown_value(from_excel(value) if is_date_format(style) else value, style)


def shown_number(value: float, style: str) -> str:
    """Write a number as an answer would: with its currency or percent sign, and then no other words."""
    # Excel shows 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    patterns, around, unit = [], [""], ""
    for match in _BARE_TOKEN.finditer(style):
        if (token := match[0]) == ";":
            break  # The other sections only dress negative numbers and zero.
        if match["digits"]:
            patterns.append(token)
            around.append("")
        elif token == "%":
            number, unit = (number * 100).normalize(), "%"
        elif currency := _CURRENCY.search(token.removeprefix("[$")):
            unit = currency[0] if token[0] not in "_*" else unit
        elif token[0] not in "[_*@":
            around[-1] += token.strip('"').removeprefix("\\")
    # Fractions, exponents and thousands shown as "K" stay whole, as answers are not written so.
    if len(patterns) != 1 or patterns[0].endswith(",") or "?" in "".join(around):
        patterns, around = ["general"], ["", ""]
    sign, digits = "-" * (number < 0), _digits(abs(number), patterns[0])
    if not unit:
        return f"{around[0]}{sign}{digits}{around[1]}".strip()
    return f"{sign}{digits}%" if unit == "%" else f"{sign}{unit}{' ' * unit.isalpha()}{digits}"


def _number(value: float, style: str) -> str:
    """Keep all the words and signs around the digits."""
    section, sign = _section(value, style)
    patterns, around, percent = [], [""], ""
    for token in _TOKEN.finditer(section):
        if token["digits"] or token["sign"] == "@":
            patterns.append(token["digits"] or "General")
            around.append("")
        else:
            around[-1] += token[token.lastgroup] if token.lastgroup else ""
            percent += "%" * (token["sign"] == "%")
    if not patterns and around[0].strip(" -"):
        return around[0].strip()
    if len(patterns) == 1 and not patterns[0].endswith(",") and "/" not in around[1][:1]:
        digits = shown_number(abs(value), patterns[0].replace("?", "#") + percent).removesuffix("%")
        return sign + f"{around[0]}{digits}{around[1]}".strip()
    if (
        len(patterns) > 1
        and value >= 0
        and value % 1 == 0
        and not re.search(r"[/Ee?,.]", "".join(patterns + around[1:-1]))
    ):
        # A telephone number, or an id: the digits fill it from the right.
        digits, text = f"{int(value)}".zfill("".join(patterns).count("0")), around.pop()
        for pattern in patterns[:0:-1]:
            digits, text = digits[: -len(pattern)], around.pop() + digits[-len(pattern) :] + text
        return around[0] + digits + text
    return shown_number(value, style)


def _section(value: float, style: str) -> tuple[str, str]:
    """Choose the format's part for this value. A minus stands for brackets or red, but not for a word."""
    sections, sign = _SECTION.findall(style)[:3], "-" * (value < 0)
    if _CONDITION.search(style):
        return next((each for each in sections if _applies(each, value)), "General"), sign
    words = [re.findall(r"[^\W\d_]+", "".join(re.findall(r'"[^"]*"', each))) for each in sections]
    at = 1 if value < 0 else 2 if value == 0 else 0
    if at < len(sections) and words[at] and words[at] != words[0]:
        return sections[at], ""
    return sections[0], sign


def _applies(section: str, value: float) -> bool:
    found = _CONDITION.search(section)
    return not found or bool(_COMPARISONS[found[1]](value, float(found[2])))


def _digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() == "general":
        return f"{number:f}"
    whole, _, decimals = pattern.partition(".")
    with localcontext(rounding=ROUND_HALF_UP):
        before, _, after = f"{number:{',' * (',' in whole)}.{len(decimals)}f}".partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{before.zfill(whole.count('0'))}.{after}".removesuffix(".")
