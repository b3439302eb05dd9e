"""The questions that an environment serves, checked against its index."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from outrider import OutriderError, Task
from outrider.corpus import Document, Index
from outrider.corpus.questions import (
    SPLITS,
    Question,
    fingerprint_questions,
    question_source,
    read_questions,
    read_splits,
    split_by_document,
)
from outrider.corpus.questions.evidence import EvidenceLocator

logger = logging.getLogger(__name__)


class QuestionSet:
    """A folder of splits, or one file, which serves whole for any split."""

    def __init__(self, path: Path, index: Index, locator: EvidenceLocator) -> None:
        self._path = path = question_source(path)
        self._index, self._locator = index, locator
        self._first_paths: dict[str, str] = {}
        self._splits = read_splits(path) if path.is_dir() else {}
        self._all = [q for split in self._splits.values() for q in split] or read_questions(path)
        locator.check(self._all)
        self._warn_of_shared_documents()

    def of_split(self, split: str) -> list[Question]:
        if not self._splits:
            return self._all
        if split == "dev":
            return self._splits.get(split, [])
        if split not in self._splits:
            raise OutriderError(f"{self._path} has no {split}.jsonl: it has {', '.join(self._splits)}")
        return self._splits[split]

    def for_training(self) -> dict[str, list[Question]]:
        """Return the folder's splits, or the single file split by document."""
        if self._splits:
            self.of_split("train")
            return self._splits
        try:
            return split_by_document(self._all, self._paths)
        except OutriderError as error:
            raise OutriderError(f"{self._path}: {error}") from None

    def fingerprint(self) -> str:
        """Give a single file the same value as the splits that training makes of it."""
        with suppress(OutriderError):
            return fingerprint_questions(self._splits or self.for_training())
        return fingerprint_questions({"all": self._all})

    def task(self, question: Question) -> Task:
        cluster = min(self._paths(question), default=None)
        return Task(
            id=question.id,
            prompt=question.question,
            hidden=labels_of(question),
            topic=question.topic,
            cluster=cluster,
        )

    def _paths(self, question: Question) -> list[str]:
        return [self._first_path(evidence.document) for evidence in self._locator.locate(question)]

    def _first_path(self, document: Document) -> str:
        """Exact copies go by one path, or a model could be tested on a text that it trained on."""
        if document.id not in self._first_paths:
            copies = self._index.copies(document.id)
            self._first_paths[document.id] = min(map(_place, (document, *copies)))
        return self._first_paths[document.id]

    def _warn_of_shared_documents(self) -> None:
        paths = {split: {p for q in self._splits.get(split, ()) for p in self._paths(q)} for split in SPLITS}
        if shared := paths["train"] & paths["test"]:
            logger.warning(
                "%s: train and test both ask about %s (%d such documents), so test is not fully held out",
                *(self._path, min(shared), len(shared)),
            )


def _place(document: Document) -> str:
    """The documents of a JSON Lines file share its path, and differ in their names."""
    is_whole_file = document.path.rpartition("/")[2] == document.name
    return document.path if is_whole_file else f"{document.path}:{document.name}"


def labels_of(question: Question) -> dict[str, Any]:
    """Labels stay names and quotes, so a task is the same however the index splits its text."""
    return {
        "kind": question.kind,
        "answer": question.answer,
        "documents": list(question.documents),
        "evidence": list(question.evidence),
        **({"other_answers": list(question.other_answers)} if question.other_answers else {}),
        **({"generated": True} if question.generated else {}),
    }


def question_of(task: Task) -> Question:
    """Recover a task's question. One without labels, as `ask` makes, has no document and no answer."""
    prompt = task.prompt if isinstance(task.prompt, str) else task.prompt[-1].content
    labels = task.hidden
    documents, evidence, others = (
        tuple(labels.get(key, ())) for key in ("documents", "evidence", "other_answers")
    )
    kind, answer = labels.get("kind", "text"), labels.get("answer", "")
    source, generated = f"task {task.id}", bool(labels.get("generated"))
    return Question(task.id, prompt, kind, answer, documents, evidence, task.topic, source, generated, others)
