"""The back ends that serve one policy. Every call that starts samples from the pool's present version.

Torch and Transformers are imported only when a token back end or an adapter needs them.
"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from outrider.core.errors import OutriderError, PolicyError, explain
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.backend import Backend, ChatBackend, TokenBackend, Weights
from outrider.inference.connection import TransientError
from outrider.inference.endpoint import TokenBudget
from outrider.inference.policy import (
    ChatPolicy,
    Completion,
    Policy,
    PolicySource,
    Reply,
    Sampling,
    TokenPolicy,
)
from outrider.inference.pool.backends import BackendSpec, BackendStatus, build_token_backend, identify
from outrider.inference.pool.routing import Health, Placement, PooledBackend, Router
from outrider.inference.pool.witness import PROMPT, Witness

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat
    from outrider.models.loading import ModelInfo

ATTEMPTS = 6
DRAIN_SECONDS = 300.0
Result = TypeVar("Result", Completion, Reply)


class Pool(PolicySource):
    """Use it from one event loop. Its first back end decides for good whether it deals in tokens or chat.

    Chat endpoints share the `budget`, and have no limit without one. `balance=False` is round robin.
    """

    def __init__(
        self,
        model: str,
        *,
        precision: str = "auto",
        api_key: str | None = None,
        budget: TokenBudget | None = None,
        balance: bool = True,
        template: Mapping[str, Any] | None = None,
    ) -> None:
        self._template = template
        self._model, self._precision, self._api_key = model, precision, api_key
        self._budget = budget or TokenBudget(sys.maxsize)
        self._router = Router(balance)
        self._health = Health(self._router)
        self._model_info: ModelInfo | None = None
        self._is_chat = False
        self._changing = asyncio.Lock()

    @property
    def version(self) -> int:
        return self._router.weights.version

    @property
    def paused(self) -> bool:
        return bool(self._router.holds)

    @property
    def format(self) -> "ChatFormat | None":
        return self._model_info.format if self._model_info else None

    @property
    def window(self) -> int | None:
        """The smallest of the model's and its servers', so that an episode can move to any of them."""
        if self._model_info is None:
            return None
        windows = self._model_info.window, *(it.backend.window for it in self._router.members.values())
        return min(filter(None, windows), default=None)

    def fingerprint(self) -> str | None:
        """Identify the base weights, which only the embedded engine can."""
        member: Any = self._router.members.get("embedded")
        return str(member.backend.model.base_fingerprint) if member else None

    async def add(self, spec: BackendSpec, *, check: bool = True, trusted: bool = True) -> BackendStatus:
        """Add a back end, or set a known one's capacity. Only a `trusted` one is sent the API key.

        Without `check` a server starts as dead, and is taken into use once it answers.
        """
        router, member_id = self._router, identify(spec, self._model)
        async with self._changing:
            member, model_info = router.members.get(member_id), self._model_info
            if member is None:
                backend, model_info = await self._build(spec, self._api_key if trusted else None)
                member = PooledBackend(
                    member_id, spec.kind, backend, spec.capacity, problem="not reached yet"
                )
            member.backend.vet(router.weights)
            if not router.is_live(member):
                if check or spec.kind == "embedded":
                    await self._prepare(member.backend)
                    member.serving = router.weights
                member.vouch_for_weights()
            if router.is_closed:
                await member.backend.disconnect()
                raise OutriderError("the back ends have been closed")
            member.capacity, router.members[member_id] = spec.capacity, member
            self._model_info, self._is_chat = model_info, spec.kind == "chat"
            self._health.prompt = model_info.format.encode(PROMPT) if model_info else ()
            self._health.start()
            router.dispatch()
            await self._health.take_witnesses()
            return self._status(member)

    async def remove(self, id: str) -> None:
        """Drop a back end. Its running calls are made again elsewhere."""
        member = self._router.members.pop(id)
        member.serving = None
        if member.probe:
            member.probe.cancel()
        self._router.dispatch()
        await member.backend.disconnect()

    def statuses(self) -> list[BackendStatus]:
        return [self._status(member) for member in self._router.members.values()]

    @contextmanager
    def lease(self, waiting: Callable[[], AbstractContextManager[object]] = nullcontext) -> Iterator[Policy]:
        """Give one episode its policy. It is placed at its first call, and stays there to the block's end.

        `waiting()` is entered while a call is held by a pause, a full pool or a failed back end.
        """
        placement = Placement(waiting)
        policy: Policy
        if self._model_info:
            policy = _TokenLease(self._model, self._router, self._health, placement)
            policy.format, policy.window = self._model_info.format, self.window
        elif self._is_chat:
            policy = _ChatLease(self._model, self._router, self._health, placement)
        else:
            raise PolicyError("there is no back end: add one")
        try:
            yield policy
        finally:
            placement.has_ended = True
            self._router.leave(placement)

    async def pause(self, timeout: float = 300) -> None:  # noqa: ASYNC109
        """Hold new calls and wait for running ones. After a `TimeoutError` the pool is still paused."""
        await self._router.hold("pause", timeout)

    async def resume(self) -> None:
        self._router.release("pause")
        self._health.sweep()
        await self._health.take_witnesses()

    async def publish(
        self, version: int, folder: Path | None, witnesses: Mapping[str, Witness] | None = None
    ) -> None:
        """Serve an adapter's or a whole model's folder, or with None what a trainer put in its engines.

        To publish the same in a new pool, give the old one's `witnesses`, which the servers must repeat.
        """
        # A caller that goes away must not leave the back ends half moved.
        await asyncio.shield(self._publish(version, folder, witnesses))

    def witnesses(self) -> dict[str, Witness]:
        """By back end, the evidence of which weights a trainer put in it. It is plain JSON."""
        return {id: member.witness for id, member in self._router.members.items() if member.witness}

    async def probe(
        self, prompt: Sequence[int], samplings: Sequence[Sampling]
    ) -> list[tuple[str | None, list[Completion]]]:
        """Return each live back end's address and replies. One that drops a call is left to the router."""
        return await _ask_each(self._router, prompt, samplings)

    async def withdraw(self) -> None:
        """Take the adapter off the servers, which outlive the pool."""
        await _unload(self._router.live(), self._router.weights, kept=Weights())

    async def close(self) -> None:
        """Fail the calls that wait or run, and let go of every back end."""
        self._health.stop()
        self._router.close()
        await asyncio.gather(*map(self.remove, list(self._router.members)), return_exceptions=True)

    async def _publish(
        self, version: int, folder: Path | None, witnesses: Mapping[str, Witness] | None
    ) -> None:
        async with self._changing:
            if self._is_chat:
                raise OutriderError(
                    "a chat endpoint takes no weights, and gives no tokens to carry a version: "
                    "serve the model with the embedded engine, vLLM or SGLang"
                )
            await _switch_weights(self._router, await asyncio.to_thread(self._read, version, folder))
            if witnesses is None:
                await self._health.take_witnesses()
            else:
                for id, member in self._router.members.items():
                    member.witness = witnesses.get(id)

    def _read(self, version: int, folder: Path | None) -> Weights:
        if folder is None:
            return Weights(version, replaced=True)
        if (folder / "config.json").is_file() and not (folder / "adapter_config.json").exists():
            return Weights(version, replaced=True, folder=folder.resolve())
        from outrider.models.adapter import read_adapter
        from outrider.models.loading import ModelInfo

        adapter = read_adapter(folder, self._model_info or ModelInfo(self._model))
        return Weights(version, adapter, self._router.weights.replaced)

    async def _build(self, spec: BackendSpec, api_key: str | None) -> tuple[Backend, "ModelInfo | None"]:
        if self._model_info if spec.kind == "chat" else self._is_chat:
            raise OutriderError("chat endpoints and token back ends don't mix: start a service for each kind")
        if spec.kind == "chat":
            if self._template:
                raise OutriderError("an endpoint applies its own chat template: leave out --template")
            return ChatBackend(spec.url or "", spec.model or self._model, api_key, self._budget), None
        return await asyncio.to_thread(
            build_token_backend, spec, self._model, self._precision, api_key, self._model_info, self._template
        )

    async def _prepare(self, backend: Backend) -> None:
        try:
            await backend.ping()
            await backend.check(self._router.weights)
            await backend.load(self._router.weights)
        except BaseException as error:
            await backend.disconnect()
            if isinstance(error, TransientError):
                raise OutriderError(f"can't reach the back end ({error}): start it or mend its URL") from None
            raise

    def _status(self, member: PooledBackend) -> BackendStatus:
        state: Literal["ready", "paused", "dead"] = "ready" if self._router.is_live(member) else "dead"
        if self.paused and member.serving is not None:
            state = "paused"
        totals = {name: getattr(member, name) for name in ("requests", "failures", "seconds", "tokens")}
        url = member.backend.address
        return BackendStatus(
            id=member.id, kind=member.kind, url=url, state=state, episodes=member.episodes, **totals
        )


class _Lease(Policy):
    """One episode's policy. A call that a back end drops is made again, there or elsewhere."""

    def __init__(self, model: str, router: Router, health: Health, placement: Placement) -> None:
        self._model, self._router, self._health, self._placement = model, router, health, placement

    @property
    def name(self) -> str:
        return self._model

    def rest(self) -> None:
        """Free its place. The next call returns to the same back end, for its cache, if there is room."""
        self._placement.preferred = self._placement.member or self._placement.preferred
        self._router.leave(self._placement)

    async def _call(self, send: Callable[[Any], Awaitable[Result]]) -> Result:
        router, placement, attempt = self._router, self._placement, 0
        placement.shunned = ()
        while True:
            member = await router.start_call(placement)
            try:
                return await self._measured(member, send)
            except TransientError as error:
                if router.holds:
                    continue  # A trainer may do as it likes with its engines during a pause.
                attempt += 1
                if attempt == ATTEMPTS:
                    raise
                with placement.waiting():
                    await self._recover(member, error, attempt)

    async def _measured(self, member: PooledBackend, send: Callable[[Any], Awaitable[Result]]) -> Result:
        started = time.monotonic()
        member.requests += 1
        try:
            await self._health.confirm(member)
            result = await send(member.backend)
        except PolicyError:
            member.failures, member.is_confirmed = member.failures + 1, False
            raise
        finally:
            member.seconds += time.monotonic() - started
            self._router.end_call(member)
        member.quiet_since = time.monotonic()
        member.tokens += len(result.ids) if isinstance(result, Completion) else result.completion_tokens
        return result

    async def _recover(self, member: PooledBackend, error: TransientError, attempt: int) -> None:
        router, placement = self._router, self._placement
        if router.is_live(member) and error.status != 429:
            await self._health.examine(member)
        # A dead one is left anyway. One dropped connection is no reason to give up the cache.
        if not router.is_live(member) or (attempt == 1 and error.status is None):
            return
        placement.shunned += (member,)
        if any(other not in placement.shunned for other in router.live()):
            router.leave(placement)
        else:
            await asyncio.sleep(error.pause(attempt))


class _TokenLease(_Lease, TokenPolicy):
    format: "ChatFormat"

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        completion: Completion = await self._call(
            lambda backend: backend.generate(prompt, sampling, self._router.weights)
        )
        return completion


class _ChatLease(_Lease, ChatPolicy):
    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        reply: Reply = await self._call(
            lambda backend: backend.endpoint.chat(messages, tools, sampling, must_answer=must_answer)
        )
        return reply


async def _switch_weights(router: Router, new: Weights) -> None:
    """Move every back end to the new weights, or none. One that is out of reach gets them when it is back.

    A whole model overwrites the old one, so after a refusal no server is trusted until it has reloaded.
    """
    old, members = router.weights, list(router.members.values())
    for member in members:
        member.backend.vet(new)
    try:
        await router.hold("publish", DRAIN_SECONDS)
        reachable = [member for member in members if member.serving is not None]
        servers = [member for member in reachable if member.kind != "embedded"]
        try:
            loaded = await _load(servers, new)
            # A server holds old and new side by side. The embedded engine can't, so it goes last.
            loaded += await _load([member for member in reachable if member not in servers], new)
        except OutriderError:
            await _unload(servers, new, kept=old)
            if new.folder:
                await _take_back(router, servers)
            raise
        if new.adapter is None and new.folder is None:
            await asyncio.gather(*map(_vouch_for, members))
        router.weights = new
        loaded = [member for member in loaded if router.members.get(member.id) is member]
        for member in loaded:
            member.serving = new
            if new.folder:
                member.vouch_for_weights()
        await _unload(loaded, old, kept=new)
    finally:
        router.release("publish")
        router.dispatch()


async def _ask_each(
    router: Router, prompt: Sequence[int], samplings: Sequence[Sampling]
) -> list[tuple[str | None, list[Completion]]]:
    async def ask(backend: TokenBackend) -> list[Completion] | None:
        calls = [asyncio.create_task(backend.generate(prompt, each, router.weights)) for each in samplings]
        try:
            return await asyncio.gather(*calls)
        except TransientError:
            return None
        finally:
            for call in calls:
                call.cancel()

    backends = [member.backend for member in router.live() if isinstance(member.backend, TokenBackend)]
    answers = await asyncio.gather(*map(ask, backends))
    return [(backend.address, replies) for backend, replies in zip(backends, answers, strict=True) if replies]


async def _load(members: Sequence[PooledBackend], weights: Weights) -> list[PooledBackend]:
    outcomes = await asyncio.gather(*(it.backend.load(weights) for it in members), return_exceptions=True)
    for member, outcome in zip(members, outcomes, strict=True):
        if isinstance(outcome, TransientError):
            member.problem = str(outcome)
        elif outcome is not None:
            raise OutriderError(explain(outcome)) from outcome
    return [member for member, outcome in zip(members, outcomes, strict=True) if outcome is None]


async def _take_back(router: Router, servers: Sequence[PooledBackend]) -> None:
    for member in servers:
        member.serving, member.problem = None, "it may hold weights that another back end refused"
        if router.weights.folder is None:
            # Nothing can bring back the weights that it started with.
            router.members.pop(member.id, None)
            await member.backend.disconnect()


async def _unload(members: Sequence[PooledBackend], weights: Weights, kept: Weights) -> None:
    # An adapter that stays behind only costs memory, since no call names it.
    await asyncio.gather(*(it.backend.unload(weights, kept) for it in members), return_exceptions=True)


async def _vouch_for(member: PooledBackend) -> None:
    """The trainer says that its engines have the weights. That can't include one that is still down."""
    try:
        if member.serving is None:
            await member.backend.ping()
    except OutriderError:
        member.is_doubted = True
    else:
        member.vouch_for_weights()
