"""Writing a list item's number in the style of its list."""

_ROMAN = {
    **{"M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40},
    **{"X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1},
}
_CHINESE = "零一二三四五六七八九"


def write_number(number: int, style: str) -> str:
    """A style is named by its first number: `1`, `01`, `a`, `A`, `i`, `I` or `一`."""
    if style in ("a", "A") and 0 < number < 1000:
        return chr(ord(style) + (number - 1) % 26) * ((number - 1) // 26 + 1)
    if style in ("i", "I") and 0 < number < 4000:
        numeral = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            numeral += letters * count
        return numeral if style == "I" else numeral.lower()
    if style == "一" and 0 < number < 100:
        tens, units = divmod(number, 10)
        return _CHINESE[tens] * (tens > 1) + "十" * (tens > 0) + _CHINESE[units] * (units > 0)
    return f"{number:02}" if style == "01" else str(number)
