"""`outrider view`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import say
from outrider.core.errors import OutriderError, explain


def command(
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="RUN...", help="Runs, or folders that hold runs.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes any free one.")] = 8765,
    index: Annotated[
        list[Path] | None, typer.Option(help="An index outside the runs, to show cited passages from.")
    ] = None,
    questions: Annotated[
        list[Path] | None, typer.Option(help="A question file or folder outside the runs, to review.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write one run's report, and serve nothing.")
    ] = None,
) -> None:
    """Read runs and their episodes in a browser."""
    runs, index, questions = runs or [], index or [], questions or []
    paths = {"index": index, "questions": questions}
    if report:
        if len(runs) != 1:
            raise OutriderError("a report is of one run: name exactly one")
        from outrider.viewer.report import write_report

        say(f"Wrote {write_report(runs[0], report, paths)}")
        return
    if not runs and not (index and questions):
        raise OutriderError("name a run, or give --questions with their --index")
    from outrider.viewer.app import view

    def announce(address: str) -> None:
        say(f"The viewer is at {address} (Ctrl-C ends it)")
        sys.stdout.flush()

    with suppress(KeyboardInterrupt):
        view(runs, paths, port, announce)


def leave_report(run: Path) -> Path | None:
    """Write the report of a run that has just ended. Failing to must not cost the user its results."""
    from outrider.viewer.report import write_report

    try:
        return write_report(run)
    except Exception as error:
        print(f"Warning: the HTML report was not written: {explain(error)}", file=sys.stderr)
        return None
