"""Take a final answer apart: its words, its citations, and whether it abstains."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

ANSWER_PREFIX = "Answer:"
ABSTENTION = "I don't know"

_ID = r"d\d{1,9}(?::\w{1,20}){0,20}"
CITATION = re.compile(rf"\[ ?{_ID}(?: ?[,; ] ?{_ID}){{0,50}} ?\]", re.IGNORECASE)
_PREFIX = re.compile(r"[\s*#]{0,9}(?:final )?answer\*{0,2} ?:\*{0,2}", re.IGNORECASE)

_CANNOT = r"(?:do ?n[o']?t|did ?n[o']?t|can ?n?[o']?t|could ?n[o']?t|unable to|not able to)"
_SPEAKER_ABSTAINS = re.compile(
    rf"\b(?:i|we)(?:'m| am| are| was| were| have)? (?:\w{{1,12}} )?(?:{_CANNOT} (?:\w{{1,12}} )?"
    r"(?:know|find|locate|tell|say|answer|determine|have (?:enough|sufficient|any|the|that))"
    r"|not (?:sure|certain)|unsure|no idea|found no(?:thing)?)\b"
)
_NOTHING_FOUND = re.compile(
    rf"\b(?:{_CANNOT} (?:be )?(?:know|find|found|answer(?:ed)?|determined?)|unknown|idk|dunno|no idea"
    r"|not (?:sure|known|found|specified|stated|mentioned|enough information)"
    r"|(?:does|do) ?n[o']?t (?:say|specify|state|mention)"
    r"|no (?:answer|information)|insufficient information)\b"
)


@dataclass(frozen=True)
class ParsedAnswer:
    """`text` is the answer without its prefix and citations. `citations` are ids, in order, each once."""

    text: str
    citations: list[str]
    abstained: bool


def parse_answer(text: str | None) -> ParsedAnswer:
    """Read an answer such as `Answer: New York [d12:9:2]`. Other bracketed text, like `[2018]`, is text."""
    text = " ".join((text or "").split())
    if prefix := _PREFIX.match(text):
        text = text[prefix.end() :]
    cited = " ".join(CITATION.findall(text)).lower()
    citations = list(dict.fromkeys(re.findall(_ID, cited)))
    text = " ".join(CITATION.sub(" ", text).split())
    text = re.sub(r" (?=[.,;](?: |$))", "", text)
    return ParsedAnswer(text, citations, _abstains(text.lower().replace("’", "'"), cites=bool(citations)))


def write_answer(text: str, citations: Sequence[str]) -> str:
    return " ".join(filter(None, [ANSWER_PREFIX, text, *(f"[{id}]" for id in citations)]))


def _abstains(text: str, *, cites: bool) -> bool:
    if cites and text.startswith("“") and text.endswith("”"):
        return False  # These are the document's words.
    if _SPEAKER_ABSTAINS.search(text) or _NOTHING_FOUND.fullmatch(text.strip(" .!*\"'")):
        return True
    # Beside a citation or a verdict, "does not specify" describes the document.
    return not cites and not re.match(r"(?:yes|no)[,.]", text) and bool(_NOTHING_FOUND.search(text))
