"""Accepting, reading, cancelling and purging jobs."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.rollouts.limits import Limits
from outrider.service.catalog import Catalog, plan_groups
from outrider.service.scheduler import ActiveJob, Scheduler
from outrider.service.schema import MAX_JOB_EPISODES, JobRequest, JobStatus, RequestError, check_job_size
from outrider.service.state import State, StateDatabase

logger = logging.getLogger(__name__)
MAX_ACTIVE_JOBS = 4096
_KEPT_BY_CARRYING = "environment", "samples", "sampling", "limits", "demonstrate"


class Jobs:
    def __init__(
        self, state: State, catalog: Catalog, scheduler: Scheduler, limits: Limits, max_queued: int
    ) -> None:
        self._state, self._catalog, self._scheduler = state, catalog, scheduler
        self._limits, self._max_queued = limits, max_queued
        self._accepting = asyncio.Lock()
        self._has_closed = False

    async def resume(self) -> None:
        for status in await self._state.call(StateDatabase.unfinished):
            request, _ = await self._request(status.id)
            try:
                self._scheduler.add(ActiveJob(status, request, request.limits_within(self._limits)))
            except RequestError as error:
                raise OutriderError(f"job {status.id} can't go on, since {error}: raise that limit") from None
            logger.info("job resumed", extra={"job": status.model_dump()})

    async def submit(self, request: JobRequest) -> JobStatus:
        id, whole = request.id or secrets.token_hex(8), digest(request.model_dump_json(exclude={"id"}))
        limits, tasks = request.limits_within(self._limits), await self._catalog.chosen(request)
        async with self._accepting:
            if earlier := await self._state.call(StateDatabase.request, id):
                if earlier[1] != whole:
                    raise RequestError(409, f"job {id} exists, with another request: choose another id")
                return await self.status(id)
            self._check_room(len(tasks) * request.samples)
            if request.carry_from:
                await self._check_carry(request.carry_from, request)
            status = await self._state.call(
                StateDatabase.add_job, id, request, whole, plan_groups(request, tasks)
            )
            bare = request.model_copy(update={"tasks": None, "task_ids": None})
            self._scheduler.add(ActiveJob(status, bare, limits))
        logger.info("job accepted", extra={"job": status.model_dump()})
        return status

    async def status(self, id: str) -> JobStatus:
        if job := self._scheduler.jobs.get(id):
            return job.status.model_copy(update={"error": self._scheduler.failure})
        if status := await self._state.call(StateDatabase.status, id):
            return status
        raise RequestError(404, "there is no such job")

    async def newest(self, count: int) -> list[JobStatus]:
        stored, active = await self._state.call(StateDatabase.newest, count), self._scheduler.jobs
        return [await self.status(status.id) if status.id in active else status for status in stored]

    async def lines(self, id: str, cursor: int, wait: float) -> AsyncIterator[bytes]:
        """Yield episodes from the cursor, until the job ends or none has come for `wait` seconds."""
        while True:
            job = self._scheduler.jobs.get(id)
            changed = job and job.changed
            if page := await self._state.call(StateDatabase.lines, id, cursor):
                cursor += len(page)
                yield b"".join(page)
            elif changed and wait and not self._has_closed:
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), wait)
                if not changed.is_set():
                    return
            else:
                return

    async def cancel(self, id: str) -> JobStatus:
        await self.status(id)
        # On a full disk this refuses, and the job goes on as it was.
        await self._state.flush()
        await self._scheduler.halt(id)
        await self._state.flush()
        async with self._accepting:
            await self.status(id)
            self._scheduler.update(status := await self._state.call(StateDatabase.cancel, id))
        return status

    async def purge(self, id: str) -> JobStatus:
        status = await self.cancel(id)
        async with self._accepting:
            await self._state.call(StateDatabase.purge, id)
        return status

    async def purge_older(self, seconds: float) -> int:
        async with self._accepting:
            return await self._state.call(StateDatabase.purge_older, seconds)

    def release_readers(self) -> None:
        self._has_closed = True
        for job in self._scheduler.jobs.values():
            job.changed.set()

    async def _request(self, id: str) -> tuple[JobRequest, str]:
        if found := await self._state.call(StateDatabase.request, id):
            return found
        raise RequestError(404, f"there is no job {id}")

    def _check_room(self, episodes: int) -> None:
        check_job_size(episodes, min(MAX_JOB_EPISODES, self._max_queued))
        if trouble := self._scheduler.trouble:
            raise RequestError(503, trouble, retry_after=5)
        if self._scheduler.queued + episodes > self._max_queued:
            raise RequestError(429, f"the queue holds {self._max_queued:,} episodes", retry_after=5)
        if len(self._scheduler.jobs) >= MAX_ACTIVE_JOBS:
            raise RequestError(429, f"the queue holds {MAX_ACTIVE_JOBS:,} jobs", retry_after=5)

    async def _check_carry(self, id: str, request: JobRequest) -> None:
        earlier, _ = await self._request(id)
        if (status := (await self.status(id)).status) != "done":
            raise RequestError(409, f"job {id} is {status}: groups carry over only from one that is done")
        for name in _KEPT_BY_CARRYING:
            if getattr(earlier, name) != getattr(request, name):
                raise RequestError(409, f"job {id} has another `{name}`, so its groups can't carry over")
