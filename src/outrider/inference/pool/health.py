"""Finds out which back ends are dead, and brings them back. One that is answering is never probed."""

import asyncio
import logging
import time

from outrider.core.errors import OutriderError, explain
from outrider.inference.pool.backends import Member
from outrider.inference.pool.router import Router

logger = logging.getLogger(__name__)

TICK = 1.0
QUIET_SECONDS = 5.0
OUTAGE_SECONDS = 120.0


class Health:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._watcher: asyncio.Task[None] | None = None
        self._last_served = time.monotonic()

    def start(self) -> None:
        self._watcher = self._watcher or asyncio.create_task(self._watch())

    def stop(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def examine(self, member: Member) -> None:
        """Decide whether a back end that failed a call is dead. All who ask at once share one probe."""
        await asyncio.wait([self._start_probe(member, thorough=True)])

    def sweep(self) -> None:
        router, now = self._router, time.monotonic()
        for member in router.members.values():
            if not router.is_live(member):
                if not self._may_have_lost_its_weights(member):
                    self._start_probe(member, thorough=True)
            elif member.running and now - member.quiet_since > QUIET_SECONDS:
                self._start_probe(member, thorough=False)
        if router.holds or router.live():
            self._last_served = now
        elif now - self._last_served > OUTAGE_SECONDS:
            causes = "; ".join(member.problem for member in router.members.values()) or "add one"
            router.give_up(now - OUTAGE_SECONDS, f"no back end was live for {OUTAGE_SECONDS:g} s: {causes}")

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(TICK)
            self.sweep()

    def _may_have_lost_its_weights(self, member: Member) -> bool:
        """A server that restarts reads its weights from disk, and so drops those that a trainer sent it."""
        weights = self._router.weights
        return weights.replaced and not weights.folder and member.has_answered

    def _start_probe(self, member: Member, thorough: bool) -> asyncio.Task[None]:
        if member.probe is None or member.probe.done():
            member.probe = asyncio.create_task(self._probe(member, thorough))
        return member.probe

    async def _probe(self, member: Member, thorough: bool) -> None:
        router, weights, quiet_since = self._router, self._router.weights, member.quiet_since
        try:
            await member.backend.ping()
            if thorough:
                await member.backend.check(weights)
                if weights.folder and (weights is not router.weights or "publish" in router.holds):
                    return  # Loading these would overwrite the newer ones.
                await member.backend.load(weights)
        except Exception as error:
            if not isinstance(error, OutriderError):
                logger.exception("Probing the back end %s went wrong.", member.id)
            if weights is router.weights and (thorough or member.quiet_since == quiet_since):
                await self._lose(member, explain(error))
            return
        member.quiet_since = time.monotonic()
        if thorough and weights is router.weights and not router.is_live(member):
            logger.info("The back end %s is ready.", member.id)
            member.serving = weights
            router.dispatch()

    async def _lose(self, member: Member, problem: str) -> None:
        member.problem = problem
        if not self._router.holds and member.serving is not None:
            member.serving = None
            if self._may_have_lost_its_weights(member):
                member.problem += " (it may have lost the trainer's weights: add it again once it has them)"
            logger.warning("The back end %s is dead: %s", member.id, member.problem)
            self._router.dispatch()
        if member.running:
            # Calls to a frozen server would otherwise hold their episodes, and any pause, for minutes.
            await member.backend.disconnect()
