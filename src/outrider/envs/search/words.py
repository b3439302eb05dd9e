"""An answer's words, without the differences of spelling that leave its meaning alone."""

import re
import unicodedata

from outrider.corpus.questions.evidence import fold
from outrider.corpus.values import FINDERS

NOT = "¬"
NEGATION = r"(?:\b(?:not|no|never|cannot|neither|nor|none|nobody|nothing)\b|n't\b)"

_RAISED = re.compile("[⁰¹²³⁴-⁹⁻]+")
# Signs and decimal points are part of a word: "-5" is not "5", nor "C++" "C#".
_WORD = re.compile(r"(?:(?<!\w)-(?=\d)|(?<!\w)\.(?=\w))?\w+(?:(?<=\d)\.\d+)*[+#]*|[%$€£¥<>≤≥¬]")
_NEGATION = re.compile(NEGATION)
_IRREGULAR = re.compile(r"\b(?:can(?:no|')t|won't|shan't)\b")
_MODAL = re.compile(
    r"\b(?:(must|shall|(?:has|have|needs?|required|obliged) to)|may|can|(?:allowed|permitted) to)\b"
)
MUST, MAY = "must", "may"
_FILLER = re.compile(
    "the|an?|is|are|was|were|be|been|its?|they|them|their|s?he|his|her|your?|this|that|of|does|do|did|will|s"
    "|because|please|run|call|use|execute"
)


def spelled(text: str) -> str:
    """Fold the text. Unicode's own folding would make 106 of 10⁶."""
    return fold(_RAISED.sub(r"^\g<0>", text))


def plain_words(text: str) -> list[str]:
    """Drop accents, punctuation, and the marks in "1,000" and "L.L.C.". "4MB" is two words."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", spelled(text).replace("≠", "<>")))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text.replace("&", " and "))
    return _WORD.findall(re.sub(r"(?<=\d)(?=[^\W\d_])|(?<=[^\W\d_])(?=\d)", " ", text))


def root(word: str) -> str:
    return re.sub("(?:ing|ed|es|s|e)$", "", word)


def telling_words(text: str) -> list[str]:
    """Return the roots of the words that carry meaning. Each value, negation and modal verb has one form."""
    text = spelled(text)
    for find in FINDERS.values():
        for value, start, end in reversed(find(text)):
            # In letters alone, so that no later finder reads it.
            name = repr(value).encode().hex().translate(str.maketrans("0123456789", "ghijklmnop"))
            text = f"{text[:start]} {name}x {text[end:]}"
    text = _IRREGULAR.sub(lambda found: {"c": "can", "w": "will", "s": "shall"}[found[0][0]] + " not", text)
    text = _MODAL.sub(lambda found: MUST if found[1] else MAY, _NEGATION.sub(f" {NOT} ", text))
    return [root(word) or word for word in plain_words(text) if not _FILLER.fullmatch(word)]


def in_order(words: list[str], among: list[str]) -> bool:
    remaining = iter(among)
    return all(word in remaining for word in words)
