"""The served environments as a NeMo Gym resources server.

One failed request ends a whole collection in Gym, and a 200 with reward 0 is a wrong answer. So where an
episode failed or was lost, `/verify` answers 200 with `mask_sample`.
"""

import asyncio
import logging
import secrets
from collections import OrderedDict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from outrider.core.digest import digest
from outrider.core.episode import Reward, Stop
from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.core.messages import Message
from outrider.core.task import Task
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Reply, Sampling
from outrider.rollouts.clock import ServiceClock, describe_discreetly
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.loop import run_episode
from outrider.rollouts.runner import plan_rollouts
from outrider.service import gym_wire as wire
from outrider.service.catalog import Catalog
from outrider.service.schema import RequestError, Split

logger = logging.getLogger(__name__)
MAX_SESSIONS = 4096
MAX_FINISHED = 16384
IDLE_SECONDS = 1800.0
_PROTOCOL_ROUTES = frozenset(
    ["seed_session", "verify", "close_session", "aggregate_metrics", "reset", "step", "mcp"]
)
_COOKIE = "outrider_session"
_LOST = "there is no such session: start one, and send its cookie with every request"
_ANY_OBJECT = {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}}}}}
Body = TypeVar("Body", bound=BaseModel)


def gym_router(catalog: Catalog, limits: Limits) -> APIRouter:
    """Include it last: Gym knows a server by host and port alone, so it also takes any `POST /TOOL`."""
    server = _GymRoutes(catalog, limits)
    router = APIRouter(lifespan=server.lifespan, tags=["NeMo Gym"])
    posts = [
        server.seed_session,
        server.verify,
        server.close_session,
        server.reset,
        server.step,
        aggregate_metrics,
    ]
    routes = {f"/{handler.__name__}": handler for handler in posts} | {"/{tool}": server.call}
    for name in catalog.environments:
        router.add_api_route(f"/gym/{name}/rows", server.rows_route(name), response_class=StreamingResponse)
    # A row names its environment, so every prefix can serve all. Gym adds the last when it traces rollouts.
    for prefix in *(f"/gym/{name}" for name in catalog.environments), "", "/ng-rollout/{rollout}":
        listed = prefix.startswith("/gym/")
        router.add_api_route(f"{prefix}/health", health, include_in_schema=listed)
        for path, handler in routes.items():
            router.add_api_route(
                prefix + path, handler, methods=["POST"], include_in_schema=listed, openapi_extra=_ANY_OBJECT
            )
    return router


async def health() -> dict[str, str]:
    return {"status": "ok"}


async def aggregate_metrics(request: Request) -> Response:
    """Give the mean reward of the results that are not masked."""
    return _json(_checked(wire.Results, await _body(request)).metrics())


class _GymSession(ChatPolicy):
    """An episode whose agent is elsewhere. It runs in the one agent loop, with requests as its policy.

    Once it is `over` it has a `reward`, or else a `failure`, which is one of Gym's kinds.
    """

    # The agent keeps its own history, so there is none to rewrite or shorten.
    needs_whole_history = True

    def __init__(self, environment: OpenEnvironment, name: wire.TaskName, task: Task, limits: Limits) -> None:
        self.task_name = name
        self.follows_another = False
        self._clock = ServiceClock()
        self.reward: Reward | None = None
        self.failure = "cancelled"
        self.stop: Stop | None = None
        self.must_answer = False
        self.tool_names: dict[str, str] = {}
        """By the name that Gym knows, which can't be one of its own routes."""
        self.calls_received = 0
        self._messages: Sequence[Message] = ()
        self._tools: Sequence[Tool] = ()
        self._next: asyncio.Future[Reply | None] | None = None
        self._settled, self._turn = asyncio.Event(), asyncio.Lock()
        self.playing = asyncio.create_task(self._play(environment, task, limits))
        self.playing.add_done_callback(lambda _: self._settled.set())

    @property
    def over(self) -> bool:
        return self.playing.done()

    async def opening(self) -> tuple[Sequence[Message], list[Tool]]:
        """Wait for the set-up, and return the prompt and the tools. Both are empty if it failed."""
        await self._settled.wait()
        return self._messages, [replace(tool, name=_route(tool.name)) for tool in self._tools]

    async def act(self, reply: Reply | None) -> Sequence[Message]:
        """Play the agent's reply, and return what answers it. None is an agent that ran into a limit."""
        async with self._turn:
            await self._settled.wait()
            if self._next is None or self._next.done():
                await asyncio.wait([self.playing])
                return ()
            seen = len(self._messages)
            self._settled.clear()
            self._next.set_result(reply)
            await self._settled.wait()
            answers = self._messages[seen + 1 :]
            if self.over:
                self._messages = ()
            return answers

    async def close(self) -> None:
        # A cancellation would cut short a clean-up that has begun.
        if not self._clock.is_ending and not self.playing.cancelling():
            self.playing.cancel()
        await asyncio.wait([self.playing])

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        self._messages, self._tools, self.must_answer = messages, tools, must_answer
        self.tool_names = {_route(tool.name): tool.name for tool in tools}
        self._next = asyncio.get_running_loop().create_future()
        self._settled.set()
        try:
            async with asyncio.timeout(IDLE_SECONDS):
                reply = await self._next
        except TimeoutError:
            raise PolicyError(f"its agent sent nothing for {IDLE_SECONDS:g} s") from None
        if reply is None:
            raise ContextFullError
        return reply

    async def _play(self, opened: OpenEnvironment, task: Task, limits: Limits) -> None:
        final: Sequence[Message] = ()
        try:
            # The seed depends on the task alone, so a session meets the world that its row described.
            environment = opened.instance(*plan_rollouts([task], samples=1, seed=0)[0])
            episode = await run_episode(environment, self, limits, 1.0, clock=self._clock)
            self.reward, self.stop = episode.reward, episode.stop
            error, final = episode.error, episode.messages
        except OutriderError as failure:
            self.stop, error = Stop.ENVIRONMENT_ERROR, describe_discreetly(failure.__cause__ or failure)
        finally:
            # A finished session is kept for its score, and must not hold on to the rest.
            self._messages, self._tools, self._next = final if self._turn.locked() else (), (), None
        if error:
            expired = self.stop in (Stop.POLICY_ERROR, Stop.TIME_LIMIT)
            self.failure = "session_expired" if expired else f"outrider:{self.stop}"
            logger.warning("Gym session failed", extra=self.task_name.model_dump() | {"error": error})


class _GymSessions:
    """Those in play, and the latest that finished, since a score is asked for later and perhaps twice."""

    def __init__(self, environments: Mapping[str, OpenEnvironment], limits: Limits) -> None:
        self._environments, self._limits = environments, limits
        self._live: dict[str, _GymSession] = {}
        self._finished: OrderedDict[str, _GymSession] = OrderedDict()

    def get(self, key: str) -> _GymSession | None:
        return self._live.get(key) or self._finished.get(key)

    def start(self, key: str, name: wire.TaskName, task: Task, *, kept: bool = True) -> _GymSession:
        if len(self._live) >= MAX_SESSIONS:
            raise RequestError(429, f"{MAX_SESSIONS} sessions are open: run fewer at once", retry_after=1)
        session = self._live[key] = _GymSession(
            self._environments[name.environment], name, task, self._limits
        )
        session.playing.add_done_callback(lambda _: self._retire(key, kept))
        return session

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self._live.values()))

    def _retire(self, key: str, kept: bool) -> None:
        session = self._live.pop(key)
        if kept:
            self._finished[key] = session
        if len(self._finished) > MAX_FINISHED:
            self._finished.popitem(last=False)


class _GymRoutes:
    def __init__(self, catalog: Catalog, limits: Limits) -> None:
        self._catalog, self._sessions = catalog, _GymSessions(catalog.environments, limits)

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await self._sessions.close()

    def rows_route(self, environment: str) -> Any:
        async def rows(split: Split = "train", limit: Annotated[int | None, Query(ge=1)] = None) -> Response:
            """Give a Gym dataset, as JSON Lines. Each row costs one set-up, and holds no hidden data."""
            ids = list(await self._catalog.tasks(environment, split))[:limit]
            names = [wire.TaskName(environment=environment, split=split, task_id=id) for id in ids]
            first = await self._row(names[0]) if names else b""

            async def lines() -> AsyncIterator[bytes]:
                yield first
                for name in names[1:]:
                    yield await self._row(name)

            return StreamingResponse(lines(), media_type="application/x-ndjson")

        return rows

    async def seed_session(self, request: Request) -> Response:
        """Start a row's episode, and set the cookie that names it."""
        body = await _body(request)
        if "resources_session_id" not in body:
            return await self._seed(request, _checked(wire.DatasetRow, body), {})
        seed = _checked(wire.TypedSeed, body)
        reply = {"resources_session_id": seed.resources_session_id}
        return await self._seed(request, seed.task_data, reply, digest(seed.resources_session_id))

    async def reset(self, request: Request) -> Response:
        """Start a row's episode for Gym's Gymnasium agent."""
        row = _checked(wire.DatasetRow, await _body(request))
        return await self._seed(request, row, {"observation": None, "info": {}})

    async def call(self, request: Request, tool: str) -> Response:
        """Run one call, as one turn. The reply is its result, as text."""
        if _COOKIE not in request.cookies and request.url.path == f"/{tool}":
            if any(path.startswith(f"/v1/{tool}") for path in request.app.openapi()["paths"]):
                raise HTTPException(404)
            raise RequestError(410, f"no route is named so (see /openapi.json), and for a Gym tool {_LOST}")
        session = self._session(request)
        session.calls_received += tool in session.tool_names
        if session.must_answer and not session.over:
            return PlainTextResponse("Error: no turns are left: give your answer")
        call = wire.read_call(session.tool_names.get(tool, tool), await request.body())
        results = await session.act(Reply(Message(role="assistant", tool_calls=(call,))))
        _refuse_failed(session)
        return PlainTextResponse(results[0].content if results else "Error: the episode is over")

    async def step(self, request: Request) -> Response:
        """Play one whole reply. This form has no mask, so a failed episode is refused."""
        played, session = _checked(wire.Played, await _body(request)), self._session(request)
        answers = await session.act(played.last_reply(session.tool_names))
        _refuse_failed(session)
        ended = session.stop in (Stop.ANSWERED, Stop.FINISHED)
        outputs = [{"call_id": m.tool_call_id, "output": m.content} for m in answers if m.role == "tool"]
        return _json(
            {
                "observation": next((m.content for m in answers if m.role == "user"), None),
                "reward": session.reward.value if session.reward else 0.0,
                "terminated": session.over and ended,
                "truncated": session.over and not ended,
                "info": {"tool_outputs": outputs},
            }
        )

    async def verify(self, request: Request) -> Response:
        """End the episode with the response's last message. Asked again, it gives the same score."""
        body = await _body(request)
        played = _checked(wire.Played, body)
        session = self._sessions.get(request.cookies.get(_COOKIE, ""))
        if session is None or session.task_name != played.outrider:
            return _json(body | _masked("session_lost", _LOST))
        sent = played.calls_sent()
        known = sum(name in session.tool_names for name in sent)
        # Gym's agent posts any name as a path, so a model could start afresh after seeing its score.
        if known > session.calls_received or (session.follows_another and known < len(sent)):
            await session.close()
            return _json(body | _masked("session_lost", "the session did not get the calls in the response"))
        await session.act(played.final_answer())
        if not session.over:
            await session.close()
            return _json(
                body | _masked("outrider:needs_steps", "its user replied: use Gym's gymnasium_agent")
            )
        if (reward := session.reward) is None:
            return _json(body | _masked(session.failure, "the episode failed: see outrider's log"))
        verdict = {"reward": reward.value, "success": reward.success, "reward_components": reward.parts}
        return _json(body | verdict | {"mask_sample": False, "failure_kind": None, "failure_reason": None})

    async def close_session(self, request: Request) -> Response:
        """End the episode, if it is still in play, and free what it holds."""
        id = _checked(wire.Closing, await _body(request)).resources_session_id
        if session := self._sessions.get(digest(id)) or self._sessions.get(request.cookies.get(_COOKIE, "")):
            await session.close()
        return _json({"resources_session_id": id})

    async def _seed(
        self, request: Request, row: wire.DatasetRow, reply: dict[str, Any], key: str = ""
    ) -> Response:
        task, key = await self._task(row.outrider), key or secrets.token_hex(16)
        if (session := self._sessions.get(key)) is None:
            session = self._sessions.start(key, row.outrider, task)
            session.follows_another = _COOKIE in request.cookies
        await session.opening()
        response = _json(reply)
        response.set_cookie(_COOKIE, key, httponly=True, samesite="strict")
        return response

    async def _row(self, name: wire.TaskName) -> bytes:
        session = self._sessions.start(secrets.token_hex(16), name, await self._task(name), kept=False)
        try:
            prompt, tools = await session.opening()
            _refuse_failed(session)
        finally:
            await session.close()
        return to_json(wire.write_row(name, prompt, tools)) + b"\n"

    async def _task(self, name: wire.TaskName) -> Task:
        if task := (await self._catalog.tasks(name.environment, name.split)).get(name.task_id):
            return task
        raise RequestError(404, f"{name.environment} has no such {name.split} task: fetch its rows again")

    def _session(self, request: Request) -> _GymSession:
        if session := self._sessions.get(request.cookies.get(_COOKIE, "")):
            return session
        raise RequestError(410, _LOST)


def _refuse_failed(session: _GymSession) -> None:
    if session.over and session.reward is None:
        raise RequestError(424, f"the episode failed ({session.failure}): see outrider's log")


def _masked(kind: str, reason: str) -> dict[str, Any]:
    return {"reward": 0.0, "mask_sample": True, "failure_kind": kind, "failure_reason": reason}


async def _body(request: Request) -> dict[str, Any]:
    try:
        body = from_json(await request.body())
    except ValueError as error:
        raise RequestError(422, f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(422, "the body must be a JSON object")
    return body


def _checked(model: type[Body], body: dict[str, Any]) -> Body:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise RequestError(422, explain(error)[:500]) from None


def _json(body: dict[str, Any]) -> Response:
    return Response(to_json(body, inf_nan_mode="null"), media_type="application/json")


def _route(tool: str) -> str:
    return f"{tool}_tool" if tool in _PROTOCOL_ROUTES else tool
