"""Say by rule whether an answer's words are right. A list of guesses never is."""

import re
import unicodedata

from outrider.corpus.evidence import fold
from outrider.corpus.questions import Question
from outrider.corpus.questions_values import (
    FINDERS,
    find_amounts,
    find_dates,
    find_durations,
    parse_yes_no,
    without,
)

# Signs and decimal points are part of a word: "-5" is not "5", nor "C++" "C#".
_WORD = re.compile(r"(?:(?<!\w)-(?=\d)|(?<!\w)\.(?=\w))?\w+(?:(?<=\d)\.\d+)*[+#]*|[%$€£¥]")
_FRAME = re.compile(r"(?:(?:it|that|the answer) (?:is|was) )?(?:(?:the|an?) )?(?=.)")
# English titles of a place, which name the same place: unlike "West", or "University of".
_PLACE_TITLE = re.compile(
    r"(?:state|commonwealth|province|kingdom|(?:people s |federal )?republic) of (?:the )?"
)
_GLUE = frozenset(["the", "is", "are", "was", "were", "it", "its", "of", "by", "in", "under"])
_HEDGES = frozenset(["or", "and", "not", "no", "never", "nor", "either", "neither", "except"])
_DENIAL = re.compile(r"(?:\bnot|n't|\bnever|\bexcept)(?: (?:on|in|for|be))? $")


def is_right(question: Question, text: str) -> bool:
    """Grade an answer's text, citations removed. For `passage` and `judged` the citation alone decides."""
    match question.kind:
        case "passage" | "judged":
            return True
        case "text":
            return _same_text(question, text)
        case "yesno":
            return parse_yes_no(text) == parse_yes_no(question.answer)
        case "date" | "duration" | "number":
            return _same_value(question, text)
    return False


def _same_value(question: Question, text: str) -> bool:
    text = fold(text)
    found = FINDERS[question.kind](text)
    rest = without(text, found)
    if not found or find_amounts(rest) or re.search(r"\bor\b", rest):
        return False
    if any(_DENIAL.search(text[max(0, mention.start - 20) : mention.start]) for mention in found):
        return False
    return all(_equals(question, text[mention.start : mention.end]) for mention in found)


def _equals(question: Question, spelling: str) -> bool:
    reference = fold(question.answer)
    if question.kind == "duration":
        return find_durations(spelling)[0].value == find_durations(reference)[0].value
    if question.kind == "number":
        given, wanted = find_amounts(spelling)[0].value, find_amounts(reference)[0].value
        return given.number == wanted.number and len({given.unit, wanted.unit} - {""}) < 2
    readings = find_dates(spelling)[0].value
    # "03/04/2019" is two guesses in one, unless it is how the document spells the date.
    is_clear = len(readings) == 1 or any(spelling in fold(quote) for quote in question.evidence)
    return is_clear and find_dates(reference)[0].value <= readings


def _same_text(question: Question, text: str) -> bool:
    """The answer must be the reference, at most framed by a few of the question's own ordinary words."""
    wanted, given = _bare(question.answer), _bare(text)
    if not wanted:
        return fold(text) == fold(question.answer)
    before, found, after = f" {given} ".partition(f" {wanted} ")
    if not found:
        return False
    # Where the question offers the answer as a choice, its other words are the rival choices.
    offers_it = f" {wanted} " in f" {_bare(question.question)} "
    asked = set() if offers_it else {_root(word) for word in re.findall(r"\b[a-z]+\b", question.question)}
    return all(
        word not in _HEDGES and (word in _GLUE or _root(word) in asked)
        for word in f"{before} {after}".split()
    )


def _bare(text: str) -> str:
    text = "".join(
        char for char in unicodedata.normalize("NFD", fold(text)) if not "\u0300" <= char <= "\u036f"
    )
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text.replace("&", " and "))
    text = _PLACE_TITLE.sub("", " ".join(_WORD.findall(text)))
    return text[frame.end() :] if (frame := _FRAME.match(text)) else text


def _root(word: str) -> str:
    return re.sub("(?:ing|ed|es|s|e)$", "", word)
