"""A worker: one process on some node, which plays episodes with the one agent loop."""

import asyncio
import os
import pickle
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Literal

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode
from outrider.core.errors import OutriderError, explain
from outrider.core.task import Task
from outrider.inference.policy import Policy
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.cluster.link import Letter, Link
from outrider.rollouts.cluster.proxies import (
    RemoteChat,
    RemoteClock,
    RemoteJudge,
    RemoteLogprobs,
    RemoteTokens,
)
from outrider.rollouts.cluster.shipping import Parcel
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import run_episode

PolicyKind = Literal["tokens", "logprobs", "chat", "demonstration"]


@dataclass(frozen=True)
class Order:
    """One episode to play. `format` is a key, since a tokenizer is too large to send each time."""

    key: int
    environment: str
    task: Task
    rollout: RolloutId
    limits: Limits
    temperature: float
    scored: bool
    is_staged: bool
    policy: PolicyKind
    format: int | None
    window: int | None
    needs_whole_history: bool


class Playroom:
    """What the driver may ask of a worker."""

    def __init__(self) -> None:
        self.link = Link(self)
        self.environments: dict[str, OpenEnvironment] = {}
        self._formats: dict[int, Any] = {}
        self._fetching = asyncio.Lock()
        self._clocks: dict[int, RemoteClock] = {}

    async def play(self, order: Order) -> Episode:
        policy = await self._policy(order)
        environment = self.environments[order.environment].instance(order.task, order.rollout)
        clock = self._clocks[order.key] = RemoteClock(self.link, order.key, order.is_staged)
        playing = asyncio.create_task(
            run_episode(
                environment, policy, order.limits, order.temperature, scored=order.scored, clock=clock
            )
        )
        try:
            return await asyncio.shield(playing)
        except asyncio.CancelledError:
            if not clock.is_ending:
                playing.cancel()
            await asyncio.wait([playing])
            raise
        finally:
            self._clocks.pop(order.key).stop_waiting()

    async def set_waiting(self, key: int, is_waiting: bool) -> None:
        if clock := self._clocks.get(key):
            clock.set_waiting(is_waiting)

    async def _policy(self, order: Order) -> Policy:
        kind = {"tokens": RemoteTokens, "logprobs": RemoteLogprobs, "chat": RemoteChat}.get(order.policy)
        policy: Policy = kind(self.link, order.key) if kind else Demonstrator()
        policy.window, policy.needs_whole_history = order.window, order.needs_whole_history
        if order.format is not None:
            async with self._fetching:
                if order.format not in self._formats:
                    packed = await self.link.call("format", order.format)
                    self._formats[order.format] = await asyncio.to_thread(pickle.loads, packed)
            policy.format = self._formats[order.format]
        return policy


class Actor:
    """Ray calls these on threads of its own. Each hands its work to the process's one event loop."""

    def __init__(self) -> None:
        self._room, self._opened = Playroom(), ExitStack()

    def host(self) -> str:
        return socket.gethostname()

    def open(self, parcels: Sequence[Parcel], folder: str, drivers_version: str) -> str | None:
        """Return what keeps this worker from playing, if anything does."""
        if (own := version("outrider")) != drivers_version:
            return f"it has outrider {own}, and this is {drivers_version}: install the same on every node"
        # So that relative paths mean what they do to the driver.
        with suppress(OSError):
            os.chdir(folder)
        try:
            for parcel in parcels:
                opened = parcel.open(RemoteJudge(self._room.link, parcel.name))
                self._room.environments[parcel.name] = self._opened.enter_context(opened)
        except Exception as error:
            return explain(error)
        return None

    def deliver(self, letters: list[Letter]) -> None:
        async def receive() -> None:
            self._room.link.receive(letters)

        run_to_end(receive())

    def collect(self, tool_timeout: float) -> list[Letter] | str:
        """Wait for letters to the driver, or name the code that has blocked every episode here."""
        try:
            return run_to_end(self._room.link.outgoing(), tool_timeout)
        except OutriderError as error:
            return str(error)

    def close(self) -> None:
        self._opened.close()
