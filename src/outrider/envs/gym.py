"""The `gym` environment: outrider's agent loop, with the tools and score of a NeMo Gym resources server."""

import asyncio
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote
from uuid import uuid4

import aiohttp
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from outrider import Episode, Message, OutriderError, Reward, Task, Tool, ToolCall, ToolError
from outrider.envs.task_files import ReadsTaskFiles, TaskRow

_SERVER_ROUTES = frozenset(["seed_session", "verify", "close_session", "aggregate_metrics", "mcp", ".", ".."])
MAX_REPLY_BYTES = 32 * 2**20
_CLOSE_SECONDS = 10
_PING_SECONDS = 1
"""Uvicorn closes a connection that has been idle for five."""
_MODELS_MISTAKES = frozenset(range(400, 500)) - {401, 408, 410, 424, 429}
_REACH_SECONDS = 30


class RowTool(BaseModel):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class GymReply(NamedTuple):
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


class GymSession:
    """One episode's requests to a resources server, whose state hangs on the episode's cookies."""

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

    async def post(self, route: str, body: dict[str, Any], seconds: float | None = None) -> GymReply:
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
        return GymReply(route, reply.status, data.decode(errors="replace"))


class _Step(BaseModel):
    observation: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = {}


class Gym(ReadsTaskFiles):
    """Play a NeMo Gym dataset against its resources server, which you have started."""

    server: str | None = None
    dataset: Path | None = None
    success_reward: FiniteFloat = 1.0
    """The least reward that counts as a success."""
    tool_crash: Literal["error", "text"] = "error"
    """What a tool's status 500 is. Gym's own agent shows it to the model, and some servers count on that."""

    _step_rewards: list[float] | None = None
    """Set if the server has the Gymnasium form, in which every message and call is a `/step`."""
    _session: GymSession | None = None

    async def open_resources(self) -> None:
        if not self.server or not self.dataset:
            raise OutriderError("gym needs a running server and its rows: add -o server=URL -o dataset=FILE")
        self._read_tasks("dataset", _task)
        self._client = _open_client()
        try:
            health, patience = f"{self.server.rstrip('/')}/health", aiohttp.ClientTimeout(_REACH_SECONDS)
            async with self._client.get(health, timeout=patience, allow_redirects=False):
                pass
        except (aiohttp.ClientError, TimeoutError, ValueError):
            await self._client.close()
            raise OutriderError(
                "no Gym server answers at the option `server`: start it, and give its address as http://HOST:PORT"
            ) from None
        self._watch = RestartWatch(self.server)

    async def close_resources(self) -> None:
        await self._watch.close()
        await self._client.close()

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split]

    async def setup(self) -> None:
        self._row = GymRow(self.task.hidden["row"], f"task {self.task.id}")
        self.max_reply_tokens = self._row.max_reply_tokens or self.max_reply_tokens
        self._breaks_before = await self._watch.breaks()
        self._session = GymSession(self._client, self.server or "")
        if (start := await self._session.open(self._row.flat, self.task.id)) is not None:
            self._step_rewards = []
            if observation := _Step(**start).observation:
                prompt = [*self._row.prompt, Message(role="user", content=observation)]
                self.task = self.task.model_copy(update={"prompt": prompt})

    async def teardown(self) -> None:
        if self._session:
            await self._session.close()

    def list_tools(self) -> Sequence[Tool]:
        """Offer the row's tools alone, so that no call of the model's can be `verify` or `seed_session`."""
        return [self._tool(listed) for listed in self._row.tools]

    async def user_reply(self, message: str) -> str | None:
        if self._step_rewards is None:
            return None
        step = await self._step(Message(role="assistant", content=message))
        return None if step.terminated or step.truncated else step.observation or ""

    async def score(self, episode: Episode) -> Reward:
        if self._step_rewards is None:
            played = episode.messages[len(self._row.prompt) :]
            cut_off = episode.stop in ("reply_limit", "context_limit")
            verdict = _Verification(**await self._send("verify", response(played, cut_off=cut_off)))
        else:
            verdict = _Verification(reward=sum(self._step_rewards))
        if await self._watch.breaks() != self._breaks_before:
            raise OutriderError(
                "the Gym server restarted or dropped its connections in this episode, "
                "so it may have lost the session: see its log"
            )
        if verdict.mask_sample:
            raise OutriderError(
                f"the Gym server could not score it ({verdict.failure_kind or 'no cause given'})"
            )
        success = verdict.reward >= self.success_reward
        return Reward(value=verdict.reward, success=success, parts=verdict.reward_components or {})

    def _tool(self, listed: RowTool) -> Tool:
        async def call(**arguments: Any) -> str:
            run = self._post_call if self._step_rewards is None else self._step_call
            return await run(listed.name, arguments)

        call.__name__ = listed.name
        parameters = {"type": "object", "properties": {}, **(listed.parameters or {})}
        return Tool(listed.name, listed.description or "", parameters, call)

    async def _post_call(self, name: str, arguments: dict[str, Any]) -> str:
        assert self._session is not None
        answer = await self._session.post(name, arguments)
        if answer.status in _MODELS_MISTAKES or (answer.status == 500 and self.tool_crash == "text"):
            raise ToolError(answer.text)
        if not 200 <= answer.status < 300:
            raise OutriderError(f"the Gym server failed on {name} (status {answer.status}): see its log")
        return answer.text

    async def _step_call(self, name: str, arguments: dict[str, Any]) -> str:
        call = ToolCall(id=f"call_{len(self._step_rewards or ())}", name=name, arguments=arguments)
        step = await self._step(Message(role="assistant", tool_calls=(call,)))
        if step.terminated or step.truncated:
            self.end_episode()
        outputs = [result["output"] for result in step.info.get("tool_outputs", ())]
        return "\n\n".join(filter(None, [*outputs, step.observation]))

    async def _step(self, message: Message) -> _Step:
        assert self._step_rewards is not None
        step = _Step(**await self._send("step", response([message])))
        self._step_rewards.append(step.reward)
        return step

    async def _send(self, route: str, played: dict[str, Any]) -> dict[str, Any]:
        assert self._session is not None
        return (await self._session.post(route, self._row.flat | {"response": played})).fields()


class _ResponsesRequest(BaseModel):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[RowTool] | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)


class _GymFields(BaseModel):
    responses_create_params: _ResponsesRequest


class GymRow:
    """What the agent is given by a row of either form. `flat` is the classic form, which the server gets."""

    def __init__(self, row: dict[str, Any], place: str) -> None:
        try:
            self.flat = _flattened(row)
            request = _GymFields.model_validate(self.flat).responses_create_params
            self.prompt = _prompt(request)
        except ValidationError as error:
            problem = error.errors()[-1]
            field = ".".join(map(str, problem["loc"]))
            raise OutriderError(f"{place} is not a NeMo Gym row: {field}: {problem['msg']}") from None
        except (ValueError, RecursionError) as error:
            raise OutriderError(f"{place}: {error}") from None
        self.tools, self.max_reply_tokens = request.tools or [], request.max_output_tokens
        for tool in self.tools:
            if tool.name in _SERVER_ROUTES:
                raise OutriderError(f"{place}: the tool {tool.name!r} is a route of the server's: rename it")


def response(messages: Sequence[Message], *, cut_off: bool = False) -> dict[str, Any]:
    """Write what followed the prompt as one Responses object."""
    return {
        "id": "response",
        "object": "response",
        "created_at": 0,
        "model": "outrider",
        "output": [item for n, message in enumerate(messages) for item in _items(message, f"item_{n}")],
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


class RestartWatch:
    """Notices a restart, which no reply shows: Gym accepts its old cookies, and has lost their state.

    No connection outlives the server's process, so one is kept in use, and its breaks are counted.
    """

    def __init__(self, server: str) -> None:
        self._url = f"{server.rstrip('/')}/health"
        self._breaks, self._close_announced = 0, False
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_start.append(self._connecting)
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=1, keepalive_timeout=3600),
            timeout=aiohttp.ClientTimeout(),
            trace_configs=[tracing],
        )
        self._keeping_alive = asyncio.create_task(self._keep_alive())

    async def breaks(self) -> int:
        """Count them up to now. Between two equal counts, the server has not restarted."""
        await asyncio.shield(self._ping())  # A cancelled request would close the connection.
        return self._breaks

    async def close(self) -> None:
        self._keeping_alive.cancel()
        await self._client.close()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            await self._ping()

    async def _ping(self) -> None:
        try:
            async with self._client.get(self._url, allow_redirects=False) as reply:
                # A proxy keeps our connection and answers for a server that is down. It may also retire one.
                self._breaks += reply.status in (502, 503, 504)
                self._close_announced = reply.headers.get("Connection", "").lower() == "close"
                await reply.read()
        except aiohttp.ClientError:
            self._breaks += 1

    async def _connecting(self, *_: object) -> None:
        self._breaks += not self._close_announced
        self._close_announced = False


class _Verification(BaseModel):
    reward: float
    mask_sample: bool | None = False
    failure_kind: str | None = None
    reward_components: dict[str, float] | None = None


def _items(message: Message, id: str) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}
        return
    if message.reasoning:
        summary = [{"type": "summary_text", "text": message.reasoning}]
        yield {"type": "reasoning", "id": f"{id}_reasoning", "summary": summary}
    if message.content or not message.tool_calls:
        content = [{"type": "output_text", "text": message.content, "annotations": []}]
        yield {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content}
    for call in message.tool_calls:
        # An unreadable call must not reach a verifier as a good one with no arguments.
        arguments = "" if call.error else json.dumps(call.arguments, ensure_ascii=False)
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    if "responses_create_params" in row or not isinstance(given := row.get("task_input"), dict):
        return row
    if not isinstance(data := given.get("task_data") or {}, dict):
        raise ValueError("its 'task_data' must be an object")
    return data | {"responses_create_params": given.get("responses_create_params")}


def _prompt(request: _ResponsesRequest) -> list[Message]:
    messages = [Message(role="system", content=request.instructions)] if request.instructions else []
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    for item in items:
        match item:
            case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(text)}:
                call = ToolCall(id=id, name=name, arguments=json.loads(text or "{}"))
                said = messages.pop() if messages and messages[-1].role == "assistant" else None
                said = said or Message(role="assistant")
                messages.append(said.model_copy(update={"tool_calls": (*said.tool_calls, call)}))
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                messages.append(Message(role="tool", content=_text(output), tool_call_id=id))
            case {"role": role, "content": content}:
                speaker: Any = "system" if role == "developer" else role
                messages.append(Message(role=speaker, content=_text(content)))
            case {"type": "reasoning"}:
                pass
            case _:
                raise ValueError(
                    "an item of its 'input' is not a message, a function call or a call's output"
                )
    return messages


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError("its 'input' holds something other than text, such as an image: leave the row out")


def _open_client() -> aiohttp.ClientSession:
    """Share connections but no cookies. None idles for long: a POST on a stale one can't be repeated."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


def _task(entry: TaskRow) -> Task:
    row = GymRow(entry.row, entry.place)
    return Task(id=entry.id, prompt=row.prompt, hidden={"row": row.flat})
