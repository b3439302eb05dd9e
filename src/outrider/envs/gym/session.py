"""One episode's requests to a resources server, whose state hangs on the episode's cookies."""

import json
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote
from uuid import uuid4

import aiohttp

from outrider import OutriderError

MAX_REPLY_BYTES = 32 * 2**20
_CLOSE_SECONDS = 10


class Answer(NamedTuple):
    route: str
    status: int
    text: str

    def fields(self) -> dict[str, Any]:
        """Return a good reply's object. A bad one's text may repeat the row's answer, so it is left out."""
        try:
            body = json.loads(self.text)
        except (ValueError, RecursionError):
            body = None
        if self.status == 200 and isinstance(body, dict):
            return body
        cause = "a reply that is not a JSON object" if self.status == 200 else f"status {self.status}"
        match body:
            case {"detail": [{"loc": list(field), "msg": str(message)}, *_]}:
                cause += f", {'.'.join(map(str, field))}: {message}"
        raise OutriderError(f"the Gym server failed on /{self.route} ({cause}): see its log")


def open_client() -> aiohttp.ClientSession:
    """Share connections but no cookies. None idles for long: a POST on a stale one can't be repeated."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


class Session:
    def __init__(self, client: aiohttp.ClientSession, server: str) -> None:
        self._client, self._server = client, server.rstrip("/")
        self._cookies: dict[str, str] = {}
        self._ids = {"resources_session_id": uuid4().hex, "episode_id": {"rollout_id": uuid4().hex}}
        self._closing: tuple[str, dict[str, Any]] | None = None

    async def open(self, row: dict[str, Any], task_id: str) -> dict[str, Any] | None:
        """Start in whichever form the server takes. For the Gymnasium form, return the reply to `/reset`."""
        self._closing = "close_session", self._ids
        seeded = await self.post("seed_session", row)
        if seeded.status == 404:
            self._closing = None
            start = (await self.post("reset", row)).fields()
            if (start.get("info") or {}).get("supports_explicit_close"):
                self._closing = "close", {}
            return start
        if seeded.status == 422:
            data = {key: value for key, value in row.items() if key != "responses_create_params"}
            typed = self._ids | {"task_id": {"taskset": "outrider", "task_id": task_id}, "task_data": data}
            again = await self.post("seed_session", typed)
            # A classic server that ignores unknown fields would answer too, but not with the id.
            if again.status == 200 and again.fields().get("resources_session_id"):
                return None
        seeded.fields()
        return None

    async def close(self) -> None:
        """Let the server free its state. Many have no way to, and a score that was given stands."""
        if self._closing:
            with suppress(OutriderError):
                await self.post(*self._closing, seconds=_CLOSE_SECONDS)

    async def post(self, route: str, body: dict[str, Any], seconds: float | None = None) -> Answer:
        try:
            async with self._client.post(
                f"{self._server}/{quote(route, safe='')}",
                json=body,
                cookies=self._cookies,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds),
            ) as reply:
                self._cookies |= {name: cookie.value for name, cookie in reply.cookies.items()}
                data = bytearray()
                async for chunk in reply.content.iter_any():
                    data += chunk
                    if len(data) > MAX_REPLY_BYTES:
                        raise OutriderError(f"the Gym server's /{route} gave over {MAX_REPLY_BYTES:,} bytes")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise OutriderError(f"the Gym server did not answer /{route} ({type(error).__name__})") from None
        return Answer(route, reply.status, data.decode(errors="replace"))
