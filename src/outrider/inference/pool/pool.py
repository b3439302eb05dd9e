"""The back ends that serve one policy. Every call that starts samples from the pool's present version.

Torch and Transformers are imported only when a token back end or an adapter needs them.
"""

import asyncio
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from outrider.core.errors import OutriderError, PolicyError
from outrider.inference.backend import Backend, Chat, Weights
from outrider.inference.connection import PassingError
from outrider.inference.endpoint import TokenBudget
from outrider.inference.policy import Completion, Policy, PolicySource, Sampling
from outrider.inference.pool.backends import BackendSpec, BackendStatus, Member, build_token_backend, identify
from outrider.inference.pool.health import Health
from outrider.inference.pool.lease import ChatLease, TokenLease
from outrider.inference.pool.publishing import ask_each, switch_weights, unload
from outrider.inference.pool.router import Placement, Router

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat
    from outrider.models.loading import ModelInfo

__all__ = ["BackendSpec", "BackendStatus", "Pool"]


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
        self._blueprint: ModelInfo | None = None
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
        return self._blueprint.format if self._blueprint else None

    @property
    def window(self) -> int | None:
        """The smallest of the model's and its servers', so that an episode can move to any of them."""
        if self._blueprint is None:
            return None
        windows = self._blueprint.window, *(it.backend.window for it in self._router.members.values())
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
            member, blueprint = router.members.get(member_id), self._blueprint
            if member is None:
                backend, blueprint = await self._build(spec, self._api_key if trusted else None)
                member = Member(member_id, spec.kind, backend, spec.capacity, problem="not reached yet")
            member.backend.vet(router.weights)
            if not router.is_live(member):
                if check or spec.kind == "embedded":
                    await self._prepare(member.backend)
                    member.serving = router.weights
                member.has_answered = False
            if router.is_closed:
                await member.backend.disconnect()
                raise OutriderError("the back ends have been closed")
            member.capacity, router.members[member_id] = spec.capacity, member
            self._blueprint, self._is_chat = blueprint, spec.kind == "chat"
            self._health.start()
            router.dispatch()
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
        """Give one episode its policy. It takes a seat at its first call, and keeps it to the block's end.

        `waiting()` is entered while a call is held by a pause, a full pool or a failed back end.
        """
        seat = Placement(waiting)
        policy: Policy
        if self._blueprint:
            policy = TokenLease(self._model, self._router, self._health, seat)
            policy.format, policy.window = self._blueprint.format, self.window
        elif self._is_chat:
            policy = ChatLease(self._model, self._router, self._health, seat)
        else:
            raise PolicyError("there is no back end: add one")
        try:
            yield policy
        finally:
            seat.has_ended = True
            self._router.leave(seat)

    async def pause(self, timeout: float = 300) -> None:  # noqa: ASYNC109
        """Hold new calls and wait for running ones. After a `TimeoutError` the pool is still paused."""
        await self._router.hold("pause", timeout)

    async def resume(self) -> None:
        self._router.release("pause")
        self._health.sweep()

    async def publish(self, version: int, folder: Path | None) -> None:
        """Serve an adapter's or a whole model's folder, or with None what a trainer put in its engines."""
        # A caller that goes away must not leave the back ends half moved.
        await asyncio.shield(self._publish(version, folder))

    async def probe(
        self, prompt: Sequence[int], samplings: Sequence[Sampling]
    ) -> list[tuple[str | None, list[Completion]]]:
        """Return each live back end's address and replies. One that drops a call is left to the router."""
        return await ask_each(self._router, prompt, samplings)

    async def withdraw(self) -> None:
        """Take the adapter off the servers, which outlive the pool."""
        await unload(self._router.live(), self._router.weights, kept=Weights())

    async def close(self) -> None:
        """Fail the calls that wait or run, and let go of every back end."""
        self._health.stop()
        self._router.close()
        await asyncio.gather(*map(self.remove, list(self._router.members)), return_exceptions=True)

    async def _publish(self, version: int, folder: Path | None) -> None:
        async with self._changing:
            if self._is_chat:
                raise OutriderError(
                    "a chat endpoint takes no weights, and gives no tokens to carry a version: "
                    "serve the model with the embedded engine, vLLM or SGLang"
                )
            await switch_weights(self._router, await asyncio.to_thread(self._read, version, folder))

    def _read(self, version: int, folder: Path | None) -> Weights:
        if folder is None:
            return Weights(version, replaced=True)
        if (folder / "config.json").is_file() and not (folder / "adapter_config.json").exists():
            return Weights(version, replaced=True, folder=folder.resolve())
        from outrider.models.adapter import read_adapter
        from outrider.models.loading import ModelInfo

        adapter = read_adapter(folder, self._blueprint or ModelInfo(self._model))
        return Weights(version, adapter, self._router.weights.replaced)

    async def _build(self, spec: BackendSpec, api_key: str | None) -> tuple[Backend, "ModelInfo | None"]:
        if self._blueprint if spec.kind == "chat" else self._is_chat:
            raise OutriderError("chat endpoints and token back ends don't mix: start a service for each kind")
        if spec.kind == "chat":
            if self._template:
                raise OutriderError("an endpoint applies its own chat template: leave out --template")
            return Chat(spec.url or "", spec.model or self._model, api_key, self._budget), None
        return await asyncio.to_thread(
            build_token_backend, spec, self._model, self._precision, api_key, self._blueprint, self._template
        )

    async def _prepare(self, backend: Backend) -> None:
        try:
            await backend.ping()
            await backend.check(self._router.weights)
            await backend.load(self._router.weights)
        except BaseException as error:
            await backend.disconnect()
            if isinstance(error, PassingError):
                raise OutriderError(f"can't reach the back end ({error}): start it or mend its URL") from None
            raise

    def _status(self, member: Member) -> BackendStatus:
        state: Literal["ready", "paused", "dead"] = "ready" if self._router.is_live(member) else "dead"
        if self.paused and member.serving is not None:
            state = "paused"
        totals = {name: getattr(member, name) for name in ("requests", "failures", "seconds", "tokens")}
        url = member.backend.address
        return BackendStatus(
            id=member.id, kind=member.kind, url=url, state=state, episodes=member.episodes, **totals
        )
