"""Running a service on uvicorn until a signal asks it to drain."""

import asyncio
import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import APIRouter

from outrider.core.errors import OutriderError
from outrider.service.app import Service

logger = logging.getLogger(__name__)
_OPEN_FILES = 65536
_SIGNALS = signal.SIGTERM, signal.SIGINT


class StopRequests:
    """The first request drains the service, and a second stops it without waiting."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, *_: object) -> None:
        self.count += 1

    async def reach(self, count: int) -> None:
        while self.count < count:  # noqa: ASYNC110  A signal handler can't safely touch the loop's objects.
            await asyncio.sleep(0.05)

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self.add) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def allow_many_sockets() -> None:
    """Each episode in flight holds one, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OutriderError(
            f"can't listen on {host}:{port} ({error.strerror}): choose another --port"
        ) from None
    # Accepted sockets inherit it. Without it, each reply on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def run_service(
    service: Service, listener: socket.socket, stop: StopRequests, *extra: APIRouter
) -> None:
    try:
        await service.start()
        # Paths hold recordings' secrets, so there is no access log.
        config = uvicorn.Config(
            service.app(*extra),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        host, port = listener.getsockname()[:2]
        logger.info("serving", extra={"url": f"http://{f'[{host}]' if ':' in host else host}:{port}"})
        await _first(asyncio.shield(serving), asyncio.create_task(stop.reach(1)))
        await _first(asyncio.create_task(service.drain()), asyncio.create_task(stop.reach(2)))
        await service.stop_playing()
        server.should_exit = True
        await serving
    finally:
        await service.close()
    logger.info("stopped")


async def _first(*work: asyncio.Future[None]) -> None:
    _, others = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
    for other in others:
        other.cancel()
        with suppress(asyncio.CancelledError):
            await other
