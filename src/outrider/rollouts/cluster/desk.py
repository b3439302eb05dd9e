"""What workers may ask of the driver: the policy, the judge, and a place in the service's queues."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Completion, Policy, Reply, Sampling, TokenPolicy
from outrider.rollouts.clock import EpisodeClock, Stage
from outrider.rollouts.loading import OpenEnvironment


class Desk:
    def __init__(self, environments: Sequence[OpenEnvironment], dumps: Callable[[Any], bytes]) -> None:
        self._judges = {environment.name: environment.judge for environment in environments}
        self._dumps, self._keys = dumps, count()
        self._episodes: dict[int, tuple[Policy, EpisodeClock | None]] = {}
        self._reserved: Counter[int] = Counter()
        self._formats: dict[int, object] = {}
        self._packed: dict[int, bytes] = {}

    @contextmanager
    def attending(self, policy: Policy, clock: EpisodeClock | None) -> Iterator[tuple[int, int | None]]:
        """Yield the keys of one attempt at an episode and of its chat format."""
        key, format_key = next(self._keys), None
        if policy.format is not None:
            self._formats[format_key := id(policy.format)] = policy.format
        self._episodes[key] = policy, clock
        try:
            yield key, format_key
        finally:
            del self._episodes[key]
            # A lost worker gives nothing back.
            if reserved := self._reserved.pop(key, 0):
                policy.reserve(-reserved)

    async def format(self, key: int) -> bytes:
        if key not in self._packed:
            self._packed[key] = await asyncio.to_thread(self._dumps, self._formats[key])
        return self._packed[key]

    async def generate(self, key: int, prompt: Sequence[int], sampling: Sampling) -> Completion:
        policy, _ = self._episodes[key]
        assert isinstance(policy, TokenPolicy)
        return await policy.generate(prompt, sampling)

    async def logprobs(self, key: int, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        policy, _ = self._episodes[key]
        assert isinstance(policy, TokenPolicy)
        return await policy.logprobs(prompt, continuation)

    async def chat(
        self, key: int, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, answer: bool
    ) -> Reply:
        policy, _ = self._episodes[key]
        assert isinstance(policy, ChatPolicy)
        return await policy.chat(messages, tools, sampling, must_answer=answer)

    async def reserve(self, key: int, episodes: int) -> None:
        self._episodes[key][0].reserve(episodes)
        self._reserved[key] += episodes

    async def rest(self, key: int) -> None:
        self._episodes[key][0].rest()

    async def enter(self, key: int, stage: Stage) -> None:
        if clock := self._episodes[key][1]:
            await clock.enter(stage)

    async def ask_judge(
        self, environment: str, method: str, arguments: Sequence[Any], named: Mapping[str, Any]
    ) -> Any:
        return await getattr(self._judges[environment], method)(*arguments, **named)
