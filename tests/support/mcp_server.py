"""A real MCP server with state and faults: on standard input and output, or on a port if one is given."""

import os
import sys

from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("counter", log_level="WARNING")
added = []


@server.tool()
async def add(amount: int) -> str:
    """Add to the total."""
    if amount < 0:
        raise ToolError("the amount is negative")
    added.append(amount)
    return str(sum(added))


@server.tool(name="process.read", annotations=ToolAnnotations(read_only_hint=True))
async def read(variable: str = "") -> str:
    return os.environ.get(variable, "unset") if variable else str(os.getpid())


@server.tool()
async def draw() -> Image:
    return Image(data=b"", format="png")


@server.tool()
async def die() -> str:
    os._exit(1)


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
async def erase() -> str:
    added.clear()
    return "erased"


if __name__ == "__main__":
    if os.environ.get("ONLY_MARKED_TOOLS"):
        for name in "add", "draw", "die":
            server.remove_tool(name)
    if len(sys.argv) == 1:
        server.run("stdio")
    else:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
