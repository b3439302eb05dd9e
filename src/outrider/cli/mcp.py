"""`outrider mcp`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.core.errors import OutriderError


def command(
    index: Annotated[
        Path,
        typer.Argument(metavar="RUN|INDEX", help="A trained run, or a folder made by `outrider index`."),
    ],
    options: arguments.Options = None,
    small: Annotated[
        bool, typer.Option("--small", help="With an index: size results as in training, for a small model.")
    ] = False,
    other_index: Annotated[
        Path | None, typer.Option("--index", help="With a run: search this index instead.")
    ] = None,
    environment: arguments.MovedEnvironment = None,
) -> None:
    """Serve a run's agent, or an index's search tools, to an MCP client on standard input and output."""
    from outrider.cli.console import working
    from outrider.runs.store import RUN
    from outrider.search.mcp import LARGE_MODEL, agent_server, tools_server

    given = arguments.pairs(options)
    if RUN.holds(index):
        if small:
            raise OutriderError("--small sizes the tools of an index: give RUN/index, or leave it out")
        opening = agent_server(index, other_index, given, environment)
    elif other_index or environment:
        raise OutriderError(f"--index and --env are for a trained run, and {index} is not one")
    else:
        opening = tools_server(index, given if small else LARGE_MODEL | given)
    with ExitStack() as resources:
        # Standard output is the protocol's, and an environment may print as it loads.
        with working():
            server = resources.enter_context(opening)
        server.run("stdio")
