"""The table that `learn` ends with, and its verdict on RL."""

from collections.abc import Sequence

from pydantic import BaseModel

from outrider.core.episode import Episode, Reward
from outrider.core.task import Task
from outrider.envs.search import Search
from outrider.evaluation.intervals import Interval
from outrider.evaluation.paired import Comparison
from outrider.evaluation.summary import Summary
from outrider.training.checkpoint import TrainState


class ReportRow(BaseModel):
    """One system on the held-out questions. `evaluation` is its run, under the run of `learn`."""

    name: str
    questions: int
    errors: int
    success_rate: float | None
    interval: Interval | None
    mean_turns: float | None = None
    evaluation: str | None = None


class LearnReport(BaseModel):
    """`rl_gain` is over the warm start. `retrieval_gain` is the kept model's, over the top passage."""

    split: str
    rows: list[ReportRow]
    rl_gain: Comparison | None
    retrieval_gain: Comparison | None
    verdict: str
    kept_evaluation: str
    training: TrainState


def report_row(name: str, summary: Summary, evaluation: str | None = None) -> ReportRow:
    return ReportRow(
        name=name,
        questions=summary.episodes,
        errors=summary.errors,
        success_rate=summary.success_rate,
        interval=summary.interval,
        mean_turns=summary.mean_turns if evaluation else None,
        evaluation=evaluation,
    )


def retrieval_episodes(search: Search, tasks: Sequence[Task], top: int) -> list[Episode]:
    """Score one search with the whole question: a success if any of its top passages holds evidence."""
    return [
        Episode(task_id=task.id, cluster=task.cluster, reward=Reward(value=float(found), success=found))
        for task in tasks
        if (hits := search.retrieve_once(task)) is not None
        for found in [any(hits[:top])]
    ]


def verdict(gain: Comparison | None, training: TrainState) -> str:
    if not training.updates or gain is None:
        why = "no group of rollouts differed in reward" if training.steps else "the budget left no RL step"
        return f"RL did not help: it made no update, since {why}."
    low, high = gain.interval
    figures = (
        f"{100 * gain.difference:+.1f} points, paired 95% interval {100 * low:+.1f} to {100 * high:+.1f}"
    )
    if low > 0:
        finding = f"RL helped: {figures}."
    elif gain.difference > 0:
        finding = f"RL did not help measurably: its gain could be chance ({figures})."
    else:
        finding = f"RL did not help: {figures}."
    if training.kept_step == 0:
        return f"{finding} No RL checkpoint beat the warm start on dev, so the run keeps the warm start."
    return f"{finding} The run keeps step {training.kept_step}."
