"""Training questions, each with the passages to choose among and those that are right."""

from collections.abc import Sequence
from dataclasses import dataclass

from outrider.corpus.answering.candidates import Candidate, CandidatePool
from outrider.corpus.answering.names import Naming
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence, EvidenceLocator
from outrider.corpus.store import ENTRY_PASSAGES
from outrider.envs.search.grading import copy_answer

SPAN_KINDS = ("text", "date", "duration", "number")


@dataclass(frozen=True)
class Example:
    question: Question
    naming: Naming
    pool: CandidatePool
    evidence: tuple[frozenset[str], ...]
    """The ids that hold it, in each document. A question with no answer has none."""

    def holds(self, id: str) -> bool:
        return any(id in passages for passages in self.evidence)


def make_example(
    pipeline: Pipeline, locator: EvidenceLocator, question: Question, shared: dict[Candidate, Candidate]
) -> Example | None:
    """Return None if the labels don't show which passages are right. Examples have `shared` passages."""
    naming, located = pipeline.name(question.question), locator.locate(question)
    # Where the name leads astray, the question still teaches what to look for in the right document.
    is_confined = any(not record.is_entry for record in naming.documents)
    pool = pipeline.gather(naming, located[0].document.id if is_confined and len(located) == 1 else None)
    pool = CandidatePool([shared.setdefault(each, each) for each in pool.candidates], pool.scores)
    if question.kind == "absent":
        return Example(question, naming, pool, ())
    evidence = _evidence(pipeline, question, located, pool)
    return Example(question, naming, pool, evidence) if evidence and all(evidence) else None


def _evidence(
    pipeline: Pipeline, question: Question, located: Sequence[Evidence], pool: CandidatePool
) -> tuple[frozenset[str], ...]:
    """With no quote, take the passages that state the answer, or all of a short document."""
    if question.evidence or len(located) > 1:
        return tuple(each.passages for each in located)
    if question.kind not in SPAN_KINDS:
        return tuple(each.passages for each in located if len(each.passages) <= ENTRY_PASSAGES)
    passages = (
        pipeline.index.passages(located[0].document.id) if located else [c.passage for c in pool.candidates]
    )
    return (frozenset(passage.id for passage in passages if copy_answer(question, passage.text)),)
