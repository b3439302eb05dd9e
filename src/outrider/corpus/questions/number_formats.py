"""Write a number as its Excel format shows it, since that is the answer that its author saw."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|(?P<digits>general|[#0][#0,.]*|\.[#0]+)|.', re.IGNORECASE)
_CURRENCY = re.compile(r"[$€£¥]|\b(?:USD|EUR|GBP)\b")


def shown_number(value: float, style: str) -> str:
    # Excel shows 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(f"{value:.15g}" if isinstance(value, float) else value)
    patterns, around, unit = [], [""], ""
    for match in _TOKEN.finditer(style):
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


def _digits(number: Decimal, pattern: str) -> str:
    if pattern.lower() == "general":
        return f"{number:f}"
    whole, _, decimals = pattern.partition(".")
    with localcontext(rounding=ROUND_HALF_UP):
        before, _, after = f"{number:{',' * (',' in whole)}.{len(decimals)}f}".partition(".")
    after = after.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{before.zfill(whole.count('0'))}.{after}".removesuffix(".")
