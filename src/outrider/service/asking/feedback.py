"""What people say of answers: a log of every mark, and a question file of the answers that they vouch for."""

import json
import os
import threading
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from outrider.core.answer import Answer, Citation, QuestionError
from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.rollouts.answering import MAX_QUESTION_CHARS, Answerer
from outrider.service.schema import RequestError, Storable, json_line
from outrider.storage import write_atomically

MARKS, QUESTIONS = "marks.jsonl", "questions.jsonl"
MAX_MARK_BYTES, MAX_LOG_BYTES = 256 << 10, 256 << 20


class Correction(Storable):
    question: str = Field(default="", max_length=MAX_QUESTION_CHARS, description="A better wording of it.")
    answer: str = Field(default="", max_length=10_000)
    absent: bool = Field(default=False, description="The documents don't say.")
    document: str = Field(default="", max_length=1000)
    quote: str = Field(default="", max_length=10_000)

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if self.absent == bool(self.answer.strip()):
            raise ValueError("give either the right `answer`, or `absent`")
        return self


class FeedbackRequest(Storable):
    answer: Answer = Field(description="As it was received.")
    verdict: Literal["right", "wrong"]
    correction: Correction | None = None

    @model_validator(mode="after")
    def _corrects_what_is_wrong(self) -> Self:
        if self.correction and self.verdict == "right":
            raise ValueError("a `correction` goes with the verdict `wrong`")
        return self

    def right_answer(self) -> Answer | None:
        if not (fix := self.correction):
            return self.answer if self.verdict == "right" else None
        named = fix.document.strip() or fix.quote.strip()
        cited = [Citation(id="", document=fix.document, section="", quote=fix.quote)] if named else []
        question = fix.question.strip() or self.answer.understood
        changes = {"understood": question, "answer": fix.answer, "abstained": fix.absent, "citations": cited}
        return self.answer.model_copy(update=changes)


class Feedback:
    """The question file is read again for each mark, so its owner may edit it while the service runs."""

    def __init__(self, folder: Path, answerer: Answerer) -> None:
        self.folder, self._answerer, self._writing = folder, answerer, threading.Lock()

    def add(self, mark: FeedbackRequest) -> bool:
        """Return once the mark is on the disk, and say whether it made a row."""
        self._answerer.check(mark.answer.understood or mark.answer.question)
        # A list of documents is known by its lines, and its quotes may be a thousand.
        left_out: Any = {"answer": {"calls": True, "citations": True}} if mark.answer.is_list else None
        entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **mark.model_dump(exclude=left_out)}
        if len(line := _line(entry)) > MAX_MARK_BYTES:
            raise QuestionError(f"a mark may hold {MAX_MARK_BYTES >> 10} KiB")
        right, shown = mark.right_answer(), None
        row = self._row(right) if right else None
        with suppress(QuestionError):
            shown = self._row(mark.answer) if mark.verdict == "wrong" else None
        with self._writing:
            try:
                self._log(line)
                self._revise(row, disputed=shown)
            except OSError as error:
                raise RequestError(507, f"the service can't save it: {error.strerror}") from None
            except OutriderError:
                raise RequestError(
                    507, f"{QUESTIONS} is unreadable: its owner must save it as UTF-8"
                ) from None
        return row is not None

    def _row(self, answer: Answer) -> dict[str, Any] | None:
        """Rows with one question have one id."""
        row = self._answerer.question_row(answer)
        return row and {"id": digest(row["question"].casefold().split())[:12], **row}

    def _log(self, line: bytes) -> None:
        if not (path := self.folder / MARKS).exists():
            write_atomically(path, b"")
        with path.open("ab+") as log:
            if (size := log.tell()) + len(line) > MAX_LOG_BYTES:
                raise RequestError(507, f"the log of feedback is full: its owner must move {MARKS} away")
            # A kill or a full disk may have left half a line.
            log.seek(max(0, size - 1))
            log.write(line if log.read() in (b"", b"\n") else b"\n" + line)
            log.flush()
            os.fsync(log.fileno())

    def _revise(self, row: dict[str, Any] | None, disputed: dict[str, Any] | None) -> None:
        """A new row replaces the question's last one. Calling an answer wrong leaves any correction of it."""
        # Every service imports this module, and most have no use for `corpus` and its libraries.
        from outrider.corpus.json_rows import read_text

        def stays(line: bytes) -> bool:
            with suppress(ValueError, AttributeError):
                stored = json.loads(line)
                return stored != disputed and not (row and stored.get("id") == row["id"])
            return True

        path = self.folder / QUESTIONS
        # The owner's editor may have saved it in another encoding, to which UTF-8 can't be added.
        text = read_text(path) if path.exists() else ""
        before = [line + b"\n" for line in text.encode().splitlines()]
        if (lines := [*filter(stays, before), *map(_line, filter(None, [row]))]) != before:
            write_atomically(path, b"".join(lines))


def _line(fields: dict[str, Any]) -> bytes:
    return json_line(json.dumps(fields, ensure_ascii=False))
