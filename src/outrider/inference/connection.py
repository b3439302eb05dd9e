"""HTTP to one address that the user named, and what its errors mean, in any provider's shape and wording.

It follows no redirect, and reads no key by itself.
"""

import asyncio
import base64
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from pydantic_core import to_json
from yarl import URL

from outrider.core.errors import OutriderError, PolicyError, explain
from outrider.inference.transports import NO_ANSWER, ReplyTooLargeError, Transport, open_transport

MAX_RETRY_AFTER = 120.0
PROBE_TIMEOUT = 20.0
UNAVAILABLE = {502, 503, 504}
_TRANSIENT_STATUSES = {408, 409, 425, 429, *range(500, 600)} - {501, 505}
_BUSY = {429, 529}
# A key with its middle starred out, an account's id, a login in a URL, and a socket's address.
_PRIVATE = re.compile(
    r"(?<![\w-])[\w-]*\*{4,}[\w-]*|\b(org|proj|user)[-_][A-Za-z0-9]{16,}|(?<=//)[^/\s@]+(?=@)"
    r"|\('[\d.:a-f]+', \d[\d, ]*\)"
)
_QUOTED_CHARS = 400
CONTEXT_FULL = re.compile(
    r"context[ _](length|size|window|limit)|maximum (model|prompt|input) length|(prompt|input) (is )?too long"
    r"|input tokens? (count .{0,30})?exceed|reduce the length of the messages|exceeded model token limit",
    re.I,
)
# Gemini speaks of quota and billing when a minute's share is spent too, so those words prove nothing.
_NO_USE_WAITING = re.compile(
    r"insufficient[ _](quota|balance|credits)|billing_(hard_limit|not_active)|credits? (are depleted|balance)"
    r"|per[ _-]?day|(daily|weekly|monthly) (\w+ ){0,2}(limit|quota)|spend(ing)?[ _](cap|limit)"
    r"|limit: 0\b(?!\.\d)|request too large",
    re.I,
)
_BAD_REQUEST = re.compile(r"invalid_(request|api_key|prompt)|authentication|permission|not_found", re.I)


class TransientError(PolicyError):
    """A failure that may be gone on the next attempt, or at another back end."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after

    def pause(self, attempt: int) -> float:
        """Return the seconds to wait after this many failed attempts."""
        if self.retry_after is not None:
            return self.retry_after
        if self.status in _BUSY:
            # Four waits outlast the minute by which quotas are counted.
            return min(40, 2.2 * 2**attempt) * random.uniform(1, 1.15)
        return random.uniform(0, min(30, 0.25 * 2**attempt))


@dataclass(frozen=True)
class ErrorReply:
    """`status` is the one that is meant: a gateway sends 200 before it knows, and the truth in the body."""

    status: int
    words: str


@dataclass(slots=True)
class Response:
    status: int
    content: bytes
    retry_after: str
    sent_bytes: int

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")

    def error(self) -> ErrorReply:
        return read_error(self.status, self.text)


class ServerConnection:
    """`suffix` is a route that users often leave on the URL. `address` is the URL without credentials.

    With a Unix `socket`, requests go there. No URL can name one, since a service takes URLs from its clients.
    With an `alias`, errors say that in place of the address, since they are stored and shared.
    """

    def __init__(
        self,
        base_url: str,
        api_key: str | None = None,
        suffix: str = "",
        socket: Path | None = None,
        alias: str = "",
    ) -> None:
        url, self._socket = _parse(base_url), socket
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise OutriderError("the API key holds a line break or a character that no key has")
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        login = ""
        if url.user or url.password:
            login = base64.b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            self.headers = {"Authorization": f"Basic {login}"}
        long_values = [value for value in url.query.values() if len(value) >= 8]
        self._secrets = [*filter(None, [api_key, login, url.password, url.raw_query_string, *long_values])]
        self.address = str(url.origin()) + url.raw_path.rstrip("/").removesuffix(suffix)
        self.name = alias or self.address
        places = (self.address, url.host_port_subcomponent, url.raw_host) if alias else ()
        self._places = [re.compile(rf"(?<![\w.-]){re.escape(place)}(:\d+)?\b") for place in places if place]
        self._query = f"?{url.raw_query_string}" if url.raw_query_string else ""
        self._routes: dict[str, URL] = {}
        self._transport: Transport | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def _url(self, name: str) -> URL:
        if name not in self._routes:
            self._routes[name] = URL(urljoin(f"{self.address}/", name) + self._query, encoded=True)
        return self._routes[name]

    async def request(self, route: str, body: object = None, seconds: float = PROBE_TIMEOUT) -> Response:
        """POST the body, or GET if there is none. Raise `TransientError` if no whole answer comes."""
        if self._transport is None or self._loop is not asyncio.get_running_loop():
            headers = {"Content-Type": "application/json", "User-Agent": "outrider", **self.headers}
            self._transport = open_transport(URL(self.address), headers, self._socket)
            self._loop = asyncio.get_running_loop()
        data = None if body is None else to_json(body)
        try:
            reply = await self._transport.send(self._url(route), data, seconds)
        except NO_ANSWER as error:
            raise TransientError(f"{self.name} did not answer: {self.quote(explain(error))}") from None
        except ReplyTooLargeError as error:
            raise PolicyError(f"{self.name} sent a reply of {error}") from None
        return Response(*reply, len(data or b""))

    def request_now(self, route: str, seconds: float) -> Response:
        """GET on a connection and a thread of its own, since this thread may be running an event loop."""
        apart = copy(self)

        async def once() -> Response:
            try:
                return await apart.request(route, None, seconds)
            finally:
                await apart.close()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, once()).result()

    def failure(self, response: Response) -> PolicyError:
        """Return the error for a reply that is no success: a `TransientError` if it is worth another try."""
        error = response.error()
        status = "with an error" if response.ok else response.status
        problem = f"{self.name} answered {status}: {self.quote(error.words)}"
        if error.status not in _TRANSIENT_STATUSES:
            return PolicyError(problem)
        wait = _retry_after(response.retry_after)
        if wait is None and _NO_USE_WAITING.search(error.words if response.ok else response.text):
            return PolicyError(f"{problem} (a short wait would not help)")
        if wait is not None and wait > MAX_RETRY_AFTER:
            return PolicyError(f"{problem} (it asks to wait {wait:.0f} s)")
        return TransientError(problem, error.status, wait)

    def quote(self, text: str) -> str:
        """Servers echo a refused key, and errors are stored with the run."""
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        text = _PRIVATE.sub("[hidden]", text[: 4 * _QUOTED_CHARS])
        for place in self._places:
            text = place.sub("[address]", text)
        return " ".join(text.split())[:_QUOTED_CHARS]

    async def close(self) -> None:
        """Fail the requests in flight. A later request connects again."""
        transport, self._transport = self._transport, None
        if transport is not None and self._loop is asyncio.get_running_loop():
            await transport.close()


def error_in(body: Any) -> Any:
    """Find the error in a reply. Gemini wraps it in a list, and OpenRouter may put it in the choice."""
    if isinstance(body, list) and body:
        body = body[0]
    if not isinstance(body, dict):
        return None
    if body.get("object") == "error":
        return body
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    return body.get("error") or (choice.get("error") if isinstance(choice, dict) else None)


def read_error(status: int, text: str) -> ErrorReply:
    """Keep the message and the codes. The rest of a body may name the user's account."""
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = None
    error = error_in(body) or body
    if not isinstance(error, dict) or not isinstance(error.get("message"), str):
        error = {"message": error if isinstance(error, str) else text}
    code, metadata = error.get("code"), error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    notes = (upstream, error.get("param"), code if isinstance(code, str) else error.get("type"))
    words = " ".join([error["message"], *(f"({note})" for note in notes if note)])
    if not 200 <= status < 300:
        return ErrorReply(status, words)
    if re.fullmatch("[45][0-9][0-9]", str(code)):
        return ErrorReply(int(str(code)), words)
    if re.search("rate.?limit", words, re.I):
        return ErrorReply(429, words)
    return ErrorReply(400 if _BAD_REQUEST.search(words) or CONTEXT_FULL.search(words) else 502, words)


def _parse(base_url: str) -> URL:
    try:
        url = URL(base_url.strip())
        if url.scheme in ("http", "https") and url.host and url.port and url.raw_host:
            url.raw_host.encode("idna")
            return url
    except ValueError:
        pass
    shown = re.sub(r"[^/]*@|\?.*", "", base_url)
    raise OutriderError(f"the base URL {shown!r} should look like http://localhost:8000/v1")


def _retry_after(header: str) -> float | None:
    """Read the header in either of its forms: seconds, or a date."""
    if re.fullmatch(r"\d+(\.\d+)?", header.strip()):
        return float(header)
    try:
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    except ValueError:
        return None
