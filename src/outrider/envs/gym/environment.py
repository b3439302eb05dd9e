"""The environment: outrider's agent loop, with a resources server's tools and score."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import aiohttp
from pydantic import BaseModel, FiniteFloat

from outrider import Environment, Episode, Message, OutriderError, Reward, Task, Tool, ToolCall, ToolError
from outrider.envs.gym.rows import Row, RowTool, response
from outrider.envs.gym.session import Session, open_client
from outrider.envs.split_files import SplitFiles

_MODELS_MISTAKES = frozenset(range(400, 500)) - {401, 408, 410, 424, 429}
_REACH_SECONDS = 30


class _Verdict(BaseModel):
    reward: float
    mask_sample: bool | None = False
    failure_kind: str | None = None
    reward_components: dict[str, float] | None = None


class _Step(BaseModel):
    observation: str | None = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: dict[str, Any] = {}


class Gym(Environment):
    """Play a NeMo Gym dataset against its resources server, which you have started."""

    server: str | None = None
    dataset: Path | None = None
    success_reward: FiniteFloat = 1.0
    """The least reward that counts as a success."""
    tool_crash: Literal["error", "text"] = "error"
    """What a tool's status 500 is. Gym's own agent shows it to the model, and some servers count on that."""

    _step_rewards: list[float] | None = None
    """Set if the server has the Gymnasium form, in which every message and call is a `/step`."""
    _session: Session | None = None

    async def open_resources(self) -> None:
        if not self.server or not self.dataset:
            raise OutriderError("gym needs a running server and its rows: add -o server=URL -o dataset=FILE")
        self._files = SplitFiles(self.dataset)
        self._tasks = {
            split: [_task(entry.id, Row(entry.row, entry.place)) for entry in entries]
            for split, entries in self._files.splits.items()
        }
        self._client = open_client()
        try:
            health, patience = f"{self.server.rstrip('/')}/health", aiohttp.ClientTimeout(_REACH_SECONDS)
            async with self._client.get(health, timeout=patience, allow_redirects=False):
                pass
        except (aiohttp.ClientError, TimeoutError, ValueError):
            await self._client.close()
            raise OutriderError(
                "no Gym server answers at the option `server`: start it, and give its address as http://HOST:PORT"
            ) from None

    async def close_resources(self) -> None:
        await self._client.close()

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split]

    async def setup(self) -> None:
        self._row = Row(self.task.hidden["row"], f"task {self.task.id}")
        self.max_reply_tokens = self._row.max_reply_tokens or self.max_reply_tokens
        self._session = Session(self._client, self.server or "")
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
            verdict = _Verdict(**await self._send("verify", response(played, cut_off=cut_off)))
        else:
            verdict = _Verdict(reward=sum(self._step_rewards))
        if verdict.mask_sample:
            raise OutriderError(
                f"the Gym server could not score it ({verdict.failure_kind or 'no cause given'})"
            )
        success = verdict.reward >= self.success_reward
        return Reward(value=verdict.reward, success=success, parts=verdict.reward_components or {})

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        return {"dataset": self._files.save_for_training(folder / "dataset")}

    def fingerprints(self) -> Mapping[str, str]:
        return {"dataset": self._files.fingerprint()}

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


def _task(id: str, row: Row) -> Task:
    return Task(id=id, prompt=row.prompt, hidden={"row": row.flat})
