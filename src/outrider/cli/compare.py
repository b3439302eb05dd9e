"""`outrider compare`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say
from outrider.cli.figures import percent


def command(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="The baseline's run.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="A run on the same tasks.")],
    json: JsonFlag = False,
) -> None:
    """Give the second run's success rate less the first's, paired by task."""
    from outrider.workflows.compare import compare

    result = compare(first, second)
    if json:
        print_json(result)
        return
    low, high = (100 * end for end in result.interval)
    say(f"{first}: {percent(result.first)}\n{second}: {percent(result.second)}")
    say(f"Difference: {100 * result.difference:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f})")
    say(f"Of {result.tasks} tasks, the second is better on {result.gained} and worse on {result.lost}.")
    if result.unpaired:
        say(f"{result.unpaired} tasks are left out, since one run has no score for them.")
    if result.other_differences:
        say(f"The runs differ in: {'; '.join(result.other_differences)}.")
