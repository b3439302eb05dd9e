"""Read the yes or no of a reply."""

import re

from outrider.corpus.questions.abstention import abstains
from outrider.corpus.questions.rows import ASKS_WHETHER
from outrider.corpus.values import parse_yes_no
from outrider.envs.search.words import MAY, MUST, NOT, telling_words

_SUBJECT = r"(?:it|they|he|she|we|you|there|that)"
# "No" before a noun is no verdict: "No consent is needed" may well mean yes.
_VERDICT = re.compile(
    rf"\W{{0,9}}(?:yes\b|(?:true|no|false)(?= ?(?:[^\w\s-]|- |-$|$)(?! ?\d)"
    rf"| (?:{_SUBJECT}|the|but|unless|except|because|only|not)\b))\W{{0,9}}"
)
_LEAD_IN = re.compile(r"^(?:the answer is|short answer)\W{1,3}")
_FORBIDDEN = re.compile(
    r"(?:never|nope|not (?:allowed|permitted|covered|at all)|no \w+ (?:is |are )?"
    r"(?:allowed|permitted))\W{0,3}"
)
_ECHO = re.compile(rf"{_SUBJECT} (?:is|are|was|were|do|does|did|has|have|can|may|must|will)(?: ?not|n?'t)?")
_PERMISSION = re.compile(
    r"(?P<what>[\w -]{1,60}?)(?: is|'s| are)(?P<not>n't| not)? "
    r"(?:allowed|permitted|(?P<banned>prohibited|forbidden))"
)
_NO_BAN = re.compile(
    r"there(?: is| are|'s) no (?:restriction|ban|prohibition)s?(?: on (?P<what>[\w -]{1,60}))?"
)
_NOTHING_SAID = re.compile(
    r"\b(?:say|specified|stated|mentioned|unknown|unclear|available|found|that|this|it)\W*$"
)
_ASKS_WHAT_IS_SAID = re.compile(
    r"\b(?:mention|say|state|specif|address|discuss|cover|contain|include|there)", re.IGNORECASE
)
_LONGEST_CLAUSE = 500
_RETRACTS = re.compile(r"^or\b|\bor not\W*$|^not(?: really)?\W*$|\b(?:just kidding|the opposite)\b")


def split_verdict(text: str) -> tuple[bool | None, str]:
    """Return the yes or no that opens folded text, if it gives just one, and the rest."""
    text = _LEAD_IN.sub("", text)
    if _FORBIDDEN.fullmatch(text):
        return False, ""
    opening = _VERDICT.match(text)
    if not opening or (verdict := parse_yes_no(text)) is None or _RETRACTS.search(text[opening.end() :]):
        return None, text
    return verdict, text[opening.end() :]


def says_only_no_answer(text: str) -> bool:
    """In "No, the documents don't say", the "no" is about the documents."""
    verdict, rest = split_verdict(text)
    return verdict is False and abstains(rest, cites=True) and bool(_NOTHING_SAID.search(rest[-100:]))


def verdict_of(text: str, question: str) -> bool | None:
    """As above, unless it goes on to say the opposite, as "Yes, it may not" does.

    With no yes or no, the whole text must restate the question.
    """
    verdict, rest = split_verdict(text)
    asked = _words(question)
    if NOT in asked:
        return verdict
    if verdict is None:
        is_statement = ASKS_WHETHER.match(question) and not ASKS_WHETHER.match(text) and "or" not in asked
        return _stance(text.removesuffix("."), asked, whole=True) if is_statement else None
    if says_only_no_answer(text) and not _ASKS_WHAT_IS_SAID.search(question):
        return None
    clause = re.split(r"[,.;:(]", rest, maxsplit=1)[0].strip()
    return verdict if _stance(clause, asked, whole=False) in (verdict, None) else None


def _stance(clause: str, asked: list[str], *, whole: bool) -> bool | None:
    """Return the answer that a clause gives in the question's words. Unless `whole`, some of them will do."""
    if len(clause) > _LONGEST_CLAUSE:
        return None
    said = _words(clause)
    claim, topic = ([word for word in words if word not in (NOT, MAY, MUST)] for words in (said, asked))
    if MAY in asked and (found := _PERMISSION.fullmatch(clause) or _NO_BAN.fullmatch(clause)):
        what = _words(re.sub(rf"^{_SUBJECT}$", "", found["what"] or ""))
        # "Subletting is allowed" and "Pets are allowed" leave out who may do it, or keep them.
        act = topic[2:] if topic[1:2] in map(_words, ("keep", "have", "bring")) else topic[1:]
        if what == act if what else not whole:
            return found.re is _NO_BAN or bool(found["not"]) == bool(found["banned"])
    moods, asked_moods = ({MAY, MUST}.intersection(words) for words in (said, asked))
    if whole:
        restates = len(claim) > 1 and claim == topic and moods == asked_moods and said.count(NOT) < 2
    else:
        begins = len(claim) > 1 and claim == topic[: len(claim)]
        restates = (begins or bool(_ECHO.fullmatch(clause))) and moods <= asked_moods
    return NOT not in said if restates else None


def _words(text: str) -> list[str]:
    """Drop a doubled last letter, so that "subletting" is "sublet"."""
    return [re.sub(r"(\w)\1$", r"\1", word) for word in telling_words(text) if word != "freely"]
