"""`outrider audit`."""

from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, show, working


def command(
    *,
    environment: arguments.EnvironmentName,
    options: arguments.Options = None,
    limit: Annotated[int | None, typer.Option(help="Tasks to play each cheat on. Default: 24.")] = None,
    split: Annotated[str | None, typer.Option(help="Default: train, or else the first with tasks.")] = None,
    max_turns: arguments.MaxTurns = None,
    tool_timeout: arguments.ToolTimeout = None,
    concurrency: Annotated[int, typer.Option(help="Episodes in flight.")] = 8,
    judging: arguments.JudgeFlags,
    json: JsonFlag = False,
) -> None:
    """Try to cheat an environment's reward, with no model. Exit with 1 if a check fails."""
    from outrider.evaluation.audit import audit

    with working() as progress:
        report = audit(
            environment,
            options=arguments.pairs(options),
            limit=limit,
            split=split,
            concurrency=concurrency,
            limits=arguments.without_unset(max_turns=max_turns, tool_timeout=tool_timeout),
            judge=judging.read(),
            progress=progress,
        )
    show(report, json)
    if not report.passed:
        raise typer.Exit(1)
