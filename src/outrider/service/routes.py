"""The routes for jobs, environments, the policy, back ends and operations."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Query, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from outrider.inference.pool.backends import BackendSpec, BackendStatus
from outrider.inference.pool.pool import Pool
from outrider.service.catalog import Catalog
from outrider.service.control import PolicyControl
from outrider.service.guards import UPLOAD_PATH
from outrider.service.jobs import Jobs
from outrider.service.scheduler import Scheduler
from outrider.service.schema import (
    MAX_VERSION,
    JobRequest,
    JobStatus,
    ListedEnvironment,
    ListedTask,
    PolicyStatus,
    RequestError,
    Split,
    check_job_size,
)

JSON_LINES = "application/x-ndjson"
Seconds = Annotated[float, Query(ge=0, le=3600)]
Position = Annotated[int, Query(ge=0, lt=2**62)]
PageSize = Annotated[int, Query(ge=1, le=10_000)]


class _JobRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def counting_first(request: Request) -> Response:
            """Parsed, a million tasks would take ten times their size."""
            check_job_size((await request.body()).count(b'"prompt"'))
            return await handle(request)

        return counting_first


def job_router(jobs: Jobs) -> APIRouter:
    router = APIRouter(prefix="/v1/jobs", tags=["jobs"], route_class=_JobRoute)

    @router.post("", status_code=202)
    async def submit_job(body: JobRequest) -> JobStatus:
        """The same id again starts nothing new."""
        return await jobs.submit(body)

    @router.get("")
    async def list_jobs(limit: PageSize = 100) -> list[JobStatus]:
        """The newest come first."""
        return await jobs.newest(limit)

    @router.delete("")
    async def purge_jobs(older_than: Annotated[float, Query(ge=0, le=1e10)]) -> dict[str, int]:
        """Forget the jobs and recordings that ended at least this many seconds ago."""
        return {"purged": await jobs.purge_older(older_than)}

    @router.get("/{id}")
    async def read_job(id: str) -> JobStatus:
        return await jobs.status(id)

    @router.get("/{id}/episodes", response_class=Response, responses={200: {"content": {JSON_LINES: {}}}})
    async def read_episodes(id: str, cursor: Position = 0, wait: Seconds = 0) -> Response:
        """One episode a line, in an order that never changes. `cursor` is the number of lines already read.

        With `wait`, the reply goes on until the job ends or no episode has come for that many seconds.
        """
        await jobs.status(id)
        return StreamingResponse(jobs.lines(id, cursor, wait), media_type=JSON_LINES)

    @router.delete("/{id}")
    async def cancel_job(id: str, purge: bool = False) -> JobStatus:
        """What finished is kept, unless `purge` is set."""
        return await (jobs.purge if purge else jobs.cancel)(id)

    return router


def environment_router(catalog: Catalog) -> APIRouter:
    router = APIRouter(prefix="/v1/environments", tags=["environments"])

    @router.get("")
    async def list_environments() -> list[ListedEnvironment]:
        return list(catalog.listed.values())

    @router.get("/{name}/tasks")
    async def list_tasks(
        name: str, split: Split = "train", cursor: Position = 0, limit: PageSize = 1000
    ) -> list[ListedTask]:
        page = list((await catalog.tasks(name, split)).values())[cursor : cursor + limit]
        return [ListedTask(id=t.id, prompt=t.prompt, topic=t.topic, cluster=t.cluster) for t in page]

    return router


def policy_router(control: PolicyControl, pool: Pool) -> APIRouter:
    router = APIRouter(tags=["policy"])

    @router.get("/v1/policy")
    async def read_policy() -> PolicyStatus:
        return control.policy()

    @router.post("/v1/policy/pause")
    async def pause_policy(wait: Seconds = 300) -> PolicyStatus:
        """Hold new calls to the model, and answer once the running ones have ended, or 409 after `wait`."""
        return await control.pause(wait)

    @router.post("/v1/policy/resume")
    async def resume_policy() -> PolicyStatus:
        return await control.resume()

    @router.post(UPLOAD_PATH)
    async def publish_policy(
        version: Annotated[int, Form(ge=0, le=MAX_VERSION)],
        config: Annotated[UploadFile | None, File()] = None,
        weights: Annotated[UploadFile | None, File()] = None,
    ) -> PolicyStatus:
        """Upload a PEFT adapter's two files, or with neither declare that the back ends have new weights."""
        if config and weights:
            files = {"adapter_config.json": config.file, "adapter_model.safetensors": weights.file}
            return await control.publish(version, files)
        if config or weights:
            raise RequestError(422, "an adapter needs both `config` and `weights`")
        return await control.publish(version, {})

    @router.get("/v1/backends")
    async def list_backends() -> list[BackendStatus]:
        return pool.statuses()

    @router.post("/v1/backends", status_code=201)
    async def add_backend(body: BackendSpec) -> BackendStatus:
        return await control.add_backend(body)

    @router.delete("/v1/backends/{id}", status_code=204)
    async def remove_backend(id: str) -> None:
        """Its episodes move to the others."""
        await control.remove_backend(id)

    return router


def operations_router(scheduler: Scheduler, pool: Pool | None) -> APIRouter:
    """`pool` is None where nothing that is served needs a model."""
    router = APIRouter(tags=["operations"])

    @router.get("/healthz")
    async def read_health() -> dict[str, str]:
        """503, with the cause, while no episode can start or none succeeds."""
        if trouble := scheduler.trouble:
            raise RequestError(503, trouble, retry_after=5)
        if scheduler.workers and not scheduler.workers.alive:
            raise RequestError(503, "no Ray worker is alive: see `ray status`", retry_after=5)
        if pool and all(backend.state == "dead" for backend in pool.statuses()):
            raise RequestError(503, "no back end is alive: start or add one", retry_after=5)
        if failure := scheduler.failure:
            raise RequestError(503, failure, retry_after=5)
        if scheduler.only_errors:
            raise RequestError(503, "the latest episodes have all failed: see the log", retry_after=5)
        return {"status": "ok"}

    @router.get("/metrics", response_class=Response)
    async def read_metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
