"""One episode's policy in a pool. A call that a back end drops is made again, there or elsewhere."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from outrider.core.errors import PolicyError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.connection import PassingError
from outrider.inference.policy import ChatPolicy, Completion, Policy, Reply, Sampling, TokenPolicy
from outrider.inference.pool.backends import Member
from outrider.inference.pool.health import Health
from outrider.inference.pool.router import Placement, Router

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat

ATTEMPTS = 6
Result = TypeVar("Result", Completion, Reply)


class _Lease(Policy):
    def __init__(self, model: str, router: Router, health: Health, seat: Placement) -> None:
        self._model, self._router, self._health, self._seat = model, router, health, seat

    @property
    def name(self) -> str:
        return self._model

    def rest(self) -> None:
        """Free the seat. The next call returns to the same back end, for its cache, if there is room."""
        self._seat.preferred = self._seat.member or self._seat.preferred
        self._router.leave(self._seat)

    async def _call(self, send: Callable[[Any], Awaitable[Result]]) -> Result:
        router, seat, attempt = self._router, self._seat, 0
        seat.shunned = ()
        while True:
            member = await router.start_call(seat)
            try:
                return await self._measured(member, send)
            except PassingError as error:
                if router.holds:
                    continue  # A trainer may do as it likes with its engines during a pause.
                attempt += 1
                if attempt == ATTEMPTS:
                    raise
                with seat.waiting():
                    await self._recover(member, error, attempt)

    async def _measured(self, member: Member, send: Callable[[Any], Awaitable[Result]]) -> Result:
        started = time.monotonic()
        member.requests += 1
        try:
            result = await send(member.backend)
        except PolicyError:
            member.failures += 1
            raise
        finally:
            member.seconds += time.monotonic() - started
            self._router.end_call(member)
        member.quiet_since, member.has_answered = time.monotonic(), True
        member.tokens += len(result.ids) if isinstance(result, Completion) else result.completion_tokens
        return result

    async def _recover(self, member: Member, error: PassingError, attempt: int) -> None:
        router, seat = self._router, self._seat
        if router.is_live(member) and error.status != 429:
            await self._health.examine(member)
        # A dead one is left anyway. One dropped connection is no reason to give up the cache.
        if not router.is_live(member) or (attempt == 1 and error.status is None):
            return
        seat.shunned += (member,)
        if any(other not in seat.shunned for other in router.live()):
            router.leave(seat)
        else:
            await asyncio.sleep(error.pause(attempt))


class TokenLease(_Lease, TokenPolicy):
    format: "ChatFormat"

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        completion: Completion = await self._call(
            lambda backend: backend.generate(prompt, sampling, self._router.weights)
        )
        return completion


class ChatLease(_Lease, ChatPolicy):
    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        reply: Reply = await self._call(
            lambda backend: backend.endpoint.chat(messages, tools, sampling, must_answer=must_answer)
        )
        return reply
