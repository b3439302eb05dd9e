"""The `mcp` environment: answer questions with the tools of any MCP server."""

from outrider.envs.mcp.environment import Mcp

__all__ = ["Mcp"]
