"""The two ways to send a request: directly, to a model server in the cluster, or with TLS and proxies.

aiohttp does the second. It would add half to what a service spends on an episode, so it doesn't do the first.
`python benchmarks/service.py calls` compares them.
"""

import asyncio
import os
import ssl
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, cast
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httptools
from yarl import URL

from outrider.core.errors import PolicyError

MAX_REPLY_BYTES = 64 << 20
# Under uvicorn's five seconds, so that we drop an idle connection before the server does.
_KEEP_ALIVE = 4.0
_CONNECT_SECONDS = 10.0
_CLOSED = "the connection was closed"
NO_ANSWER = aiohttp.ClientError, OSError
"""What a transport raises when no whole answer comes."""


class ReplyTooLargeError(Exception):
    def __init__(self) -> None:
        super().__init__(f"over {MAX_REPLY_BYTES:,} bytes")


class HttpReply(NamedTuple):
    status: int
    content: bytes
    retry_after: str


class Transport(Protocol):
    """It belongs to one event loop. The caller's concurrency is the limit on its connections."""

    async def send(self, url: URL, data: bytes | None, seconds: float) -> HttpReply:
        """POST the data, or GET if there is none."""

    async def close(self) -> None:
        """Fail the requests in flight."""


def open_transport(server: URL, headers: Mapping[str, str], socket: Path | None) -> Transport:
    proxy = None if socket else proxy_for(server)
    if proxy or server.scheme == "https":
        return AiohttpTransport(server, headers, proxy)
    return DirectTransport(server, headers, socket)


class AiohttpTransport:
    def __init__(self, server: URL, headers: Mapping[str, str], proxy: str | None) -> None:
        # aiohttp's `trust_env` would look for the proxy on every call, and send passwords from .netrc.
        self._proxy = proxy
        trust = trusted_roots() if server.scheme == "https" or (proxy or "").startswith("https") else True
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE, ssl=trust),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def send(self, url: URL, data: bytes | None, seconds: float) -> HttpReply:
        try:
            async with self._session.request(
                "GET" if data is None else "POST",
                url,
                data=data,
                allow_redirects=False,
                proxy=self._proxy,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            ) as response:
                content = bytearray()
                while chunk := await response.content.readany():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ReplyTooLargeError
        except asyncio.CancelledError:
            # Closing a session cancels its name look-ups, which must not look like our caller's cancelling.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise ConnectionAbortedError(_CLOSED) from None
        except RuntimeError:
            if not self._session.closed:
                raise
            raise ConnectionAbortedError(_CLOSED) from None  # It was closed between two parts of a reply.
        return HttpReply(response.status, bytes(content), response.headers.get("Retry-After", ""))

    async def close(self) -> None:
        await self._session.close()


class DirectTransport:
    """Plain HTTP/1.1 on kept connections, one request at a time on each."""

    def __init__(self, server: URL, headers: Mapping[str, str], socket: Path | None) -> None:
        self._server, self._socket, self._loop = server, socket, asyncio.get_running_loop()
        fixed = {"Host": server.host_port_subcomponent, "Accept-Encoding": "identity", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in fixed.items())
        self._idle: deque[tuple[_Connection, float]] = deque()
        """Each with the time at which it expires."""
        self._busy: set[_Connection] = set()

    async def send(self, url: URL, data: bytes | None, seconds: float) -> HttpReply:
        method, length = ("GET", "") if data is None else ("POST", f"Content-Length: {len(data)}\r\n")
        request = f"{method} {url.raw_path_qs} HTTP/1.1\r\n{self._headers}{length}\r\n".encode()
        # A GET asks whether the server is alive, which a connection that it is just closing would deny.
        kept = None if data is None else self._take_idle()
        self._busy.add(connection := kept or _Connection())
        timer = self._loop.call_later(seconds, connection.drop, TimeoutError)
        try:
            if not kept:
                await self._connect(connection, min(seconds, _CONNECT_SECONDS))
            reply = await connection.send(request + (data or b""))
        except BaseException:
            connection.drop()  # Hanging up also tells the server to stop sampling.
            raise
        finally:
            timer.cancel()
            self._busy.discard(connection)
        self._idle.append((connection, time.monotonic() + _KEEP_ALIVE))
        return reply

    async def close(self) -> None:
        for connection in *self._busy, *(idle for idle, _ in self._idle):
            connection.drop()

    def _take_idle(self) -> "_Connection | None":
        """Take the one that was used last, so that those which a lull leaves over expire."""
        while self._idle and self._idle[0][1] < time.monotonic():
            self._idle.popleft()[0].drop()
        while self._idle:
            if not (connection := self._idle.pop()[0]).is_dropped:
                return connection
        return None

    async def _connect(self, connection: "_Connection", seconds: float) -> None:
        loop, server = self._loop, self._server
        async with asyncio.timeout(seconds):
            if self._socket:
                await loop.create_unix_connection(lambda: connection, str(self._socket))
            else:
                await loop.create_connection(lambda: connection, server.raw_host or "", server.port or 80)


class _Connection(asyncio.Protocol):
    """asyncio gives it bytes, and httptools, which parses them, calls the `on_` methods."""

    def __init__(self) -> None:
        self.is_dropped = False
        self._loop, self._parser = asyncio.get_running_loop(), httptools.HttpResponseParser(self)
        self._socket: asyncio.Transport | None = None
        self._reply: asyncio.Future[HttpReply] | None = None
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        self._received = 0
        self._has_asked = self._ends_at_close = False

    def send(self, request: bytes) -> asyncio.Future[HttpReply]:
        if self.is_dropped or self._socket is None:
            raise ConnectionAbortedError(_CLOSED)
        self._reply, self._received = self._loop.create_future(), 0
        # Written one after another, many episodes' requests wake the server once, and not once each.
        self._loop.call_soon(self._write, self._socket, request)
        return self._reply

    def _write(self, socket: asyncio.Transport, request: bytes) -> None:
        if not self.is_dropped:
            socket.write(request)
            self._has_asked = True

    def drop(self, error: Exception | type[Exception] | None = None) -> None:
        """Close it, and fail the request that it carries."""
        self.is_dropped = True
        if self._reply and not self._reply.done():
            self._reply.set_exception(error or ConnectionAbortedError(_CLOSED))
        if self._socket:
            self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._ends_at_close and not exc:
            self.on_message_complete()
        self.drop(exc or ConnectionResetError("the server hung up"))

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if not self._has_asked:
            self.drop()  # What nobody asked for must not pass for the next reply.
        elif self._received > MAX_REPLY_BYTES:
            self.drop(ReplyTooLargeError)
        else:
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self.drop(ConnectionError(f"its reply is not HTTP ({error})"))

    def on_message_begin(self) -> None:
        if not self._has_asked:
            self.drop()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._ends_at_close = self._headers.keys().isdisjoint((b"content-length", b"transfer-encoding"))

    def on_body(self, chunk: bytes) -> None:
        self._body.append(chunk)

    def on_message_complete(self) -> None:
        headers, body = self._headers, b"".join(self._body)
        self._headers, self._body, self._ends_at_close = {}, [], False
        if (status := self._parser.get_status_code()) < 200:
            return  # The real reply follows.
        reply, self._reply, self._has_asked = self._reply, None, False
        if reply and not reply.done():
            reply.set_result(HttpReply(status, body, headers.get(b"retry-after", b"").decode("latin-1")))
        # A server may refuse a long request before it has read the whole of it.
        if not self._parser.should_keep_alive() or (self._socket and self._socket.get_write_buffer_size()):
            self.drop()


def proxy_for(url: URL) -> str | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(url.host or "") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        raise PolicyError(f"only HTTP proxies work: set {url.scheme.upper()}_PROXY to one, or use NO_PROXY")
    return proxy


def trusted_roots() -> ssl.SSLContext:
    """Some builds of Python find none of the system's, so the default is certifi's."""
    import certifi

    file, folder = os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")
    if folder and not file:
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=file or certifi.where())
