"""`outrider mcp`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments


def command(
    index: Annotated[Path, typer.Argument(metavar="INDEX", help="A folder made by `outrider index`.")],
    options: arguments.Options = None,
) -> None:
    """Serve the search tools to an MCP client, on standard input and output."""
    from outrider.search.mcp import serve_mcp

    serve_mcp(index, arguments.pairs(options))
