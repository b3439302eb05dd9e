"""The tools of an MCP server, for any environment to offer as its own."""

import asyncio
import json
import logging
import os
import re
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Self

from outrider import OutriderError, Tool, ToolError
from outrider.envs import require_extra

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult, ContentBlock, ToolAnnotations

logger = logging.getLogger(__name__)
CONNECT_SECONDS = 60
MAX_TOOLS = 1000
_LONGEST_NAME = 64


class McpTools:
    """One session with a server. A tool's error result is a `ToolError`; a dead server is a failure.

    The SDK's client must be left by the task that entered it, so a task of its own holds it open.
    """

    _client: "Client"
    _holder: asyncio.Task[None]

    def __init__(self) -> None:
        self._tools: dict[str, Tool] = {}
        self._is_read_only: dict[str, bool | None] = {}
        self._closing = asyncio.Event()
        self._last_words = ""

    @classmethod
    async def connect(
        cls, server: str, *, variables: Mapping[str, str] | None = None, token: str | None = None
    ) -> Self:
        """Start a command line, which no shell reads, or reach an http(s) URL.

        A command gets `variables` and the few that locate programs and the home folder. A URL gets `token`.
        """
        require_extra("mcp", "mcp")
        self = cls()
        ready: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._holder = asyncio.create_task(self._hold(server.strip(), dict(variables or {}), token, ready))
        try:
            await asyncio.wait([ready, self._holder], timeout=CONNECT_SECONDS, return_when="FIRST_COMPLETED")
        except BaseException:
            self._holder.cancel()
            await self.close()
            raise
        if ready.done():
            return self
        error = self._holder.exception() if self._holder.done() else None
        self._holder.cancel()
        await self.close()
        cause = _cause(error) if error else f"no answer in {CONNECT_SECONDS} s"
        cause += f"; it wrote: {self._last_words}" if self._last_words else ""
        raise OutriderError(f"can't connect to the MCP server ({cause}): check its command line or URL")

    def tools(self) -> list[Tool]:
        """Return the tools that the server listed on connecting."""
        return list(self._tools.values())

    async def close(self) -> None:
        """End the session, and the server if it was started here. Any task of the same loop may call it."""
        self._closing.set()
        await asyncio.wait([self._holder])
        if not self._holder.cancelled():
            self._holder.exception()  # Whoever called a tool has been told already.

    async def _hold(
        self, server: str, variables: dict[str, str], token: str | None, ready: asyncio.Future[None]
    ) -> None:
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with _client(server, variables, token, log) as self._client:
                    await self._list_tools()
                    ready.set_result(None)
                    await self._closing.wait()
            except Exception:
                self._last_words = _last_line(log)
                raise

    async def _list_tools(self) -> None:
        cursor = None
        for _ in range(MAX_TOOLS):
            page = await self._client.list_tools(cursor=cursor)
            for listed in page.tools:
                name = self._add(listed.name, listed.description or "", listed.input_schema)
                self._is_read_only[name] = _is_read_only(listed.annotations)
            if len(self._tools) > MAX_TOOLS:
                break
            if not (cursor := page.next_cursor):
                return
        raise OutriderError(f"it lists over {MAX_TOOLS} tools")

    def _add(self, remote_name: str, description: str, parameters: dict[str, Any]) -> str:
        async def call(**arguments: Any) -> str:
            return await self._call(remote_name, arguments)

        # MCP allows dots and longer names than chat APIs do.
        name = stem = re.sub(r"[^A-Za-z0-9_-]", "_", remote_name)[:_LONGEST_NAME]
        while name in self._tools:
            name = f"{stem[: _LONGEST_NAME - 5]}_{len(self._tools)}"
            stem = f"_{stem}"
        call.__name__ = name
        self._tools[name] = Tool(name, description.strip(), {"properties": {}, **parameters}, call)
        return name

    async def _call(self, name: str, arguments: dict[str, Any]) -> str:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS

        if self._holder.done():
            raise OutriderError(f"the MCP server is gone, so {name} can't be called")
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            if isinstance(error, MCPError) and error.code == INVALID_PARAMS:
                raise ToolError(error.message) from None
            raise OutriderError(f"the MCP server failed on {name}: {_cause(error)}") from error
        if result.is_error:
            raise ToolError(_result_text(result) or f"{name} failed")
        return _result_text(result)


@dataclass
class McpSessions:
    """A server's tools for many episodes, which share a session only if none of them can change it.

    Options are stored, so they give a secret by the name of the environment variable that holds it.
    """

    server: str
    variables: Sequence[str]
    token_variable: str | None
    _names: list[str] = field(default_factory=list)
    _is_shared: bool = True
    # Many processes that start at once would all be slow, and miss their time to connect.
    _starting: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(2 * (os.cpu_count() or 1)))

    async def open(self, names: Sequence[str], *, isolate: bool, share: bool = True) -> None:
        """Offer the named tools. With no names, offer all, but to `isolate` none that is known to write."""
        # Even if each episode has its own, one session now shows a wrong command before any is played.
        self._first = await self._connect()
        marks = self._first._is_read_only
        if unknown := [name for name in names if name not in marks]:
            await self.close()
            raise OutriderError(f"the MCP server has no tool {unknown[0]!r}: choose from {', '.join(marks)}")
        # What such a tool writes may lie in a file or a database, where every session sees it.
        writers = [name for name in marks if marks[name] is False] if isolate and share and not names else []
        self._names = [*names] or [name for name in marks if name not in writers]
        if not self._names:
            await self.close()
            others = f" but those that write ({', '.join(writers)})" if writers else ""
            raise OutriderError(f"the MCP server lists no tools{others}: give one that can look things up")
        if writers:
            logger.warning("These MCP tools are marked as writing, and are left out: %s.", ", ".join(writers))
        # By MCP's defaults, a tool with no mark may destroy data.
        if isolate and share and not names and (unmarked := [name for name in marks if marks[name] is None]):
            await self.close()
            raise OutriderError(
                f"the MCP tools {', '.join(unmarked)} are not marked as read-only, and a model would call "
                "them with any arguments: name the tools that it may call, or have the server mark them"
            )
        self._is_shared = share and (not isolate or all(marks[name] for name in self._names))
        if not self._is_shared:
            await self.close()

    async def close(self) -> None:
        await self._first.close()

    async def for_episode(self) -> McpTools | None:
        """Return a session for the caller to close, or None if the shared one will do."""
        return None if self._is_shared else await self._connect()

    def tools(self, own: McpTools | None = None) -> list[Tool]:
        return [tool for tool in (own or self._first).tools() if tool.name in self._names]

    async def _connect(self) -> McpTools:
        if not os.environ.keys() >= {*self.variables, *filter(None, [self.token_variable])}:
            # What was typed may be the secret itself, so it is not repeated.
            raise OutriderError("the options name an unset variable: export it, and give only its name")
        token = os.environ[self.token_variable] if self.token_variable else None
        variables = {name: os.environ[name] for name in self.variables}
        async with self._starting:
            return await McpTools.connect(self.server, variables=variables, token=token)


def _is_read_only(marks: "ToolAnnotations | None") -> bool | None:
    """Return None if the server does not say."""
    if marks is None:
        return None
    return False if marks.read_only_hint is None and marks.destructive_hint else marks.read_only_hint


def _client(server: str, variables: dict[str, str], token: str | None, log: IO[str]) -> "Client":
    # The SDK takes a second to import, which an environment with no server shouldn't pay.
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.oauth import BearerAuth

    if server.lower().startswith(("http://", "https://")):
        return Client(server, auth=BearerAuth(token) if token else None, keep_open_on_network_error=True)
    if not (words := shlex.split(server)):
        raise OutriderError("none is named")
    program = StdioServerParameters(command=words[0], args=words[1:], env=variables)
    return Client(stdio_client(program, errlog=log))  # type: ignore[arg-type]


def _result_text(result: "CallToolResult") -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return str(block.uri)
    if block.type == "resource":
        return getattr(block.resource, "text", "(a file, which can't be shown)")
    return f"({block.type}, which can't be shown)"


def _last_line(log: IO[str]) -> str:
    """Return the end of a server's standard error, which is where one that won't start says why."""
    size = os.fstat(log.fileno()).st_size
    tail = os.pread(log.fileno(), 300, max(0, size - 300)).decode(errors="replace")
    return tail.strip().rpartition("\n")[2]


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(str(error).split()) or type(error).__name__
