"""What stands on a worker for the driver's policy, judge and queues."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from outrider.core.errors import raised_at
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Completion, Policy, Reply, Sampling, TokenPolicy
from outrider.rollouts.clock import EpisodeClock, Stage
from outrider.rollouts.cluster.link import Link


class SharedClock(EpisodeClock):
    """The driver's side of a clock. A worker that plays its episode is told when the clock stops."""

    def __init__(self) -> None:
        super().__init__()
        self.on_wait: Callable[[bool], object] = lambda is_waiting: None

    @contextmanager
    def waiting(self) -> Iterator[None]:
        (tell := self.on_wait)(True)
        try:
            with super().waiting():
                yield
        finally:
            tell(False)

    def describe(self, error: Exception) -> str:
        return describe_discreetly(error)


class RemoteClock(EpisodeClock):
    """The worker's side. Without a `SharedClock` on the driver, there is nothing to queue for."""

    def __init__(self, link: Link, key: int, is_shared: bool) -> None:
        super().__init__()
        self._link, self._key, self._is_shared = link, key, is_shared
        self._wait, self._waits = ExitStack(), 0

    async def enter(self, stage: Stage) -> None:
        if self._is_shared:
            await self._link.call("enter", self._key, stage)

    def set_waiting(self, is_waiting: bool) -> None:
        """Waits may overlap, as when several replies are sampled at once."""
        self._waits += 1 if is_waiting else -1
        if not self._waits:
            self.stop_waiting()
        elif is_waiting and not self.is_ending:
            self._wait.enter_context(self.waiting())

    def stop_waiting(self) -> None:
        # An episode that has ended has no deadline left to move.
        with suppress(RuntimeError):
            self._wait.close()

    def describe(self, error: Exception) -> str:
        return describe_discreetly(error) if self._is_shared else super().describe(error)


def describe_discreetly(error: BaseException) -> str:
    """Leave out the message, which may quote a task's hidden data."""
    return f"{type(error).__name__}{raised_at(error)}: `outrider eval` shows its message"


class _RemotePolicy(Policy):
    def __init__(self, link: Link, key: int) -> None:
        self._link, self._key = link, key

    def reserve(self, episodes: int) -> None:
        self._link.tell("reserve", self._key, episodes)

    def rest(self) -> None:
        self._link.tell("rest", self._key)


class RemoteTokens(_RemotePolicy, TokenPolicy):
    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        completion: Completion = await self._link.call("generate", self._key, prompt, sampling)
        return completion


class RemoteLogprobs(RemoteTokens):
    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        return list(await self._link.call("logprobs", self._key, prompt, continuation))


class RemoteChat(_RemotePolicy, ChatPolicy):
    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        described = [replace(tool, function=_stays_on_worker, validator=None) for tool in tools]
        reply: Reply = await self._link.call("chat", self._key, messages, described, sampling, must_answer)
        return reply


class RemoteJudge:
    """Verdicts and the token budget are kept once, on the driver, and so is the judge's key."""

    def __init__(self, link: Link, environment: str) -> None:
        self._link, self._environment = link, environment

    async def holds(self, criterion: str, /, **material: str) -> bool:
        return bool(await self._link.call("ask_judge", self._environment, "holds", [criterion], material))

    async def chat(self, messages: Sequence[Message], *, model: str | None = None) -> str:
        named = {"model": model}
        return str(await self._link.call("ask_judge", self._environment, "chat", [messages], named))


def _stays_on_worker(**arguments: Any) -> None:
    raise NotImplementedError("a policy reads a tool's schema, and only the loop calls it")
