"""`outrider rescore`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, show, working
from outrider.cli.results import reporting_summary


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
        show(result, json)
