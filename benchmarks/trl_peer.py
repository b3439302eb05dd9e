"""TRL's real GRPOTrainer learns the tests' tiny task, with its episodes from `outrider serve`.

Run it with a Python that has both outrider and TRL (see docs/guides/trl-and-verl.md).
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from peers.processes import free_port, outrider_server, running, url

from outrider.service import Client
from outrider.service.trl import TrlRollouts

TESTS = Path(__file__).resolve().parents[1] / "tests"


def learn(folder: Path, steps: int, seed: int) -> dict[str, Any]:
    from datasets import Dataset
    from peft import LoraConfig
    from support.colours import save_colour_model
    from transformers import AutoTokenizer, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer
    from trl import __version__ as trl_version

    model, port = str(save_colour_model(folder / "model")), free_port()
    served = f"{TESTS / 'support/colours.py'}:Colours", "--model", model, "--precision", "fp32"
    with running(folder, outrider_server(port, *served)), Client(url(port)) as client:

        def success() -> float:
            job = client.submit("Colours", split="test", samples=8, sampling={"stop": [";"]})
            rewards = [episode.reward for episode in client.episodes(job)]
            return sum(reward.success for reward in rewards) / len(rewards)

        before, start = success(), perf_counter()
        rollouts = TrlRollouts(client, "Colours", stop=[";"])
        config = GRPOConfig(
            folder / "trl",
            max_steps=steps,
            per_device_train_batch_size=64,
            num_generations=16,
            learning_rate=0.005,
            lr_scheduler_type="constant",
            seed=seed,
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model,
            args=config,
            processing_class=AutoTokenizer.from_pretrained(model),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            train_dataset=Dataset.from_list(rollouts.prompts()),
            rollout_func=rollouts,
            reward_funcs=rollouts.reward,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        rollouts.publish(trainer)
        return {
            "trl": trl_version,
            "steps": steps,
            "seconds": perf_counter() - start,
            "test_success_before": before,
            "test_success_after": success(),
            "reward_by_ten_steps": [
                round(it["reward"], 2) for it in trainer.state.log_history if "reward" in it
            ],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    # In place of this folder, whose `support.py` would hide the tests' `support`.
    sys.path[0] = str(TESTS)
    with TemporaryDirectory() as scratch:
        print(json.dumps(learn(Path(scratch), given.steps, given.seed), indent=1))
