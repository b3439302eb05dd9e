"""`outrider new`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say


def command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as order_desk.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the two files.")] = Path(),
    json: JsonFlag = False,
) -> None:
    """Write a small working environment and its test, to change into your own."""
    from outrider.cli.scaffold import scaffold

    made = scaffold(name, out)
    if json:
        print_json(made)
        return
    environment = shlex.quote(made.environment)
    say(f"Wrote {made.file} and {made.test}. Next:\n")
    say(f"  pytest {shlex.quote(str(made.test))}")
    say(f"  outrider audit {environment}")
    say(f"  outrider train {environment} --out runs/{made.file.stem}")
