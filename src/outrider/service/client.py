"""A typed client of the service, async and blocking."""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar
from urllib.parse import quote

import httpx

from outrider.core.episode import Reward
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.inference.pool.pool import BackendStatus
from outrider.rollouts.event_loop import run_to_end
from outrider.service.connection import Connection, ServiceError
from outrider.service.schema import (
    JobStatus,
    ListedEnvironment,
    ListedTask,
    PolicyStatus,
    Recording,
    ServedEpisode,
)

_WAIT_SECONDS = 5
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class AsyncClient:
    """It waits out a restart or a full queue for `patience` seconds. Use it in an `async with` block."""

    def __init__(self, url: str, token: str | None = None, *, patience: float = 120) -> None:
        self._connection = Connection(url, token, patience)
        self._json = self._connection.json

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._connection.close()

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
        return str((await self._json("POST", "/v1/jobs", json=body))["id"])

    async def status(self, job: str) -> JobStatus:
        return JobStatus(**await self._json("GET", _job_path(job)))

    async def episodes(self, job: str, cursor: int = 0) -> AsyncGenerator[ServedEpisode]:
        """Yield each episode once, as it finishes, until the job ends. `cursor` skips that many.

        A job that is held for longer than the client's patience raises its cause.
        """
        held_since: float | None = None
        while True:
            with suppress(httpx.TransportError):
                query = {"cursor": cursor, "wait": _WAIT_SECONDS}
                async with self._connection.stream(
                    "GET", f"{_job_path(job)}/episodes", params=query
                ) as reply:
                    async for line in reply.aiter_lines():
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
        return JobStatus(**await self._json("DELETE", _job_path(job), params={"purge": purge}))

    async def purge(self, older_than: float) -> int:
        """Forget the jobs and recordings that ended this many seconds ago or more, and count them."""
        return int((await self._json("DELETE", "/v1/jobs", params={"older_than": older_than}))["purged"])

    async def environments(self) -> list[ListedEnvironment]:
        return [ListedEnvironment(**each) for each in await self._json("GET", "/v1/environments")]

    async def tasks(self, environment: str, split: str = "train") -> list[ListedTask]:
        found: list[ListedTask] = []
        path, query = (
            f"/v1/environments/{quote(environment, safe='')}/tasks",
            {"split": split, "limit": 10_000},
        )
        while page := await self._json("GET", path, params=query | {"cursor": len(found)}):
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
        files = await asyncio.to_thread(_read_adapter, Path(adapter)) if adapter else None
        reply = await self._json("POST", "/v1/policy/publish", data={"version": version}, files=files)
        return PolicyStatus(**reply)

    async def backends(self) -> list[BackendStatus]:
        return [BackendStatus(**each) for each in await self._json("GET", "/v1/backends")]

    async def add_backend(self, kind: str, url: str, *, model: str | None = None) -> BackendStatus:
        body = {"kind": kind, "url": url, "model": model}
        return BackendStatus(**await self._json("POST", "/v1/backends", json=body))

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
        return Recording(**await self._json("POST", "/v1/recordings", json=body))

    async def finish(
        self, recording: Recording, reward: Reward | float | None = None, *, error: str | None = None
    ) -> ServedEpisode:
        """End a recording with its reward, or with an error if it must not be trained on."""
        body = {"reward": reward, "error": error}
        return ServedEpisode(**await self._json("POST", f"/v1/recordings/{recording.id}/reward", json=body))


def _read_adapter(folder: Path) -> dict[str, bytes]:
    names = {"config": "adapter_config.json", "weights": "adapter_model.safetensors"}
    try:
        return {field: (folder / name).read_bytes() for field, name in names.items()}
    except OSError as error:
        raise OutriderError(f"{folder} is not a PEFT adapter's folder: {error}") from None


def _job_path(job: str) -> str:
    return f"/v1/jobs/{quote(job, safe='')}"


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Awaitable[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(method)
    def call(self: "Client", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        return run_to_end(method(self._client, *arguments, **named))

    return call


class Client:
    """`AsyncClient`'s methods, blocking. Threads may share one. Use it in a `with` block."""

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
