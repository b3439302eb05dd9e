"""The sample store's MCP server, on standard input and output."""

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from outrider.envs.mcp.sample import BINS, STOCK


async def find_bin(part: str) -> str:
    """Give the bin that holds a part, such as "small oak bolt"."""
    if (bin := BINS.get(part.strip().lower())) is None:
        raise ToolError(f"there is no part {part!r}")
    return bin


async def count_bin(bin: str) -> int:
    """Count the pieces in a bin."""
    if (count := STOCK.get(bin.strip().upper())) is None:
        raise ToolError(f"there is no bin {bin!r}")
    return count


if __name__ == "__main__":
    server = MCPServer("parts", log_level="WARNING")
    server.add_tool(find_bin, structured_output=False)
    server.add_tool(count_bin, structured_output=False)
    server.run("stdio")
