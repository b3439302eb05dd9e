"""Reading a question that asks for a list of documents, such as "Which contracts are governed by Ohio law?".

Its condition has a subject, and perhaps values: names and numbers. The patterns here are English grammar.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from outrider.core.answer import QuestionError
from outrider.corpus.answering.identity import Terms, Word
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.places import other_forms
from outrider.corpus.retrieval.index import Index

_WANTS_A_LIST = re.compile(
    r"(?:^|[,.:;] |\b(?:and|in|for|under|of|me|please|you) )"
    r"(?:which|what|how many|list|find|show|name|all|(?:are|do|were|did|have)(?: there| we have)? any)"
    r"(?: (?:are|me|of|all|the|our|my|these|those|other))*"
    r"(?P<sort>(?: (?!(?:is|are|does|do|if|in|of|to)\b)[\w-]+){0,2}?) (?P<noun>\w{2,}[^\Ws]s)\b(?!['’])"
    r"(?! does\b| (?:do|did|must|shall|should|will|can|may) (?:the|it|they|this|that|an?)\b)"
    r"(?: (?:that|which)\b)?",
    re.IGNORECASE,
)
"""Asking after several of something, where they are what the question is about."""
_ONE_OF = re.compile(r"\b(?:the|this|that)((?: [\w.,&-]+){1,6})", re.IGNORECASE)
_UNCHECKABLE = re.compile(
    r"\b(?:not|no|never|cannot|lack|lacks|except|other than)\b|\b\w+n['’]t\b"
    r"|\b(?:before|after|since|between|than|over|under|above|below|least|most|up to)(?=\W+(?:\w+\W+)?\d)",
    re.IGNORECASE,
)
"""A denial or a comparison. No passage can be found for either."""
_FORBIDS = r"\b(?:forbid\w*|prohibit\w*|restrict\w*|prevent\w*|ban(?:s|ned)?|bar(?:s|red)?)\b"
_ALLOWS = r"\b(?:allow(?:s|ed)?|permit(?:s|ted)?|lets?)\b"
_MAY = re.compile(rf"{_ALLOWS}|\b(?:may|can|entitled|free to)\b", re.IGNORECASE)
_MAY_NOT = re.compile(
    rf"{_FORBIDS}|\b(?:may|must|shall|will|can|is|are|do|does) ?(?:not|never)\b|n['’]t\b"
    r"|\b(?:neither|no)\b[^,;]{0,60}\b(?:may|shall|will|can|is|are)\b",
    re.IGNORECASE,
)
_ANOTHER_PLACE = re.compile(r"\b(?:new|(?:north|south|east|west)(?:ern)?) $", re.IGNORECASE)
"""Virginia is not West Virginia."""
_NUMBER_GOES_ON = re.compile(r"(?<=\d)(?:,\d{3}\b|\.0*[1-9])")
_SPELLINGS_SEEN = 20
_SAME_PLACE = 0.5
"""The least cosine between a place's name and its adjective."""


@dataclass(frozen=True)
class Condition:
    """`claim` is what a document must say, with one spelling from each group of `values`."""

    claim: str
    subject: str
    """The claim, less its values."""
    values: Sequence[Sequence[Terms]]

    def has_values(self, text: str, words: Sequence[Word]) -> bool:
        """`words` are the text's."""
        return all(any(_has(value, text, words) for value in group) for group in self.values)

    def is_denied_by(self, sentence: str) -> bool:
        """To a ranker, "may subcontract" and "must not subcontract" fit the same questions."""
        if re.search(_FORBIDS, self.subject, re.IGNORECASE):
            return bool(_MAY.search(sentence)) and not _MAY_NOT.search(sentence)
        if re.search(_ALLOWS, self.subject, re.IGNORECASE):
            return bool(_MAY_NOT.search(sentence))
        verb = re.search(r"\w{4,}", self.subject)
        return bool(verb and re.search(rf"(?i)\b(?:not|never) (?:\w+ )?{verb[0][:5]}", sentence))


def wants_a_list(question: str, kinds: Kinds) -> bool:
    """Say whether a question asks after several documents, and not after things in one."""
    if not (found := _WANTS_A_LIST.search(question)):
        return False
    if not (kinds.has(noun := found["noun"]) or (noun.lower() == "documents" and kinds.prevail)):
        return False
    # "Which agreements are annexed to the Acme lease?"
    later = kinds.corpus.words(" ".join(_ONE_OF.findall(question, found.end())))
    return not any(word.term in kinds.corpus.kinds and kinds.has(word.text) for word in later)


def read_condition(question: str, kinds: Kinds) -> Condition:
    if found := _UNCHECKABLE.search(question):
        raise QuestionError(
            f"a list can't be checked for a denial or a comparison, such as {found[0]!r}: ask which "
            "documents do have something, or ask every document (`ask --each`) and filter the answers"
        )
    if found := _WANTS_A_LIST.search(question):
        question = f"{found['sort']} {question[found.end() :]}"
    groups, subject = values_in(question, kinds), question
    for group in reversed(groups):
        subject = subject[: group[0][0].start].rstrip("$€£") + subject[group[-1][-1].end :]
    values = [[terms for value in group for terms in _spellings(value, kinds)] for group in groups]
    return Condition(question.strip(), " ".join(subject.split()).replace(" ?", "?"), values)


def values_in(question: str, kinds: Kinds) -> list[list[list[Word]]]:
    """Find the names and numbers, in groups of which any one will do: "Ohio or New York" is one group."""
    groups: list[list[list[Word]]] = []
    words = kinds.corpus.words(question)
    is_value = [_is_value(word, kinds) for word in words]
    for at, word in enumerate(words):
        # The "New" of "New York" is no name by itself.
        is_first_part = word.text.istitle() or _ANOTHER_PLACE.match(f"{word.text} ")
        leads = word.start and is_first_part and is_value[at + 1 :][:1] == [True]
        if not (is_value[at] or (leads and words[at + 1].start == word.end + 1)):
            continue
        gap = question[groups[-1][-1][-1].end : word.start].lower() if groups else "?"
        if not gap.strip("-/. ") or (gap.strip() == "," and word.text.isdigit() and _goes_on(groups, gap)):
            groups[-1][-1].append(word)
        elif gap.strip() == "," or "or" in gap.split()[:2]:
            groups[-1].append([word])
        else:
            groups.append([[word]])
    return groups


def _goes_on(groups: list[list[list[Word]]], comma: str) -> bool:
    """The commas of "250,000" and "June 5, 2021" are inside a value, and that of "2020, 2021" is not."""
    return comma == "," or not groups[-1][-1][0].text.isdigit()


def _is_value(word: Word, kinds: Kinds) -> bool:
    """A name is what the documents write with a capital, however the question has it."""
    if any(map(str.isdigit, word.text)):
        return True
    text = _text_with(word.term, kinds.corpus.index)
    spellings = re.findall(rf"(?<![@./])\b{re.escape(word.text)}\b", text, re.IGNORECASE)
    if any(map(str.islower, spellings)):
        return False
    if word.text.islower():
        # A heading has capitals too, and so has "the Cap", which a document defines for itself.
        before = re.findall(rf"\b([a-z]+) (?i:{re.escape(word.text)})\b", text)
        return 2 * sum(each in ("the", "a", "an", "such") for each in before) < len(before)
    return word.start > 0 and len(word.text) > 1


def _text_with(term: str, index: Index) -> str:
    found = index.keywords.passages({term: 1.0}, None, _SPELLINGS_SEEN)
    return " ".join(index.store.passage_at(at).text for at, _ in found)


def _spellings(value: Sequence[Word], kinds: Kinds) -> Iterator[Terms]:
    """Japanese law is the law of Japan."""
    yield tuple(word.term for word in value)
    index, last = kinds.corpus.index, value[-1].text.lower()
    for form in other_forms(last):
        terms = tuple(word.term for word in kinds.corpus.words(form))
        if (
            terms
            and kinds.corpus.holders(terms, "text")
            and index.embed(form) @ index.embed(last) >= _SAME_PLACE
        ):
            yield *(word.term for word in value[:-1]), *terms


def _has(value: Terms, text: str, words: Sequence[Word]) -> bool:
    """It must not be a part of a longer number, or of another place's name."""
    for at, word in enumerate(words):
        if word.term == value[0] and tuple(each.term for each in words[at : at + len(value)]) == value:
            start, end = word.start, words[at + len(value) - 1].end
            if word.text.isdigit():
                if not (_NUMBER_GOES_ON.match(text, end) or _NUMBER_GOES_ON.match(text, max(0, start - 1))):
                    return True
            elif not _ANOTHER_PLACE.search(text[max(0, start - 12) : start]):
                return True
    return False
