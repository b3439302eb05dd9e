"""An agent loop for verl's synchronous V1 trainer. The service plays each episode on verl's own engines."""

import asyncio
from collections import defaultdict
from contextlib import aclosing, suppress
from importlib import import_module
from typing import Any

from outrider.core.digest import derive_seed, digest
from outrider.core.errors import OutriderError
from outrider.service.client import AsyncClient, Client, ServiceError
from outrider.service.rows import to_rows
from outrider.service.schema import ServedEpisode

# verl makes an agent loop for each episode, so what a worker's episodes share is kept here, by URL.
_clients: dict[str, AsyncClient] = {}
_announced: dict[str, tuple[int, int]] = {}
_announcing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


def dataset_rows(client: Client, environment: str, split: str = "train") -> list[dict[str, Any]]:
    """Return rows to save as Parquet. Each names a task: verl needs a prompt, but the model never sees it."""
    return [
        {
            "agent_name": "outrider",
            "data_source": environment,
            "prompt": [{"role": "user", "content": task.id}],
            "extra_info": {"index": index, "split": split, "task_id": task.id},
        }
        for index, task in enumerate(client.tasks(environment, split))
    ]


class AgentLoop:
    """Name it in `agent_loop_config_path`, with the service's `url`. verl gives the other arguments."""

    def __init__(
        self, url: str, trainer_config: Any, server_manager: Any, token: str | None = None, **_: Any
    ) -> None:
        config = trainer_config.config
        _check(config)
        if url not in _clients:
            _clients[url] = AsyncClient(url, token)
        self._url, self._client, self._servers = url, _clients[url], server_manager
        self._rollout = config.actor_rollout_ref.rollout

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[Any]:
        """Return an output for each branch. A failure is raised, so verl leaves it out of its group."""
        verl = import_module("verl.experimental.agent_loop.agent_loop")
        step, is_training = int(row["global_steps"]), row["extra_info"]["split"] == "train"
        # Step N samples before its update, and validates after it.
        version = max(0, step - is_training)
        await self._announce(step, version)
        episode = await self._episode(row, sampling_params["temperature"], step if is_training else None)
        if episode.reward is None:
            raise OutriderError(f"the episode of task {episode.task_id} failed: {episode.error}")
        branches, longest = to_rows([episode]), self._rollout.response_length
        if any(len(branch.prompt_ids) > self._rollout.prompt_length for branch in branches):
            raise OutriderError(f"task {episode.task_id} needs a longer data.max_prompt_length")
        seconds = {
            kind: sum(e.seconds for e in episode.trace if e.kind == kind) for kind in ("model", "tool")
        }
        return [
            verl.AgentLoopOutput(
                prompt_ids=branch.prompt_ids,
                response_ids=branch.response_ids[:longest],
                response_mask=branch.mask[:longest],
                response_logprobs=branch.logprobs[:longest] if sampling_params.get("logprobs") else None,
                reward_score=branch.reward,
                num_turns=len(episode.messages),
                metrics=verl.AgentLoopMetrics(
                    generate_sequences=seconds["model"], tool_calls=seconds["tool"]
                ),
                extra_fields={
                    "min_global_steps": version,
                    "max_global_steps": version,
                    "reward_extra_info": {"acc": float(episode.reward.success)},
                },
            )
            for branch in branches
        ]

    async def _episode(self, row: dict[str, Any], temperature: float, step: int | None) -> ServedEpisode:
        """Every loop of a group submits the same job, which is played once, and takes its own sample."""
        size = (self._rollout.val_kwargs if step is None else self._rollout).n
        batch, sample = divmod(int(row["session_id"]), size)
        group = str(row["uid"]), batch
        job = await self._client.submit(
            row["data_source"],
            id=f"verl-{digest(group)}",
            split=row["extra_info"]["split"],
            task_ids=[row["extra_info"]["task_id"]],
            samples=size,
            sampling={"temperature": temperature},
            seed=derive_seed(group),
            step=step,
        )
        async with aclosing(self._client.episodes(job)) as episodes:
            async for episode in episodes:
                if episode.sample == sample:
                    return episode
        raise OutriderError(f"the job {job} was cancelled")

    async def _announce(self, step: int, version: int) -> None:
        """Make verl's engines the only back ends, as no other has its weights, and set their version."""
        async with _announcing[self._url]:
            if _announced.get(self._url) == (step, version):
                return
            # verl has no public way to list its engines.
            addresses = await self._servers._load_balancer.get_all_servers.remote()
            own = {(await self._client.add_backend(self._rollout.name, f"http://{a}")).id for a in addresses}
            for backend in await self._client.backends():
                if backend.id not in own:
                    with suppress(ServiceError):  # Another worker was first.
                        await self._client.remove_backend(backend.id)
            if (await self._client.policy()).version != version:
                await self._client.publish(version)
            _announced[self._url] = step, version


def _check(config: Any) -> None:
    rollout, model = config.actor_rollout_ref.rollout, config.actor_rollout_ref.model
    lora = model.get("lora") or {}
    has_adapter = (model.get("lora_rank") or lora.get("rank")) and not lora.get("merge")
    needs = {
        "trainer.use_v1=true": config.trainer.use_v1,
        "trainer.v1.trainer_mode=sync": config.trainer.v1.trainer_mode == "sync",
        "rollout.name=vllm or sglang": rollout.name in ("vllm", "sglang"),
        "rollout.top_p=1 and top_k=-1": rollout.top_p == 1 and rollout.top_k <= 0,
        "full weights, or model.lora.merge=true": not has_adapter,
    }
    if missing := [setting for setting, holds in needs.items() if not holds]:
        raise OutriderError(f"outrider's agent loop needs {'; '.join(missing)}")
