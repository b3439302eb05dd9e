"""`outrider ask`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, printable, say, show, working
from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.core.answer import Answer
    from outrider.search.ask import Agent


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run of learn, demo or train, or an index.")],
    question: Annotated[
        str | None,
        typer.Argument(metavar="[QUESTION]", help="Left out, a conversation is read one question to a line."),
    ] = None,
    within: Annotated[
        str | None, typer.Option(metavar="ID", help="Search only this file, document id or section id.")
    ] = None,
    separate: Annotated[
        bool, typer.Option("--separate", help="Take no line as a follow-up to those before it.")
    ] = False,
    as_list: Annotated[
        bool, typer.Option("--list", help="List the documents of which the question is true.")
    ] = False,
    each: Annotated[bool, typer.Option("--each", help="Ask the question of every document.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With --each: a new .csv or .xlsx file for the answers."),
    ] = None,
    index: Annotated[Path | None, typer.Option(help="Search this index instead of the run's own.")] = None,
    environment: arguments.MovedEnvironment = None,
    options: arguments.Options = None,
    writer: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A model to put the answer in prose, from its citations."),
    ] = None,
    writer_url: arguments.EndpointUrl = None,
    writer_key_env: arguments.EndpointKeyEnv = None,
    json: JsonFlag = False,
) -> None:
    """Put questions to a trained agent, or to an index. Answers from documents quote the passages cited."""
    if out and not each:
        raise OutriderError("--out is for a question that is asked of every document: add --each")
    if (each or as_list) and (question is None or within is not None or writer or each == as_list):
        raise OutriderError("--each and --list take one question, and no --within, --writer or each other")
    endpoint = arguments.endpoint("writer", writer, writer_url, writer_key_env, None)
    with working():
        from outrider.search.ask import Agent

        given = arguments.pairs(options)
        agent = Agent(run, index=index, options=given, writer=endpoint, environment=environment)
    with agent:
        if within is not None:
            agent.find(within)  # A wrong name is refused before any question is typed.
        if question is None:
            _converse(agent, within, separate, json)
        elif each:
            _ask_each(agent, question, out, json)
        else:
            with working() as progress:
                answer = agent.ask(question, within=within, as_list=as_list or None, progress=progress)
            show(answer, json)


def _converse(agent: "Agent", within: str | None, separate: bool, json: bool) -> None:
    answers: list[Answer] = []
    for line in _questions(prompt="" if json else "? "):
        try:
            with working() as progress:
                history = () if separate else answers
                answers.append(agent.ask(line, history=history, within=within, progress=progress))
        except OutriderError as error:
            if json:
                if answers:
                    print_json(answers)
                raise
            # One bad question should not cost the loaded model.
            print(f"Error: {printable(str(error))}", file=sys.stderr)
        else:
            if not json:
                show(answers[-1])
        if not json:
            say()
    if json:
        print_json(answers)


def _ask_each(agent: "Agent", question: str, out: Path | None, json: bool) -> None:
    with working() as progress:
        answers = agent.ask_each(question, out=out, progress=progress)
    if out and not json:
        answered = sum(not answer.abstained for answer in answers)
        say(f"{out} has a row for each of {len(answers):,} documents, and {answered:,} have an answer.")
    else:
        show(answers, json)


def _questions(prompt: str) -> Iterator[str]:
    if not sys.stdin.isatty():
        prompt = ""
    elif prompt:
        with suppress(ImportError):
            import readline  # noqa: F401  # It gives `input` line editing and a history.
        say("Ask a question, and then any that follow from it. Ctrl-D ends.")
    with suppress(EOFError):
        while True:
            if line := input(prompt).strip():
                yield line
