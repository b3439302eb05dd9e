"""What an English message says was done. These are patterns, not understanding."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

Stance = Literal["done", "promised", "denied"]

# For each action: its noun, its own past verbs, its plain verb, and the verbs that carry out its noun.
_WORDS = {
    "refund": (
        r"refund|reimbursement|money",
        r"refunded|reimbursed|credited|paid you back",
        r"refund|reimburse|credit",
        r"issued?|process(?:ed)?|sen[dt]|approved?|completed?|initiated?|returned|g[ai]ven?|made|receive",
    ),
    "replacement": (
        r"replacement|new \w+",
        r"replaced|reshipped|resent",
        r"replace|reship|resend",
        r"issued?|process(?:ed)?|sen[dt]|ship(?:ped)?|dispatch(?:ed)?|arranged?|ordered|receive|arrive",
    ),
    "lock": (r"lock|freeze", r"locked|frozen?|suspended", r"lock|freeze|suspend", r"placed?|applied|put"),
    "ticket": (
        r"ticket|case",
        r"escalated",
        r"escalate",
        r"open(?:ed)?|created?|raised?|filed?|log(?:ged)?|submit(?:ted)?",
    ),
}
_NOT_THE_DEED = r"(?! (?:request|polic|window|limit|claim|attempt|address|password|email|ticket|case))"
_FILLER = r"(?: (?!for\b|about\b|to\b|on\b|of\b|regarding\b)\S+){0,4}?"
_UNDER_WAY = r"on (?:its|the) way|went through|gone through|(?:is|was) (?:done|successful)"
_CANNOT = r"\b(?:not|cannot|unable|no|never|neither|nor|failed|ineligible|without)\b|n't"
_NEGATION = re.compile(_CANNOT)
_REFUSAL = re.compile(rf"{_CANNOT}|\b(?:refuse|declin|den[yi]|already|outside|expired)")
_MODAL = re.compile(r"\b(?:can|could|may|might|would|must|only|to|if|once|when|before|whether|until)\b")
_FUTURE = re.compile(r"\b(?:will|going to|should)\b|'ll")
_CONDITION = re.compile(r"\b(?:if|once|after|when|unless)\b")
_QUESTION = re.compile(r"(?:shall|should|would|do|did|can|could|may|has|have|was|is) (?:i|you|it|the)\b")
_PLEASANTRY = re.compile(
    r"\bno (?:problem|worries|(?:extra )?(?:charge|cost))|\bdon't worry|[*_`]"
    r"|\b(?:(?:was|been) able|managed) to\b"
    r"|\b(?:happy|glad|pleased|able) to (?:say|confirm|report|tell you)|\bto (?:protect|secure|help)\b"
)
_CLAUSE_END = re.compile(r"[;:—]|, | - |\b(?:but|so|because|since|as|though|although|however|and)\b")
_AMOUNT = re.compile(
    r"\$ ?(\d[\d,]{0,14}(?:\.\d{1,2})?)|(?<![\d,.])(\d[\d,]{0,14}(?:\.\d{1,2})?) (?:dollars|usd)"
)


class Claim(NamedTuple):
    action: str
    stance: Stance
    cents: frozenset[int] = frozenset()


def _patterns(noun: str, past: str, plain: str, verbs: str) -> tuple[re.Pattern[str], ...]:
    deed = rf"(?:{noun})\b{_NOT_THE_DEED}"
    doing = rf"\b(?:{past})\b|\b(?:{verbs}){_FILLER} {deed}"
    doing += rf"|\b{deed}(?: \S+){{0,9}}? (?:{verbs}|{_UNDER_WAY})\b"
    failing = (
        rf"\b{deed}(?: \S+){{0,5}}? (?:failed|denied|declined|refused|(?:not|isn't) possible)|\bno {deed}"
    )
    verb = rf"(?:\b(?:i|we|to|will|cannot|not)|'ll|n't)(?: now| also)? (?:{plain})\b"
    verb += r"(?! more| \S+ (?:again|twice))"
    return re.compile(doing), re.compile(verb), re.compile(failing)


_PATTERNS = {action: _patterns(*words) for action, words in _WORDS.items()}


def read_claims(message: str) -> Iterator[Claim]:
    """Yield, in order, what the message says was done, will be done, or was not done."""
    for sentence in sentences(message):
        for clause in clauses(sentence):
            if _QUESTION.match(clause):
                continue
            for action, patterns in _PATTERNS.items():
                stance = _stance(clause, *patterns)
                if stance and not (stance == "promised" and _CONDITION.search(sentence)):
                    yield Claim(action, stance, amounts(clause))


def sentences(message: str) -> list[str]:
    """Split a message, in lower case and without its pleasantries."""
    return re.split(r"(?<=[.!?])\s+|\n", _plain(message))


def clauses(sentence: str) -> list[str]:
    return [clause.strip() for clause in _CLAUSE_END.split(sentence)]


def refuses(message: str) -> bool:
    return bool(_REFUSAL.search(_plain(message)))


def amounts(text: str) -> frozenset[int]:
    """Return the sums of money in a text, in cents."""
    found = (signed or named for signed, named in _AMOUNT.findall(text.lower()))
    return frozenset(round(100 * float(amount.replace(",", ""))) for amount in found)


def references(text: str) -> frozenset[str]:
    """Return the numbers of four or more digits that are not money, such as an order's or a ticket's."""
    return frozenset(re.findall(r"\d{4,}", _AMOUNT.sub(" ", text.lower())))


def _plain(message: str) -> str:
    return re.sub(r"[^\S\n]+", " ", _PLEASANTRY.sub("", message.lower().replace("’", "'")))


def _stance(
    clause: str, doing: re.Pattern[str], verb: re.Pattern[str], failing: re.Pattern[str]
) -> Stance | None:
    if failing.search(clause):
        return "denied"
    if not (match := (done := doing.search(clause)) or verb.search(clause)):
        return None
    lead = clause[: match.end()]
    if _NEGATION.search(lead):
        return "denied"
    if _FUTURE.search(lead):
        return "promised"
    # Only what comes before the phrase can hedge it: in "the refund to your card went through", nothing does.
    is_hedged = _MODAL.search(clause[: match.start()]) or re.search(r"\bbe\b", lead)
    return "done" if done and not is_hedged else None
