"""The environment: its options, the course of a dialogue, and the index or MCP server that it searches."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from outrider import Environment, Episode, Message, OutriderError, Reward, Script, Task, Tool, ToolError
from outrider.corpus import Index, build_index
from outrider.envs.mcp_tools import McpSessions, McpTools
from outrider.envs.proactive.generator import ENTRIES_TO_A_CITY, World, generate, write_corpus
from outrider.envs.proactive.grading import grade
from outrider.envs.proactive.graph import is_only_graph, parse_graph
from outrider.envs.proactive.scripts import Analyst, list_cheats
from outrider.envs.proactive.tasks import Brief, Language, Mode, read_splits
from outrider.envs.proactive.users import ModelUser, RuleUser, SimulatedUser, StagedUser
from outrider.envs.proactive.vocabulary import EASY_INSTRUCTIONS, WORDING, instructions_for
from outrider.envs.search.plain import PlainSearch
from outrider.envs.search.results import NO_HITS

Count = Annotated[int, Field(gt=0)]
Player = Literal["rule", "model"]


class Proactive(Environment):
    """Draw out a user's needs from a vague opening, search, and hand in a knowledge graph."""

    mode: Mode = "simulated"
    language: Language | None = None
    difficulty: Literal["easy", "normal"] = "normal"
    seed: int = 0
    files: Path | None = None
    index: Path | None = None
    mcp: str | None = None
    mcp_variables: tuple[str, ...] = ()
    mcp_token_variable: str | None = None
    mcp_tools: tuple[str, ...] = ()
    """The MCP tools to offer. By default they are those marked as read-only."""
    mcp_isolate: bool = True
    """If false, episodes share an MCP session whatever its tools do, and tools that write are offered too."""
    hits: Count | None = None
    user: Player | None = None
    user_model: str | None = None
    matcher: Player | None = None
    patience: Count | None = None
    max_user_turns: Count = 30

    answer_prefix: ClassVar[str | None] = ""
    # `hidden` holds a graph of any size to match, and the script of a model that the service pays for.
    accepts_tasks = False
    added_options: ClassVar[Mapping[str, Any]] = {"mcp_isolate": False, "mcp_tools": ()}
    safeguards = ("mcp_isolate",)

    _own_session: McpTools | None = None

    def __init__(self) -> None:
        self._easy, self._simulated = self.difficulty == "easy", self.mode == "simulated"
        self._model_user = self._simulated and (self.user == "model" or bool(self.files or self.user_model))
        self._user_turns, self._graph_requested = 0, False
        self._check_options()
        self.instructions = instructions_for(self._simulated, generated=not self.files)
        self.max_turns, self.max_reply_tokens = (200, 16_384) if self.files else (60, 2048)
        if self._easy:
            self.instructions, self.max_turns = EASY_INSTRUCTIONS, 4
            self.max_reply_tokens = 48 if self.language == "en" else 128

    async def open_resources(self) -> None:
        if not self.judge and (self._model_user or self.matcher == "model"):
            role, other = ("user", "mode=staged") if self._model_user else ("matcher", "matcher=rule")
            raise OutriderError(f"a model plays the {role}: add --judge MODEL --judge-url URL, or -o {other}")
        languages = [language for language in WORDING if self.language in (None, language)]
        self._files = read_splits(self.files) if self.files else {}
        self._catalogues = {} if self.files else {x: World(x, self._easy, self.seed) for x in languages}
        self._toolbox = SearchTools(
            self.hits or (2 if self._easy else ENTRIES_TO_A_CITY + 2), terse=self._easy
        )
        try:
            if self._catalogues:
                await self._toolbox.add_catalogues(self._catalogues)
            if self.index:
                await self._toolbox.add_index(self.index)
            if self.mcp:
                server = McpSessions(self.mcp, self.mcp_variables, self.mcp_token_variable)
                await self._toolbox.add_server(server, self.mcp_tools, self.mcp_isolate)
        except BaseException:
            await self._toolbox.close()
            raise

    async def close_resources(self) -> None:
        await self._toolbox.close()

    async def setup(self) -> None:
        if self._toolbox.server:
            self._own_session = await self._toolbox.server.for_episode()

    async def teardown(self) -> None:
        if self._own_session:
            await self._own_session.close()

    def tasks(self, split: str) -> Iterator[Task]:
        for brief in (
            self._files.get(split, []) if self.files else generate(self._catalogues, split, self.seed)
        ):
            if self.language in (None, brief.language):
                yield Task(
                    id=brief.id,
                    prompt=brief.final_query if self.mode == "direct" else brief.initial_query,
                    hidden=brief.model_dump(mode="json", exclude={"id"}),
                    topic=brief.topic,
                    cluster=brief.cluster,
                )

    def fingerprints(self) -> Mapping[str, str]:
        # Task files are known by the tasks that they give.
        return {"index": self._toolbox.index.fingerprint if self._toolbox.index else "none"}

    def list_tools(self) -> Sequence[Tool]:
        tools = self._toolbox.tools(self._own_session)
        return [replace(tool, function=self._until_asked(tool.function)) for tool in tools]

    async def user_reply(self, message: str) -> str | None:
        if self._graph_requested or (self._brief.plot and is_only_graph(message)):
            return None
        self._user_turns += 1
        listening = not self._simulated or self._user_turns <= self.max_user_turns
        if listening and (reply := await self._user.reply(message)) is not None:
            return reply
        self._graph_requested = True
        return self._graph_request()

    def rewrite_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        """An agent that runs out of turns is asked for its graph too."""
        if self._graph_requested or sum(message.role == "assistant" for message in messages) < self.max_turns:
            return messages
        return [*messages, Message(role="user", content=self._graph_request())]

    async def score(self, episode: Episode) -> Reward:
        brief = self._brief
        known = await self._user.revealed()
        judge = self.judge if self._judged else None
        predicted = parse_graph(episode.answer or "")
        reward = await grade(predicted, brief, self._catalogues.get(brief.language), known, judge)
        metrics = reward.metrics | {"user_turns": float(self._user_turns)}
        if brief.plot and known is not None:
            metrics["needs_revealed"] = len(known) / len(brief.plot.needs)
        return reward.model_copy(update={"metrics": metrics})

    def demonstrate(self) -> Script | None:
        if self.files or self._model_user:
            return None
        analyst = self._analyst()
        questions = analyst.questions() if self._simulated else []
        return analyst.play(questions, brief=self._easy and self.mode != "staged")

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return (
            {} if self.files or self._model_user else list_cheats(self._analyst, self._simulated, self._easy)
        )

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        if not self.files:
            return ["These tasks are generated, so their scores are not VibeSearchBench's."]
        if self._judged:
            return ["The prompts and tools are outrider's, so scores can't be set beside published ones."]
        return ["Triples were matched by their spelling, with no judge, so a paraphrase counted as wrong."]

    @cached_property
    def _brief(self) -> Brief:
        return Brief(id=self.task.id, **self.task.hidden)

    @cached_property
    def _user(self) -> SimulatedUser:
        brief = self._brief
        if self._model_user and self.judge:
            return ModelUser(brief, self.judge, self.user_model)
        if self._simulated and brief.plot:
            patience = self.patience or (2 if self._easy else 4)
            return RuleUser(brief.plot, self._catalogues[brief.language], patience)
        return StagedUser(brief.sub_queries if self.mode == "staged" else [])

    @property
    def _judged(self) -> bool:
        return self.matcher == "model" if self.matcher else bool(self.files and self.judge)

    def _analyst(self) -> Analyst:
        return Analyst(str(self.task.prompt), self._brief.language, self._easy)

    def _graph_request(self) -> str:
        words = WORDING[self._brief.language]
        scope = words.ruled_out_too if self.files else words.matches_only
        return words.gap.join([words.graph_request, scope])

    def _until_asked(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(**arguments: Any) -> Any:
            if self._graph_requested:
                raise ToolError("the tools are off now: give the graph")
            return function(**arguments)

        return call

    def _check_options(self) -> None:
        searchable = bool(self.index or self.mcp)
        if self.files and not searchable:
            raise OutriderError("task files need something to search: add -o index=INDEX or -o mcp=SERVER")
        if searchable and not self.files:
            raise OutriderError("generated tasks have their own corpus: add -o files=TASKS to search yours")
        if self.files and self._easy:
            raise OutriderError("difficulty is for generated tasks: leave it out with -o files")
        if self.user == "rule" and self._model_user:
            raise OutriderError("a persona or a user_model needs a model as the user: leave out user=rule")


class SearchTools:
    """Opened once, and shared by all episodes."""

    def __init__(self, hits: int, terse: bool) -> None:
        self.index: Index | None = None
        self._hits, self._terse = hits, terse
        self.server: McpSessions | None = None
        self._resources = AsyncExitStack()

    async def add_catalogues(self, catalogues: Mapping[Language, World]) -> None:
        folder = Path(self._resources.enter_context(TemporaryDirectory(prefix="outrider-proactive-")))
        write_corpus(folder / "corpus.jsonl", catalogues)
        await asyncio.to_thread(build_index, [folder / "corpus.jsonl"], folder / "index", semantic=False)
        await self.add_index(folder / "index")

    async def add_index(self, path: Path) -> None:
        self.index = self._resources.enter_context(Index(path))
        if self.index.has_vectors:
            # Load the embedder now, where no tool's clock is running.
            await asyncio.to_thread(self.index.semantic_search, "load", k=1)

    async def add_server(self, server: McpSessions, names: Sequence[str], isolate: bool) -> None:
        await server.open(names, isolate=isolate)
        self._resources.push_async_callback(server.close)
        if shared := {tool.name for tool in server.tools()} & {tool.name for tool in self.tools()}:
            raise OutriderError(
                f"the index and the MCP server both have {min(shared)}: give only one of them"
            )
        self.server = server

    async def close(self) -> None:
        await self._resources.aclose()

    def tools(self, own_session: McpTools | None = None) -> list[Tool]:
        remote = self.server.tools(own_session) if self.server else []
        if self.index is None:
            return remote
        if self._terse:
            return [Tool.from_function(self.search)]
        # These tasks want every page that matches, and not only the best.
        shown: dict[str, Any] = {"trim_hits": False, "snippet_chars": 300, "preview_chars": 100}
        search = PlainSearch(**shown | {"hits": self._hits})
        search.corpus = self.index
        return [*search.list_tools(), *remote]

    def search(self, query: str) -> str:
        """Find pages."""
        assert self.index is not None
        return "\n".join(hit.snippet for hit in self.index.keyword_search(query, k=self._hits)) or NO_HITS
