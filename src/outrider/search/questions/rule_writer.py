"""Write questions with no model: find points in the documents, and word each one in a new way."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from random import Random

from outrider.core.errors import OutriderError
from outrider.core.progress import Progress
from outrider.corpus import Document, Index
from outrider.corpus.questions import Question
from outrider.corpus.questions.rows import parse_row
from outrider.envs.search.wording import naming_query
from outrider.search.questions.checks import finds_document, gives_itself_away
from outrider.search.questions.points import (
    action_points,
    fact_points,
    heading_points,
    own_date,
    phrase_points,
    with_varied_answers,
    without_topics_of,
)
from outrider.search.questions.reading import Askable, DocumentText, Lexicon, Subject, read_text
from outrider.search.questions.wordings import word_question

_SHARES = {
    "own date": 0.14,
    "text": 0.14,
    "duration": 0.11,
    "number": 0.04,
    "date": 0.01,
    "absent": 0.03,
    "action": 0.16,
    "phrase": 0.08,
    "heading": 0.29,
}
_MOST_CHARS = 20_000_000
"""A larger corpus is sampled, which bounds time and memory."""
_ATTEMPTS = 3


class RuleWriter:
    def __init__(self, index: Index, documents: Sequence[Document], seed: int, progress: Progress) -> None:
        """It reads `documents` from the first, until it has enough text."""
        self._index, self._random, self._progress = index, Random(seed), progress
        texts = list(self._read(documents))
        lexicon = Lexicon.of(texts)
        titles = Counter(document.title.casefold() for document in index.documents())
        self._subjects = {
            text.document.id: Subject(text, lexicon, shares_title=titles[text.document.title.casefold()] > 1)
            for text in texts
        }
        self._points: dict[str, list[Askable]] = defaultdict(list)
        for done, text in enumerate(texts, start=1):
            noun = self._subjects[text.document.id].noun
            self._points["own date"] += own_date(text, noun)
            for point in fact_points(text, noun, lexicon):
                self._points[point.kind].append(point)
            progress("Reading documents", done, len(texts))
        self._points["text"] = with_varied_answers(self._points["text"])
        self._points["heading"] = without_topics_of(self._points["text"], heading_points(index, texts))
        # Elsewhere, "may" tells of a chance and not of a right.
        binding = [text for text in texts if self._subjects[text.document.id].has_parties]
        self._points["action"] = action_points(binding, lexicon)
        self._points["phrase"] = phrase_points(texts, lexicon)
        self._points["absent"] = self._absences(texts)

    def write(self, count: int) -> list[Question]:
        """Write up to `count` questions, each about one document. What one sort lacks, topics make up."""
        supplies = {sort: self._worded(self._points[sort]) for sort in _SHARES}
        questions: list[Question] = []
        for sort, share in _SHARES.items():
            questions += islice(supplies[sort], int(share * count))
            self._progress("Writing questions", len(questions), count)
        for sort in "heading", "action", "phrase":
            questions += islice(supplies[sort], count - len(questions))
        self._progress("Writing questions", count, count)
        # In a small corpus the other sorts run out, and a model would learn to abstain.
        absent = [question for question in questions if question.kind == "absent"]
        spare = set(absent[max(1, int(_SHARES["absent"] * len(questions))) :])
        return [question for question in questions if question not in spare]

    def pairs(self, groups: Mapping[str, str], count: int) -> list[Question]:
        """Ask about one topic in two documents, taken from different `groups`, which are keyed by id."""
        points = [p for sort in ("phrase", "heading") for p in self._shuffled(self._points[sort])]
        waiting: dict[str, Askable] = {}
        questions: list[Question] = []
        for point in reversed(points):
            if len(questions) < count and point.document.id in groups:
                first = waiting.setdefault(point.slots["topic"], point)
                if groups[first.document.id] != groups[point.document.id]:
                    questions += self._pair(waiting.pop(point.slots["topic"]), point)
        return questions

    def _read(self, documents: Sequence[Document]) -> Iterator[DocumentText]:
        room = _MOST_CHARS
        for document in documents:
            if room > 0:
                yield (text := read_text(self._index, document))
                room -= len(text.whole)

    def _absences(self, texts: Sequence[DocumentText]) -> list[Askable]:
        """Pair documents with other documents' topics, where they have no word of the topic or its kin."""
        names: dict[str, set[str]] = defaultdict(set)
        # One word, such as "scope", is too vague for its absence to mean anything.
        known = [p for p in self._points["heading"] or self._points["phrase"] if " " in p.slots["topic"]]
        for point in self._points["heading"] or known:
            names[point.topic].add(point.slots["topic"])
        points = []
        for text in texts[:300] if known else ():
            for point in self._random.choices(known, k=4):
                if not self._index.keyword_search(" ".join(names[point.topic]), within=text.document.id, k=1):
                    points.append(replace(point, document=text.document, evidence=(), kind="absent"))
        return points

    def _shuffled(self, points: Sequence[Askable]) -> list[Askable]:
        """Favour topics that recur, as users' questions do, yet leave room for the rare ones."""
        counts = Counter(point.topic for point in points)
        return sorted(points, key=lambda point: self._random.expovariate(min(counts[point.topic], 30) ** 0.5))

    def _worded(self, points: Sequence[Askable]) -> Iterator[Question]:
        asked = set()
        for point in self._shuffled(points):
            key = point.document.id, point.evidence or point.topic
            if key not in asked and (subject := self._name(point.document)):
                for question in self._question(point.form, {**point.slots, "s": subject}, [point]):
                    asked.add(key)
                    yield question

    def _pair(self, first: Askable, second: Askable) -> Iterator[Question]:
        slots = {**first.slots, "s": self._name(first.document), "other": self._name(second.document)}
        if all(slots.values()):
            yield from self._question("pair", slots, [first, second])

    def _name(self, document: Document) -> str:
        phrases = (self._subjects[document.id].phrase(self._random) for _ in range(_ATTEMPTS))
        return next(
            (p for p in phrases if p and finds_document(self._index, [naming_query(f"In {p}")], document)), ""
        )

    def _question(self, form: str, slots: Mapping[str, str], points: Sequence[Askable]) -> Iterator[Question]:
        has_clauses = self._subjects[points[0].document.id].has_parties
        row = {
            "question": word_question(form, slots, self._random, has_clauses=has_clauses),
            "kind": points[0].kind,
            "answer": points[0].answer,
            "document": [self._index.label(point.document) for point in points],
            "evidence": [quote for point in points for quote in point.evidence],
            "topic": points[0].topic,
            "generated": True,
        }
        try:
            question = parse_row(row, "a generated question")
        except OutriderError:
            return  # Out of its sentence, the value does not read as one of its kind.
        if not gives_itself_away(question):
            yield question
