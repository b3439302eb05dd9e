"""A rollout function and a reward function for TRL's `GRPOTrainer`. It imports nothing of TRL's."""

import random
from collections import defaultdict
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.digest import derive_seed
from outrider.core.errors import OutriderError
from outrider.service.client import Client
from outrider.service.rows import Row, to_rows
from outrider.service.schema import ServedEpisode


class TrlRollouts:
    """Pass it as `rollout_func`, its `reward` as `reward_funcs`, and its `prompts()` as the dataset.

    TRL hands a rollout function nothing but prompts, so each prompt is the name of a served task.
    """

    def __init__(self, client: Client, environment: str, *, stop: Sequence[str] = ()) -> None:
        self._client, self._environment, self._stop = client, environment, list(stop)
        self._published: tuple[int, int] | None = None
        self._batches = 0

    def prompts(self, split: str = "train") -> list[dict[str, str]]:
        """Return a split's rows, for `datasets.Dataset.from_list`."""
        return [{"prompt": f"{split}/{task.id}"} for task in self._client.tasks(self._environment, split)]

    @staticmethod
    def reward(outrider_reward: list[float | None], **_: Any) -> list[float | None]:
        """A failed episode has None, which TRL leaves out of its group's baseline."""
        return outrider_reward

    def __call__(self, prompts: list[str], trainer: Any) -> dict[str, list[Any]]:
        from accelerate.utils import broadcast_object_list, gather_object  # type: ignore[import-untyped]

        # A group may be spread over processes, so one of them plays the whole batch.
        everyones = gather_object(prompts)
        played = [self._play(everyones, trainer) if trainer.accelerator.is_main_process else None]
        start = trainer.accelerator.process_index * len(prompts)
        rows: list[Row | None] = broadcast_object_list(played)[0][start : start + len(prompts)]
        filler = [trainer.processing_class.eos_token_id or 0]
        return {
            "prompt_ids": [row.prompt_ids if row else filler for row in rows],
            "completion_ids": [row.response_ids if row else filler for row in rows],
            "logprobs": [row.logprobs if row else [0.0] for row in rows],
            "env_mask": [row.mask if row else [0] for row in rows],
            "outrider_reward": [row.reward if row else None for row in rows],
        }

    def publish(self, trainer: Any) -> None:
        """Have the service sample from the weights that the trainer has now. Each batch does this first."""
        model = trainer.accelerator.unwrap_model(trainer.model)
        if not hasattr(model, "peft_config"):
            raise OutriderError("the service takes a LoRA adapter: give GRPOTrainer a peft_config")
        if self._published != (state := (id(model), trainer.state.global_step)):
            with TemporaryDirectory(prefix="outrider-adapter-") as folder:
                model.save_pretrained(folder, selected_adapters=["default"], save_embedding_layers=False)
                self._client.publish(trainer.state.global_step, folder)
            self._published = state

    def _play(self, prompts: Sequence[str], trainer: Any) -> list[Row | None]:
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        names = [_task_name(prompt) for prompt in prompts[::size]]
        self.publish(trainer)
        self._batches += 1
        seed = derive_seed(trainer.args.seed, self._batches)
        groups: dict[tuple[str, str], dict[str, list[ServedEpisode]]] = defaultdict(lambda: defaultdict(list))
        for split in dict.fromkeys(split for split, _ in names):
            job = self._client.submit(
                self._environment,
                split=split,
                task_ids=[id for its_split, id in names if its_split == split],
                samples=size,
                sampling={"temperature": trainer.temperature, "stop": self._stop},
                seed=seed,
                step=trainer.state.global_step if trainer.model.training else None,
            )
            try:
                for episode in self._client.episodes(job):
                    groups[split, episode.task_id][episode.group].append(episode)
            finally:
                self._client.cancel(job, purge=True)
        # A task that is in the batch twice has two groups.
        found = {name: [each[key] for key in sorted(each, key=int)] for name, each in groups.items()}
        ordered = [found[name].pop(0) for name in names if found.get(name)]
        episodes = [episode for group in ordered for episode in sorted(group, key=lambda it: it.sample)]
        if len(episodes) != len(prompts):
            raise OutriderError(
                f"the service gave {len(episodes)} of {len(prompts)} episodes: was a job cancelled?"
            )
        if all(episode.error for episode in episodes):
            raise OutriderError(f"every episode of a batch failed: {episodes[0].error}")
        # TRL takes one row for each prompt, so a branched episode gives one of its branches.
        chance = random.Random(seed)
        return [chance.choice(rows) if (rows := to_rows([episode])) else None for episode in episodes]


def _task_name(prompt: object) -> tuple[str, str]:
    split, _, id = str(prompt).partition("/")
    if split not in ("train", "dev", "test") or not id:
        raise OutriderError("a prompt does not name a served task: make the dataset from `prompts()`")
    return split, id
