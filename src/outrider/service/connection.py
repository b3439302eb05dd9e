"""The client's connection to a service: requests that outlast a restart or a full queue."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import httpx
from pydantic_core import to_json

from outrider.core.errors import OutriderError, explain

_RETRY_SECONDS = 0.25
_READ_SECONDS = 900


class ServiceError(OutriderError):
    """The service refused, with an HTTP `status`, or could not be reached, with None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """Every request of the client's is safe to repeat, so any may be tried again for `patience` seconds."""

    def __init__(self, url: str, token: str | None, patience: float) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise OutriderError(f"the service's URL {url!r} should look like http://localhost:8700")
        if token and not (token.isascii() and token.isprintable()):
            raise OutriderError("the service's token holds a line break or a character that no token has")
        self.url, self.patience = str(address.copy_with(userinfo=b"")), patience
        self._has_answered = False
        self._http = httpx.AsyncClient(
            base_url=address,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=httpx.Timeout(_READ_SECONDS, connect=10),
            limits=httpx.Limits(max_connections=None),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def json(self, method: str, path: str, **content: Any) -> Any:
        response = await self._send(method, path, False, content)
        return response.json() if response.content else None

    @asynccontextmanager
    async def stream(self, method: str, path: str, **content: Any) -> AsyncIterator[httpx.Response]:
        response = await self._send(method, path, True, content)
        try:
            yield response
        finally:
            await response.aclose()

    async def _send(self, method: str, path: str, stream: bool, content: dict[str, Any]) -> httpx.Response:
        if "json" in content:
            # A number that is not finite goes as text, so that the service can name it in its refusal.
            body = to_json(content["json"], inf_nan_mode="strings")
            content = {"content": body, "headers": {"Content-Type": "application/json"}}
        give_up = time.monotonic() + self.patience
        while True:
            pause = _RETRY_SECONDS
            try:
                response = await self._http.send(
                    self._http.build_request(method, path, **content), stream=stream
                )
                self._has_answered = True
                if response.is_success:
                    return response
                await response.aread()
                failure = ServiceError(f"{self.url} refused: {_detail(response)}", response.status_code)
                if not (wait := response.headers.get("Retry-After", "")).isdigit():
                    raise failure
                pause = int(wait)
            except httpx.TransportError as error:
                failure = ServiceError(
                    f"can't reach {self.url} ({explain(error)}): is `outrider serve` running?"
                )
                # An address that has never answered is more likely mistyped than restarting.
                if not self._has_answered:
                    raise failure from None
            if time.monotonic() + pause > give_up:
                raise failure
            await asyncio.sleep(pause)


def _detail(response: httpx.Response) -> str:
    try:
        return str(response.json()["detail"])
    except (ValueError, LookupError, TypeError):
        return f"status {response.status_code}"
