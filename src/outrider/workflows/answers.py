"""Grading another system's answers into an evaluation of `search`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from outrider import OutriderError, Task
from outrider.envs.search.given_answers import GivenAnswers
from outrider.envs.search.question_set import question_of
from outrider.evaluation.summary import Summary
from outrider.policies.scripted import Demonstrator
from outrider.workflows.evaluate import evaluate


class CheckedAnswers(GivenAnswers):
    """Tells a file that does not fit the index from a system that answers badly."""

    def tasks(self, split: str) -> Iterator[Task]:
        tasks = super().tasks(split)
        for row in self._matched.values():
            if row.quotes and (
                unknown := [name for name in row.documents if not self._quotes.documents(name)]
            ):
                raise OutriderError(
                    f"{row.source}: the index has no document {unknown[0]!r}: give its file's name, or none"
                )
        return tasks

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        lost = [
            row.source
            for task in tasks
            if (row := self._matched.get(task.id))
            for quote in row.quotes
            if not self._quotes.cite(quote, row.documents, self._locator.locate(question_of(task)))
        ]
        notes = super().grading_notes(tasks)
        if lost:
            notes.append(
                f"{len(lost)} of the quotes could not be placed in one passage, and cite nothing. "
                f"The first is in {lost[0]}."
            )
        return notes


class _AnswerFile(Demonstrator):
    @property
    def name(self) -> str:
        return "a file of answers"


def evaluate_answers(
    answers: str | Path,
    out: str | Path | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Summary:
    """Grade answers and quotes. `options` are those of `search`, and `settings` those of `evaluate`."""
    return evaluate(
        CheckedAnswers, _AnswerFile(), out, options={**(options or {}), "answers": answers}, **settings
    )
