"""Say by rule whether an answer's words are right. A list of guesses never is."""

import re
import unicodedata
from collections.abc import Hashable

from outrider.corpus.evidence import fold
from outrider.corpus.questions import Question
from outrider.corpus.questions.values import (
    FINDERS,
    Amount,
    Mention,
    find_amounts,
    parse_yes_no,
    without,
)
from outrider.corpus.unspaced import LETTER

_BRACKETED_NUMBER = re.compile(r"\[\d{1,9}\]")
_CROSS_REFERENCE = re.compile(r"(?:\b(?:section|clause|article|paragraph) |§ ?)\d[\d.]{0,20}")
_DOUBT_BEFORE = re.compile(r"(?:\bnot|n't|\bnever|\bexcept|\bor)(?: (?:on|in|for|be))? $")
_DOUBT_AFTER = re.compile(r"\W{1,3}or\b(?! (?:more|less|fewer|longer|later|earlier)\b)")

# Signs and decimal points are part of a word: "-5" is not "5", nor "C++" "C#".
_WORD = re.compile(r"(?:(?<!\w)-(?=\d)|(?<!\w)\.(?=\w))?\w+(?:(?<=\d)\.\d+)*[+#]*|[%$€£¥]")
_OPENING = re.compile(r"^(?:(?:it|that|the answer) (?:is|was) )?(?:the |an? (?=\w\w))?")
# Titles that leave a place the same place, unlike "West" or "University of".
_PLACE_TITLE = re.compile(
    r"\b(state|commonwealth|province|kingdom|(?:people s |federal )?republic) of (?:the )?"
)
_SPACED = rf"(?!{LETTER})\w"
_GLUE = frozenset(["the", "is", "are", "was", "were", "it", "its", "of", "by", "in", "under"])
_HEDGES = frozenset(["or", "and", "not", "no", "never", "nor", "either", "neither", "except"])


def is_right(question: Question, text: str) -> bool:
    """Grade an answer's text, citations removed. For `passage` and `judged` the citation alone decides."""
    if question.kind in ("passage", "judged"):
        return True
    if question.kind == "absent" or not (text := fold(text)):
        return False
    if question.kind == "yesno":
        return parse_yes_no(text) == parse_yes_no(question.answer)
    same = _same_text if question.kind == "text" else _same_value
    # A year or a footnote in brackets may be part of the answer, or an aside.
    readings = {text, " ".join(_BRACKETED_NUMBER.sub(" ", text).split())}
    return text == fold(question.answer) or any(same(question, reading) for reading in readings)


def copy_answer(question: Question, text: str) -> str | None:
    """Return a right answer as the text spells it, or None if the text does not state one."""
    if question.kind in ("passage", "judged"):
        return ""
    if question.kind == "yesno":
        return "Yes" if parse_yes_no(question.answer) else "No"
    if question.kind == "text":
        words = r"\W{1,3}".join(map(re.escape, question.answer.split()))
        spellings = re.findall(rf"(?<!{_SPACED}){words}(?!{_SPACED})", text, re.IGNORECASE)
    else:
        spellings = [text[found.start : found.end] for found in FINDERS[question.kind](text)]
    return next((spelling for spelling in spellings if is_right(question, spelling)), None)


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
    if _DOUBT_BEFORE.search(text, max(0, start - 20), start) or _DOUBT_AFTER.match(text, end):
        return False
    if isinstance(given, Amount) and isinstance(wanted, Amount):
        return given.number == wanted.number and len({given.unit, wanted.unit} - {""}) < 2
    if isinstance(given, frozenset) and isinstance(wanted, frozenset) and wanted < given:
        # "03/04/2019" is two guesses in one, unless it is how the document spells the date.
        return any(text[start:end] in fold(quote) for quote in question.evidence)
    return given == wanted


def _same_text(question: Question, text: str) -> bool:
    """The answer must be the reference, at most in a sentence made of the question's own ordinary words."""
    wanted, given = _plain(question.answer), _plain(text)
    if len({tuple(_PLACE_TITLE.findall(words)) for words in (wanted, given)} - {()}) > 1:
        return False
    wanted, given = (_PLACE_TITLE.sub("", words) for words in (wanted, given))
    before, found, after = f" {given} ".partition(f" {wanted} ")
    # A word just before a name changes it: "new Mexico".
    if not wanted or not found or not _GLUE.issuperset(before.split()[-1:]):
        return False
    # Where the question offers the answer as a choice, its other words are the rival choices.
    offers_it = f" {wanted} " in f" {_plain(question.question)} "
    asked = set() if offers_it else set(map(_root, re.findall(r"\b[a-z]+\b", question.question)))
    others = f"{before} {after}".split()
    return all(word not in _HEDGES and (word in _GLUE or _root(word) in asked) for word in others)


def _plain(text: str) -> str:
    """Drop accents, punctuation, the marks in "1,000" and "L.L.C.", and an opening article."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", fold(text)))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text.replace("&", " and "))
    return _OPENING.sub("", " ".join(_WORD.findall(text)))


def _root(word: str) -> str:
    return re.sub("(?:ing|ed|es|s|e)$", "", word)
