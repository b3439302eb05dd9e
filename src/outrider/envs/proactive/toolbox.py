"""Where the agent searches: an index, an MCP server, or both."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outrider import OutriderError, Tool
from outrider.corpus import Index, build_index
from outrider.envs.mcp_tools import McpTools
from outrider.envs.proactive.brief import Language
from outrider.envs.proactive.catalogue import Catalogue, write_corpus
from outrider.envs.search.plain import PlainSearch
from outrider.envs.search.results import NO_HITS


class Toolbox:
    """Opened once, and shared by all episodes."""

    def __init__(self, hits: int, terse: bool) -> None:
        self.index: Index | None = None
        self._hits, self._terse = hits, terse
        self._remote: list[Tool] = []
        self._resources = AsyncExitStack()

    async def add_catalogues(self, catalogues: Mapping[Language, Catalogue]) -> None:
        folder = Path(self._resources.enter_context(TemporaryDirectory(prefix="outrider-proactive-")))
        write_corpus(folder / "corpus.jsonl", catalogues)
        await asyncio.to_thread(build_index, [folder / "corpus.jsonl"], folder / "index", semantic=False)
        await self.add_index(folder / "index")

    async def add_index(self, path: Path) -> None:
        self.index = self._resources.enter_context(Index(path))
        if self.index.has_vectors:
            # Load the embedder now, where no tool's clock is running.
            await asyncio.to_thread(self.index.semantic_search, "load", k=1)

    async def add_server(self, server: str, variables: Sequence[str], token_variable: str | None) -> None:
        """Options are stored, so a secret is given by the name of the variable that holds it."""
        if not os.environ.keys() >= {*variables, *filter(None, [token_variable])}:
            raise OutriderError("mcp_variables or mcp_token_variable names an unset variable: export it")
        remote = await McpTools.connect(
            server,
            variables={name: os.environ[name] for name in variables},
            token=os.environ[token_variable] if token_variable else None,
        )
        self._resources.push_async_callback(remote.close)
        if not (tools := remote.tools()):
            raise OutriderError("the MCP server lists no tools: give -o mcp= one that can search")
        if shared := {tool.name for tool in tools} & {tool.name for tool in self.tools()}:
            raise OutriderError(
                f"the index and the MCP server both have {min(shared)}: give only one of them"
            )
        self._remote = tools

    async def close(self) -> None:
        await self._resources.aclose()

    def tools(self) -> list[Tool]:
        if self.index is None:
            return list(self._remote)
        if self._terse:
            return [Tool.from_function(self.search)]
        # These tasks want every page that matches, and not only the best.
        shown: dict[str, Any] = {"trim_hits": False, "snippet_chars": 300, "preview_chars": 100}
        search = PlainSearch(**shown | {"hits": self._hits})
        search.corpus = self.index
        return [*search.list_tools(), *self._remote]

    def search(self, query: str) -> str:
        """Find pages."""
        assert self.index is not None
        return "\n".join(hit.snippet for hit in self.index.keyword_search(query, k=self._hits)) or NO_HITS
