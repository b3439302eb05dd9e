"""`outrider compare`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, show, working
from outrider.cli.results import reporting


def command(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="The baseline's run.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="A run on the same tasks.")],
    k: Annotated[
        int | None,
        typer.Option(
            "-k",
            min=1,
            metavar="N",
            help="Samples of each task in the support metrics. Default: the most that 90% of tasks have.",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Give the second run's success rate less the first's, paired by task, and the problems kept and lost."""
    from outrider.evaluation.compare import compare, describe_gaps

    with working():
        result = compare(first, second, k=k)
    gaps = describe_gaps(result)
    with reporting(gaps and f"{gaps}. Repeat that run's command to play them.", json):
        show(result, json)
