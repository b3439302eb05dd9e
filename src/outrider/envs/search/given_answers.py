"""A file of another system's answers, replayed through the agent loop so that the same rules grade them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from outrider import Episode, OutriderError, Reward, Script, Task, Tool
from outrider.corpus import Document, Index
from outrider.corpus.language import gap_between
from outrider.corpus.questions import Question, read_rows
from outrider.corpus.questions.columns import ANSWER_FIELDS, name_columns
from outrider.corpus.questions.evidence import Evidence, fold
from outrider.corpus.questions.rows import cell_text, cell_texts
from outrider.envs.search.answers import ANSWER_PREFIX, parse_answer
from outrider.envs.search.environment import Search
from outrider.envs.search.question_set import question_of

_NO_PASSAGE = "d0"
"""No document has this number. A quote that is nowhere takes up a citation, as an invented id does."""

_LONGEST_QUOTE = 2000
_SHORTEST_REPEATED_QUOTE = 30
"""A shorter one that stands in several passages, such as "New York", points at none of them."""
_SEARCHED_HITS = 10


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
        return {**super().fingerprints(), "answers": sha256(self.answers.read_bytes()).hexdigest()[:16]}

    def list_tools(self) -> Sequence[Tool]:
        return []

    def demonstrate(self) -> Script:
        row = self._matched.get(self.task.id)
        if row is None:
            yield ""
        elif not row.quotes or parse_answer(row.answer).abstained:
            yield f"{ANSWER_PREFIX} {row.answer}"
        else:
            citations = " ".join(f"[{id}]" for id in self._citations(row))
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
            for quote in row.quotes
            if not self._quotes.cite(
                quote, row.documents, self._locator.locate(question_of(task)), question_of(task).evidence
            )
        ]
        if lost:
            notes.append(
                f"{len(lost)} of the quotes could not be placed in one passage, and cite nothing. "
                f"The first is in {lost[0]}."
            )
        return [*super().grading_notes(tasks), *notes]

    def _citations(self, row: GivenAnswer) -> list[str]:
        evidence = self._locator.locate(self.question)
        ids: list[str] = []
        for quote in row.quotes:
            # The same words quoted twice may stand for two documents.
            uncited = [e for e in evidence if e.passages.isdisjoint(ids)] or evidence
            ids.append(
                self._quotes.cite(quote, row.documents, uncited, self.question.evidence)
                or f"{_NO_PASSAGE}:{len(ids)}"
            )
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
        self._folded = lru_cache(maxsize=64)(
            lambda document: {p.id: text for p in index.passages(document) if (text := fold(p.text))}
        )

    def documents(self, name: str) -> list[Document]:
        """Another system has its own folders, so drop them one by one, down to the base name."""
        parts = name.replace("\\", "/").split("/")
        endings = [name, *("/".join(parts[start:]) for start in range(len(parts)))]
        return next(filter(None, map(self._index.find_documents, endings)), [])

    def cite(
        self, quote: str, names: Sequence[str], evidence: Sequence[Evidence], labels: Sequence[str]
    ) -> str | None:
        """Return the passage of the named documents, or of any, that holds a quote. Evidence wins a tie.

        One of the `labels`, which are the question's own quotes, is never too long or too short.
        """
        is_label = (quote := _bare(quote)) in map(_bare, labels)
        if not quote or (len(quote) > _LONGEST_QUOTE and not is_label):
            return None
        if names:
            documents = [found.id for name in names for found in self.documents(name)]
        else:
            hits = self._index.keyword_search(quote, k=_SEARCHED_HITS)
            documents = [*(e.document.id for e in evidence), *(hit.id.partition(":")[0] for hit in hits)]
        wanted = {id for e in evidence for id in e.passages}
        places = [place for document in dict.fromkeys(documents) for place in self._places(quote, document)]
        ids = dict.fromkeys(id for place in places if (id := _holder(place, wanted)))
        is_vague = len(quote) < _SHORTEST_REPEATED_QUOTE and not (is_label or wanted.issuperset(ids))
        if is_vague and len(set(map(self._index.read, ids))) > 1:
            return None
        return min(ids, key=lambda id: id not in wanted, default=None)

    def _places(self, quote: str, document: str) -> Iterator[dict[str, int]]:
        """For each occurrence, count the characters of it that each passage holds."""
        passages = self._folded(document)
        texts = [text + gap_between(text, after) for text, after in pairwise([*passages.values(), ""])]
        text, bounds = "".join(texts), list(pairwise(accumulate(map(len, texts), initial=0)))
        start = text.find(quote)
        while start >= 0:
            end = start + len(quote)
            shares = (min(end, stop) - max(start, begin) for begin, stop in bounds)
            yield {id: share for id, share in zip(passages, shares, strict=True) if share > 0}
            start = text.find(quote, end)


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
