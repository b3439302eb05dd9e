"""A taskset of verifiers 0.4, with its environment if it has one."""

import sys
from contextlib import AsyncExitStack
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import httpx
import verifiers.v1 as vf
from openai import AsyncOpenAI, OpenAIError
from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult, runtime_is_local
from verifiers.v1.utils.loaders import default_harness_id, harness_class, load_environment, resolve_env_config

from .verifiers_server import Outcome

# verifiers finds a harness by its module's name and `__all__`.
__all__ = ["ChatHarness"]
_HARNESS = "outrider_chat"
sys.modules[_HARNESS] = sys.modules[__name__]

_program: dict[str, Any] = {"__name__": "chat_program"}
exec(CHAT_PROGRAM_SOURCE, _program)
_openai, _gate = AsyncOpenAI(api_key="none", timeout=None), httpx.AsyncClient(timeout=None)


class ChatHarness(NullHarness):  # type: ignore[misc]
    """The `null` harness's own loop, in this process. That one installs itself, and starts anew each turn."""

    async def setup(self, runtime: Any) -> None:
        pass

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] * bool(system) + _messages(prompt)
        client = _openai.with_options(base_url=endpoint, api_key=secret)
        flags = dict.fromkeys(["bash", "edit", "search"], False)
        args = SimpleNamespace(tool_interception_url=tool_interception_url, api_key=secret, **flags)
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with AsyncExitStack() as stack:
            tools, dispatch, connections = await _program["connect_mcp"]({"mcpServers": servers}, stack)
            model = _program["Compactor"](client, ctx.model, tools, False, None)
            try:
                await _program["run_chat_loop"](args, model, messages, dispatch, connections, _gate)
            except (OpenAIError, RuntimeError, SystemExit) as error:  # A `@stop` arrives as one of these too.
                return ProgramResult(exit_code=1, stdout="", stderr=repr(error))
        return ProgramResult(exit_code=0, stdout="", stderr="")


class Tasksets:
    def __init__(self, name: str, args: dict[str, Any], url: str, count: int) -> None:
        config = _placed(args | {"taskset": args.get("taskset", {}) | {"id": name}})
        roles = {role: agent for role, agent in agent_config_fields(config).items() if agent.model is None}
        if len(roles) != 1:
            raise ValueError(
                f"outrider plays one role, and {len(roles)} have no model ({', '.join(roles)}): "
                "in `args`, give each of the others a `model` and a `client`"
            )
        [(self._role, agent)] = roles.items()
        self.max_turns = agent.max_turns
        self._env, self._stack = load_environment(config), AsyncExitStack()
        taskset = self._env.taskset
        self._tasks = list(taskset if taskset.bounded else taskset.take(count))
        self._client = EvalClientConfig(base_url=url, api_key_var="NO_KEY_IS_SENT")

    def tasks(self) -> dict[str, list[dict[str, Any]]]:
        def described(data: Any) -> dict[str, Any]:
            hidden = data.model_dump(mode="json", exclude=set(vf.TaskData.model_fields))
            return {"prompt": _messages(data.prompt), "hidden": hidden}

        return {"train": [described(task.data) for task in self._tasks]}

    async def play(self, split: str, index: int, prompt: list[Any] | None, model: str) -> Outcome:
        task = self._tasks[index]
        if prompt is not None:
            task = task.with_data(prompt=vf.TaskData(prompt=prompt).prompt).defer_scoring()
        episode = await self._env.run_episode(task, ModelContext(model=model, client=self._client))
        traces = [trace for trace in episode.traces if trace.agent.name == self._role]
        if not self._env.complete(episode):
            errors = [error for each in (*episode.traces, episode) for error in each.errors]
            return Outcome(error=f"{errors[0].type}: {errors[0].message}" if errors else "it is incomplete")
        if len(traces) != 1:
            return Outcome(error=f"the model played {len(traces)} rollouts in one episode, and may play one")
        [trace] = traces
        if not trace.ok or (trace.is_timeout and trace.stop_condition != "agent_timeout"):
            return Outcome(error=f"its rollout ended with {trace.stop_condition}")
        parts = {name: reward.value for name, reward in trace.rewards.items() if reward is not None}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        return Outcome(trace.reward, parts, metrics)

    async def start(self) -> None:
        await self._stack.enter_async_context(self._env.serving())

    async def stop(self) -> None:
        await self._stack.aclose()


def _placed(args: dict[str, Any]) -> Any:
    """Keep each role on this machine, and give it no shell. By default it gets one in a cloud sandbox."""
    args, declared = deepcopy(args), resolve_env_config(deepcopy(args))
    harnesses = declared.agent_harnesses()
    for role, agent in agent_config_fields(declared).items():
        given = args.setdefault(role, {})
        if agent.harness.id == "null" if agent.harness else default_harness_id(declared.taskset.id) == "bash":
            given["harness"] = {**given.get("harness", {}), "id": _HARNESS}
        if "runtime" in given or (runtime_is_local(agent.runtime) and agent.runtime.type != "subprocess"):
            continue
        if harness_class(given.get("harness", {}).get("id", harnesses[role].id)).EXECUTES_CODE:
            raise ValueError(
                f"the harness of {role!r} runs the model's commands: say where in `args`, "
                f'as in {{"{role}": {{"runtime": {{"type": "docker"}}}}}}'
            )
        given["runtime"] = {"type": "subprocess"}
    return resolve_env_config(args)


def _messages(prompt: Any) -> list[dict[str, Any]]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [message_to_wire(message) for message in prompt or ()]
