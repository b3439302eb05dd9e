"""Have a model write candidates for each document, and keep the realistic, difficult and varied ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from random import Random

from outrider.core.digest import derive_seed
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress
from outrider.corpus import Document, Index
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator, fold
from outrider.corpus.questions.rows import parse_row
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.results import document_of
from outrider.envs.search.wording import naming_query, sought_words
from outrider.search.questions.checks import finds_document, gives_itself_away, label_of
from outrider.search.questions.prompts import SHOWN_CHARS, Candidate, read_candidates, request
from outrider.search.questions.replies import Replies

_CANDIDATES = 10
_AT_ONCE = 8
_PATIENCE = 24
"""A model that gives nothing usable for this many documents would only burn the budget."""
_LEAST_REALISM = 0.6
_LEAST_QUOTE_WORDS = 3
_ABSENT_SHARE = 0.04
_WORDING_SHARE = 0.03


class ModelWriter:
    """Given the same replies, it makes the same choices, so resuming is running again."""

    def __init__(
        self,
        index: Index,
        documents: Sequence[Document],
        replies: Replies,
        examples: Sequence[Question],
        seed: int,
        progress: Progress,
    ) -> None:
        self._index, self._documents, self._replies = index, documents, replies
        self._examples, self._seed, self._progress = examples, seed, progress
        self._locator = EvidenceLocator(index)
        self._kept: list[Question] = []
        self._wordings: Counter[frozenset[str]] = Counter()
        self._used: dict[tuple[str, ...], set[object]] = defaultdict(set)
        """What a document's questions have taken: wordings, evidence, and the place for one easy question."""
        self.rejected: Counter[str] = Counter()

    def write(self, count: int) -> list[Question]:
        each = max(3, ceil(count / len(self._documents)))
        for start in range(0, len(self._documents), _AT_ONCE):
            batch = [[document] for document in self._documents[start : start + _AT_ONCE]]
            self._ask(batch, _CANDIDATES, each)
            self._progress("Writing questions", min(count, len(self._kept)), count)
            if len(self._kept) >= count or (not self._kept and start + _AT_ONCE >= _PATIENCE):
                break
        self._progress("Writing questions", count, count)
        if not self._kept:
            causes = ", ".join(f"{cause}: {n}" for cause, n in self.rejected.most_common(3))
            raise OutriderError(f"the model wrote no usable question ({causes}): try a stronger one")
        return self._kept[:count]

    def pairs(self, groups: Mapping[str, str], count: int) -> list[Question]:
        """Ask about documents two at a time, each with one that a search for its opening also finds."""
        free = {document.id: document for document in self._documents if document.id in groups}
        couples: list[list[Document]] = []
        while len(free) > 1 and len(couples) < count:
            first = free.pop(next(iter(free)))
            related = self._index.keyword_search(self._index.read(first.id)[:500], k=20)
            ids = [*(document_of(hit.id) for hit in related), *free]
            if other := next((id for id in ids if id in free and groups[id] != groups[first.id]), None):
                couples.append([first, free.pop(other)])
        before = len(self._kept)
        for start in range(0, len(couples), _AT_ONCE):
            self._ask(couples[start : start + _AT_ONCE], 3, 1)
        return self._kept[before:]

    def _ask(self, batch: Sequence[Sequence[Document]], candidates: int, most: int) -> None:
        requests = [
            request(
                self._index, about, self._examples, candidates, Random(derive_seed(self._seed, about[0].id))
            )
            for about in batch
        ]
        for about, reply in zip(batch, self._replies.to(requests), strict=True):
            enough = len(self._kept) + most
            for question in self._sound(reply, about):
                if len(self._kept) < enough:
                    self._keep_if_new(question)

    def _sound(self, reply: str, about: Sequence[Document]) -> Iterator[Question]:
        """Yield the candidates that have no fault, the unanswerable and then the most realistic first."""
        candidates = read_candidates(reply)
        self.rejected += Counter(malformed=candidates.count(None))
        for candidate in sorted(filter(None, candidates), key=lambda c: (not c.unanswerable, -c.realism)):
            try:
                question = self._question(candidate, about)
            except OutriderError:
                self.rejected["malformed"] += 1
                continue
            if fault := "unrealistic" if candidate.realism < _LEAST_REALISM else self._fault(question, about):
                self.rejected[fault] += 1
            else:
                yield question

    def _question(self, candidate: Candidate, about: Sequence[Document]) -> Question:
        labels = (
            {"kind": "absent"}
            if candidate.unanswerable
            else candidate.model_dump(include={"answer", "evidence"})
        )
        row = {"question": candidate.question, "topic": (candidate.topic or "").lower(), "generated": True}
        documents = [label_of(self._index, document) for document in about]
        return parse_row({**row, **labels, "document": documents}, "a generated question")

    def _fault(self, question: Question, about: Sequence[Document]) -> str:
        texts = [fold(self._index.read(document.id)) for document in about]
        if question.kind == "absent":
            # The model saw only part of a long document, so the rest must lack a word of the question.
            words = sought_words(question.question)
            lacks_word = any(not self._index.keyword_search(word, within=about[0].id, k=1) for word in words)
            if len(about) > 1 or (len(texts[0]) > SHOWN_CHARS and not lacks_word):
                return "may have an answer"
        else:
            found = [[fold(quote) in text for text in texts] for quote in question.evidence]
            is_long = all(
                len(quote.split()) >= _LEAST_QUOTE_WORDS or len(quote) > 12 for quote in question.evidence
            )
            if not (found and is_long and all(map(any, found)) and all(map(any, zip(*found, strict=True)))):
                return "quote not in document"
            if copy_answer(question, " ".join(question.evidence)) is None:
                return "answer not in quote"
        if gives_itself_away(question):
            return "copies its evidence"
        queries = [naming_query(question.question), question.question]
        if not all(finds_document(self._index, queries, d, k=5 * len(about)) for d in about):
            return "does not identify its document"
        return ""

    def _keep_if_new(self, question: Question) -> None:
        wording = frozenset(self._index.terms(" ".join(sought_words(question.question))))
        passages = frozenset(id for evidence in self._locator.locate(question) for id in evidence.passages)
        used = self._used[question.documents]
        marks: set[object] = {wording, (passages, question.answer)}
        if question.kind == "absent":
            if sum(q.kind == "absent" for q in self._kept) > _ABSENT_SHARE * len(self._kept):
                return
        elif len(question.documents) == 1 and any(
            hit.id in passages for hit in self._index.keyword_search(question.question, k=1)
        ):
            marks.add("easy")
        if marks & used or self._wordings[wording] > max(3, _WORDING_SHARE * len(self._kept)):
            self.rejected["too easy" if marks & used == {"easy"} else "repeats another"] += 1
            return
        used |= marks
        self._wordings[wording] += 1
        self._kept.append(question)
