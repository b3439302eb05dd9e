"""Reviewing questions. The originals are never changed: the result goes in a new folder beside them."""

import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, explain
from outrider.corpus.questions import Question, write_rows
from outrider.corpus.questions.rows import parse_row
from outrider.storage import FolderFormat
from outrider.viewer.library import read_question_set
from outrider.viewer.sources import Sources

REVIEW = FolderFormat("review", 1)
Verdict = Literal["accepted", "mended", "dropped", "open"]


class Decision(BaseModel):
    verdict: Verdict
    row: dict[str, Any] | None = None


_DECISIONS = TypeAdapter(dict[str, Decision])
_OPEN = Decision(verdict="open")


@dataclass(frozen=True)
class Item:
    """`key` is a digest of the original, so a decision never passes to a question that has changed since."""

    split: str
    key: str
    original: Question


class Review:
    def __init__(self, path: Path, sources: Sources) -> None:
        self.sources, self._lock = sources, threading.Lock()
        self.out = path.with_name(f"{path.name if path.is_dir() else path.stem}-reviewed")
        splits = read_question_set(path)
        self.items = [Item(split, digest(q.row()), q) for split, found in splits.items() for q in found]
        self._decisions = self._stored()

    def verdict(self, item: Item) -> Verdict:
        return self._decisions.get(item.key, _OPEN).verdict

    def question(self, item: Item) -> Question:
        """Return a question as it stands. One that a person has passed is no longer `generated`."""
        decision = self._decisions.get(item.key, _OPEN)
        if decision.row:
            return parse_row(decision.row, item.original.source)
        return replace(item.original, generated=False) if decision.verdict == "accepted" else item.original

    def counts(self) -> Counter[str]:
        return Counter(map(self.verdict, self.items))

    def next_open(self, after: int) -> int | None:
        """Return the number of the next undecided question, going round past the end. They count from 1."""
        order = [*range(after, len(self.items)), *range(after)]
        return next((at + 1 for at in order if self.verdict(self.items[at]) == "open"), None)

    def decide(self, item: Item, verdict: Verdict, cells: Mapping[str, Any]) -> None:
        """`cells` are a mended question's. They must pass the checks that training makes."""
        decision, earlier = Decision(verdict=verdict), self._decisions.get(item.key, _OPEN)
        if verdict == "dropped":
            # A stray key must not cost what was typed.
            decision.row = earlier.row
        elif earlier.row and (verdict == "accepted" or (verdict, earlier.verdict) == ("open", "dropped")):
            decision = Decision(verdict="mended", row=earlier.row)
        elif verdict != "open":
            source = "This can't be kept"
            question = replace(item.original, source=source)
            if verdict == "mended":
                question = parse_row({**cells, "id": item.original.id}, source)
                decision.row = question.row()
            self.sources.locator.locate(question)
        with self._lock, REVIEW.lock(self._checked_out()):
            # Another viewer may have been at work.
            decisions = self._stored() | {item.key: decision}
            REVIEW.write(self.out, {"decisions": _DECISIONS.dump_python(decisions, exclude_none=True)})
            self._decisions = decisions
            for split in dict.fromkeys(each.split for each in self.items):
                self._write(split)

    def _write(self, split: str) -> None:
        kept = [item for item in self.items if item.split == split and self.verdict(item) != "dropped"]
        if kept:
            write_rows(self.out / f"{split}.jsonl", [self.question(item).row() for item in kept])
        else:
            (self.out / f"{split}.jsonl").unlink(missing_ok=True)

    def _checked_out(self) -> Path:
        if self.out.is_symlink() or (self.out.is_dir() and any(map(Path.is_symlink, self.out.iterdir()))):
            raise OutriderError(f"{self.out} is a link, or holds one: move it away")
        return self.out

    def _stored(self) -> dict[str, Decision]:
        if not REVIEW.holds(self._checked_out()):
            return {}
        try:
            return _DECISIONS.validate_python(REVIEW.read(self.out).get("decisions"))
        except ValidationError as error:
            raise OutriderError(f"{self.out} is damaged ({explain(error)}): move it away") from None
