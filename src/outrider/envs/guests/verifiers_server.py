"""Runs verifiers' own rollouts, and stands in for their model. Each episode is one WebSocket to outrider.

outrider sends the task. Each request to the model goes back as `{"request": ...}`, and is answered by a
chat message, or by null to stop there. The last word is `{"outcome": ...}`.
"""

import asyncio
import json
import secrets
import socket
import sys
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from aiohttp import web

from .process import end_with_children, keep_to_loopback, listeners

MAX_BYTES = 32 * 2**20
# Both of verifiers' APIs take this for the model's limit, and score the rollout as far as it got.
_STOP = {"error": {"code": "context_length_exceeded", "message": "over the model's context length"}}


@dataclass
class Outcome:
    reward: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    score_error: str | None = None


class Loaded(Protocol):
    """An environment in either of verifiers' APIs."""

    max_turns: int | None

    def tasks(self) -> dict[str, list[dict[str, Any]]]:
        """Give the `prompt` and `hidden` of each task, under the environment's own splits."""

    async def play(self, split: str, index: int, prompt: list[Any] | None, model: str) -> Outcome:
        """Play one rollout. A `prompt` replaces the task's."""

    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class _Server:
    def __init__(self, loaded: Loaded, code: str) -> None:
        self._loaded, self._code = loaded, code
        self._episodes: dict[str, tuple[web.WebSocketResponse, asyncio.Queue[Any], asyncio.Lock]] = {}

    async def describe(self, _: web.Request) -> web.Response:
        body = {"tasks": self._loaded.tasks(), "max_turns": self._loaded.max_turns, "code": self._code}
        return web.Response(text=json.dumps(body, default=str), content_type="application/json")

    async def episode(self, request: web.Request) -> web.WebSocketResponse:
        host = web.WebSocketResponse(max_msg_size=MAX_BYTES)
        await host.prepare(request)
        # Other accounts can reach the model's port, so the model's name is the episode's secret.
        model, replies = secrets.token_hex(16), asyncio.Queue[Any]()
        self._episodes[model] = host, replies, asyncio.Lock()
        rollout = asyncio.create_task(self._play(host, await host.receive_json(), model))
        try:
            async for message in host:
                replies.put_nowait(message.json())
        finally:
            del self._episodes[model]
            replies.put_nowait(None)
            rollout.cancel()
            await asyncio.wait([rollout])
        return host

    async def complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        if body.get("model") not in self._episodes:
            return web.json_response({"error": {"message": "outrider plays only one model"}}, status=404)
        host, replies, turn = self._episodes[body["model"]]
        async with turn:
            if replies.empty() and not host.closed:
                await host.send_json({"request": body})
            if (reply := await replies.get()) is None:
                replies.put_nowait(None)
                return web.json_response(_STOP, status=400)
        return _completion(reply, streamed=bool(body.get("stream")))

    async def _play(self, host: web.WebSocketResponse, task: dict[str, Any], model: str) -> None:
        try:
            outcome = await self._loaded.play(task["split"], task["index"], task["prompt"], model)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            outcome = Outcome(error=f"{type(error).__name__}: {error}")
        with suppress(ConnectionError):
            await host.send_json({"outcome": asdict(outcome)})


def _completion(message: dict[str, Any], streamed: bool) -> web.Response:
    finish = "tool_calls" if message.get("tool_calls") else "stop"
    choice = {"index": 0, "finish_reason": finish, "delta" if streamed else "message": message}
    kind = "chat.completion.chunk" if streamed else "chat.completion"
    body = {"id": secrets.token_hex(8), "object": kind, "created": 0, "model": "outrider"}
    text = json.dumps(body | {"choices": [choice]})
    if streamed:
        return web.Response(text=f"data: {text}\n\ndata: [DONE]\n\n", content_type="text/event-stream")
    return web.Response(text=text, content_type="application/json")


def main(settings: str) -> None:
    keep_to_loopback()
    given = json.loads(settings)
    port = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{port.getsockname()[1]}/v1"
    import_module("verifiers")
    name = given["env"].rpartition("/")[2].partition("@")[0].replace("-", "_")
    # An id that is no module may be a taskset that comes with verifiers.
    try:
        module = import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        module = None
    # Loading happens outside the event loop, since an environment may call `asyncio.run` as it loads.
    loaded: Loaded
    if hasattr(module, "load_environment"):
        from .verifiers_classic import Classic

        loaded = Classic(name, given["args"], url)
    else:
        from .verifiers_tasksets import Tasksets

        loaded = Tasksets(given["env"], given["args"], url, given["count"])
    asyncio.run(_serve(_Server(loaded, _code_of(name)), loaded, port))


async def _serve(server: _Server, loaded: Loaded, port: socket.socket) -> None:
    for_host, for_rollouts = web.Application(), web.Application(client_max_size=MAX_BYTES)
    for_host.add_routes([web.get("/", server.describe), web.get("/episode", server.episode)])
    for_rollouts.add_routes([web.post("/v1/chat/completions", server.complete)])
    await loaded.start()
    sent = listeners()
    runners = {web.AppRunner(for_host): next(sent), web.AppRunner(for_rollouts): port}
    for runner, listener in runners.items():
        await runner.setup()
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
    await asyncio.to_thread(list, sent)
    try:
        async with asyncio.timeout(20):
            await next(iter(runners)).cleanup()
            await loaded.stop()
    finally:
        end_with_children()


def _code_of(name: str) -> str:
    if not (file := getattr(sys.modules.get(name), "__file__", None)):
        return ""
    path = Path(file)
    files = sorted(path.parent.rglob("*.py")) if path.name == "__init__.py" else [path]
    return sha256(b"".join(each.read_bytes() for each in files)).hexdigest()[:16]
