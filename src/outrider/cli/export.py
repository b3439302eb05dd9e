"""`outrider export`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say, working


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run of learn, demo or train.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    merged: Annotated[bool, typer.Option("--merged", help="Write a whole model, not an adapter.")] = False,
    json: JsonFlag = False,
) -> None:
    """Write a trained model in a form that plain Transformers loads."""
    with working():
        from outrider.workflows.export import export

        written = export(run, out, merged=merged)
    if json:
        print_json(written)
    else:
        what = "a merged model" if merged else f"a PEFT adapter for {written.base_model}"
        say(f"{out} holds {what}. Its README.md has the held-out result, and says how to load it.")
