"""`outrider rescore`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, working
from outrider.cli.results import number, percent, percent_range, reporting_summary

if TYPE_CHECKING:
    from outrider.evaluation.rescore import Rescoring

_SHOWN = 5


def command(
    *,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="An evaluation or a training. It is only read.")],
    out: arguments.Out,
    environment: Annotated[
        str | None,
        typer.Option("--env", metavar="ENV", help="file.py:Class. Default: the run's installed environment."),
    ] = None,
    options: arguments.Options = None,
    phase: arguments.Phase = None,
    step: arguments.Step = None,
    keep_diverged: Annotated[
        bool, typer.Option("--keep-diverged", help="Score an episode even if its replay differs.")
    ] = False,
    concurrency: Annotated[int, typer.Option(min=1, max=4096, help="Episodes at once.")] = 32,
    judging: arguments.JudgeFlags,
    json: JsonFlag = False,
) -> None:
    """Score a run's stored episodes again, after a change to the grader. It needs no model."""
    given = arguments.pairs(options)
    grader = judging.read()
    with working() as progress:
        from outrider.evaluation.rescore import rescore

        result = rescore(
            run,
            out,
            environment=environment,
            options=given,
            phase=phase,
            step=step,
            keep_diverged=keep_diverged,
            concurrency=concurrency,
            judge=grader,
            progress=progress,
        )
    with reporting_summary(result, json):
        if json:
            print_json(result)
        else:
            _print_rescoring(result, keep_diverged)


def _print_rescoring(result: "Rescoring", keep_diverged: bool) -> None:
    if scored := result.episodes - result.errors:
        say(
            f"Success: {percent(result.success_rate)} (95% interval {percent_range(result.interval)}) of "
            f"{scored} episodes. Mean reward: {number(result.mean_reward, 3)}."
        )
    if result.reward_change is not None:
        say(
            f"{result.changed} rewards changed, and the mean by {result.reward_change:+.3f}. "
            f"{result.gained} episodes now succeed, and {result.lost} no longer do."
        )
    if result.diverged:
        fate = "" if keep_diverged else " and are left out (--keep-diverged scores them)"
        say(f"{result.diverged} replays diverged{fate}:")
        for divergence in result.divergences[:_SHOWN]:
            say(f"  {divergence}")
