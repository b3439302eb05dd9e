"""What type says beyond its letters: raised figures, symbol fonts, struck text and list numbers."""

import re
from dataclasses import dataclass

from outrider.corpus.readers.content import STRUCK_TEXT

TICKED, UNTICKED = "☒", "☐"
_FIGURES = "0123456789+-−–=()"
_RAISED = str.maketrans(_FIGURES, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans(_FIGURES, "₀₁₂₃₄₅₆₇₈₉₊₋₋₋₌₍₎")
_READS_LEVEL = re.compile(r"st|nd|rd|th|ST|ND|RD|TH|er|re|ère|ème|\[.*|\W+")
"""Ordinals, bracketed marks and signs such as ®."""
_LONGEST_SCRIPT = 30
"""More is small print."""

_SYMBOL = dict(
    zip(
        [*range(0x20, 0x7F), *range(0xA0, 0xE6), 0xF1, 0xF2],
        " !∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"
        "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…|—↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑⟩∫",
        strict=True,
    )
)
_FONT_NAME = re.compile(r"^\w{6}\+|[\s\"']|(?:mt|-regular)$")

_ROMAN = {
    **{"M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40},
    **{"X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1},
}
_CHINESE = "零一二三四五六七八九"


@dataclass(frozen=True)
class Look:
    """How a run of text is set."""

    is_hidden: bool = False
    is_struck: bool = False
    rise: int = 0
    """Above 0 for a superscript, and below for a subscript."""
    font: str = ""

    def show(self, text: str, warnings: set[str]) -> str:
        if self.is_hidden:
            return ""
        if self.is_struck:
            warnings.update([STRUCK_TEXT] if text.strip() else [])
            return " " * text.isspace()
        text = in_font(text, self.font)
        return raised(text) if self.rise > 0 else lowered(text) if self.rise < 0 else text


def raised(text: str) -> str:
    return _script(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _script(text, _LOWERED, "_")


def grouped(text: str) -> str:
    """Bracket what is more than one number or name."""
    text = text.strip()
    return text if re.fullmatch(r"[\w.]+|\([^()]*\)|.?", text) else f"({text})"


def is_symbol_font(font: str) -> bool:
    return _FONT_NAME.sub("", font.lower()) in _FONTS


def in_font(text: str, font: str) -> str:
    """A symbol font draws its own sign for each letter, and for that letter's code plus 0xF000."""
    if not font or not (signs := _FONTS.get(_FONT_NAME.sub("", font.lower()))):
        return text
    codes = (ord(character) & ~0xF000 if character >= "\uf000" else ord(character) for character in text)
    return "".join(
        signs.get(code, "\ufffd") if code < 0x100 and not character.isspace() else character
        for code, character in zip(codes, text, strict=True)
    )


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


def _signs(**codes: bytes) -> dict[int, str]:
    signs = {"ticked": TICKED, "unticked": UNTICKED, "yes": "✓", "no": "✗", "bullet": "•"}
    signs |= {"right": "→", "left": "←", "space": " "}
    return {code: signs[name] for name, listed in {"space": b" ", **codes}.items() for code in listed}


_FONTS = {
    "symbol": _SYMBOL,
    "wingdings": _signs(
        ticked=b"\x78\xfd\xfe",
        unticked=b"\x6f\x70\x71\x72\xa8",
        yes=b"\xfc",
        no=b"\xfb",
        bullet=b"\x6c\x6e\x75\x76\x77\x9f\xa7\xd8",
        right=b"\xe0\xe8\xf0",
        left=b"\xdf\xe7\xef",
    )
    | {0x28: "☎", 0x2A: "✉", 0x4A: "☺", 0x4C: "☹", 0xAB: "★"},
    "wingdings2": _signs(ticked=b"QRST", unticked=b"\x2a\xa3", yes=b"P", no=b"O", bullet=b"\x96\x97\x98"),
    "wingdings3": _signs(),
    "webdings": _signs(yes=b"a", no=b"r"),
    "zapfdingbats": _signs(yes=b"34", no=b"5678", unticked=b"opqr", bullet=b"lnu"),
}


def _script(text: str, figures: dict[int, int], sign: str) -> str:
    core = text.strip()
    if not core.strip(f"{_FIGURES}, "):
        return text.translate(figures)
    if len(core) > _LONGEST_SCRIPT or _READS_LEVEL.fullmatch(core):
        return text
    return text.replace(core, sign + (f"({core})" if "." in core else grouped(core)))
