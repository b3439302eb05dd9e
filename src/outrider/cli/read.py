"""`outrider read`: the text behind an id."""

from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say


def command(
    index: arguments.IndexFolder,
    id: Annotated[str, typer.Argument(metavar="ID", help="Such as d12:9:2, d12:9 or d12.")],
    as_json: JsonFlag = False,
) -> None:
    """Print a passage, or a section or document by a shorter id."""
    from outrider.corpus import Index

    with Index(index) as corpus:
        text = corpus.read(id)
    if as_json:
        print_json({"id": id, "text": text})
    else:
        say(text)
