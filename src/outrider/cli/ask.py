"""`outrider ask`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, working
from outrider.cli.figures import print_answer


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run of learn, demo or `train search`.")],
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    index: Annotated[Path | None, typer.Option(help="Search this index instead of the run's own.")] = None,
    json: JsonFlag = False,
) -> None:
    """Answer a question, and quote the passages cited."""
    with working():
        from outrider.workflows.ask import ask

        answer = ask(run, question, index=index)
    if json:
        print_json(answer)
    else:
        print_answer(answer)
