"""Serves an ASGI app on loopback, on the event loop that environments are opened on."""

import asyncio
import socket
from contextlib import contextmanager

import uvicorn

from outrider.rollouts.event_loop import run_to_end


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))

    async def start(listener):
        task = asyncio.create_task(server.serve([listener]))
        while not (server.started or task.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return task

    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = run_to_end(start(listener))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            run_to_end(task)
