"""What every request must pass: its host, its origin, its account or token, and its size."""

import asyncio
import os
import re
import secrets
import socket
import struct
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from outrider.service.schema import RequestError
from outrider.service.wire import error_body

MAX_BODY_BYTES = 32 << 20
MAX_ADAPTER_BYTES = 4 << 30
MAX_ASKING_BYTES = 4 << 20
_LINGER_SECONDS = 30
UPLOAD_PATH = "/v1/policy/publish"
# A recording's address is itself a secret, so the agent that it is given to needs no token.
_OPEN_PATHS = re.compile(
    r"/healthz|/v1/recordings/[\w-]+(/v1)?/"
    r"(chat/completions|models|responses(/[\w-]+)?|messages(/count_tokens)?)"
)
# The page holds no data, and must load before it can ask for a token.
_PAGE_PATHS = re.compile(r"/|/page/[\w.]+")
_ASKING_PATHS = re.compile(r"/v1/(ask|ask-each|chat/completions|documents|feedback|models(/[^/]+)?)")
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
Address = tuple[str, int]
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, _ANY = 4, 20, 1, 0xFFFFFFFF
# From sock_diag(7): a header and `inet_diag_req_v2`; then a header's type and parts of `inet_diag_msg`.
_REQUEST = struct.Struct("=IHH8x BB2xI 4s16s16s4xII")
_REPLY = struct.Struct("=4xH10x 4x 4s44x 12xII")
_latest_client = os.getpid()


class RequestGuard:
    """Checking `Host` and `Origin` keeps a web page from driving a service on its reader's loopback."""

    def __init__(
        self, app: ASGIApp, token: str | None, ask_token: str | None, hosts: Collection[str]
    ) -> None:
        self._app, self._token, self._ask_token = app, token, ask_token
        own = "localhost", "127.0.0.1", "::1", *([socket.gethostname()] if token or ask_token else ())
        self._hosts = {host.lower() for host in (*own, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        allowed, received = MAX_ADAPTER_BYTES if scope["path"] == UPLOAD_PATH else MAX_BODY_BYTES, 0
        allowed = MAX_ASKING_BYTES if _ASKING_PATHS.fullmatch(scope["path"]) else allowed
        too_large = f"the body may hold {allowed >> 20:,} MiB"

        headers, is_refused = Headers(scope=scope), False
        is_sending = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > 0

        async def counted() -> Message:
            nonlocal received, is_sending
            message = await receive()
            received, is_sending = received + len(message.get("body", b"")), message.get("more_body", False)
            if received > allowed:
                raise HTTPException(413, too_large)
            return message

        async def lingering(message: Message) -> None:
            """Closing on a client that is still sending resets its connection, and the refusal is lost."""
            nonlocal is_refused
            is_refused |= message.get("status", 0) >= 400
            if is_refused and is_sending and "body" in message and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_LINGER_SECONDS):
                        while (await receive()).get("more_body"):
                            pass
                message = {"type": "http.response.body"}
            await send(message)

        try:
            self._check(scope, headers)
            if int(headers.get("content-length", 0)) > allowed:
                raise RequestError(413, too_large)
        except RequestError as error:
            await refusal(error, scope["path"])(scope, receive, lingering)
        else:
            await self._app(scope, counted, lingering)

    def _check(self, scope: Scope, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if _host_name(host) not in {*self._hosts, scope["server"][0]}:
            raise RequestError(403, "the Host header is foreign: start the service with --allow-host NAME")
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            raise RequestError(403, "the Origin header is foreign")
        if _OPEN_PATHS.fullmatch(scope["path"]):
            return
        # With any token the account counts for nothing: a proxy in front would lend it to everyone.
        if self._token or self._ask_token:
            self._check_token(scope["path"], headers)
        elif not is_same_account(scope):
            is_asking = _PAGE_PATHS.fullmatch(scope["path"]) or _ASKING_PATHS.fullmatch(scope["path"])
            variable = "OUTRIDER_ASK_TOKEN" if is_asking else "OUTRIDER_SERVICE_TOKEN"
            cause = "the service belongs to another account"
            raise RequestError(403, f"{cause}: to share it, start it with a token in {variable}")

    def _check_token(self, path: str, headers: Headers) -> None:
        if _PAGE_PATHS.fullmatch(path) or _bears(headers, self._token):
            return
        if not _bears(headers, self._ask_token):
            error = RequestError(401, "send the service's token, as `Authorization: Bearer TOKEN`")
            error.headers["WWW-Authenticate"] = "Bearer"
            raise error
        if not _ASKING_PATHS.fullmatch(path):
            raise RequestError(403, "this token is only for asking: other routes need OUTRIDER_SERVICE_TOKEN")


def _bears(headers: Headers, token: str | None) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return bool(
        token and scheme.lower() == "bearer" and secrets.compare_digest(given.encode(), token.encode())
    )


def refusal(error: RequestError, path: str) -> JSONResponse:
    message = str(error).encode(errors="replace").decode()
    return JSONResponse(error_body(path, error.status, message), error.status, error.headers)


def is_same_account(scope: Mapping[str, Any]) -> bool:
    """Say whether an ASGI request comes from this account, or from root, which can read any file anyway.

    Every account on a machine can reach a loopback port.
    """
    client, server = scope["client"], scope["server"]
    if not (client and server):
        return False
    if sys.platform == "linux":
        with suppress(OSError):
            return _owner(client, server) in (os.geteuid(), 0)
    return _is_held_by_own_process(client, server)


def _owner(client: Address, server: Address) -> int | None:
    """Ask Linux who owns the client's socket. This takes microseconds, however many sockets are open."""
    family = socket.AF_INET6 if ":" in client[0] else socket.AF_INET
    ports = struct.pack("!HH", client[1], server[1])
    hosts = (socket.inet_pton(family, host) for host, _ in (client, server))
    header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ANY, ports, *hosts, _ANY, _ANY))
        kind, found, owner, inode = _REPLY.unpack_from(kernel.recv(4096).ljust(_REPLY.size))
    if kind != _SOCK_DIAG_BY_FAMILY:
        raise OSError("the kernel does not know the socket, or can't be asked")
    # A closed socket has no inode, and passes for root's. One that is gone may be mistaken for a listener.
    return int(owner) if inode and found == ports else None


def _is_held_by_own_process(client: Address, server: Address) -> bool:
    import psutil

    global _latest_client
    account = psutil.Process().username()
    for pid in _latest_client, *reversed(psutil.pids()):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            held = process.net_connections("tcp") if process.username() == account else ()
            if any((each.laddr, each.raddr) == (tuple(client), tuple(server)) for each in held):
                _latest_client = pid
                return True
    return False


def _host_name(header: str) -> str | None:
    try:
        return None if "@" in header else urlsplit(f"//{header}").hostname
    except ValueError:
        return None
