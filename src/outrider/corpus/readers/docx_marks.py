"""What a Word file shows without spelling it out: check boxes, raised figures and pictures."""

import re

from outrider.corpus.readers.docx_numbering import attribute, setting
from outrider.corpus.readers.markup import Element

_SYMBOLS = {
    "Wingdings": dict.fromkeys(b"\x78\xfd\xfe", "☒")
    | dict.fromkeys(b"\x6f\x70\x71\x72\xa8", "☐")
    | {0xFB: "✗", 0xFC: "✓"},
    "Wingdings 2": dict.fromkeys(b"\x51\x52\x53\x54", "☒")
    | dict.fromkeys(b"\x2a\xa3", "☐")
    | {0x4F: "✗", 0x50: "✓"},
}
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_LARGE_PICTURE = 15
"""In square inches: more than a logo or a signature."""
_PER_INCH = {"emu": 914_400, "pt": 72, "in": 1}


def switch(parent: Element | None, name: str) -> bool | None:
    """Read an on/off setting, which is on when it has no value. Return None if it is absent."""
    if parent is None or parent.find(f"{{*}}{name}") is None:
        return None
    return setting(parent, name) not in ("0", "false", "off")


def check_box(box: Element) -> str:
    checked = switch(box, "checked")
    return "☒" if (switch(box, "default") if checked is None else checked) else "☐"


def symbol(element: Element) -> str:
    symbols = _SYMBOLS.get(attribute(element, "font") or "")
    return symbols.get(int(attribute(element, "char") or "0", 16) & 0xFF, "") if symbols else ""


def as_shown(text: str, properties: Element | None) -> str:
    if properties is None:
        return text
    if symbols := _SYMBOLS.get(attribute(properties.find("{*}rFonts"), "ascii") or ""):
        return "".join(symbols.get(ord(character) & ~0xF000, character) for character in text)
    if setting(properties, "vertAlign") == "superscript" and not any(map(str.isalpha, text)):
        return text.translate(_RAISED)
    return text


def has_large_picture(root: Element) -> bool:
    return any(_area(picture) > _LARGE_PICTURE for picture in root.iter("{*}blip", "{*}imagedata"))


def _area(picture: Element) -> float:
    for frame in picture.iterancestors("{*}inline", "{*}anchor", "{*}shape"):
        if (extent := frame.find("{*}extent")) is not None:
            return int(extent.get("cx", 0)) * int(extent.get("cy", 0)) / _PER_INCH["emu"] ** 2
        sides = re.findall(r"(?<![\w-])(?:width|height):(\d*\.?\d+)(pt|in)", frame.get("style", ""))
        if len(sides) == 2:
            width, height = (float(length) / _PER_INCH[str(unit)] for length, unit in sides)
            return width * height
    return 0
