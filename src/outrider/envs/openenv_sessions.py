"""OpenEnv's wire: one WebSocket for each session, on whichever server has room."""

import asyncio
import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp

from outrider import OutriderError
from outrider.envs.guest import LOAD_SECONDS, MAX_MESSAGE_BYTES, Guest

_RETRY_SECONDS, _CLOSE_SECONDS, _REACH_SECONDS = 0.05, 10, 120


class ServerError(OutriderError):
    def __init__(self, message: str, fields: dict[str, Any] | None = None) -> None:
        super().__init__(f"the OpenEnv server failed: {message}")
        self.fields = fields or {}
        self.code = self.fields.get("code")


@dataclass(eq=False)
class _Server:
    client: aiohttp.ClientSession
    url: str = ""
    sessions: int = 0
    is_new: bool = True


class Session:
    def __init__(self, server: _Server, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._server, self._socket = server, socket
        server.sessions += 1

    async def ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(ConnectionError):  # A full server says why before it hangs up.
            await self._socket.send_json({"type": kind, "data": data})
        try:
            reply = await self._socket.receive_json()
            fields: dict[str, Any] = reply["data"]
        except (TypeError, ValueError, KeyError, RecursionError):
            raise ServerError(
                f"it hung up, or sent what is not a reply of under {MAX_MESSAGE_BYTES:,} bytes"
            ) from None
        if reply.get("type") == "error":
            problems = [f"{each['loc']}: {each['msg']}" for each in fields.get("errors") or ()]
            raise ServerError("; ".join(problems) or fields.get("message", ""), fields)
        return fields

    async def close(self) -> None:
        """The server hangs up once it has freed the session's place."""
        try:
            with suppress(ConnectionError, TimeoutError):
                await self._socket.send_json({"type": "close"})
                async with asyncio.timeout(_CLOSE_SECONDS):
                    async for _ in self._socket:
                        pass
        finally:
            self._server.sessions -= 1
            await self._socket.close()


class Servers:
    """The user's server at a URL, or as many forks of a guest as the episodes need."""

    def __init__(self, source: Guest | str, most: int) -> None:
        self._guest: Guest | None = None if isinstance(source, str) else source
        self._most = most if self._guest else 1
        self._capacity, self._opening = math.inf, asyncio.Lock()
        if isinstance(source, str):
            client = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
            )
            self._servers = [_Server(client, source.rstrip("/"))]
        else:
            self._servers = [_Server(source.listen())]

    async def fetch(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """Return None if the environment does not have the route."""
        server, seconds = self._servers[0], LOAD_SECONDS if self._guest else _REACH_SECONDS
        try:
            async with server.client.request(
                "POST" if body else "GET",
                f"{server.url}/{route.lstrip('/')}",
                json=body,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(seconds),
            ) as reply:
                if reply.status not in (200, 404, 501):
                    raise ServerError(f"/{route} gave status {reply.status}")
                return json.loads(await reply.read()) if reply.status == 200 else None
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerError(f"/{route} gave no answer ({type(error).__name__})") from None

    async def open(self) -> Session:
        async with self._opening:
            while True:
                server = next((each for each in self._servers if each.sessions < self._capacity), None)
                if server is None and self._guest and len(self._servers) < self._most:
                    self._servers.append(server := _Server(self._guest.listen()))
                if server and (session := await self._join(server)):
                    return session
                await asyncio.sleep(_RETRY_SECONDS)

    async def close(self) -> None:
        for server in self._servers:
            await server.client.close()
        if self._guest:
            await self._guest.close()

    async def _join(self, server: _Server) -> Session | None:
        try:
            socket = await server.client.ws_connect(f"{server.url}/ws", max_msg_size=MAX_MESSAGE_BYTES)
        except (aiohttp.ClientError, ConnectionError) as error:
            if self._guest and not server.is_new:  # That copy died, in an episode that has had the error.
                self._servers.remove(server)
                await server.client.close()
                return None
            raise ServerError(f"/ws gave no answer ({type(error).__name__})") from None
        session, code, server.is_new = Session(server, socket), None, False
        try:
            # Only a reply shows whether there was room, and this message runs none of the environment's code.
            await session.ask("ping", {})
        except ServerError as error:
            if (code := error.code) == "CAPACITY_REACHED":
                self._capacity = error.fields["max_sessions"]
            elif code != "UNKNOWN_TYPE":
                raise
        finally:
            if code != "UNKNOWN_TYPE":
                await session.close()
        return session if code == "UNKNOWN_TYPE" else None
