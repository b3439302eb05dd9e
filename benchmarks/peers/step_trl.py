"""TRL's side of `step.py`: its real `GRPOTrainer`, held before each step until the driver orders it.

TRL's own tool loop needs a chat template with tool calling, which small models lack. So a rollout function
plays the same loop, tools and reward as outrider's side, with Transformers generating every reply.
"""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from peers.step_generation import StockGeneration
from peers.step_work import Side
from peft import PeftModel
from transformers import AutoModelForCausalLM, PrinterCallback, TrainerCallback

from outrider import Episode
from outrider.models.loading import ModelInfo
from outrider.process import share_heap_between_threads
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.training.config import TrainConfig


class Steps(TrainerCallback):
    """The rollout function, and the clock around each step."""

    def __init__(self, side: Side, runner: Runner, config: TrainConfig, facts: dict[str, Any]) -> None:
        self._side, self._runner, self._config, self._facts = side, runner, config, facts
        self._tasks = {task.id: task for task in runner.environment.tasks("train")}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._side.answer(**self._facts)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._ordered = [self._tasks[id] for id in self._side.next_order()["tasks"]]
        self._start = self._side.clock()

    def rollouts(self, _: list[str], trainer: Any) -> dict[str, Any]:
        config, model = self._config, trainer.model
        jobs = plan_rollouts(self._ordered, config.rl.group_size, config.seed, trainer.state.global_step + 1)
        with ExitStack() as afterwards:
            afterwards.callback(model.train)
            model.eval()
            if self._side.given["trl"]["merge"] and not trainer.use_vllm:
                afterwards.callback(model.unmerge_adapter)
                model.merge_adapter()
            self._episodes = self._runner.play(jobs)
        self._sampling = self._side.clock() - self._start
        if failed := [episode.error for episode in self._episodes if episode.error]:
            raise SystemExit(f"{len(failed)} episodes failed: {failed[0]}")
        prompts, completions, masks = map(list, zip(*map(_row, self._episodes), strict=True))
        self._tokens = sum(map(len, prompts + completions))
        return {
            "prompt_ids": prompts,
            "completion_ids": completions,
            "env_mask": masks,
            "logprobs": None,
            "earned": [episode.reward.value for episode in self._episodes],
        }

    def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
        seconds = self._side.clock() - self._start
        self._side.report_step(self._episodes, seconds, self._sampling, self._tokens)
        if state.global_step == state.max_steps:
            self._side.next_order()


def _row(episode: Episode) -> tuple[list[int], list[int], list[int]]:
    """TRL takes one row for each episode, so one that branches gives its last branch."""
    prompt, *rest = (episode.spans[index] for index in list(episode.branches())[-1])
    mask = [int(span.sampled) for span in rest for _ in span.ids]
    return prompt.ids, [id for span in rest for id in span.ids], mask


def reward(earned: list[float], **_: Any) -> list[float]:
    return earned


def main(side: Side) -> None:
    given, chosen = side.given, side.given["trl"]
    config, blueprint = TrainConfig.load(given["config"]), ModelInfo(given["adapter"])
    rl, episodes = config.rl, config.rl.tasks_per_step * config.rl.group_size
    share_heap_between_threads()
    if chosen["logits"] == "completion":
        # TRL scores only the completion's positions where it has Triton, and every position elsewhere.
        trl.trainer.utils._use_triton = lambda _: True
    dtype = torch.bfloat16 if given["bf16"] else torch.float32
    base = AutoModelForCausalLM.from_pretrained(blueprint.base, dtype=dtype, attn_implementation="sdpa")
    model = PeftModel.from_pretrained(base, given["adapter"], is_trainable=True)
    settings = {
        "per_device_train_batch_size": chosen["micro_batch"],
        "gradient_accumulation_steps": episodes // chosen["micro_batch"],
        "num_generations": rl.group_size,
        "activation_checkpointing": chosen["checkpointing"],
        "bf16": given["bf16"],
        "beta": 0.0,
        "loss_type": "grpo",
        "scale_rewards": "group" if rl.scale_advantages else "none",
        "epsilon": rl.clip_low,
        "epsilon_high": rl.clip_high,
        "temperature": rl.temperature,
        "learning_rate": rl.learning_rate,
        "lr_scheduler_type": "constant",
        "max_grad_norm": config.max_grad_norm,
        "disable_dropout": True,
        "use_cpu": given["device"] == "cpu",
    }
    if chosen["generation"] == "vllm":
        # At its fastest: never asleep, with no text made, and no second pass to correct its probabilities.
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False}
        settings |= {
            "vllm_gpu_memory_utilization": chosen["vllm_share"],
            "generation_kwargs": {"detokenize": False},
        }
        settings["max_completion_length"] = config.limits.max_reply_tokens
        settings["vllm_max_model_length"] = config.limits.max_context_tokens
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    arguments = trl.GRPOConfig(given["folder"], max_steps=config.budget.steps, **settings, **quiet)
    lora = json.loads((Path(given["adapter"]) / "adapter_config.json").read_text())
    facts = {"version": trl.__version__, "lora_rank": lora["r"], "attention": "sdpa", **chosen, **settings}
    with OpenEnvironment(*side.environment) as environment:
        how = (chosen[name] for name in ("generation", "generation_batch", "cached_tokens"))
        policy = StockGeneration(base, blueprint.format, *how)
        policy.window = blueprint.window
        runner = Runner(environment, policy, config.limits, rl.temperature, concurrency=episodes)
        steps = Steps(side, runner, config, facts)
        trainer = trl.GRPOTrainer(
            model,
            args=arguments,
            processing_class=blueprint.format.tokenizer,
            # Places for the questions, which the driver names step by step.
            train_dataset=Dataset.from_dict({"prompt": list(map(str, range(rl.tasks_per_step)))}),
            rollout_func=steps.rollouts,
            reward_funcs=reward,
            callbacks=[steps],
        )
        policy.vllm = getattr(trainer, "vllm_generation", None)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    side.answer()


if __name__ == "__main__":
    main(Side())
