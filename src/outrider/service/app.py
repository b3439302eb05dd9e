"""The service's parts, joined into one application."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.inference.endpoint import TokenBudget
from outrider.inference.pool.pool import BackendSpec, Pool
from outrider.rollouts.cluster import Workers
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.migrations import with_later_settings
from outrider.runs.store import differences
from outrider.service import routes
from outrider.service.catalog import Catalog
from outrider.service.control import Control
from outrider.service.guards import Guard, refusal
from outrider.service.gym import gym_router
from outrider.service.jobs import Jobs
from outrider.service.ledger import Ledger
from outrider.service.recordings import Recordings, recording_router
from outrider.service.scheduler import Scheduler
from outrider.service.schema import RequestError
from outrider.service.settings import ServiceSettings
from outrider.service.state import State

logger = logging.getLogger(__name__)


class Service:
    """`start`, serve `app`, then `drain` and `close`. The caller holds the state folder's lock."""

    def __init__(
        self,
        environments: Mapping[str, OpenEnvironment],
        model: str,
        folder: Path,
        settings: ServiceSettings,
        budget: TokenBudget,
        api_key: str | None = None,
        workers: Workers | None = None,
    ) -> None:
        self.settings, self._model, self._budget = settings, model, budget
        self.pool = Pool(
            model,
            precision=settings.precision,
            api_key=api_key,
            budget=budget,
            balance=settings.balance,
            template=settings.template,
        )
        self._catalog, self._state = Catalog(environments), State(folder)
        self._scheduler = Scheduler(self._state, self._catalog, self.pool, settings, budget, workers)
        self._jobs = Jobs(self._state, self._catalog, self._scheduler, settings.limits, settings.max_queued)
        self._control = Control(self._state, self.pool, Path(model).name, settings.allowed_backends)
        self._recordings = Recordings(self._state, self.pool, settings.limits, self._scheduler.breaker)
        self._running: asyncio.Task[None] | None = None

    def app(self, *extra: APIRouter) -> FastAPI:
        settings = self.settings
        # The documentation pages are off, since they load their scripts from another host.
        app = FastAPI(title="outrider", version=version("outrider"), docs_url=None, redoc_url=None)
        for router in (
            routes.job_router(self._jobs),
            routes.environment_router(self._catalog),
            routes.policy_router(self._control, self.pool),
            routes.operations_router(self._scheduler, self.pool),
            recording_router(self._recordings, self._control.policy().model),
            *extra,
            gym_router(self._catalog, settings.limits),
        ):
            app.include_router(router)
        app.add_exception_handler(RequestError, _refuse)
        app.add_exception_handler(RequestValidationError, _refuse)
        for status in 404, 405:
            app.add_exception_handler(status, _name_the_route)
        token = settings.token.get_secret_value() if settings.token else None
        app.add_middleware(Guard, token=token, hosts=(settings.host, *settings.allowed_hosts))
        return app

    async def start(self) -> None:
        notes = await self._state.call(Ledger.notes)
        for spec in self.settings.backends or [BackendSpec(kind="embedded")]:
            try:
                await self.pool.add(spec)
            except OutriderError as error:
                # At a first start it is likely a typing mistake. Later it must not hold up unfinished work.
                if spec.kind == "embedded" or digest(spec) not in notes.get("reached", ()):
                    raise
                logger.warning("%s", error)
                await self.pool.add(spec, check=False)
        identity = {
            "model": self.pool.fingerprint() or self._model,
            "limits": self.settings.limits.identity(),
            "environments": {name: each.fingerprints for name, each in self._catalog.listed.items()},
        }
        await self._check_same_service(notes, identity)
        await self._control.restore(notes)
        await self._jobs.resume()
        await self._recordings.resume(notes.get("identity", identity)["model"] == identity["model"])
        reached = [digest(spec) for spec in self.settings.backends]
        await self._state.call(Ledger.add_notes, {"identity": identity, "reached": reached})
        self._budget.spent = notes.get("spent", 0)
        self._budget.save = lambda spent: self._state.note(spent=spent)
        self._running = asyncio.create_task(self._scheduler.run())

    async def drain(self) -> None:
        """Let the episodes that have begun finish, for a while. The rest are played at the next start."""
        logger.info("draining", extra={"seconds": self.settings.drain_seconds})
        with suppress(TimeoutError):
            await asyncio.wait_for(self._scheduler.drain(), self.settings.drain_seconds)

    async def stop_playing(self) -> None:
        self._scheduler.is_draining = True
        await self._scheduler.halt()
        with suppress(RequestError):
            await self._state.flush()
        self._jobs.release_readers()

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
        self._recordings.close()
        await self._state.close()
        await self.pool.close()

    async def _check_same_service(self, notes: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        """Anything may change between starts, unless an unfinished job or a published version rests on it."""
        earlier = with_later_settings(notes.get("identity", identity), {"limits": Limits().identity()})
        changes = []
        needed = {job.environment for job in await self._state.call(Ledger.unfinished)}
        if (needed or "policy" in notes) and earlier["model"] != identity["model"]:
            changes.append("another model")
        if needed:
            changes += differences(earlier["limits"], identity["limits"])
        for name in sorted(needed):
            before, now = earlier["environments"][name], identity["environments"].get(name)
            if now is None:
                changes.append(f"{name} is not served")
            else:
                changes += [f"{name} has {each}" for each in differences(before, now, "fingerprints.")]
        if changes:
            raise OutriderError(
                f"{self._state.folder} holds work of a service that was started otherwise "
                f"({'; '.join(changes)}): repeat its settings, or choose another --state"
            )
        if earlier != identity:
            await self._state.call(Ledger.end_carrying)


async def _name_the_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path, known = request.url.path, request.app.openapi()["paths"]
    # NeMo Gym's `POST /TOOL` fits any path of one part.
    if error.status_code == 405 and (path in known or path.count("/") > 1):
        return await http_exception_handler(request, error)
    close = get_close_matches(f"/v1{path.removeprefix('/v1')}"[:200], known, n=1, cutoff=0.8)
    mend = f"did you mean {close[0]}?" if close else "/openapi.json lists them"
    return refusal(RequestError(404, f"there is no such route: {mend}"), path)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # FastAPI's own reply repeats the input, which may hold a task's hidden data.
        problems = (
            f"{'.'.join(str(part)[:80] for part in each['loc'])}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()[:5]
        )
        is_unread = isinstance(error.body, bytes)
        error = RequestError(
            422, "send `Content-Type: application/json`" if is_unread else "; ".join(problems)
        )
    assert isinstance(error, RequestError)
    return refusal(error, request.url.path)
