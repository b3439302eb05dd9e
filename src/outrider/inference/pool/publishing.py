"""Moves every back end to new weights, or leaves every one on the old."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from outrider.core.errors import OutriderError, explain
from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.connection import PassingError
from outrider.inference.policy import Completion, Sampling
from outrider.inference.pool.backends import Member
from outrider.inference.pool.router import Router

DRAIN_SECONDS = 300.0


async def switch_weights(router: Router, new: Weights) -> None:
    """A back end that is out of reach does not stop the others. It gets the weights when it is back.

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
            await unload(servers, new, kept=old)
            if new.folder:
                await _take_back(router, servers)
            raise
        if new.adapter is None and new.folder is None:
            await asyncio.gather(*map(_vouch_for, members))
        router.weights = new
        loaded = [member for member in loaded if router.members.get(member.id) is member]
        for member in loaded:
            member.serving = new
        await unload(loaded, old, kept=new)
    finally:
        router.release("publish")
        router.dispatch()


async def ask_each(
    router: Router, prompt: Sequence[int], samplings: Sequence[Sampling]
) -> list[tuple[str | None, list[Completion]]]:
    async def ask(backend: TokenBackend) -> list[Completion] | None:
        calls = [asyncio.create_task(backend.generate(prompt, each, router.weights)) for each in samplings]
        try:
            return await asyncio.gather(*calls)
        except PassingError:
            return None
        finally:
            for call in calls:
                call.cancel()

    backends = [member.backend for member in router.live() if isinstance(member.backend, TokenBackend)]
    answers = await asyncio.gather(*map(ask, backends))
    return [(backend.address, replies) for backend, replies in zip(backends, answers, strict=True) if replies]


async def _load(members: Sequence[Member], weights: Weights) -> list[Member]:
    outcomes = await asyncio.gather(*(it.backend.load(weights) for it in members), return_exceptions=True)
    for member, outcome in zip(members, outcomes, strict=True):
        if isinstance(outcome, PassingError):
            member.problem = str(outcome)
        elif outcome is not None:
            raise OutriderError(explain(outcome)) from outcome
    return [member for member, outcome in zip(members, outcomes, strict=True) if outcome is None]


async def _take_back(router: Router, servers: Sequence[Member]) -> None:
    for member in servers:
        member.serving, member.problem = None, "it may hold weights that another back end refused"
        if router.weights.folder is None:
            # Nothing can bring back the weights that it started with.
            router.members.pop(member.id, None)
            await member.backend.disconnect()


async def unload(members: Sequence[Member], weights: Weights, kept: Weights) -> None:
    # An adapter that stays behind only costs memory, since no call names it.
    await asyncio.gather(*(it.backend.unload(weights, kept) for it in members), return_exceptions=True)


async def _vouch_for(member: Member) -> None:
    """The trainer says that its engines have the weights. That can't include one that is still down."""
    with suppress(OutriderError):
        if member.serving is None:
            await member.backend.ping()
        member.has_answered = False
