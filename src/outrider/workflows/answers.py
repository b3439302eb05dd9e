"""Grading another system's answers into an evaluation of `search`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outrider.envs.search.given_answers import GivenAnswers
from outrider.evaluation.summary import Summary
from outrider.policies.scripted import Demonstrator
from outrider.workflows.evaluate import evaluate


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
        GivenAnswers, _AnswerFile(), out, options={**(options or {}), "answers": answers}, **settings
    )
