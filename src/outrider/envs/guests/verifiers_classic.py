"""An environment with `load_environment`, a data set and a rubric, as verifiers had up to 0.3."""

import logging
from contextvars import ContextVar
from typing import Any

import verifiers as vf
from openai import AsyncOpenAI

from .verifiers_server import Outcome

_crashes: ContextVar[list[str]] = ContextVar("crashes")


class _CrashLog(logging.Handler):
    """A rubric turns a reward function's exception into 0, and leaves only this record of it."""

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()).startswith("Error calling reward function"):
            _crashes.get([]).append(message)


class _Client(vf.OpenAIChatCompletionsClient):  # type: ignore[misc]
    """Plays an empty reply. As an error, it would be left out of the loss, and so never be penalised."""

    async def raise_from_native_response(self, response: Any) -> None:
        pass

    async def from_native_response(self, response: Any) -> Any:
        parsed = await super().from_native_response(response)
        if not parsed.message.tool_calls:
            parsed.message.content = response.choices[0].message.content
        return parsed


class Classic:
    def __init__(self, name: str, args: dict[str, Any], url: str) -> None:
        self._env = env = vf.load_environment(name, **args)
        if env.rubric.has_group_rewards:
            raise ValueError("its rubric scores a group of rollouts together, and outrider scores each alone")
        vf.setup_logging("ERROR")
        logging.getLogger("verifiers").addHandler(_CrashLog())
        self._client = _Client(AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=None))
        sets = {"train": env.build_dataset(), "test": env.build_eval_dataset()}
        self._rows = {split: rows.to_list() for split, rows in sets.items() if rows is not None}
        self.max_turns = turns if (turns := getattr(env, "max_turns", 0)) > 0 else None

    def tasks(self) -> dict[str, list[dict[str, Any]]]:
        def described(row: dict[str, Any]) -> dict[str, Any]:
            hidden = {key: row[key] for key in row if key not in ("prompt", "question", "example_id")}
            return {"prompt": row["prompt"], "hidden": hidden}

        return {split: [*map(described, rows)] for split, rows in self._rows.items()}

    async def play(self, split: str, index: int, prompt: list[Any] | None, model: str) -> Outcome:
        row, env = self._rows[split][index], self._env
        if prompt is not None:
            system = [{"role": "system", "content": env.system_prompt}] if env.system_prompt else []
            row = row | {"prompt": [*system, *(env.few_shot or ()), *prompt], "answer": ""}
        crashes: list[str] = []
        _crashes.set(crashes)
        output = await env.run_rollout(row, self._client, model, env.sampling_args)
        # Arguments that can't be read are the model's mistake.
        if (error := output.get("error")) and error["error"] != "ToolParseError":
            return Outcome(error=error["error_chain_repr"])
        return Outcome(output["reward"], {}, output["metrics"], score_error=next(iter(crashes), None))

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        await self._env._teardown()
