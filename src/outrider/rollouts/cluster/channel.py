"""Calls in both directions between the driver and one worker, sent in batches through Ray's actor calls.

Ray's calls alone would not do. A worker must call the policy, whose process is no actor. And an episode's
waits, replies and cancellation must arrive in order, which Ray does not promise an async actor.
"""

import asyncio
import pickle
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, Literal, NamedTuple

from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.core.judge import JudgeError

# The loop tells these apart. A subclass may not survive pickling, so it crosses as its base.
_KNOWN_ERRORS = ContextFullError, JudgeError, PolicyError


class ChannelLostError(Exception):
    """The other end is gone."""


class Packet(NamedTuple):
    """Each body is pickled alone, so one that can't be read fails only its own call."""

    kind: Literal["call", "cancel", "result", "error"]
    number: int
    body: bytes = b""


class Channel:
    """One end. It answers calls with the coroutine methods of `handler`."""

    def __init__(self, handler: object, dumps: Callable[[Any], bytes] = pickle.dumps) -> None:
        self._handler, self._dumps = handler, dumps
        self._numbers = count()
        self._asked: dict[int, asyncio.Future[Packet | None]] = {}
        self._answering: dict[int, asyncio.Task[Any]] = {}
        self._outbox: list[Packet] = []
        self._has_outgoing = asyncio.Event()
        self._lost: str | None = None

    async def call(self, method: str, *arguments: Any) -> Any:
        """A cancelled call is cancelled at the other end too, and waits for its clean-up there."""
        if self._lost is not None:
            raise ChannelLostError(self._lost)
        number = self.tell(method, *arguments)
        reply = self._asked[number] = asyncio.get_running_loop().create_future()
        try:
            packet = await asyncio.shield(reply)
        except asyncio.CancelledError:
            self._post(Packet("cancel", number))
            await reply
            raise
        finally:
            del self._asked[number]
        if packet is None:
            raise ChannelLostError(self._lost)
        value = pickle.loads(packet.body)
        if packet.kind == "error":
            raise value
        return value

    def tell(self, method: str, *arguments: Any) -> int:
        """Call without waiting for the answer. Calls begin in the order in which they were made."""
        self._post(Packet("call", number := next(self._numbers), self._dumps((method, arguments))))
        return number

    async def outgoing(self) -> list[Packet]:
        await self._has_outgoing.wait()
        self._has_outgoing.clear()
        packets, self._outbox = self._outbox, []
        return packets

    def receive(self, packets: Iterable[Packet]) -> None:
        for packet in packets:
            if packet.kind == "call":
                self._begin(packet)
            elif packet.kind == "cancel":
                if task := self._answering.get(packet.number):
                    task.cancel()
            elif (reply := self._asked.get(packet.number)) and not reply.done():
                reply.set_result(packet)

    async def close(self, cause: str) -> None:
        """End what is being done for the other end, and only then fail the calls that wait for it."""
        self._lost = cause
        for task in (answering := list(self._answering.values())):
            task.cancel()
        try:
            await asyncio.gather(*answering, return_exceptions=True)
        finally:
            for reply in self._asked.values():
                if not reply.done():
                    reply.set_result(None)

    def _begin(self, packet: Packet) -> None:
        async def answer() -> bytes:
            method, arguments = pickle.loads(packet.body)
            return self._dumps(await getattr(self._handler, method)(*arguments))

        def reply(task: asyncio.Task[bytes]) -> None:
            del self._answering[packet.number]
            if error := asyncio.CancelledError() if task.cancelled() else task.exception():
                kind = next((each for each in _KNOWN_ERRORS if isinstance(error, each)), OutriderError)
                self._post(Packet("error", packet.number, pickle.dumps(kind(explain(error)))))
            else:
                self._post(Packet("result", packet.number, task.result()))

        task = self._answering[packet.number] = asyncio.create_task(answer())
        task.add_done_callback(reply)

    def _post(self, packet: Packet) -> None:
        self._outbox.append(packet)
        self._has_outgoing.set()
