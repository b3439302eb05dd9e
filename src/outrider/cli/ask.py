"""`outrider ask`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, printable, say, working
from outrider.cli.results import print_answer
from outrider.core.errors import OutriderError


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run of learn, demo or train, or an index.")],
    question: Annotated[
        str | None, typer.Argument(metavar="[QUESTION]", help="Left out, questions are read one to a line.")
    ] = None,
    within: Annotated[
        str | None, typer.Option(metavar="ID", help="Search only this file, document id or section id.")
    ] = None,
    index: Annotated[Path | None, typer.Option(help="Search this index instead of the run's own.")] = None,
    environment: Annotated[
        str | None, typer.Option("--env", metavar="ENV", help="file.py:Class, if the run's file has moved.")
    ] = None,
    options: arguments.Options = None,
    writer: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A model to put the answer in prose, from its citations."),
    ] = None,
    writer_url: arguments.EndpointUrl = None,
    writer_key_env: arguments.EndpointKeyEnv = None,
    json: JsonFlag = False,
) -> None:
    """Answer questions, and quote the passages cited."""
    endpoint = arguments.endpoint("writer", writer, writer_url, writer_key_env, None)
    with working():
        from outrider.search.ask import Agent

        agent = Agent(
            run, index=index, options=arguments.pairs(options), writer=endpoint, environment=environment
        )
    with agent:
        if within is not None:
            agent.find(within)  # A wrong name is refused before any question is typed.
        if question is not None:
            (print_json if json else print_answer)(agent.ask(question, within=within))
        elif json:
            print_json([agent.ask(line, within=within) for line in _questions(prompt="")])
        else:
            for line in _questions(prompt="? "):
                try:
                    print_answer(agent.ask(line, within=within))
                except OutriderError as error:
                    # One bad question should not cost the loaded model.
                    print(f"Error: {printable(str(error))}", file=sys.stderr)
                say()


def _questions(prompt: str) -> Iterator[str]:
    if not sys.stdin.isatty():
        prompt = ""
    elif prompt:
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` line editing and a history.
        say("Ask a question. Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line
