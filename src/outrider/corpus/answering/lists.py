"""Which documents meet a condition.

A document is listed for a sentence that has the values, and that the ranker takes to say what was asked. So
where the question is which are governed by Ohio law, an address in Ohio does not count.
"""

from dataclasses import dataclass, replace

from outrider.corpus.answering.conditions import Condition, read_condition
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.names import Naming
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.language import sentence_spans
from outrider.corpus.store import Passage, Record, cosines, with_headings

_PASSAGES_RANKED, _PASSAGES_SEARCHED, _SENTENCES_RANKED = 2, 6, 4
_LEAST_PASSAGE_FIT, _LEAST_SENTENCE_FIT = -6.0, -4.5
_NO_SUBJECT = 0.3


@dataclass(frozen=True)
class Listed:
    """A document's passage that meets a condition, and the sentence in it that does."""

    record: Record
    passage: Passage
    words: str


class Lists:
    """Threads may share one."""

    def __init__(self, pipeline: Pipeline, kinds: Kinds) -> None:
        self._pipeline, self._index, self._kinds = pipeline, pipeline.index, kinds

    def condition(self, question: str) -> Condition:
        found = read_condition(question, self._kinds)
        return replace(found, subject="") if found.values and self._is_empty(found.subject) else found

    def candidates(self, condition: Condition) -> list[Record]:
        """List the documents that have the values anywhere, the nearest to the claim first."""
        index = self._index
        records = {record.first: record for record in index.store.records() if record.size}
        for group in condition.values:
            holding = (index.keywords.documents_with(each, ("text",), len(records) or 1)[1] for each in group)
            records = {first: records[first] for firsts in holding for first in firsts if first in records}
        if index.vectors is None:
            scores = dict(index.keywords.documents(index.terms(condition.claim), len(records) or 1))
        else:
            near = cosines(index.vectors, index.embed(condition.claim), range(index.passage_count))
            scores = {first: float(near[first : first + each.size].max()) for first, each in records.items()}
        return sorted(records.values(), key=lambda record: -scores.get(record.first, 0.0))

    def check(self, condition: Condition, record: Record) -> Listed | None:
        """Return what shows that a document meets the condition, if anything does."""
        if not condition.subject:
            passages = self._index.store.passages(record.positions)
            return next((Listed(record, p, s) for p in passages for s in self._sentences(condition, p)), None)
        pipeline, naming = self._pipeline, Naming((), condition.claim)
        pool = pipeline.gather(naming, record.id)
        likely = [each.passage for each, _ in pipeline.shortlist(naming, pool, _PASSAGES_SEARCHED)[0]]
        if condition.values:
            found = [(p, s) for p in likely for s in self._sentences(condition, p)][:_SENTENCES_RANKED]
        else:
            others = {each.passage.id for each in pool.candidates} - {p.id for p in likely[:_PASSAGES_RANKED]}
            best = pipeline.rank(naming, pool.without(others)).results[:1]
            passages = [each.candidate.passage for each in best if each.fit >= _LEAST_PASSAGE_FIT]
            found = [(p, s) for p in passages for s in self._sentences(condition, p)]
        if not found:
            return None
        texts = [with_headings(replace(p, text=s)) if condition.values else s for p, s in found]
        fits = pipeline.stock_ranker.score(condition.claim, texts)
        passage, sentence = found[fits.index(max(fits))]
        if condition.is_denied_by(sentence) or (condition.values and max(fits) < _LEAST_SENTENCE_FIT):
            return None
        return Listed(record, passage, sentence)

    def _is_empty(self, subject: str) -> bool:
        """In "Which mention Acme?", no passage is about the subject, and any that has the name will do."""
        index = self._index
        if index.vectors is None or not index.terms(subject):
            return not any(map(index.passage_frequency, index.terms(subject)))
        return bool(
            cosines(index.vectors, index.embed(subject), range(index.passage_count)).max() < _NO_SUBJECT
        )

    def _sentences(self, condition: Condition, passage: Passage) -> list[str]:
        """List those that have the values."""
        sentences = (" ".join(passage.text[start:end].split()) for start, end in sentence_spans(passage.text))
        words = self._kinds.corpus.words
        return [each for each in sentences if not condition.values or condition.has_values(each, words(each))]
