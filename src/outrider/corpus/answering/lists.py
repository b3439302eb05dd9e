"""Which documents meet a condition, such as "Which contracts are governed by Ohio law?".

A condition has a subject, and perhaps values: names and numbers. A document is listed if the passage in which
it treats the subject has the values. So "an Ohio corporation", in another clause, does not count.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from outrider.core.answer import QuestionError
from outrider.corpus.answering.identity import Terms, Word
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.names import Naming
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.language import sentence_spans
from outrider.corpus.retrieval.index import Index
from outrider.corpus.store import Passage, Record, cosines

_WANTS_A_LIST = re.compile(
    r"(?:^|[,.:;] |\b(?:and|in|for|under|of|me|please|you) )"
    r"(?:which|what|how many|list|find|show|name|all)(?: (?:are|me|of|all|the|our|my|these|those|other))*"
    r"(?P<sort>(?: (?!(?:is|are|does|do|if|in|of|to)\b)[\w-]+){0,2}?) (?P<noun>\w{2,}[^\Ws]s)\b(?!['’])"
    r"(?! does\b| (?:do|did|must|shall|should|will|can|may) (?:the|it|they|this|that|an?)\b)"
    r"(?: (?:that|which)\b)?",
    re.IGNORECASE,
)
"""English grammar for asking after several of something, where they are what the question is about."""
_ONE_OF = re.compile(r"\b(?:the|this|that)((?: [\w.,&-]+){1,6})", re.IGNORECASE)
_UNCHECKABLE = re.compile(
    r"\b(?:not|no|never|cannot|lack|lacks|except|other than)\b|n['’]t\b"
    r"|\b(?:before|after|since|between|than|over|under|above|below|least|most|up to)\W+(?:\w+\W+)?\d",
    re.IGNORECASE,
)
"""English grammar for a denial and for a comparison. No passage can be found for either."""
_READ_IN_EACH = 2
_LEAST_FIT, _LEAST_FIT_WITH_VALUES = -2.0, -6.0
_SPELLINGS_SEEN = 20
_NO_SUBJECT = 0.3


@dataclass(frozen=True)
class Condition:
    """`subject` is asked of each document. Its passage must have one spelling from each group of `values`."""

    subject: str
    values: Sequence[Sequence[Terms]]


@dataclass(frozen=True)
class Listed:
    """A document's passage that meets a condition, and the words in it that do."""

    record: Record
    passage: Passage
    words: str


def wants_a_list(question: str, kinds: Kinds) -> bool:
    """Say whether a question asks after several documents, and not after things in one."""
    if not (found := _WANTS_A_LIST.search(question)):
        return False
    if not (kinds.has(noun := found["noun"]) or (noun.lower() == "documents" and kinds.prevail)):
        return False
    # "Which agreements are annexed to the Acme lease?"
    later = kinds.corpus.words(" ".join(_ONE_OF.findall(question, found.end())))
    return not any(word.term in kinds.corpus.kinds and kinds.has(word.text) for word in later)


def values_in(question: str, kinds: Kinds) -> list[list[list[Word]]]:
    """Find the names and numbers, in groups of which any one will do: "Ohio or New York" is one group."""
    groups: list[list[list[Word]]] = []
    words = kinds.corpus.words(question)
    is_value = [_is_value(word, kinds.corpus.index) for word in words]
    for at, word in enumerate(words):
        # The "New" of "New York" is no name by itself.
        leads = word.start and word.text.istitle() and is_value[at + 1 :][:1] == [True]
        if not (is_value[at] or (leads and words[at + 1].start == word.end + 1)):
            continue
        gap = question[groups[-1][-1][-1].end : word.start].strip().lower() if groups else "?"
        if not gap.strip("-/."):
            groups[-1][-1].append(word)
        elif gap == "," or "or" in gap.split()[:2]:
            groups[-1].append([word])
        else:
            groups.append([[word]])
    return groups


def _is_value(word: Word, index: Index) -> bool:
    """A name is what the documents write with a capital, however the question has it."""
    if any(map(str.isdigit, word.text)):
        return True
    found = index.keywords.passages({word.term: 1.0}, None, _SPELLINGS_SEEN)
    text = " ".join(index.store.passage_at(at).text for at, _ in found)
    spellings = re.findall(rf"(?<![@./])\b{re.escape(word.text)}\b", text, re.IGNORECASE)
    if word.text.islower():
        # A heading has capitals too, so a word in lower case must have them in the midst of a sentence.
        inside = re.findall(rf"\b[a-z]+ ((?i:{re.escape(word.text)}))\b", text)
        return bool(inside) and not any(map(str.islower, spellings))
    return word.start > 0 and len(word.text) > 1 and not any(map(str.islower, spellings))


class Lists:
    """Threads may share one."""

    def __init__(self, pipeline: Pipeline, kinds: Kinds) -> None:
        self._pipeline, self._index, self._kinds = pipeline, pipeline.index, kinds

    def condition(self, question: str) -> Condition:
        if found := _UNCHECKABLE.search(question):
            raise QuestionError(
                f"a list can't be checked for {found[0].rstrip('0123456789$€£ ')!r}: ask which documents do "
                "have something, or ask one question of every document (`ask --each`) and filter its answers"
            )
        if found := _WANTS_A_LIST.search(question):
            question = f"{found['sort']} {question[found.end() :]}"
        groups, subject = values_in(question, self._kinds), question
        for group in reversed(groups):
            subject = subject[: group[0][0].start] + subject[group[-1][-1].end :]
        values = [[tuple(word.term for word in value) for value in group] for group in groups]
        subject = " ".join(subject.split()).replace(" ?", "?")
        return Condition("" if values and self._is_empty(subject) else subject, values)

    def candidates(self, condition: Condition) -> list[Record]:
        """List the documents that have the values anywhere, the nearest to the subject first."""
        index = self._index
        records = {record.first: record for record in index.store.records() if record.size}
        for group in condition.values:
            holding = (index.keywords.documents_with(each, ("text",), len(records) or 1)[1] for each in group)
            records = {first: records[first] for firsts in holding for first in firsts if first in records}
        if index.vectors is None:
            scores = dict(index.keywords.documents(index.terms(condition.subject), len(records) or 1))
        else:
            near = cosines(index.vectors, index.embed(condition.subject), range(index.passage_count))
            scores = {first: float(near[first : first + each.size].max()) for first, each in records.items()}
        return sorted(records.values(), key=lambda record: -scores.get(record.first, 0.0))

    def check(self, condition: Condition, record: Record) -> Listed | None:
        """Return what shows that a document meets the condition, if anything does."""
        pipeline, naming = self._pipeline, Naming((), condition.subject)
        pool = pipeline.gather(naming, record.id)
        if not condition.subject:
            holding = (each.passage for each in pool.candidates if self._words(condition, each.passage.text))
            passage = next(holding, None)
            return passage and Listed(record, passage, self._words(condition, passage.text))
        best = [each for each, _ in pipeline.shortlist(naming, pool, _READ_IN_EACH)[0]]
        if not any(self._words(condition, each.passage.text) for each in best):
            return None
        pool = pool.without(
            {each.passage.id for each in pool.candidates} - {each.passage.id for each in best}
        )
        top = pipeline.rank(naming, pool).results[0]
        least = _LEAST_FIT_WITH_VALUES if condition.values else _LEAST_FIT
        words = self._words(condition, top.candidate.passage.text)
        return Listed(record, top.candidate.passage, words) if words and top.fit >= least else None

    def _is_empty(self, subject: str) -> bool:
        """In "Which mention Acme?", no passage is about the subject, and any that has the name will do."""
        index = self._index
        if index.vectors is None or not index.terms(subject):
            return not any(map(index.passage_frequency, index.terms(subject)))
        return bool(
            cosines(index.vectors, index.embed(subject), range(index.passage_count)).max() < _NO_SUBJECT
        )

    def _words(self, condition: Condition, text: str) -> str:
        """Return the sentence that has most of the subject, of those with the values. There may be none."""
        subject, found = set(self._index.terms(condition.subject)), {}
        for start, end in sentence_spans(text):
            terms = self._index.terms(text[start:end])
            spelled = f" {' '.join(terms)} "
            if all(any(f" {' '.join(each)} " in spelled for each in group) for group in condition.values):
                found[text[start:end]] = len(subject.intersection(terms))
        return " ".join(max(found, key=found.__getitem__, default="").split())
