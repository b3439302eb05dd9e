"""A file of another system's answers, replayed through the agent loop so that the same rules grade them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from outrider import Episode, OutriderError, Reward, Script, Task, Tool
from outrider.corpus import Document, Index
from outrider.corpus.questions import Question, read_rows
from outrider.corpus.questions.columns import ANSWER_FIELDS, name_columns
from outrider.corpus.questions.evidence import Evidence, FoldedText, fold
from outrider.corpus.questions.rows import cell_text, cell_texts
from outrider.envs.hashes import short_hash
from outrider.envs.search.answers import ANSWER_PREFIX, parse_answer
from outrider.envs.search.environment import Search
from outrider.envs.search.question_set import question_of

_NO_PASSAGE = "d0"
"""No document has this number. A quote that is nowhere takes up a citation, as an invented id does."""

_LONGEST_QUOTE = 2000


@dataclass(frozen=True)
class GivenAnswer:
    id: str
    question: str
    answer: str
    quotes: tuple[str, ...]
    documents: tuple[str, ...]
    source: str
    has_answer_field: bool


class GivenAnswers(Search):
    """Its demonstration says what the file says, with each quote turned into a citation."""

    answers: Path = Path("answers.jsonl")

    instructions = ""

    def open_resources(self) -> None:
        self._rows = read_answers(self.answers)
        self._matched: dict[str, GivenAnswer] = {}
        super().open_resources()
        self._quotes = QuoteReader(self.corpus)

    def tasks(self, split: str) -> Iterator[Task]:
        matched = _match_answers(self._rows, self._question_set().of_split(split))
        if not matched:
            raise OutriderError(
                f"no row of {self.answers} has the id or the wording of a {split} question: "
                "copy either from the question file, or choose another --split"
            )
        for row in matched.values():
            if row.quotes and (
                unknown := [name for name in row.documents if not self._quotes.documents(name)]
            ):
                raise OutriderError(
                    f"{row.source}: the index has no document {unknown[0]!r}: give its file's name, or none"
                )
        self._matched.update(matched)
        return super().tasks(split)

    def fingerprints(self) -> Mapping[str, str]:
        return {**super().fingerprints(), "answers": short_hash(self.answers.read_bytes())}

    def list_tools(self) -> Sequence[Tool]:
        return []

    def demonstrate(self) -> Script:
        row = self._matched.get(self.task.id)
        if row is None:
            yield ""
        elif not row.quotes or parse_answer(row.answer).abstained:
            yield f"{ANSWER_PREFIX} {row.answer}"
        else:
            citations = " ".join(f"[{id}]" for id in self._citations(row, self.question))
            yield f"{ANSWER_PREFIX} {parse_answer(row.answer).text} {citations}"

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        rows = [self._matched.get(task.id) for task in tasks]
        counts = {
            "have no row in the file": rows.count(None),
            "have an answer with no quote": sum(
                _lacks_quote(row, task) for task, row in zip(tasks, rows, strict=True)
            ),
        }
        notes = [f"{count} of {len(tasks)} questions {what}." for what, count in counts.items() if count]
        lost = [
            row.source
            for task, row in zip(tasks, rows, strict=True)
            if row and not parse_answer(row.answer).abstained
            for id in self._citations(row, question_of(task))
            if id.startswith(_NO_PASSAGE)
        ]
        if lost:
            notes.append(
                f"{len(lost)} of the quotes could not be placed in one passage, and cite nothing. "
                "One that stands in several places needs its `document`, or more of its words. "
                f"The first is in {lost[0]}."
            )
        return [*super().grading_notes(tasks), *notes]

    def _citations(self, row: GivenAnswer, question: Question) -> list[str]:
        evidence = self._locator.locate(question)
        ids: list[str] = []
        for at, quote in enumerate(row.quotes):
            place = partial(self._quotes.place, quote, evidence=evidence, labels=question.evidence)
            # Lists of one length give each quote its own document.
            is_paired = len(row.documents) == len(row.quotes) > 1
            found = (is_paired and place(row.documents[at : at + 1])) or place(row.documents)
            # The same words quoted twice may stand for two documents.
            cited = {id for e in evidence if not e.passages.isdisjoint(ids) for id in e.passages}
            ids.append(min(found, key=cited.__contains__, default=f"{_NO_PASSAGE}:{at}"))
        return ids

    def _reward(self, episode: Episode, verdict: bool | None = None) -> Reward:
        """Keep the metrics of the answer. How the other system searched is not known, so no term is shown."""
        reward = super()._reward(episode, verdict)
        kept = (
            "attempted_answer",
            "abstained",
            "answer_correct",
            "evidence_cited",
            "citations",
            "success_",
            "prose_",
        )
        metrics = {name: value for name, value in reward.metrics.items() if name.startswith(kept)}
        if citations := parse_answer(episode.answer).citations:
            metrics["quote_not_placed"] = citations[0].startswith(_NO_PASSAGE)
        return reward.model_copy(update={"metrics": metrics, "parts": {}})


class QuoteReader:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._folded = lru_cache(maxsize=1024)(partial(FoldedText, index))

    def documents(self, name: str) -> list[Document]:
        """Another system has its own folders, so drop them one by one, down to the base name."""
        parts = name.replace("\\", "/").split("/")
        endings = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
        return next(filter(None, map(self._index.find_documents, endings)), [])

    def place(
        self, quote: str, names: Sequence[str], evidence: Sequence[Evidence], labels: Sequence[str]
    ) -> list[str]:
        """List the passages of the named documents, or of any, that a quote cites.

        One that stands in several places cites none, unless all are evidence. One of the `labels`, which are
        the question's own quotes, is never too long, and is evidence wherever it stands in their documents.
        """
        is_label = (bare := _bare(quote)) in map(_bare, labels)
        if not bare or (len(bare) > _LONGEST_QUOTE and not is_label):
            return []
        named = [found.id for name in names for found in self.documents(name)]
        documents = named or [*(e.document.id for e in evidence), *self._may_hold(quote)]
        wanted = {id for e in evidence for id in e.passages}
        labelled = {id.partition(":")[0] for id in wanted} if is_label else set()
        ids: dict[str | None, None] = {}
        for document in dict.fromkeys(documents):
            holders = [_holder(place, wanted) for place in self._folded(document).places(bare)]
            ids |= dict.fromkeys(id for id in holders if id in wanted or document not in labelled)
            if len(ids) > 1 and not wanted.issuperset(ids):
                return []
        return [id for id in ids if id]

    def _may_hold(self, quote: str) -> list[str]:
        """List the documents that have all of a quote's terms. Its first and last words may be cut short."""
        index = self._index
        if not (terms := index.terms(" ".join(quote.split()[1:-1])) or index.terms(quote)):
            return [document.id for document in index.documents()]
        _, firsts = index.keywords.documents_with(set(terms), ["text"], index.passage_count)
        return [index.store.record_at(first).id for first in firsts]


def read_answers(path: Path) -> list[GivenAnswer]:
    return [_parse(row, source) for source, row in read_rows(path, ANSWER_FIELDS)]


def _match_answers(rows: Sequence[GivenAnswer], questions: Sequence[Question]) -> dict[str, GivenAnswer]:
    """Match by id or wording. Another system may number its rows itself, so wording overrules an id."""
    ids, worded = {question.id for question in questions}, defaultdict(list)
    for question in questions:
        worded[fold(question.question)].append(question.id)
    by_id, by_wording = defaultdict(list), defaultdict(list)
    for row in rows:
        alike = worded.get(fold(row.question), [])
        if row.id in (alike or ids):
            by_id[row.id].append(row)
        else:
            for id in alike:
                by_wording[id].append(row)
    matched = by_wording | by_id
    for first, *others in matched.values():
        if others:
            raise OutriderError(
                f"{others[0].source} answers the same question as {first.source}: keep one, or add ids"
            )
    needs_answer = any(question.id in matched and question.kind != "passage" for question in questions)
    if needs_answer and not any(row.has_answer_field for row in rows):
        raise OutriderError(f"{rows[0].source}: no row has an 'answer': give the column of answers that name")
    return {id: found[0] for id, found in matched.items()}


def _parse(row: Mapping[str, Any], source: str) -> GivenAnswer:
    cells = dict(zip(name_columns([*row], ANSWER_FIELDS), row.values(), strict=True))
    try:
        id, question, answer = (
            cell_text(cells.get(column), column) for column in ("id", "question", "answer")
        )
        documents = cell_texts(cells.get("document"), "document")
        # The same words may be quoted once for each of two documents, so repeats are kept.
        listed = cells["quote"] if isinstance(cells.get("quote"), list) else [cells.get("quote")]
        if "expected_output" in cells and isinstance(joined := cells.get("quote"), str):
            listed = re.split(r"(?<! )\|", joined)  # As DeepEval joins them.
        quotes = tuple(quote for cell in listed if (quote := cell_text(cell, "quote")))
    except ValueError as error:
        raise OutriderError(f"{source}: {error}") from None
    if not id and not question:
        raise OutriderError(f"{source}: it has no 'id' and no 'question': copy either from the question file")
    return GivenAnswer(id, question, answer, quotes, documents, source, "answer" in cells)


def _lacks_quote(row: GivenAnswer | None, task: Task) -> bool:
    if row is None or row.quotes or not question_of(task).documents:
        return False
    answer = parse_answer(row.answer)
    return not (answer.abstained or answer.citations)


def _bare(quote: str) -> str:
    return fold(quote).strip("' .…")


def _holder(shares: dict[str, int], wanted: set[str]) -> str | None:
    """Choose the passage with over half of a quote. Evidence that runs across passages counts as one."""
    half = sum(shares.values()) / 2
    if sum(share for id, share in shares.items() if id in wanted) > half:
        return next(id for id in shares if id in wanted)
    return next((id for id, share in shares.items() if share > half), None)
