"""Moves every back end to new weights, or leaves every one on the old."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from outrider.core.errors import OutriderError, explain
from outrider.policies.backend import Weights
from outrider.policies.connection import PassingError
from outrider.rollouts.backends import Member
from outrider.rollouts.router import Router

DRAIN_SECONDS = 300.0


async def switch_weights(router: Router, new: Weights) -> None:
    """A back end that is out of reach does not stop the others. It gets the weights when it is back."""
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
            raise
        if new.adapter is None:
            await asyncio.gather(*map(_vouch_for, members))
        router.weights = new
        loaded = [member for member in loaded if router.members.get(member.id) is member]
        for member in loaded:
            member.serving = new
        await _unload(loaded, old, kept=new)
    finally:
        router.release("publish")
        router.dispatch()


async def _load(members: Sequence[Member], weights: Weights) -> list[Member]:
    outcomes = await asyncio.gather(*(it.backend.load(weights) for it in members), return_exceptions=True)
    for member, outcome in zip(members, outcomes, strict=True):
        if isinstance(outcome, PassingError):
            member.problem = str(outcome)
        elif outcome is not None:
            raise OutriderError(explain(outcome)) from outcome
    return [member for member, outcome in zip(members, outcomes, strict=True) if outcome is None]


async def _unload(members: Sequence[Member], weights: Weights, kept: Weights) -> None:
    # An adapter that stays behind only costs memory, since no call names it.
    await asyncio.gather(*(it.backend.unload(weights, kept) for it in members), return_exceptions=True)


async def _vouch_for(member: Member) -> None:
    """The trainer says that its engines have the weights. That can't include one that is still down."""
    with suppress(OutriderError):
        if member.serving is None:
            await member.backend.ping()
        member.has_answered = False
