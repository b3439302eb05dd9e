"""A typed client of the service, async and blocking. It needs no torch."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import wraps
from io import BytesIO
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from urllib.parse import quote

import aiohttp
from pydantic_core import from_json, to_json
from yarl import URL

from outrider.core.episode import Reward
from outrider.core.errors import OutriderError, explain
from outrider.core.task import Task
from outrider.inference.pool.backends import BackendStatus
from outrider.inference.transports import proxy_for, trusted_roots
from outrider.rollouts.event_loop import run_to_end
from outrider.service.schema import (
    JobStatus,
    ListedEnvironment,
    ListedTask,
    PolicyStatus,
    Recording,
    ServedEpisode,
)

_WAIT_SECONDS = 5
_RETRY_SECONDS = 0.25
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=900)
_CONNECTION_ERRORS = aiohttp.ClientError, OSError
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class ServiceError(OutriderError):
    """The service refused, with an HTTP `status`, or could not be reached, with None."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class AsyncClient:
    """It waits out a restart or a full queue for `patience` seconds. Event loops may share one."""

    def __init__(self, url: str, token: str | None = None, *, patience: float = 120) -> None:
        self._connection = _ServiceConnection(url, token, patience)
        self._json = self._connection.json

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """There is nothing to release, since no connection outlasts its request."""

    async def submit(
        self,
        environment: str,
        *,
        id: str | None = None,
        split: str = "train",
        limit: int | None = None,
        task_ids: Sequence[str] | None = None,
        tasks: Sequence[Task | Mapping[str, Any]] | None = None,
        samples: int = 1,
        sampling: Mapping[str, Any] | None = None,
        limits: Mapping[str, Any] | None = None,
        seed: int = 0,
        step: int | None = None,
        stop_after_groups: int | None = None,
        carry_from: str | None = None,
        demonstrate: bool = False,
    ) -> str:
        """Start a job, and return its id. The arguments are the fields of `POST /v1/jobs`."""
        body = {name: value for name, value in locals().items() if name != "self" and value is not None}
        # With an id of our own, a repeat after a lost reply starts nothing new.
        body["id"] = id or secrets.token_hex(8)
        return str((await self._json("POST", "/v1/jobs", body=body))["id"])

    async def status(self, job: str) -> JobStatus:
        return JobStatus(**await self._json("GET", _job_path(job)))

    async def episodes(self, job: str, cursor: int = 0) -> AsyncGenerator[ServedEpisode]:
        """Yield each episode once, as it finishes, until the job ends. `cursor` skips that many.

        A job that is held for longer than the client's patience raises its cause.
        """
        held_since: float | None = None
        while True:
            path, query = f"{_job_path(job)}/episodes", {"cursor": cursor, "wait": _WAIT_SECONDS}
            with suppress(*_CONNECTION_ERRORS):
                async with self._connection.request("GET", path, query, is_streamed=True) as reply:
                    # aiohttp's own lines have a limit, which an episode may pass.
                    unread = bytearray()
                    async for chunk in reply.content.iter_any():
                        unread += chunk
                        if b"\n" in chunk:
                            *lines, unread = unread.split(b"\n")
                            for line in lines:
                                cursor += 1
                                yield ServedEpisode.model_validate_json(line)
            status = await self.status(job)
            if status.has_ended and cursor >= status.finished:
                return
            held_since = (held_since or time.monotonic()) if status.error else None
            if held_since and time.monotonic() - held_since >= self._connection.patience:
                raise ServiceError(f"job {job} can't go on: {status.error}", 503)
            await asyncio.sleep(0.1)

    async def cancel(self, job: str, *, purge: bool = False) -> JobStatus:
        """Stop a job. What finished is kept, unless `purge` forgets the job and its episodes."""
        return JobStatus(**await self._json("DELETE", _job_path(job), {"purge": str(purge)}))

    async def purge(self, older_than: float) -> int:
        """Forget the jobs and recordings that ended this many seconds ago or more, and count them."""
        return int((await self._json("DELETE", "/v1/jobs", {"older_than": older_than}))["purged"])

    async def environments(self) -> list[ListedEnvironment]:
        return [ListedEnvironment(**each) for each in await self._json("GET", "/v1/environments")]

    async def tasks(self, environment: str, split: str = "train") -> list[ListedTask]:
        found: list[ListedTask] = []
        path = f"/v1/environments/{quote(environment, safe='')}/tasks"
        while page := await self._json("GET", path, {"split": split, "limit": 10_000, "cursor": len(found)}):
            found += (ListedTask(**each) for each in page)
        return found

    async def policy(self) -> PolicyStatus:
        return PolicyStatus(**await self._json("GET", "/v1/policy"))

    async def pause(self) -> PolicyStatus:
        """Hold new calls to the model, and return once the running ones have ended."""
        return PolicyStatus(**await self._json("POST", "/v1/policy/pause"))

    async def resume(self) -> PolicyStatus:
        return PolicyStatus(**await self._json("POST", "/v1/policy/resume"))

    async def publish(self, version: int, adapter: str | Path | None = None) -> PolicyStatus:
        """Upload a PEFT adapter's folder, or with none declare that the back ends have new weights."""
        files = await asyncio.to_thread(_read_adapter, Path(adapter)) if adapter else {}
        return PolicyStatus(
            **await self._json("POST", "/v1/policy/publish", form={"version": version, **files})
        )

    async def backends(self) -> list[BackendStatus]:
        return [BackendStatus(**each) for each in await self._json("GET", "/v1/backends")]

    async def add_backend(self, kind: str, url: str, *, model: str | None = None) -> BackendStatus:
        body = {"kind": kind, "url": url, "model": model}
        return BackendStatus(**await self._json("POST", "/v1/backends", body=body))

    async def remove_backend(self, id: str) -> None:
        await self._json("DELETE", f"/v1/backends/{quote(id, safe='')}")

    async def record(
        self,
        task_id: str = "recorded",
        *,
        group: str | None = None,
        sample: int = 0,
        temperature: float = 1.0,
        seed: int | None = None,
    ) -> Recording:
        """Begin an episode that another agent drives, through the `base_url` returned."""
        body = {
            "task_id": task_id,
            "group": group,
            "sample": sample,
            "temperature": temperature,
            "seed": seed,
        }
        return Recording(**await self._json("POST", "/v1/recordings", body=body))

    async def finish(
        self, recording: Recording, reward: Reward | float | None = None, *, error: str | None = None
    ) -> ServedEpisode:
        """End a recording with its reward, or with an error if it must not be trained on."""
        body = {"reward": reward, "error": error}
        return ServedEpisode(**await self._json("POST", f"/v1/recordings/{recording.id}/reward", body=body))


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Awaitable[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(method)
    def call(self: "Client", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        return run_to_end(method(self._client, *arguments, **named))

    return call


class Client:
    """`AsyncClient`'s methods, blocking. Threads may share one."""

    def __init__(self, url: str, token: str | None = None, *, patience: float = 120) -> None:
        self._client = AsyncClient(url, token, patience=patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def episodes(self, job: str, cursor: int = 0) -> Iterator[ServedEpisode]:
        """Yield each episode once, as it finishes, until the job ends. `cursor` skips that many."""
        stream = self._client.episodes(job, cursor)
        try:
            while episode := run_to_end(anext(stream, None)):
                yield episode
        finally:
            run_to_end(stream.aclose())

    close = _blocking(AsyncClient.close)
    submit = _blocking(AsyncClient.submit)
    status = _blocking(AsyncClient.status)
    cancel = _blocking(AsyncClient.cancel)
    purge = _blocking(AsyncClient.purge)
    environments = _blocking(AsyncClient.environments)
    tasks = _blocking(AsyncClient.tasks)
    policy = _blocking(AsyncClient.policy)
    pause = _blocking(AsyncClient.pause)
    resume = _blocking(AsyncClient.resume)
    publish = _blocking(AsyncClient.publish)
    backends = _blocking(AsyncClient.backends)
    add_backend = _blocking(AsyncClient.add_backend)
    remove_backend = _blocking(AsyncClient.remove_backend)
    record = _blocking(AsyncClient.record)
    finish = _blocking(AsyncClient.finish)


class _ServiceConnection:
    """Every request of the client's is safe to repeat, so any may be tried again for `patience` seconds.

    Each has a connection of its own, which ties the client to no event loop. A job takes only a few.
    """

    def __init__(self, url: str, token: str | None, patience: float) -> None:
        try:
            self._address = URL(url.rstrip("/").removesuffix("/v1"))
        except ValueError:
            self._address = URL()
        if self._address.scheme not in ("http", "https") or not self._address.host:
            raise OutriderError(f"the service's URL {url!r} should look like http://localhost:8700")
        if token and not (token.isascii() and token.isprintable()):
            raise OutriderError("the service's token holds a line break or a character that no token has")
        self.url, self.patience = str(self._address.with_user(None)), patience
        # A login in the URL takes the same header.
        self._headers = {"Authorization": f"Bearer {token}"} if token and not self._address.user else {}
        self._proxy, self._has_answered = proxy_for(self._address), False
        self._roots = trusted_roots() if self._address.scheme == "https" else True

    async def json(
        self, method: str, path: str, query: Mapping[str, Any] | None = None, **content: Any
    ) -> Any:
        async with self.request(method, path, query, **content) as response:
            return from_json(await response.read() or b"null")

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None,
        *,
        body: Mapping[str, Any] | None = None,
        form: Mapping[str, Any] | None = None,
        is_streamed: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a reply of success, whose body has arrived unless it `is_streamed`."""
        url = URL(f"{self._address}{path}", encoded=True).with_query(query)
        options: dict[str, Any] = {"headers": self._headers, "proxy": self._proxy, "allow_redirects": False}
        give_up = time.monotonic() + self.patience
        while True:
            connector = aiohttp.TCPConnector(force_close=True, ssl=self._roots)
            async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as session:
                try:
                    response = await session.request(method, url, data=_encoded(body, form), **options)
                    self._has_answered, is_success = True, 200 <= response.status < 300
                    content = b"" if is_streamed and is_success else await response.read()
                except _CONNECTION_ERRORS as error:
                    failure = ServiceError(
                        f"can't reach {self.url} ({explain(error)}): is `outrider serve` running?"
                    )
                    # An address that has never answered is more likely mistyped than restarting.
                    pause = _RETRY_SECONDS if self._has_answered else None
                else:
                    if is_success:
                        async with response:
                            yield response
                        return
                    failure = ServiceError(
                        f"{self.url} refused: {_detail(content, response.status)}", response.status
                    )
                    pause = int(wait) if (wait := response.headers.get("Retry-After", "")).isdigit() else None
            if pause is None or time.monotonic() + pause > give_up:
                raise failure
            await asyncio.sleep(pause)


def _encoded(body: Mapping[str, Any] | None, form: Mapping[str, Any] | None) -> object:
    """Sending uses up a payload, so each attempt makes its own."""
    if form:
        return {name: BytesIO(part) if isinstance(part, bytes) else str(part) for name, part in form.items()}
    if body:
        # A number that is not finite goes as text, so that the service can name it in its refusal.
        text = to_json(body, inf_nan_mode="strings")
        return aiohttp.BytesIOPayload(BytesIO(text), content_type="application/json")
    return None


def _detail(content: bytes, status: int) -> str:
    try:
        return str(from_json(content)["detail"])
    except (ValueError, LookupError, TypeError):
        return f"status {status}"


def _read_adapter(folder: Path) -> dict[str, bytes]:
    names = {"config": "adapter_config.json", "weights": "adapter_model.safetensors"}
    try:
        return {field: (folder / name).read_bytes() for field, name in names.items()}
    except OSError as error:
        raise OutriderError(f"{folder} is not a PEFT adapter's folder: {error}") from None


def _job_path(job: str) -> str:
    return f"/v1/jobs/{quote(job, safe='')}"
