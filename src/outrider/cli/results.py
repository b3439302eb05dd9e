"""Results as text, and how a command reports failed episodes: in its first line and its exit status."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from outrider.cli.console import say
from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.evaluation.summary import Summary
    from outrider.search.report import LearnReport
    from outrider.training.state import TrainState

logger = logging.getLogger(__name__)


def warn_of_diagnoses(run: Path) -> None:
    from outrider.evaluation.diagnoses import diagnose

    for diagnosis in diagnose(run):
        logger.warning("%s", diagnosis)


INCOMPLETE = 3
"""The exit status of a command that printed a result from which failed episodes are missing."""
REPLAYED = "The same command plays them again."


@contextmanager
def reporting(failure: str, json: bool) -> Iterator[None]:
    """Go round the printing of a result. With `--json`, standard error has had a warning."""
    if failure and not json:
        say(f"Incomplete: {failure}")
    yield
    if failure:
        raise typer.Exit(INCOMPLETE)


@contextmanager
def reporting_summary(summary: "Summary", json: bool, mend: str = "") -> Iterator[None]:
    from outrider.evaluation.summary import describe_errors

    failure = describe_errors(summary) if summary.errors else ""
    if summary.success_rate is not None:
        with reporting(failure and f"{failure}. {mend}".strip(), json):
            yield
        return
    yield
    raise OutriderError(f"nothing was scored, since {failure}")


def training_failure(state: "TrainState") -> str:
    """A long training nearly always loses a few episodes, and a past step can't be played again."""
    from outrider.training.state import is_trustworthy

    if is_trustworthy(state.errors, state.episodes):
        return ""
    return f"{state.errors} of the training's {state.episodes} episodes failed, and were not learned from."


def report_failure(report: "LearnReport") -> str:
    rows = [f"{row.errors} of {row.questions} for {row.name}" for row in report.rows if row.errors]
    held_out = f"held-out episodes failed ({'; '.join(rows)}). {REPLAYED}" if rows else ""
    return f"{held_out} {training_failure(report.training)}".strip()
