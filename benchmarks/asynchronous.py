"""Measure asynchronous training: its speed with a sampler that only waits, and what it learns.

    python benchmarks/asynchronous.py [--only speed|learning]

Speed: real updates of a small random model, and a stand-in vLLM server that computes nothing. The server
sleeps for each token, so that a step's sampling lasts as long as an update was measured to take.
Learning: the tests' colour task, sampled for real by a second copy of the weights.
"""

import argparse
import json
import random
import sys
import time
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import library_defaults  # noqa: F401

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.colours import SETTINGS, Colours, save_colour_model
from support.engine_servers import VllmServer
from support.models import save_tiny_model

from outrider import Environment, Episode, Reward, Task, evaluate, train
from outrider.runs.store import Run
from outrider.training.config import TrainConfig

TASKS, GROUP, REPLY_TOKENS = 2, 4, 384
Figures = dict[str, Any]


class Ramble(Environment):
    def tasks(self, split: str) -> list[Task]:
        return [Task(id=str(number), prompt=f"Ramble, {split} {number}.") for number in range(100)]

    def score(self, episode: Episode) -> Reward:
        return Reward(value=self.rollout.sample % 2)


class Sleeper(VllmServer):
    """Answers with random letters, to any number of requests at once."""

    lock_type = nullcontext
    seconds_per_token = 0.0

    def load(self, body: Any) -> Any:
        self.adapters[body["lora_name"]] = self.model
        return 200, "Success"

    def generate(self, body: Any) -> Any:
        count = body["max_tokens"]
        time.sleep(count * self.seconds_per_token)
        ids = random.Random(body["seed"]).choices(range(64, 90), k=count)
        choice = {"token_ids": ids, "logprobs": {"token_logprobs": [-5.6] * count}, "finish_reason": "length"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": len(body["prompt"])}}


def speed(folder: Path, steps: int) -> Figures:
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "initializer_range": 0.02}
    model = save_tiny_model(folder / "model", "llama", **shape)
    with Sleeper(model) as server:

        def timed(name: str, max_lag: int, steps: int) -> Figures:
            config = {
                "rl": {"tasks_per_step": TASKS, "group_size": GROUP, "max_lag": max_lag},
                # Its log-probabilities are made up, so the probe runs and may not object.
                "sampler": {"kind": "vllm", "urls": [server.url], "tolerance": 100},
                "limits.max_reply_tokens": REPLY_TOKENS,
                "budget.steps": steps,
                "dev.tasks": 0,
            }
            state = train(Ramble, model, out=folder / name, config=config)
            metrics = Run(folder / name).metrics()
            return {
                "seconds_per_step": (state.seconds - state.warm_start_seconds) / steps,
                "median_wait": median(step["sampling_seconds"] for step in metrics),
                "median_update": median(step["training_seconds"] for step in metrics),
                "updates": state.updates,
            }

        update = timed("calibration", 0, 3)["median_update"]
        server.seconds_per_token = update / REPLY_TOKENS
        in_step, ahead = timed("in-step", 0, steps), timed("ahead", 1, steps)
    speedup = in_step["seconds_per_step"] / ahead["seconds_per_step"]
    return {"sampler_sleeps": update, "max_lag_0": in_step, "max_lag_1": ahead, "speedup": speedup}


def learning(folder: Path, steps: int, lags: list[int], seeds: int) -> Figures:
    model = save_colour_model(folder / "colours")

    def success(source: Path) -> float | None:
        return evaluate(Colours, source, samples=8, limits=SETTINGS["limits"], precision="fp32").success_rate

    figures: Figures = {"untrained": success(model)}
    for max_lag, seed in product(lags, range(seeds)):
        out = folder / f"lag-{max_lag}-{seed}"
        own = {"seed": seed, "rl.max_lag": max_lag, "budget.steps": steps, "dev.tasks": 0}
        state = train(Colours, model, out=out, config=TrainConfig.load(SETTINGS, own))
        seen = [step["lag"] for step in Run(out).metrics()]
        result = {"success": success(out), "steps": state.steps, "lag": max(seen)}
        print(f"max_lag {max_lag}, seed {seed}: {result}", file=sys.stderr)
        figures.setdefault(f"max_lag_{max_lag}", []).append(result)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=["speed", "learning"])
    parser.add_argument("--speed-steps", type=int, default=12)
    parser.add_argument("--learning-steps", type=int, default=80)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 1], help="for the learning task")
    parser.add_argument("--seeds", type=int, default=5, help="for the learning task")
    arguments, figures = parser.parse_args(), {}
    with TemporaryDirectory() as scratch:
        if arguments.only != "learning":
            figures["speed"] = speed(Path(scratch), arguments.speed_steps)
        if arguments.only != "speed":
            figures["learning"] = learning(
                Path(scratch), arguments.learning_steps, arguments.lags, arguments.seeds
            )
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
