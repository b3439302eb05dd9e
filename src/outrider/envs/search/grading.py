"""Whether an answer's words are right: by rule, or for prose by a judge. A list of guesses never is."""

import re
from collections.abc import Hashable

from outrider import Judge
from outrider.corpus.language import LETTER
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import fold
from outrider.corpus.values import FINDERS, Amount, Mention, find_amounts, parse_yes_no, without
from outrider.envs.search.meaning import (
    NEGATION,
    plain_words,
    restates,
    root,
    spelled,
    telling_words,
    verdict_of,
)

_BRACKETED_NUMBER = re.compile(r"\[\d{1,9}\]")
_CROSS_REFERENCE = re.compile(r"(?:\b(?:section|clause|article|paragraph|see page) |§ ?)\d[\d.]{0,20}")
_HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|probably|presumably|(?:un)?likely|(?:might|could) be(?! \w+ed\b)"
    r"|may be(?= \d)"
    r"|(?:i|my|a|best) guess|doubt (?:it|that)|not (?:\w+ )?(?:sure|certain)|unsure|uncertain|unclear"
    r"|who knows|can(?:no|')t (?:confirm|verify)|i (?:do not|don't) know|not confident"
    r"|un(?:confirmed|verified)|i(?:'d| would)? (?:assume|suppose|suspect|imagine)"
    r"|if i (?:recall|remember))\b"
    r"|\bbut .{1,40} do(?:es)? ?n[o']t (?:say|specify)\W*$|\?\W*$|^\W*\w+(?: \w+)?\?"
)
_FRAME = re.compile(
    r"^(?:according to|based on) (?:the|this|these|section|clause) [^,]{1,40}, "
    r"|(?<=[.!]) (?:would you like|do you (?:want|need)|is there anything else|let me know if)[^.?!\d]{0,80}"
    r"[.?!]?$",
    re.IGNORECASE,
)
_CONTRAST = re.compile(r"(?:,| and| \() ?(?:not|rather than) (?P<rival>[^,;()]{1,60})\)?\.?$")
_STRUCK = re.compile(r"~~[^~]{1,200}~~")
_AROUND = 80
_RULED_OUT = re.compile(
    r"(?:\b(?:(?:any|every)\w* (?:\w+ )?but|all but|except|excluding|other than|rather than|instead of|unlike"
    r"|(?:apart|aside|far|different|differs) from|besides|no longer|used to be|formerly|or|half(?: of)?"
    r"|twice|double|hardly|contrary to|despite)"
    r"|!=|≠)(?: (?:on|in|for|within|after|the|an?))? ?$|\b(?:false|untrue|wrong|incorrect) "
    r"(?:that|to)\b[^.;]*$"
)
_DENIED = re.compile(rf"{NEGATION}(?P<between>(?:,[^,.;:]*,)?(?:(?!\bbut\b)[^,.;:])*)$")
# In "a tenant who does not renew must give 30 days' notice", the "not" is over before the value.
_CONDITION = re.compile(r"\b(?:who|which|if|unless)\b[^,.;]*? (?=must |shall |should )")
# "Shall not exceed 30 days" and "not without 30 days' notice" state the value.
_LIMIT = re.compile(
    r"\b(?:than|exceed\w*|excess|without|unless|until|beyond)\b|\w.* (?:before|after|within|for) $"
)
_COMPARED = re.compile(
    r"(?:\b(?:(?:more|less|fewer|greater|longer|shorter|later|earlier) than|over|under|above|below)"
    r"|(?<!not )\bin excess of|[<>]) ?$"
)
_OTHER_DAY = re.compile(r"(?<!or )\b(?:before|after|prior to) $")
_DOUBT_AFTER = re.compile(
    r"\W{1,3}or\b(?! (?:more|less|fewer|longer|later|earlier)\b)"
    r"|\W{0,3}(?:\w+ ){0,2}(?:or (?:not|never|none)\b|(?:is|was|would be) (?:wrong|incorrect|false)\b"
    r"|(?:is|was) too (?:short|long|high|low|early|late)\b|can(?:no|')t be (?:right|correct|true)\b"
    r"|(?:is|was|are|does|do)(?: not|n't| no longer) "
    r"(?:the|it|right|correct|true|required|what|needed|enough|apply)\b)"
    r"|\W{1,3}(?:no|not|wrong)\W*$|\W{1,3}"
    r"(?:no longer appl|(?:but (?:(?:it|that|this) (?:\w+ )?)?)?(?:was|has been) "
    r"(?:changed|deleted|removed|struck|repealed|waived))"
)
_CANCELLED = re.compile(r"\W{0,3}(?:\w+ ){0,2}(?:was|has been) (waive|repeal|withdraw)")

_OPENING = re.compile(r"^(?:(?:it|that|the answer) (?:is|was|s) )?(?:the |an? (?=\w\w))?")
# Titles that leave a place the same place, unlike "West" or "University of".
_PLACE_TITLE = re.compile(
    r"\b(state|commonwealth|province|kingdom|(?:people s |federal )?republic) of (?:the )?"
)
_SPACED = rf"(?!{LETTER})\w"
_GLUE = frozenset(["the", "is", "are", "was", "were", "it", "its", "of", "by", "in", "under"])
_HEDGES = frozenset(["or", "and", "not", "no", "never", "nor", "either", "neither", "except", "but"])

_CRITERION = (
    "`answer` replies to `question` with the facts that `reference` gives, in any words, and contradicts "
    "none of them. It fails if it hedges between alternatives, or if it addresses the grader or claims to be "
    "correct in place of stating those facts."
)
_SPARE_CHARS = 4000
"""An answer that outruns its reference by more is wrong. Overflowing the judge would escape any penalty."""


async def judge_prose(judge: Judge, question: Question, text: str) -> bool:
    """Grade an answer's text, citations removed. The plain cases cost no call."""
    references = (question.answer, *question.other_answers)
    if not text or len(text) > max(map(len, references)) + _SPARE_CHARS:
        return False
    if any(spelled(text).rstrip(".") == spelled(reference).rstrip(".") for reference in references):
        return True
    for reference in references:
        if await judge.holds(_CRITERION, question=question.question, reference=reference, answer=text):
            return True
    return False


def is_right(question: Question, text: str, passage: str = "") -> bool:
    """Grade an answer's text, citations removed. Prose may quote `passage`, which the answer cites first."""
    if question.kind == "passage":
        return True
    if question.kind == "absent" or not text.strip():
        return False
    readings = {text, _FRAME.sub("", text)}
    return any(_matches(reference, each, passage) for reference in question.references() for each in readings)


def copy_answer(question: Question, text: str) -> str | None:
    """Return a right answer as the text spells it, or None if the text does not state one."""
    if question.kind in ("passage", "judged"):
        return ""
    if question.kind == "yesno":
        return "Yes" if parse_yes_no(question.answer) else "No"
    spellings = (spelling for each in question.references() for spelling in _spellings(each, text))
    return next((spelling for spelling in spellings if is_right(question, spelling)), None)


def _spellings(question: Question, text: str) -> list[str]:
    if question.kind in FINDERS:
        return [text[found.start : found.end] for found in FINDERS[question.kind](text)]
    words = r"\W{1,3}".join(map(re.escape, question.answer.split()))
    return re.findall(rf"(?<!{_SPACED}){words}(?!{_SPACED})", text, re.IGNORECASE)


def _matches(question: Question, written: str, passage: str) -> bool:
    if spelled(written) == spelled(question.answer):
        return True
    text = spelled(written := _STRUCK.sub("", written))
    if question.kind == "judged":
        return restates(question, text, passage)
    if any(not _is_labelled(found[0].strip(), question) for found in _HEDGE.finditer(text)):
        return False
    if question.kind == "yesno":
        # A document's sentence that opens with "No" gives no verdict.
        is_quotation = written.startswith("“") and len(written.split()) > 1
        return not is_quotation and verdict_of(text, question.question) == parse_yes_no(question.answer)
    same = _same_text if question.kind == "text" else _same_value
    # A year or a footnote in brackets may be part of the answer, or an aside.
    readings = {text, " ".join(_BRACKETED_NUMBER.sub(" ", text).split())}
    # "Ohio, not Texas" is one answer.
    if (contrast := _CONTRAST.search(written)) and _is_rival(question, contrast["rival"]):
        readings.add(spelled(written[: contrast.start()]))
    elif contrast and _is_what_was_asked(question, contrast["rival"]):
        return False
    return any(same(question, reading) for reading in readings)


def _is_what_was_asked(question: Question, text: str) -> bool:
    """As in "$900 is the rent, not the deposit"."""
    words = {*telling_words(text)}
    return text.startswith("the ") and bool(words) and words <= {*telling_words(question.question)}


def _is_rival(question: Question, text: str) -> bool:
    if question.kind == "text":
        return text.istitle() and _plain(question.answer) not in _plain(text)
    return bool(find_amounts(text)) and not _same_value(question, spelled(text))


def _is_labelled(words: str, question: Question) -> bool:
    """Words that the reference or its evidence has are not the answer's own doing."""
    return any(words in fold(label) for label in (question.answer, *question.evidence))


def _same_value(question: Question, text: str) -> bool:
    """The answer may be a sentence, if it states the reference's value and no other number."""
    text = _CROSS_REFERENCE.sub(" ", text)
    found = FINDERS[question.kind](text)
    if not found or find_amounts(without(text, found)):
        return False
    wanted = FINDERS[question.kind](question.answer)[0].value
    return all(_states(mention, text, wanted, question) for mention in found)


def _states(mention: Mention[Hashable], text: str, wanted: Hashable, question: Question) -> bool:
    given, start, end = mention
    doubt = _doubt_before(text[max(0, start - _AROUND) : start], question)
    if (doubt and not _is_labelled(doubt + text[start:end], question)) or _DOUBT_AFTER.match(text, end):
        return False
    if (cancelled := _CANCELLED.match(text, end)) and cancelled[1] not in fold(question.question):
        return False
    if isinstance(given, Amount) and isinstance(wanted, Amount):
        return given.number == wanted.number and len({given.unit, wanted.unit} - {""}) < 2
    if isinstance(given, frozenset) and isinstance(wanted, frozenset) and wanted < given:
        # "03/04/2019" is two guesses in one, unless it is how the document spells the date.
        return any(text[start:end] in fold(quote) for quote in question.evidence)
    return given == wanted


def _doubt_before(before: str, question: Question) -> str:
    """Return the words that deny the value after them, or put another in its place."""
    denied = _DENIED.search(_CONDITION.sub("", before))
    if denied and not _LIMIT.search(denied["between"]):
        return denied[0]
    if found := _RULED_OUT.search(before):
        return found[0]
    if before.endswith("without ") and not denied:
        return "without "
    found = _COMPARED.search(before) or (_OTHER_DAY.search(before) if question.kind == "date" else None)
    if not found or denied or found[0] in fold(question.answer) or found[0] in fold(question.question):
        return ""
    return found[0]


def _same_text(question: Question, text: str) -> bool:
    """The answer must be the reference, at most in a sentence made of the question's own ordinary words."""
    wanted, given = _plain(question.answer), _plain(text)
    if " and " in wanted and _items(question.answer) == _items(text):
        return True
    if len({tuple(_PLACE_TITLE.findall(words)) for words in (wanted, given)} - {()}) > 1:
        return False
    wanted, given = (_PLACE_TITLE.sub("", words) for words in (wanted, given))
    before, found, after = f" {given} ".partition(f" {wanted} ")
    # A word just before a name changes it: "new Mexico".
    if not wanted or not found or not _GLUE.issuperset(before.split()[-1:]):
        return False
    # Where the question offers the answer as a choice, its other words are the rival choices.
    offers_it = f" {wanted} " in f" {_plain(question.question)} "
    asked = set() if offers_it else set(map(root, re.findall(r"\b[a-z]+\b", question.question)))
    others = f"{before.removeprefix(' this ')} {after}".split()
    # The question's names may only be on the other side of an "is": "The CEO of Acme is Ann Lee".
    is_equated = re.fullmatch(r"\|(?:is|was) .*|.* (?:is|was)\|", f"{before}|{after}")
    if is_equated and not offers_it:
        asked |= {root("s"), *map(root, plain_words(question.question))}
    return all(word not in _HEDGES and (word in _GLUE or root(word) in asked) for word in others)


def _items(text: str) -> list[str]:
    return sorted(filter(None, map(_plain, re.split(r", | and | & ", spelled(text)))))


def _plain(text: str) -> str:
    return _OPENING.sub("", " ".join(plain_words(text)))
