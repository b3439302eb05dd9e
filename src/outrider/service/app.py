"""The service as a whole: its settings, its parts joined into one application, and running that."""

import asyncio
import logging
import re
import signal
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Literal, Self

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from pydantic import Field, SecretStr, model_validator
from starlette.exceptions import HTTPException

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.settings import Settings, TemplateOptions
from outrider.inference.endpoint import TokenBudget
from outrider.inference.pool.backends import BackendSpec
from outrider.inference.pool.pool import Pool
from outrider.rollouts.answering import Answerer
from outrider.rollouts.clock import Stage
from outrider.rollouts.cluster import Cluster, Workers
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.migrations import with_later_settings
from outrider.runs.store import differences
from outrider.service import routes
from outrider.service.asking.agent import ServedAgent
from outrider.service.asking.routes import asking_router
from outrider.service.catalog import Catalog
from outrider.service.control import PolicyControl
from outrider.service.guards import RequestGuard, refusal
from outrider.service.gym import gym_router
from outrider.service.jobs import Jobs
from outrider.service.recordings import Recordings, recording_router
from outrider.service.scheduler import Scheduler
from outrider.service.schema import RequestError
from outrider.service.state import State, StateDatabase

logger = logging.getLogger(__name__)
MIN_TOKEN_LENGTH = 16
_OPEN_FILES = 65536
_SIGNALS = signal.SIGTERM, signal.SIGINT


class ServiceSettings(Settings):
    """What a service is started with."""

    host: str = "127.0.0.1"
    port: int = Field(default=8700, ge=0, le=65535)
    token: SecretStr | None = None
    ask_token: SecretStr | None = None
    """Opens only the routes for asking a served run."""
    allowed_hosts: tuple[str, ...] = ()
    backends: tuple[BackendSpec, ...] = ()
    """With none, the embedded engine."""
    allowed_backends: tuple[str, ...] = ()
    balance: bool = True
    precision: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    template: TemplateOptions = Field(default={})
    setup_slots: int = Field(default=32, ge=1, le=65536)
    run_slots: int = Field(default=256, ge=1, le=65536)
    score_slots: int = Field(default=64, ge=1, le=65536)
    max_in_flight: int | None = Field(default=None, ge=1)
    """Episodes between set-up and clean-up. By default, as many as there are slots."""
    max_queued: int = Field(default=1_000_000, ge=1)
    drain_seconds: float = Field(default=30, ge=0)
    limits: Limits = Limits()
    ray: Cluster | None = None

    @property
    def slots(self) -> dict[Stage, int]:
        return {"setup": self.setup_slots, "run": self.run_slots, "score": self.score_slots}

    @property
    def most_in_flight(self) -> int:
        return self.max_in_flight or sum(self.slots.values())

    @model_validator(mode="after")
    def _is_guarded(self) -> Self:
        token, ask_token = _revealed(self.token), _revealed(self.ask_token)
        if ask_token and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN_LENGTH},}}", ask_token):
            raise ValueError(
                f"OUTRIDER_ASK_TOKEN needs {MIN_TOKEN_LENGTH} characters or more, of ASCII with no space"
            )
        if ask_token and ask_token == token:
            raise ValueError(
                "OUTRIDER_ASK_TOKEN would open every route: make it differ from OUTRIDER_SERVICE_TOKEN"
            )
        if not _is_loopback(self.host) and not (token or ask_token):
            raise ValueError(
                f"{self.host} is not loopback: put a bearer token in OUTRIDER_SERVICE_TOKEN, "
                "or in OUTRIDER_ASK_TOKEN for people who may only ask"
            )
        if (ask_token or not _is_loopback(self.host)) and token and len(token) < MIN_TOKEN_LENGTH:
            raise ValueError(f"beyond loopback the token needs {MIN_TOKEN_LENGTH} characters or more")
        return self


class Service:
    """`start`, serve `app`, then `drain` and `close`. The caller holds the state folder's lock.

    `agent` is the name and the answerer of a run that people may ask. If it alone is served, and answers
    with no language model, `model` may be None.
    """

    def __init__(
        self,
        environments: Mapping[str, OpenEnvironment],
        model: str | None,
        folder: Path,
        settings: ServiceSettings,
        budget: TokenBudget,
        api_key: str | None = None,
        workers: Workers | None = None,
        agent: tuple[str, Answerer] | None = None,
    ) -> None:
        self._has_model, model = model is not None, model or "none"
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
        self._scheduler = Scheduler(
            self._state, self._catalog, self.pool, settings.slots, settings.most_in_flight, budget, workers
        )
        self._jobs = Jobs(self._state, self._catalog, self._scheduler, settings.limits, settings.max_queued)
        self._control = PolicyControl(self._state, self.pool, Path(model).name, settings.allowed_backends)
        self._recordings = Recordings(self._state, self.pool, settings.limits, self._scheduler.breaker)
        self._running: asyncio.Task[None] | None = None
        self.agent = ServedAgent(*agent, self.pool, folder / "feedback") if agent else None

    def app(self) -> FastAPI:
        settings = self.settings
        # The documentation pages are off, since they load their scripts from another host.
        app = FastAPI(title="outrider", version=version("outrider"), docs_url=None, redoc_url=None)
        of_model = (
            routes.policy_router(self._control, self.pool),
            recording_router(self._recordings, self._control.policy().model),
        )
        for router in (
            routes.job_router(self._jobs),
            routes.environment_router(self._catalog),
            *(of_model if self._has_model else ()),
            routes.operations_router(self._scheduler, self.pool if self._has_model else None),
            *([asking_router(self.agent)] if self.agent else []),
            gym_router(self._catalog, settings.limits),
        ):
            app.include_router(router)
        app.add_exception_handler(RequestError, _refuse)
        app.add_exception_handler(RequestValidationError, _refuse)
        for status in 404, 405:
            app.add_exception_handler(status, _name_the_route)
        app.add_middleware(
            RequestGuard,
            token=_revealed(settings.token),
            ask_token=_revealed(settings.ask_token),
            hosts=(settings.host, *settings.allowed_hosts),
        )
        return app

    async def start(self) -> None:
        notes = await self._state.call(StateDatabase.notes)
        for spec in self.settings.backends or [BackendSpec(kind="embedded")] * self._has_model:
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
        if self._has_model:
            await self._recordings.resume(notes.get("identity", identity)["model"] == identity["model"])
        reached = [digest(spec) for spec in self.settings.backends]
        served = {"identity": identity, "reached": reached, "agent": self.agent and self.agent.name}
        await self._state.call(StateDatabase.add_notes, served)
        self._budget.spent = notes.get("spent", 0)
        self._budget.save = lambda spent: self._state.note(spent=spent)
        self._running = asyncio.create_task(self._scheduler.run())

    async def drain(self) -> None:
        """Let the episodes that have begun finish, for a while. The rest are played at the next start."""
        logger.info("draining", extra={"seconds": self.settings.drain_seconds})
        drains = [self._scheduler.drain(), *([self.agent.drain()] if self.agent else [])]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*drains), self.settings.drain_seconds)

    async def stop_playing(self) -> None:
        self._scheduler.is_draining = True
        await self._scheduler.halt()
        if self.agent:
            await self.agent.halt()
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
        needed = {job.environment for job in await self._state.call(StateDatabase.unfinished)}
        if (needed or "policy" in notes) and earlier["model"] != identity["model"]:
            changes.append("another model")
        if self.agent and "policy" in notes and notes.get("agent", self.agent.name) != self.agent.name:
            changes.append(f"a published version would answer in place of {self.agent.name}")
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
            await self._state.call(StateDatabase.end_carrying)


class StopRequests:
    """The first request drains the service, and a second stops it without waiting."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, *_: object) -> None:
        self.count += 1

    async def reach(self, count: int) -> None:
        while self.count < count:  # noqa: ASYNC110  A signal handler can't safely touch the loop's objects.
            await asyncio.sleep(0.05)

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self.add) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


async def run_service(service: Service, listener: socket.socket, stop: StopRequests) -> None:
    """Serve on uvicorn until a stop is asked for, and then drain."""
    try:
        await service.start()
        # Paths hold recordings' secrets, so there is no access log.
        config = uvicorn.Config(
            service.app(),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            http="h11",  # Unlike httptools, it limits the size of headers.
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))
        host, port = listener.getsockname()[:2]
        details = {"url": f"http://{f'[{host}]' if ':' in host else host}:{port}"}
        if agent := service.agent:
            name = socket.gethostname() if ip_address(host).is_unspecified else None
            details["page"] = f"http://{name}:{port}/" if name else f"{details['url']}/"
            details["feedback"] = str(agent.feedback.folder)
        logger.info("serving", extra=details)
        await _first(asyncio.shield(serving), asyncio.create_task(stop.reach(1)))
        await _first(asyncio.create_task(service.drain()), asyncio.create_task(stop.reach(2)))
        await service.stop_playing()
        server.should_exit = True
        await serving
    finally:
        await service.close()
    logger.info("stopped")


def allow_many_sockets() -> None:
    """Each episode in flight holds one, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OutriderError(
            f"can't listen on {host}:{port} ({error.strerror}): choose another --port"
        ) from None
    # Accepted sockets inherit it. Without it, each reply on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _first(*work: asyncio.Future[None]) -> None:
    _, others = await asyncio.wait(work, return_when=asyncio.FIRST_COMPLETED)
    for other in others:
        other.cancel()
        with suppress(asyncio.CancelledError):
            await other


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


def _revealed(secret: SecretStr | None) -> str | None:
    return secret.get_secret_value() if secret else None


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
