"""The outcome of `learn`: the system that a run answers with, and the table that it ends with."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from outrider.core.display import Block, Shown, Table, percent, percent_range
from outrider.core.errors import OutriderError
from outrider.evaluation.compare import Comparison, in_points
from outrider.evaluation.intervals import Interval
from outrider.evaluation.summary import Summary
from outrider.rollouts.application import NoModel
from outrider.runs.store import RUN
from outrider.training.state import TrainState

Rung = Literal["stock", "tuned", "agent"]
REPORT, PIPELINE_FOLDER = "report.json", "pipeline"
PIPELINE_POLICY = NoModel("the pipeline", concurrency=8)
"""One answer keeps every core busy. More would only wait, while their time limits ran."""
ALONE: dict[str, Any] = {"no_agent": True, "proof_of_use": False, "without_tool": None}
"""The options of `search` under which the pipeline answers by itself."""


class ReportRow(BaseModel):
    """One system on the held-out questions. `evaluation` is its run, under the run of `learn`."""

    name: str
    questions: int
    errors: int
    success_rate: float | None
    interval: Interval | None
    mean_turns: float | None = None
    evaluation: str | None = None
    lead: Comparison | None = None
    """The kept system's success rate less this row's, paired."""
    gain: Comparison | None = None
    """A system's success rate less that of the system below, paired."""
    dev_rate: float | None = None
    trained_tokens: int = 0
    seconds: float = 0.0


class LearnReport(BaseModel, Shown):
    """`rl_gain` pairs the RL row with the SFT row, and `verdict` puts it in words."""

    split: str
    rows: list[ReportRow]
    rl_gain: Comparison | None
    verdict: str
    ladder: list[str] = []
    """What each system added and cost, and which one is kept."""
    notes: list[str]
    kept_evaluation: str
    training: TrainState

    def blocks(self) -> Iterator[Block]:
        rows = [
            (
                row.name,
                percent(row.success_rate),
                percent_range(row.interval),
                in_points(row.lead),
                row.questions,
            )
            for row in self.rows
        ]
        yield ""
        yield Table((f"Held out ({self.split})", "Success", "95% interval", "Kept system's gain", "N"), rows)
        yield "\nA success answers rightly and cites the evidence."
        for row in self.rows:
            if row.errors:
                yield f"{row.name}: {row.errors} episodes failed, and are left out."
        yield from self.notes + self.ladder


def pipeline_options(run: Path) -> dict[str, Any] | None:
    """Return the options of `search` that play the run's kept pipeline, or None if it keeps its agent."""
    manifest = RUN.read(run) if RUN.holds(run) else {}
    if manifest.get("kept", "agent") == "agent":
        return None
    return ALONE | {"pipeline": run / PIPELINE_FOLDER if manifest["kept"] == "tuned" else None}


def read_report(run: Path) -> LearnReport:
    try:
        return LearnReport.model_validate_json((run / REPORT).read_bytes())
    except ValidationError:
        raise OutriderError(f"{run / REPORT} is damaged: run the same `learn` command again") from None


def report_row(name: str, summary: Summary, evaluation: str) -> ReportRow:
    return ReportRow(
        name=name,
        questions=summary.episodes,
        errors=summary.errors,
        success_rate=summary.success_rate,
        interval=summary.interval,
        mean_turns=summary.mean_turns,
        evaluation=evaluation,
    )


def finding(what: str, gain: Comparison) -> str:
    """Claim only what the interval shows."""
    low, high = gain.interval
    figures = (
        f"{100 * gain.difference:+.1f} points, paired 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    )
    if low > 0:
        return f"{what} helped: {figures}."
    if gain.difference > 0:
        return f"{what} did not help measurably: its gain could be chance ({figures})."
    return f"{what} did not help: {figures}."


def cost(row: ReportRow) -> str:
    return f"It took {row.seconds / 60:.1f} minutes and {row.trained_tokens:,} trained tokens."


def verdict(gain: Comparison | None, training: TrainState) -> str:
    if not training.updates or gain is None:
        why = "no group of rollouts differed in reward" if training.steps else "the budget left no RL step"
        return f"RL did not help: it made no update, since {why}."
    if training.kept_step == 0:
        return f"{finding('RL', gain)} No RL checkpoint beat SFT on dev, so the adapter is that of SFT."
    return f"{finding('RL', gain)} The adapter is that of step {training.kept_step}."
