"""Episodes whose agent is elsewhere. Each runs in the one agent loop, with requests as its policy."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from outrider.core.episode import Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError
from outrider.core.messages import Message
from outrider.core.task import Task
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Reply, Sampling
from outrider.rollouts.clock import EpisodeClock
from outrider.rollouts.cluster.proxies import describe_discreetly
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import run_episode
from outrider.rollouts.runner import plan_rollouts
from outrider.service.gym_wire import TaskName
from outrider.service.schema import RequestError

MAX_SESSIONS = 4096
MAX_FINISHED = 16384
IDLE_SECONDS = 1800.0
_PROTOCOL_ROUTES = frozenset(
    ["seed_session", "verify", "close_session", "aggregate_metrics", "reset", "step", "mcp"]
)

logger = logging.getLogger(__name__)


class Session(ChatPolicy):
    """Once it is `over` it has a `reward`, or else a `failure`, which is one of Gym's kinds."""

    # The agent keeps its own history, so there is none to rewrite or shorten.
    needs_whole_history = True

    def __init__(self, environment: OpenEnvironment, name: TaskName, task: Task, limits: Limits) -> None:
        self.task_name = name
        self.follows_another = False
        self._clock = _DiscreetPassage()
        self.reward: Reward | None = None
        self.failure = "cancelled"
        self.stop: Stop | None = None
        self.must_answer = False
        self.tool_names: dict[str, str] = {}
        """By the name that Gym knows, which can't be one of its own routes."""
        self.calls_received = 0
        self._messages: Sequence[Message] = ()
        self._tools: Sequence[Tool] = ()
        self._next: asyncio.Future[Reply | None] | None = None
        self._settled, self._turn = asyncio.Event(), asyncio.Lock()
        self.playing = asyncio.create_task(self._play(environment, task, limits))
        self.playing.add_done_callback(lambda _: self._settled.set())

    @property
    def over(self) -> bool:
        return self.playing.done()

    async def opening(self) -> tuple[Sequence[Message], list[Tool]]:
        """Wait for the set-up, and return the prompt and the tools. Both are empty if it failed."""
        await self._settled.wait()
        return self._messages, [replace(tool, name=_route(tool.name)) for tool in self._tools]

    async def act(self, reply: Reply | None) -> Sequence[Message]:
        """Play the agent's reply, and return what answers it. None is an agent that ran into a limit."""
        async with self._turn:
            await self._settled.wait()
            if self._next is None or self._next.done():
                await asyncio.wait([self.playing])
                return ()
            seen = len(self._messages)
            self._settled.clear()
            self._next.set_result(reply)
            await self._settled.wait()
            answers = self._messages[seen + 1 :]
            if self.over:
                self._messages = ()
            return answers

    async def close(self) -> None:
        # A cancellation would cut short a clean-up that has begun.
        if not self._clock.is_ending and not self.playing.cancelling():
            self.playing.cancel()
        await asyncio.wait([self.playing])

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        self._messages, self._tools, self.must_answer = messages, tools, must_answer
        self.tool_names = {_route(tool.name): tool.name for tool in tools}
        self._next = asyncio.get_running_loop().create_future()
        self._settled.set()
        try:
            async with asyncio.timeout(IDLE_SECONDS):
                reply = await self._next
        except TimeoutError:
            raise PolicyError(f"its agent sent nothing for {IDLE_SECONDS:g} s") from None
        if reply is None:
            raise ContextFullError
        return reply

    async def _play(self, opened: OpenEnvironment, task: Task, limits: Limits) -> None:
        final: Sequence[Message] = ()
        try:
            # The seed depends on the task alone, so a session meets the world that its row described.
            environment = opened.instance(*plan_rollouts([task], samples=1, seed=0)[0])
            episode = await run_episode(environment, self, limits, 1.0, clock=self._clock)
            self.reward, self.stop = episode.reward, episode.stop
            error, final = episode.error, episode.messages
        except OutriderError as failure:
            self.stop, error = Stop.ENVIRONMENT_ERROR, describe_discreetly(failure.__cause__ or failure)
        finally:
            # A finished session is kept for its score, and must not hold on to the rest.
            self._messages, self._tools, self._next = final if self._turn.locked() else (), (), None
        if error:
            expired = self.stop in (Stop.POLICY_ERROR, Stop.TIME_LIMIT)
            self.failure = "session_expired" if expired else f"outrider:{self.stop}"
            logger.warning("Gym session failed", extra=self.task_name.model_dump() | {"error": error})


class Sessions:
    """Those in play, and the latest that finished, since a score is asked for later and perhaps twice."""

    def __init__(self, environments: Mapping[str, OpenEnvironment], limits: Limits) -> None:
        self._environments, self._limits = environments, limits
        self._live: dict[str, Session] = {}
        self._finished: OrderedDict[str, Session] = OrderedDict()

    def get(self, key: str) -> Session | None:
        return self._live.get(key) or self._finished.get(key)

    def start(self, key: str, name: TaskName, task: Task, *, kept: bool = True) -> Session:
        if len(self._live) >= MAX_SESSIONS:
            raise RequestError(429, f"{MAX_SESSIONS} sessions are open: run fewer at once", retry_after=1)
        session = self._live[key] = Session(self._environments[name.environment], name, task, self._limits)
        session.playing.add_done_callback(lambda _: self._retire(key, kept))
        return session

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._live.values()))

    def _retire(self, key: str, kept: bool) -> None:
        session = self._live.pop(key)
        if kept:
            self._finished[key] = session
        if len(self._finished) > MAX_FINISHED:
            self._finished.popitem(last=False)


class _DiscreetPassage(EpisodeClock):
    def describe(self, error: Exception) -> str:
        return describe_discreetly(error)


def _route(tool: str) -> str:
    return f"{tool}_tool" if tool in _PROTOCOL_ROUTES else tool
