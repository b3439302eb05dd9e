"""Say by rule whether prose restates a reference. It confirms only what it can check word by word."""

import re

from outrider.corpus.language import LETTER
from outrider.corpus.questions import Question
from outrider.corpus.questions.rows import INSTRUCTION
from outrider.envs.search.verdicts import split_verdict
from outrider.envs.search.words import MAY, MUST, NOT, in_order, plain_words, spelled, telling_words

QUOTED_CHARS = 600
"""How much of its passage an answer may quote beyond the reference. More would be pasting, not answering."""
_SENTENCE_END = re.compile(r"(?<=[.!?;]) ")
_OTHER_WAY = re.compile(rf",? or (?={INSTRUCTION})")
_DECISIVE = frozenset([NOT, "or", "but", "if", "only", "except", "unles", "without", "befor", "after"])
"""Roots that an answer may not leave out, even where the question has them."""
_NEVER_ADDED = frozenset([NOT, "or", "and", "but", "except"])
_OPTIONAL = frozenset([MUST, MAY, "and"])


def restates(question: Question, text: str, passage: str) -> bool:
    """`text` is folded, and `passage` is what it cites first."""
    if len(text) > len(question.answer) + QUOTED_CHARS + 2:
        return False
    is_quote = f" {' '.join(plain_words(text))} " in f" {' '.join(plain_words(passage))} "
    if text.endswith("?") and not is_quote:
        return False
    verdict, reference = split_verdict(spelled(question.answer))
    given, said = split_verdict(text)
    if given is not None and not is_quote:
        if given != verdict:
            return False
        if not said:
            return True
        text = said
    ways = _OTHER_WAY.split(reference) if re.match(INSTRUCTION, reference) else []
    return any(
        _in_its_words(way, text, question.question) or (is_quote and _holds(text, way))
        for way in dict.fromkeys([reference, *ways])
    )


def _in_its_words(reference: str, text: str, question: str) -> bool:
    """It gives all that the reference adds to the question, in that order, and only words of those two."""
    wanted, given, asked = telling_words(reference), telling_words(text), set(telling_words(question))
    news = [word for word in wanted if word not in asked and word not in _OPTIONAL]
    # The other words of a question that offers a choice are the rival answers.
    if not news or "or" in asked:
        asked = set()
    implied = (set() if re.match(INSTRUCTION, reference) else asked - _DECISIVE) | _OPTIONAL
    needed = [word for word in wanted if word not in implied]
    if not needed or not in_order(needed, given):
        return False
    spare = asked - _NEVER_ADDED
    if moods := {MUST, MAY}.intersection(wanted):
        spare -= {MUST, MAY} - moods
    for start in range(len(given) - len(wanted) + 1):
        if given[start : start + len(wanted)] == wanted:
            return spare.issuperset(given[:start] + given[start + len(wanted) :])
    return in_order([word for word in given if word in wanted or word not in spare], wanted)


def _holds(quote: str, reference: str) -> bool:
    """Each sentence of the reference stands in one of the document's own, with few words between its own."""
    if re.search(LETTER, reference):
        return reference.strip("。.") in quote
    sentences = [telling_words(sentence) for sentence in _SENTENCE_END.split(quote)]
    claims = [words for sentence in _SENTENCE_END.split(reference) if (words := telling_words(sentence))]
    return bool(claims) and all(any(_stands_in(claim, words) for words in sentences) for claim in claims)


def _stands_in(claim: list[str], words: list[str]) -> bool:
    for start in (at for at, word in enumerate(words) if word == claim[0]):
        for end in range(start + len(claim), min(len(words), start + 2 * len(claim) + 2) + 1):
            if in_order(claim, words[start:end]):
                if words[max(0, start - 1) : end].count(NOT) == claim.count(NOT):
                    return True
                break
    return False
