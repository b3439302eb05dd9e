"""The `openenv` environment: each episode is one session of an OpenEnv server, ours or the user's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from outrider import Episode, Message, OutriderError, Reward, Task, Tool, ToolError
from outrider.envs.guest import GuestEnvironment, task_key
from outrider.envs.hashes import digest
from outrider.envs.openenv_sessions import ServerError, Servers, Session
from outrider.envs.task_files import SplitFiles

_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
_SPLITS = {"train": "train", "validation": "dev", "test": "test"}
_MAX_TASKS = 1_000_000


class OpenEnv(GuestEnvironment):
    """Play an environment that was written for OpenEnv."""

    path: Path | None = None
    """The environment's folder, which holds `openenv.yaml`, or a Python file that defines its `app`."""
    app: str | None = None
    """An installed environment's app, as `module:name`."""
    server: str | None = None
    """The URL of a server that you have started."""
    resets: Path | None = None
    """A task file whose rows are arguments of `reset`."""
    count: PositiveInt = 1000
    """How many seeds to use as tasks, if there is no such file and the environment lists no tasks."""
    reward: Literal["last", "sum"] = "last"
    """An episode earns the last reward that a step gave, as in OpenEnv's harness, or the sum of them."""
    as_tool: bool = False
    """Offer an action that is one string as a tool, and not as a plain reply."""
    show: tuple[str, ...] = ()
    """The fields of an observation that the model sees. By default these are all but `metadata`."""
    step_crash: Literal["error", "text"] = "error"
    """What an exception in a step or a tool is. Choose `text` if an illegal move raises one."""
    processes: PositiveInt = 64
    """The most copies of the server that outrider starts. It starts one whenever the others are full."""

    instructions: str = ""
    """The system prompt. OpenEnv has none of its own."""

    _session: Session | None = None

    async def open_resources(self) -> None:
        if sum(source is not None for source in (self.path, self.app, self.server)) != 1:
            raise OutriderError("openenv needs one of -o path=FOLDER, -o app=MODULE:NAME and -o server=URL")
        if self.path and not (self.path.is_file() or (self.path / "openenv.yaml").is_file()):
            raise OutriderError(f"{self.path} is not a Python file, or a folder that holds openenv.yaml")
        source = str(self.path.resolve()) if self.path else self.app
        guest = self._start("openenv_server", source) if source else None
        self._servers = Servers(guest or self.server or "", self.processes)
        try:
            if (schema := await self._servers.fetch("schema")) is None:
                raise ServerError("it has no /schema")
            self._action = schema["action"]
            self._is_mcp = self._action.get("title") in _MCP_ACTIONS
            self._divide(await self._list_tasks())
        except BaseException as error:
            cause = await guest.last_words() if guest and isinstance(error, ServerError) else None
            await self._servers.close()
            if cause:
                raise self._not_started("openenv", cause) from None
            raise

    async def close_resources(self) -> None:
        await self._servers.close()

    def fingerprints(self) -> Mapping[str, str]:
        tasks = sorted({task_key(task) for tasks in self._splits.values() for task in tasks})
        files = [] if self.path is None else [self.path] if self.path.is_file() else _sources(self.path)
        code = digest([file.read_text(errors="replace") for file in files])
        return {"tasks": digest(tasks), "actions": digest(self._action), "code": code}

    async def setup(self) -> None:
        self._session, self._rewards = await self._servers.open(), list[float]()
        start = await self._session.ask("reset", dict(self.task.hidden).get("reset", {}))
        if self._is_mcp:
            listing = (await self._session.ask("step", {"type": "list_tools"}))["observation"]
            if not listing["tools"]:
                raise OutriderError(f"the OpenEnv server lists no tools: {listing.get('metadata')}")
            self._listed = listing["tools"]
        prompt: list[Message] = [Message(role="user", content=self._text(start["observation"]))]
        if own := self.task.prompt:  # A user's, in `ask`.
            prompt += [Message(role="user", content=own)] if isinstance(own, str) else own
        self.task = self.task.model_copy(update={"prompt": prompt})

    async def teardown(self) -> None:
        if self._session:
            await self._session.close()

    def list_tools(self) -> Sequence[Tool]:
        if self._is_mcp:
            return [self._mcp_tool(listed) for listed in self._listed]
        if self._text_field():
            return []
        schema = {key: self._action[key] for key in ("type", "required", "$defs") if key in self._action}
        schema["properties"] = {
            name: {key: value for key, value in field.items() if key != "title"}
            for name, field in self._action["properties"].items()
            if name != "metadata"
        }

        async def act(**action: Any) -> str:
            return self._text(await self._step(action))

        return [Tool("act", self._action.get("description") or "Take an action.", schema, act)]

    async def user_reply(self, message: str) -> str | None:
        if self._is_mcp or not (field := self._text_field()):
            return None
        try:
            observation = await self._step({field: message})
        except ToolError as error:
            return f"Error: {error}"
        return None if self._ended else self._text(observation)

    def score(self, episode: Episode) -> Reward:
        value = sum(self._rewards if self.reward == "sum" else self._rewards[-1:])
        return Reward(value=value, success=value >= self.success_reward, metrics={"done": self._ended})

    async def _list_tasks(self) -> dict[str, list[Task]]:
        if self.resets:
            files = SplitFiles(self.resets).splits
            return {
                split: [_task(f"{split}-{row.id}", _without_id(row.row)) for row in rows]
                for split, rows in files.items()
            }
        given: dict[str, list[Task]] = {}
        name = (await self._servers.fetch("list_environments") or [""])[0]
        for split in await self._servers.fetch(f"{name}/splits") or ():
            size = await self._servers.fetch(f"{name}/num_tasks", {"split": split["name"]})
            if size is None or size["num_tasks"] > _MAX_TASKS:
                raise OutriderError(
                    f"the split {split['name']!r} is unsized or over {_MAX_TASKS:,} tasks: add -o resets=FILE"
                )
            given.setdefault(_SPLITS.get(split.get("type"), "dev"), []).extend(
                _task(f"{split['name']}-{index}", {"split": split["name"], "index": index})
                for index in range(size["num_tasks"])
            )
        return given or {"train": [_task(f"seed-{seed}", {"seed": seed}) for seed in range(self.count)]}

    def _text_field(self) -> str | None:
        """Name the action's field, if a plain reply can be the action."""
        match self._action.get("required"):
            case [name] if not self.as_tool:
                field = self._action["properties"][name]
                return name if field.get("type") == "string" and "enum" not in field else None
        return None

    def _mcp_tool(self, listed: dict[str, Any]) -> Tool:
        async def call(**arguments: Any) -> str:
            action = {"type": "call_tool", "tool_name": listed["name"], "arguments": arguments}
            observation = await self._step(action)
            if error := observation.get("error"):
                # FastMCP words an exception so, unless the tool raised it for the model to read.
                crashed = error["message"].startswith("Error calling tool") and self.step_crash == "error"
                if crashed or error["error_type"] in ("timeout", "transport_error"):
                    raise OutriderError(f"the OpenEnv server failed: {error['message']}")
                raise ToolError(error["message"])
            match observation:
                case {"result": {"content": list(parts)}}:
                    return "\n".join(part["text"] for part in parts if "text" in part)
                case {"result": str(text)}:
                    return text
            return self._text(observation)

        return Tool(listed["name"], listed.get("description") or "", listed["input_schema"], call)

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        assert self._session is not None
        try:
            step = await self._session.ask("step", action)
        except ServerError as error:
            if mistake := _bad_action(error, action, self._action):
                raise ToolError(mistake) from None
            if error.code == "EXECUTION_ERROR" and self.step_crash == "text":
                raise ToolError(error.fields["message"]) from None
            raise
        if step["reward"] is not None:
            self._rewards.append(float(step["reward"]))
        if step["done"]:
            self.end_episode()
        observation: dict[str, Any] = step["observation"]
        return observation

    def _text(self, observation: dict[str, Any]) -> str:
        """`metadata` often holds the answer, but some environments have nowhere else for their task."""
        names = self.show or [name for name in observation if name != "metadata"] or ["metadata"]
        shown = {name: observation[name] for name in names if observation.get(name) is not None}
        if self.show and not observation.keys() & set(self.show):
            raise OutriderError(
                f"an observation has no field of `show`: choose from {', '.join(observation)}"
            )
        only = next(iter(shown.values())) if len(shown) == 1 else None
        return only if isinstance(only, str) else json.dumps(shown, ensure_ascii=False)


def _sources(folder: Path) -> list[Path]:
    """OpenEnv's layout. A search of the whole folder might meet a virtual environment."""
    return sorted([*folder.glob("*.py"), *(folder / "server").rglob("*.py")])


def _task(id: str, reset: dict[str, Any]) -> Task:
    return Task(id=id, prompt="", hidden={"reset": reset})


def _without_id(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != "id"}


def _bad_action(error: ServerError, action: dict[str, Any], schema: dict[str, Any]) -> str | None:
    """The server reports a bad observation of its own in the same way, so each problem is traced."""
    problems = error.fields.get("errors") or []

    def is_ours(problem: dict[str, Any]) -> bool:
        given = _descendants(action)
        known = not problem["loc"] or problem["loc"][0] in {*action, *schema["properties"]}
        return known and problem.get("input") in given

    if problems and all(map(is_ours, problems)):
        return "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in problems)
    return None


def _descendants(value: Any) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value, *(found for child in children for found in _descendants(child))]
