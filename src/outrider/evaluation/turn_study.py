"""Accuracy against turns: one ordinary evaluation for each turn limit, in one folder."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from outrider.core.display import Block, Shown, Table, number, percent, percent_range
from outrider.core.errors import OutriderError
from outrider.core.options import option_types
from outrider.core.progress import Progress, no_progress
from outrider.evaluation.compare import Comparison, compare, in_points
from outrider.evaluation.evaluate import EvalSettings, evaluate_into, load_policy, model_name
from outrider.evaluation.summary import Summary
from outrider.inference.endpoint import Endpoint, TokenBudget
from outrider.inference.policy import Policy
from outrider.rollouts.application import Baseline, find_application
from outrider.rollouts.cluster import Cluster, open_workers
from outrider.rollouts.cluster.startup import connect_to_ray
from outrider.rollouts.identity import inherited_options, required_tasks
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment, find_environment
from outrider.runs.spending import open_judge
from outrider.storage import FolderFormat

logger = logging.getLogger(__name__)
STUDY = FolderFormat("study", 1)
MAX_POINTS = 64


class TurnPoint(Summary):
    """One turn limit's evaluation. `gain` pairs it with the point before."""

    max_turns: int
    run: Path
    gain: Comparison | None


class TurnStudy(BaseModel, Shown):
    points: list[TurnPoint]

    def blocks(self) -> Iterator[Block]:
        yield Table(
            ("Turn limit", "Success", "95% interval", "Gain on the row above", "Turns used", "Errors"),
            [
                (
                    point.max_turns or "0 (naive RAG)",
                    percent(point.success_rate),
                    percent_range(point.interval),
                    in_points(point.gain),
                    number(point.mean_turns),
                    point.errors,
                )
                for point in self.points
            ],
        )
        yield f"\nEach row is a run that `outrider compare` takes, such as {self.points[-1].run}."
        yield from dict.fromkeys(note for point in self.points for note in point.notes)


def study_turns(
    environment: EnvironmentSource,
    model: str | Path | Policy,
    out: str | Path,
    *,
    turns: Sequence[int],
    agent: EnvironmentSource | None = None,
    options: Mapping[str, Any] | None = None,
    judge: Endpoint | None = None,
    ray: str | Cluster | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> TurnStudy:
    """Evaluate into `out/turns-N` for each limit. `settings` are those of `evaluate`.

    0 is the application's `zero_turns`, such as naive RAG. `agent` is a baseline's class for the rest.
    The same call again plays only what is missing, and may add limits. All share one token budget.
    """
    if not 0 < len(turns := sorted(set(turns))) <= MAX_POINTS or turns[0] < 0:
        raise OutriderError(f"a study takes 1 to {MAX_POINTS} turn limits, each 0 or more")
    folder, base, cluster = Path(out), EvalSettings.read(**settings), Cluster.read(ray)
    zero = find_application(environment).zero_turns if turns[0] == 0 else None
    if turns[0] == 0 and zero is None:
        raise OutriderError(
            "0 turns stands for a baseline with no tools, such as naive RAG, which "
            f"{find_environment(environment).__name__} has not: start --max-turns at 1"
        )
    environment = agent or environment
    options = inherited_options(environment, options, _run(folder, turns[-1]), model)
    sources = _sources(environment, options, zero)
    STUDY.check_writable(folder)
    points: list[TurnPoint] = []
    with ExitStack() as stack:
        grader = open_judge(judge, _run(folder, turns[0]))
        opened = {key: stack.enter_context(OpenEnvironment(*each, grader)) for key, each in sources.items()}
        tasks = required_tasks(opened[True], base.split, base.limit)
        base = base.sized_for(model)
        if cluster:
            stack.enter_context(connect_to_ray(cluster))
        policy = load_policy(model, base, tasks)
        stack.enter_context(STUDY.lock(folder))
        _share_budget(stack, folder, [each for each in (policy, judge) if isinstance(each, Endpoint)])
        for is_agent, limits in groupby(turns, bool):
            with open_workers(cluster, [opened[is_agent]], base.limits, base.concurrency) as workers:
                for limit in limits:
                    logger.info("Evaluating with a turn limit of %d.", limit)
                    own = base.model_copy(
                        update={"limits": base.limits.model_copy(update={"max_turns": limit or None})}
                    )
                    run, name = _run(folder, limit), model_name(model)
                    summary = evaluate_into(
                        run, opened[is_agent], policy, name, tasks, own, progress, workers
                    )
                    gain = _gain(points[-1].run, run) if points else None
                    points.append(TurnPoint(**dict(summary), max_turns=limit, run=run, gain=gain))
    return TurnStudy(points=points)


def _run(folder: Path, limit: int) -> Path:
    return folder / f"turns-{limit}"


def _sources(
    environment: EnvironmentSource, options: Mapping[str, Any], zero: Baseline | None
) -> dict[bool, tuple[EnvironmentSource, Mapping[str, Any]]]:
    """Return the environment and its options, by whether they are for the agent or for 0 turns."""
    if zero is None:
        return {True: (environment, options)}
    of_agent, of_zero = (option_types(find_environment(each)) for each in (environment, zero.environment))
    own = {name: value for name, value in options.items() if name in of_agent or name not in of_zero}
    return {True: (environment, own), False: (zero.environment, {**options, **zero.options})}


def _share_budget(stack: ExitStack, folder: Path, payees: Sequence[Endpoint]) -> None:
    def save(spent: int) -> None:
        STUDY.write(folder, {"spent": spent})

    save(spent := STUDY.read(folder).get("spent", 0) if STUDY.holds(folder) else 0)
    if payees:
        budget = TokenBudget(min(payee.budget.limit for payee in payees), spent, save)
        for payee in payees:
            stack.callback(setattr, payee, "budget", payee.budget)
            payee.budget = budget


def _gain(earlier: Path, later: Path) -> Comparison | None:
    try:
        return compare(earlier, later)
    except OutriderError as error:
        logger.warning("%s", error)
        return None
