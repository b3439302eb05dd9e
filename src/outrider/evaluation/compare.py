"""Comparing two evaluations task by task, with a paired interval."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from outrider.core.display import Block, Shown, Table, percent
from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.evaluation.evaluate import EVAL_DEFAULTS
from outrider.evaluation.intervals import Interval, difference_interval
from outrider.evaluation.summary import cluster_key
from outrider.evaluation.support import SupportMetrics, collect, measure_support
from outrider.final_answer import marked_answer
from outrider.rollouts.application import application_of
from outrider.runs.migrations import with_later_settings
from outrider.runs.store import Run, differences


class Comparison(BaseModel, Shown):
    """`difference` is the second's success rate less the first's, over the tasks that both scored."""

    difference: float
    interval: Interval
    first: float
    second: float
    tasks: int
    gained: int
    lost: int
    unpaired: int
    errors: tuple[int, int] = (0, 0)
    """The episodes that failed in each run."""
    other_differences: list[str] = []
    support: SupportMetrics | None = None
    """Always given by `compare`."""
    names: tuple[str, str] = Field(default=("First", "Second"), exclude=True, repr=False)

    def blocks(self) -> Iterator[Block]:
        rates = zip(self.names, map(percent, [self.first, self.second]), strict=True)
        yield Table(("Run", "Success"), list(rates), as_line="{}: {}".format)
        low, high = (100 * end for end in self.interval)
        interval = f"paired 95% interval {low:+.1f} to {high:+.1f}"
        yield f"Difference: {100 * self.difference:+.1f} points ({interval})"
        yield f"Of {self.tasks} tasks, the second is better on {self.gained} and worse on {self.lost}."
        if self.other_differences:
            yield f"The runs differ in: {'; '.join(self.other_differences)}."
        if self.support:
            yield from ("", *self.support.blocks())


def in_points(comparison: Comparison | None) -> str:
    if comparison is None:
        return "-"
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def pair(first: Iterable[Episode], second: Iterable[Episode]) -> Comparison:
    clusters: dict[str, str | None] = {}

    def success_by_task(episodes: Iterable[Episode]) -> tuple[dict[str, float], int]:
        outcomes, errors = defaultdict(list), 0
        for episode in episodes:
            clusters[episode.task_id] = episode.cluster
            if episode.reward:
                outcomes[episode.task_id].append(episode.reward.success)
            else:
                errors += 1
        return {task: fmean(found) for task, found in outcomes.items()}, errors

    (before, first_errors), (after, second_errors) = success_by_task(first), success_by_task(second)
    tasks = sorted(before.keys() & after.keys())
    if not tasks:
        raise OutriderError("no task was scored in both runs, so there is nothing to compare")
    differences = [after[task] - before[task] for task in tasks]
    return Comparison(
        difference=fmean(differences),
        interval=difference_interval(differences, [cluster_key(clusters[task], task) for task in tasks]),
        first=fmean(before[task] for task in tasks),
        second=fmean(after[task] for task in tasks),
        tasks=len(tasks),
        gained=sum(difference > 0 for difference in differences),
        lost=sum(difference < 0 for difference in differences),
        unpaired=len(clusters) - len(tasks),
        errors=(first_errors, second_errors),
    )


logger = logging.getLogger(__name__)
_CIRCUMSTANCES = "dtype", "packages", "later_packages"


def compare(first: str | Path, second: str | Path, *, k: int | None = None) -> Comparison:
    """Pair two runs task by task. A run of `learn` stands for the evaluation of the model that it kept.

    The support metrics use `k` samples of each task: by default, as many as both runs have.
    """
    runs = _evaluation(Path(first)), _evaluation(Path(second))
    tasks = [run.task_digests(run.manifest["config"]["split"]) for run in runs]
    check_same_tasks(tasks[0], tasks[1])
    comparison = pair(*(run.episodes() for run in runs))
    before, after = (
        collect(run.episodes(), marked_answer, is_greedy=run.manifest["identity"]["temperature"] == 0)
        for run in runs
    )
    comparison = comparison.model_copy(
        update={
            "names": (str(first), str(second)),
            "other_differences": other_differences(runs[0].manifest, runs[1].manifest),
            "unpaired": len(tasks[0]) - comparison.tasks,
            "support": measure_support(before, after, k),
        }
    )
    if gaps := describe_gaps(comparison):
        logger.warning("%s", gaps)
    return comparison


def describe_gaps(comparison: Comparison) -> str:
    """Say what a comparison lacks, if it lacks anything."""
    gaps = [
        f"{errors} of the {which} run's episodes failed"
        for which, errors in zip(("first", "second"), comparison.errors, strict=True)
        if errors
    ]
    if unpaired := comparison.unpaired:
        tasks = comparison.tasks + unpaired
        gaps.append(f"{unpaired} of {tasks} tasks are left out, since one run has no score for them")
    return "; ".join(gaps)


def check_same_tasks(first: Mapping[str, str], second: Mapping[str, str]) -> None:
    """Take each run's digests by task id."""
    if odd := first.items() ^ second.items():
        raise OutriderError(
            f"the runs hold different tasks ({len(first):,} and {len(second):,}; see {min(odd)[0]!r}): "
            "evaluate both with the same environment, --split and --limit"
        )


def other_differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """Take two manifests."""
    old, new = (
        with_later_settings(each["identity"], EVAL_DEFAULTS) | {key: each.get(key) for key in _CIRCUMSTANCES}
        for each in (first, second)
    )
    return differences(old, new)


def _evaluation(folder: Path) -> Run:
    run = Run(folder)
    if run.manifest["kind"] == "eval":
        return run
    if evaluation := application_of(run).evaluation_of(run):
        return Run(evaluation)
    raise OutriderError(
        f"{folder} holds no evaluation: run `outrider eval ENV --model {folder}` and compare that"
    )
