"""The `verifiers` environment: verifiers runs its rollouts in its own process, and we are its model."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import aiohttp
from pydantic import PositiveInt

from outrider import Episode, Message, OutriderError, Reward, Task, Tool, ToolCall
from outrider.envs.guest import LOAD_SECONDS, MAX_MESSAGE_BYTES, GuestEnvironment, task_key
from outrider.envs.hashes import digest


class Verifiers(GuestEnvironment):
    """Play an environment that was written for verifiers."""

    env: str | None = None
    """The id of an installed environment or taskset."""
    path: Path | None = None
    """The environment's Python file or folder, if it is not installed."""
    args: dict[str, Any] = {}  # noqa: RUF012
    """The arguments of `load_environment`, or for a taskset the `env` table of its config."""
    count: PositiveInt = 1000
    """How many tasks to take from an endless taskset."""
    reward_crash: Literal["error", "zero"] = "error"
    """What an exception in a rubric's function is. verifiers makes it 0, and some rubrics count on that."""

    _socket: aiohttp.ClientWebSocketResponse | None = None
    _outcome: dict[str, Any] | None = None
    _offered: list[dict[str, Any]] | None = None

    async def open_resources(self) -> None:
        name, paths = self._source()
        settings = json.dumps({"env": name, "args": self.args, "count": self.count})
        self._guest = self._start("verifiers_server", settings, paths)
        self._client = self._guest.listen()
        try:
            try:
                async with self._client.get("/", timeout=aiohttp.ClientTimeout(LOAD_SECONDS)) as reply:
                    described = await reply.json()
            except (aiohttp.ClientError, TimeoutError):
                raise self._not_started("verifiers", await self._guest.last_words()) from None
            self._take(described)
        except BaseException:
            await self.close_resources()
            raise

    async def close_resources(self) -> None:
        await self._client.close()
        await self._guest.close()

    def fingerprints(self) -> Mapping[str, str]:
        return self._fingerprints

    async def setup(self) -> None:
        # A user's own prompt is played in the world of the first task.
        self._is_asked, prompt = self.task.id not in self._places, self.task.prompt
        split, index = self._places.get(self.task.id, next(iter(self._places.values())))
        asked = [Message(role="user", content=prompt)] if isinstance(prompt, str) else prompt
        self._view: list[Message] = []
        own = [*map(_to_wire, asked)] if self._is_asked else None
        if not await self._exchange({"split": split, "index": index, "prompt": own}):
            raise OutriderError("the verifiers environment ended without asking the model anything")
        self.task = self.task.model_copy(update={"prompt": self._view})

    async def teardown(self) -> None:
        if self._socket:
            await self._socket.close()

    def list_tools(self) -> Sequence[Tool]:
        assert self._offered is not None
        return [self._tool(offered["function"]) for offered in self._offered]

    def rewrite_history(self, messages: Sequence[Message]) -> Sequence[Message]:
        return self._view

    async def respond(self, reply: Message) -> Sequence[Message]:
        self._view = [*self._view, reply]
        following = None if self._is_asked and not reply.tool_calls else await self._exchange(_to_wire(reply))
        if following is None:
            self.end_episode()
        return following or []

    async def score(self, episode: Episode) -> Reward:
        if self._is_asked:
            raise OutriderError("verifiers can score only its own tasks")
        while self._outcome is None:  # One of our limits came first.
            await self._exchange(None)
        if (crash := self._outcome["score_error"]) and self.reward_crash == "error":
            raise OutriderError(f"{crash} (-o reward_crash=zero scores this as 0, as verifiers does)")
        value, parts, metrics = (self._outcome[key] for key in ("reward", "parts", "metrics"))
        return Reward(value=value, success=value >= self.success_reward, parts=parts, metrics=metrics)

    def _source(self) -> tuple[str, list[Path]]:
        if self.path is None:
            if not self.env:
                raise OutriderError("verifiers needs an environment: add -o env=ID or -o path=FILE_OR_FOLDER")
            return self.env, []
        path = self.path.expanduser().resolve()
        if not path.exists():
            raise OutriderError(f"there is no file or folder {self.path}")
        if path.is_file() or (path / "__init__.py").exists():
            return self.env or path.stem, [path.parent]
        return self.env or path.name, [path]

    def _take(self, described: dict[str, Any]) -> None:
        given: dict[str, list[Task]] = {}
        self._places: dict[str, tuple[str, int]] = {}
        for split, rows in described["tasks"].items():
            for index, row in enumerate(rows):
                prompt = (
                    row["prompt"] if isinstance(row["prompt"], str) else [*map(_from_wire, row["prompt"])]
                )
                task = Task(id=f"{split}-{index}", prompt=prompt, hidden=row["hidden"])
                given.setdefault(split, []).append(task)
                self._places[task.id] = split, index
        self._divide(given)
        keys = {split: [*map(task_key, tasks)] for split, tasks in given.items()}
        self._fingerprints = {"tasks": digest(keys), "code": described["code"]}
        self.max_turns = described["max_turns"] or self.max_turns

    async def _exchange(self, message: dict[str, Any] | None) -> list[Message] | None:
        """Return the messages that the next request adds, or None if the rollout is over."""
        try:
            self._socket = self._socket or await self._client.ws_connect(
                "/episode", max_msg_size=MAX_MESSAGE_BYTES
            )
            await self._socket.send_json(message)
            received = await self._socket.receive_json()
        except (aiohttp.ClientError, ConnectionError, TypeError):
            raise OutriderError(
                f"verifiers' process gave no answer: {await self._guest.last_words()}"
            ) from None
        if self._outcome is None and (outcome := received.get("outcome")):
            if outcome["error"]:
                raise OutriderError(f"the verifiers environment failed: {outcome['error']}")
            self._outcome = outcome
            return None
        return self._follow(received["request"])

    def _follow(self, request: dict[str, Any]) -> list[Message]:
        offered = request.get("tools") or []
        if self._offered not in (None, offered):
            raise OutriderError("the verifiers environment changed its tools during an episode")
        self._offered = offered
        self.max_reply_tokens = (
            request.get("max_completion_tokens") or request.get("max_tokens") or self.max_reply_tokens
        )
        known, asked = self._view, [*map(_from_wire, request["messages"])]
        # Our own copies are kept as far as they agree, so that sampled tokens are not encoded again.
        pairs = zip(known, asked, strict=False)
        shared = len([*takewhile(lambda pair: _gist(pair[0]) == _gist(pair[1]), pairs)])
        self._view = known[:shared] + asked[shared:]
        if shared == len(known):
            return asked[shared:]
        return [*takewhile(lambda message: message.role in ("user", "tool"), asked[::-1])][::-1]

    def _tool(self, function: dict[str, Any]) -> Tool:
        async def call(**arguments: Any) -> str:
            """For trainers that make each call themselves. Our own loop hands the reply to `respond`."""
            made = ToolCall(id=f"call_{len(self._view)}", name=function["name"], arguments=arguments)
            following = await self.respond(Message(role="assistant", tool_calls=(made,)))
            return "\n\n".join(message.content for message in following)

        parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
        return Tool(function["name"], function.get("description") or "", parameters, call)


def _gist(message: Message) -> tuple[object, ...]:
    calls = [(call.name, call.arguments) for call in message.tool_calls]
    return message.role, message.content.strip(), calls


def _to_wire(message: Message) -> dict[str, Any]:
    wire: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    for index, call in enumerate(message.tool_calls):
        # An unreadable call must not reach the environment as a good one with no arguments.
        function = {"name": call.name, "arguments": "{" if call.error else json.dumps(call.arguments)}
        made = {"index": index, "id": call.id, "type": "function", "function": function}
        wire.setdefault("tool_calls", []).append(made)
    return wire


def _from_wire(wire: dict[str, Any]) -> Message:
    content = wire.get("content") or ""
    if not isinstance(content, str):
        if any(part.get("text") is None for part in content):
            raise OutriderError("the verifiers environment shows the model something other than text")
        content = "".join(part["text"] for part in content)
    return Message(
        role="system" if wire["role"] == "developer" else wire["role"],
        content=content,
        reasoning=wire.get("reasoning_content") or "",
        tool_calls=tuple(map(_call_from_wire, wire.get("tool_calls") or ())),
        tool_call_id=wire.get("tool_call_id") or "",
    )


def _call_from_wire(wire: dict[str, Any]) -> ToolCall:
    function = wire.get("function", wire)
    try:
        return ToolCall(id=wire["id"], name=function["name"], arguments=json.loads(function["arguments"]))
    except ValueError:
        return ToolCall(id=wire["id"], name=function["name"])
