"""The command's entry point: it lists the commands, and turns a user's mistake into one line."""

import io
import os
import sqlite3
import sys
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from outrider.cli.arguments import with_flag_groups
from outrider.cli.console import printable
from outrider.cli.tracing import with_trace_flags
from outrider.core.errors import OutriderError, explain
from outrider.process import set_library_defaults

COMMANDS = [
    "demo",
    "learn",
    "ask",
    "index",
    "search",
    "read",
    "questions",
    "train",
    "sft",
    "eval",
    "compare",
    "audit",
    "serve",
    "view",
    "export",
    "rescore",
    "new",
    "repair",
    "mcp",
    "doctor",
]

app = typer.Typer(
    help="Train language-model agents for multi-turn work, with rewards that can be checked.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name in COMMANDS:
    app.command(name)(with_trace_flags(name, with_flag_groups(import_module(f"outrider.cli.{name}").command)))


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"outrider {version('outrider')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows gives a pipe its code page, in which a quote would lose its "≤".
        is_chosen = sys.stdout.isatty() or "PYTHONIOENCODING" in os.environ
        sys.stdout.reconfigure(encoding=None if is_chosen else "utf-8", errors="backslashreplace")
    set_library_defaults()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="outrider", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", status=2)
    except OutriderError as error:
        _fail(explain(error))
    except (OSError, sqlite3.OperationalError) as error:
        _fail(f"{error}. Finished work is kept: mend this, then run the same command again")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"Error: {printable(' '.join(message.split()))}", file=sys.stderr)
    sys.exit(status)
