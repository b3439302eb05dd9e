"""Reviewing questions. The originals are never changed: the result goes in a new folder beside them."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, explain
from outrider.corpus.questions import Question, read_rows, write_rows
from outrider.corpus.questions.rows import COLUMNS, KINDS, infer_kind, parse_row
from outrider.storage import FolderFormat
from outrider.viewer.search.sources import Sources, read_question_set

REVIEW = FolderFormat("review", 1)
Verdict = Literal["accepted", "mended", "dropped", "open"]
Row = dict[str, Any]
_REFUSAL = "This can't be kept"
_KEYED = "id", "question", "kind", "answer", "document", "evidence", "topic", "generated"
_ONE_AT_A_TIME = threading.Lock()


class ReviewDecision(BaseModel):
    """`row` is the question as mended. `draft` holds cells that were typed, and that fail its checks."""

    verdict: Verdict
    row: Row | None = None
    draft: Row | None = None


_OPEN = ReviewDecision(verdict="open")


@dataclass(frozen=True)
class ReviewItem:
    """`key` is a digest of the original, so a decision never passes to a question that has changed since."""

    split: str
    key: str
    original: Question


class Review:
    def __init__(self, path: Path, sources: Sources) -> None:
        self.sources = sources
        self.items = [
            ReviewItem(split, _key(q), q) for split, found in read_question_set(path).items() for q in found
        ]
        self._keys = {item.key for item in self.items}
        self._folder = _ReviewFolder(path, self._first_keys)
        self.catch_up()

    @property
    def out(self) -> Path:
        return self._folder.path

    @property
    def outdated(self) -> int:
        """Count the decisions on questions that have since been changed or removed."""
        return sum(key not in self._keys and each.verdict != "open" for key, each in self._decisions.items())

    def catch_up(self) -> None:
        """Take in what another viewer has decided."""
        with _ONE_AT_A_TIME:
            self._decisions = self._folder.decisions()

    def decision(self, item: ReviewItem) -> ReviewDecision:
        return self._decisions.get(item.key, _OPEN)

    def verdict(self, item: ReviewItem) -> Verdict:
        return self.decision(item).verdict

    def state(self, item: ReviewItem) -> str:
        """Return what changes whenever a question or its decision does."""
        return digest(item.key, self.decision(item).model_dump())

    def question(self, item: ReviewItem) -> Question:
        return _as_decided(item, self.decision(item))

    def counts(self) -> Counter[str]:
        return Counter(map(self.verdict, self.items))

    def numbers(self, verdict: Verdict | None = None) -> list[int]:
        """List the questions that have a verdict, or all. They count from 1."""
        return [at for at, item in enumerate(self.items, start=1) if verdict in (None, self.verdict(item))]

    def next_open(self, after: int) -> int | None:
        """Return the number of the next undecided question, going round past the end."""
        return min(self.numbers("open"), key=lambda number: number <= after, default=None)

    def decide(
        self, item: ReviewItem, verdict: Verdict, cells: Mapping[str, Any], seen: str | None = None
    ) -> None:
        """`cells` are those that were typed. `seen` is the `state` that the person had before them."""
        with _ONE_AT_A_TIME, self._folder.lock():
            self._decisions = self._folder.decisions()
            earlier = self.decision(item)
            if seen is not None and seen != self.state(item):
                if self._repeats(item, verdict, cells):
                    return
                now = "reopened" if earlier.verdict == "open" else earlier.verdict
                raise OutriderError(
                    f"Nothing was saved: this question was {now} after your page was shown. "
                    "Here it is as it stands now"
                )
            decisions = self._decisions | {item.key: self._decided(item, verdict, cells)}
            splits: dict[str, list[Row]] = {each.split: [] for each in self.items}
            for each in self.items:
                if (decision := decisions.get(each.key, _OPEN)).verdict != "dropped":
                    splits[each.split].append(_whole_row(each, decision))
            self._folder.save(decisions, splits)
            self._decisions = decisions

    def _first_keys(self) -> dict[str, str]:
        """Version 0.1 inferred another kind for some rows."""
        return {_key(replace(item.original, kind=kind)): item.key for item in self.items for kind in KINDS}

    def _repeats(self, item: ReviewItem, verdict: Verdict, cells: Mapping[str, Any]) -> bool:
        """A form that was sent twice asks for what is already so."""
        is_same = self.verdict(item) == ("mended" if cells and verdict == "accepted" else verdict)
        return is_same and self._decided(item, verdict, cells) == self.decision(item)

    def _decided(self, item: ReviewItem, verdict: Verdict, cells: Mapping[str, Any]) -> ReviewDecision:
        earlier = self.decision(item)
        if verdict == "open" and earlier.verdict != "dropped":
            return ReviewDecision(verdict="open", draft=dict(cells) or None)
        if verdict in ("open", "dropped"):
            # Neither dropping nor undoing it may cost what was typed.
            try:
                row, draft = self._checked(item, cells).row() if cells else earlier.row, None
            except OutriderError:
                row, draft = earlier.row, dict(cells)
            return ReviewDecision(
                verdict="mended" if row and verdict == "open" else verdict, row=row, draft=draft
            )
        question = self._checked(item, cells)
        if cells or earlier.row or verdict == "mended":
            return ReviewDecision(verdict="mended", row=question.row())
        return ReviewDecision(verdict="accepted")

    def _checked(self, item: ReviewItem, cells: Mapping[str, Any]) -> Question:
        """Make the checks of training, and refuse an answer that training would not read."""
        question = replace(self.question(item), source=_REFUSAL, generated=False)
        if cells:
            question = parse_row({**question.row(), **cells, "id": question.id, "generated": False}, _REFUSAL)
        if question.answer and question.kind in ("absent", "passage") and cells.keys() & {"answer", "kind"}:
            raise OutriderError(
                f"{_REFUSAL}: the kind {question.kind!r} has no answer, so {question.answer[:60]!r} would "
                "never be graded: choose another kind, or empty the answer"
            )
        is_in_words = question.kind in ("text", "judged") and "answer" in cells and "kind" not in cells
        if is_in_words and infer_kind(question.answer, has_document=False) == "absent":
            raise OutriderError(
                f"{_REFUSAL}: {question.answer[:60]!r} says that there is no answer: "
                "choose the kind 'absent', and empty the answer"
            )
        self.sources.locator.locate(question)
        return question


class _Stored(BaseModel):
    decisions: dict[str, ReviewDecision]
    source: str | None = None
    """The name of what is reviewed. Version 0.1 did not record it."""
    written: dict[str, list[str]] = {}
    """For each split, the digests of its file before and after the last decision: a kill may leave either."""


class _ReviewFolder:
    """Where a review is stored: its decisions, and the question files that they give.

    `first_keys` gives today's key of each question, by the keys that version 0.1 may have had for it.
    """

    def __init__(self, source: Path, first_keys: Callable[[], Mapping[str, str]]) -> None:
        self._source, self._first_keys = source, cache(first_keys)

    @property
    def path(self) -> Path:
        """`mine-reviewed`, unless that is the review of a namesake, as `mine.csv` is to `mine.jsonl`."""
        source = self._source
        stem, form = (source.name, ".folder") if source.is_dir() else (source.stem, source.suffix)
        usual, other = (source.with_name(f"{name}-reviewed") for name in (stem, stem + form))
        return other if self._is_own(_read(other)) or self._is_own(_read(usual)) is False else usual

    def decisions(self) -> dict[str, ReviewDecision]:
        if (stored := _read(self.path)) is None:
            return {}
        renamed = self._first_keys() if stored.source is None else {}
        return {renamed.get(key, key): decision for key, decision in stored.decisions.items()}

    def lock(self) -> AbstractContextManager[None]:
        return REVIEW.lock(self.path)

    def save(self, decisions: Mapping[str, ReviewDecision], splits: Mapping[str, Sequence[Row]]) -> None:
        """Call it under the lock."""
        path, written = self.path, {}
        earlier = _read(path)
        for split, rows in splits.items():
            file = path / f"{split}.jsonl"
            found = digest([row for _, row in read_rows(file)] if file.exists() else [])
            if file.exists() and earlier and found not in earlier.written.get(split, [found]):
                raise OutriderError(
                    f"{path.name}/{file.name} has been edited, and a decision would write over it: "
                    "move it out of that folder, and decide again"
                )
            written[split] = [found, digest(rows)]
        stored = _Stored(decisions=dict(decisions), source=self._source.name, written=written)
        REVIEW.write(path, stored.model_dump(exclude_none=True))
        for split, rows in splits.items():
            if rows:
                write_rows(path / f"{split}.jsonl", rows)
            else:
                (path / f"{split}.jsonl").unlink(missing_ok=True)

    def _is_own(self, stored: _Stored | None) -> bool | None:
        if stored is None:
            return None
        if stored.source is None:
            return any(key in self._first_keys() for key in stored.decisions)
        return stored.source == self._source.name


def _read(folder: Path) -> _Stored | None:
    if folder.is_symlink() or (folder.is_dir() and any(map(Path.is_symlink, folder.iterdir()))):
        raise OutriderError(f"{folder} is a link, or holds one: move it away")
    try:
        return _Stored.model_validate(REVIEW.read(folder)) if REVIEW.holds(folder) else None
    except ValidationError as error:
        raise OutriderError(f"{folder} is damaged ({explain(error)}): move it away") from None


def _key(question: Question) -> str:
    return digest({column: cell for column, cell in question.row().items() if column in _KEYED})


def _whole_row(item: ReviewItem, decision: ReviewDecision) -> Row:
    """Keep the user's own columns. Ours are then all spelled out, so that none of theirs is read as one."""
    row, own = _as_decided(item, decision).row(), item.original.own_cells
    return {**dict.fromkeys(COLUMNS, ""), **own, **row} if own else row


def _as_decided(item: ReviewItem, decision: ReviewDecision) -> Question:
    """A question that a person has passed is no longer `generated`."""
    if decision.row:
        return parse_row(decision.row, item.original.source)
    return replace(item.original, generated=False) if decision.verdict == "accepted" else item.original
