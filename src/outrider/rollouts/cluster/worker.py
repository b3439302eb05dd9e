"""A worker: one process on some node, which plays episodes with the one agent loop.

It opens its own copy of each environment. The policy, the judge and the service's queues stay on the driver,
and the `Remote` classes stand in for them.
"""

import asyncio
import importlib.util
import os
import pickle
import socket
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, Self

from outrider.core.environment import RolloutId
from outrider.core.episode import Episode
from outrider.core.errors import OutriderError, explain
from outrider.core.judge import Verdict
from outrider.core.messages import Message
from outrider.core.task import Task
from outrider.inference.policy import Completion, Policy, Prompt, Reply, Sampling, TokenPolicy
from outrider.process import set_library_defaults
from outrider.rollouts.clock import EpisodeClock, Stage, describe_discreetly
from outrider.rollouts.cluster.channel import Channel, Packet
from outrider.rollouts.event_loop import run_to_end
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import run_episode

_LIBRARIES = (
    *(Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")),
    Path(__file__).resolve().parents[2],
)


@dataclass(frozen=True)
class EpisodeRequest:
    """One attempt at an episode. The driver knows its policy and its clock by `key`."""

    key: int
    environment: str
    task: Task
    rollout: RolloutId
    limits: Limits
    temperature: float
    scored: bool
    is_served: bool
    demonstrator: Policy | None
    """The one kind of policy that travels, since its script needs the environment."""
    format: int | None
    """A key, since a tokenizer is too large to send each time."""
    window: int | None
    needs_whole_history: bool
    gives_logprobs: bool


class WorkerActor:
    """What Ray calls. It is no async actor, so that its threads are free to see a tool block the loop."""

    def __init__(self) -> None:
        # A node's processes do not inherit the driver's environment variables.
        set_library_defaults()
        self._player, self._opened = _Player(), ExitStack()

    def host(self) -> str:
        return socket.gethostname()

    def open(self, environments: "Sequence[PackedEnvironment]", folder: str, release: str) -> str | None:
        """Return what keeps this worker from playing, if anything does."""
        if (own := version("outrider")) != release:
            return f"it has outrider {own}, and this is {release}: install the same on every node"
        # So that relative paths mean what they do to the driver.
        with suppress(OSError):
            os.chdir(folder)
        try:
            for packed in environments:
                opened = packed.open(_RemoteJudge(self._player.channel, packed.name))
                self._player.environments[packed.name] = self._opened.enter_context(opened)
        except Exception as error:
            return explain(error)
        return None

    def deliver(self, packets: list[Packet]) -> None:
        async def receive() -> None:
            self._player.channel.receive(packets)

        run_to_end(receive())

    def collect(self, tool_timeout: float) -> list[Packet] | str:
        """Wait for packets to the driver, or name the code that has blocked every episode here."""
        try:
            return run_to_end(self._player.channel.outgoing(), tool_timeout)
        except OutriderError as error:
            return str(error)

    def close(self) -> None:
        self._opened.close()


class _Player:
    """What the driver calls through the channel, on the process's one event loop."""

    def __init__(self) -> None:
        self.channel = Channel(self)
        self.environments: dict[str, OpenEnvironment] = {}
        self._formats: dict[int, Any] = {}
        self._fetching = asyncio.Lock()
        self._clocks: dict[int, RemoteClock] = {}

    async def play(self, request: EpisodeRequest) -> Episode:
        policy = await self._policy(request)
        environment = self.environments[request.environment].instance(request.task, request.rollout)
        clock = self._clocks[request.key] = RemoteClock(self.channel, request.key, request.is_served)
        playing = asyncio.create_task(
            run_episode(
                environment, policy, request.limits, request.temperature, scored=request.scored, clock=clock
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
            self._clocks.pop(request.key).stop_waiting()

    async def set_waiting(self, key: int, is_waiting: bool) -> None:
        if clock := self._clocks.get(key):
            clock.set_waiting(is_waiting)

    async def _policy(self, request: EpisodeRequest) -> Policy:
        if request.format is None:
            return request.demonstrator or _RemotePolicy(self.channel, request)
        async with self._fetching:
            if request.format not in self._formats:
                packed = await self.channel.call("format", request.format)
                self._formats[request.format] = await asyncio.to_thread(pickle.loads, packed)
        policy = request.demonstrator or _RemoteTokenPolicy(self.channel, request)
        policy.format = self._formats[request.format]
        return policy


class RemoteClock(EpisodeClock):
    """The worker's side. Without a `ServiceClock` on the driver, there is nothing to queue for."""

    def __init__(self, channel: Channel, key: int, is_served: bool) -> None:
        super().__init__()
        self._channel, self._key, self._is_served = channel, key, is_served
        self._wait, self._waits = ExitStack(), 0

    async def enter(self, stage: Stage) -> None:
        if self._is_served:
            await self._channel.call("enter", self._key, stage)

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
        return describe_discreetly(error) if self._is_served else super().describe(error)


class _RemotePolicy(Policy):
    def __init__(self, channel: Channel, request: EpisodeRequest) -> None:
        self._channel, self._key = channel, request.key
        self.window, self.needs_whole_history = request.window, request.needs_whole_history
        self._gives_logprobs = request.gives_logprobs

    async def reply(self, prompt: Prompt) -> Reply:
        tools = [replace(tool, function=_stays_on_worker, validator=None) for tool in prompt.tools]
        reply: Reply = await self._ask("reply", replace(prompt, tools=tools, follow=None))
        return reply

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        return list(await self._ask("logprobs", prompt, continuation))

    @property
    def gives_logprobs(self) -> bool:
        return self._gives_logprobs

    def reserve(self, episodes: int) -> None:
        self._channel.tell("reserve", self._key, episodes)

    async def _ask(self, method: str, *arguments: Any) -> Any:
        return await self._channel.call("ask_policy", self._key, method, *arguments)


class _RemoteTokenPolicy(TokenPolicy, _RemotePolicy):
    """Only ids cross, so the work of templates and parsing is the worker's."""

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        completion: Completion = await self._ask("generate", prompt, sampling)
        return completion


class _RemoteJudge:
    """Verdicts and the token budget are kept once, on the driver, and so is the judge's key."""

    def __init__(self, channel: Channel, environment: str) -> None:
        self._channel, self._environment = channel, environment

    async def holds(self, criterion: str, /, **material: str) -> bool:
        return bool(await self._channel.call("ask_judge", self._environment, "holds", criterion, material))

    async def explain(self, criterion: str, /, **material: str) -> Verdict:
        said = await self._channel.call("ask_judge", self._environment, "explain", criterion, material)
        return Verdict(*said)

    async def chat(self, messages: Sequence[Message], *, model: str | None = None) -> str:
        named = {"model": model}
        return str(await self._channel.call("ask_judge", self._environment, "chat", messages, named))


@dataclass(frozen=True)
class PackedEnvironment:
    """What a worker needs to open the same environment. A user's own code goes with it; data does not."""

    name: str
    import_path: list[str]
    code: "_UserCode | None"
    class_and_options: bytes
    data: dict[str, str]
    has_judge: bool

    @classmethod
    def of(cls, environment: OpenEnvironment, dumps: Callable[[Any], bytes]) -> Self:
        try:
            code, packed = _UserCode.of(environment.cls), dumps((environment.cls, environment.given))
        except Exception as error:
            raise OutriderError(
                f"{environment.name} can't be sent to a worker ({explain(error)}): "
                "put the class in a file, and give it plain options"
            ) from None
        path = [str(Path(entry).resolve()) for entry in sys.path]
        return cls(environment.name, path, code, packed, _data(environment), environment.judge is not None)

    def open(self, judge: Any) -> OpenEnvironment:
        # On a shared file system this finds what else the class imports. The worker's own packages win.
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        if self.code:
            self.code.install()
        cls, options = pickle.loads(self.class_and_options)
        opened = OpenEnvironment(cls, options, judge if self.has_judge else None)
        if odd := _data(opened).items() ^ self.data.items():
            with opened:
                raise OutriderError(
                    f"{self.name} has a different {min(odd)[0]} there: "
                    "keep its data at one path on a file system that the nodes share"
                )
        return opened


@dataclass(frozen=True)
class _UserCode:
    """A user's module, and those that were imported from beside it."""

    module: str
    root: Path
    file: Path
    sources: dict[Path, bytes]

    @classmethod
    def of(cls, environment: type) -> Self | None:
        """An installed class needs none, and one of `__main__` is pickled whole."""
        files = dict(_own_modules())
        if (file := files.get(name := environment.__module__)) is None:
            return None
        root = file.parents[min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)]
        beside = (path for path in files.values() if path.is_relative_to(root))
        sources = {path.relative_to(root): path.read_bytes() for path in beside}
        return cls(name, root, file.relative_to(root), sources)

    def install(self) -> None:
        """Use the same files in place if this node has them, since data may lie beside them."""
        root = self.root
        if not all(_holds(root / name, source) for name, source in self.sources.items()):
            root = Path(mkdtemp(prefix="outrider-code-"))
            for name, source in self.sources.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(source)
        # The driver's folder may be on the path already, and hold other versions on this node.
        sys.path[:] = [*(entry for entry in sys.path if Path(entry).resolve() != self.root), str(root)]
        is_by_file = self.module.rpartition(".")[2] not in (self.file.stem, self.file.parent.name)
        if is_by_file and self.module not in sys.modules:
            loader = SourceFileLoader(self.module, str(root / self.file))
            spec = importlib.util.spec_from_file_location(self.module, loader.path, loader=loader)
            assert spec is not None
            loader.exec_module(sys.modules.setdefault(self.module, importlib.util.module_from_spec(spec)))


def _stays_on_worker(**arguments: Any) -> None:
    raise NotImplementedError("a policy reads a tool's schema, and only the loop calls it")


def _data(environment: OpenEnvironment) -> dict[str, str]:
    """The code's own fingerprint is left out: a class that was pickled whole has no source to read."""
    return environment.fingerprints() | {"environment": str(environment.cls.version)}


def _own_modules() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name not in ("__main__", "__mp_main__") and "site-packages" not in file:
            path = Path(file).resolve()
            if path.suffix == ".py" and path.is_file() and not any(map(path.is_relative_to, _LIBRARIES)):
                yield name, path


def _holds(path: Path, source: bytes) -> bool:
    try:
        return path.read_bytes() == source
    except OSError:
        return False
