"""Measure asynchronous training: its speed with a sampler that only waits, and what it learns.

    python benchmarks/asynchronous.py [--only speed|learning]

Speed: real updates of a small random model, and a stand-in vLLM server that computes nothing. The server
sleeps for each token, so that a step's sampling lasts as long as all the rest of a step was measured to take.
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


def speed(folder: Path, steps: int, width: int, rounds: int) -> Figures:
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4}
    model = save_tiny_model(folder / "model", "llama", initializer_range=0.02, **shape)
    with Sleeper(model) as server:

        def timed(name: str, max_lag: int, steps: int) -> tuple[float, float]:
            """Return the seconds of a step, and those in which the trainer publishes and waits."""
            config = {
                "rl": {"tasks_per_step": TASKS, "group_size": GROUP, "max_lag": max_lag},
                # Its log-probabilities are made up, so the probe runs and may not object.
                "sampler": {"kind": "vllm", "urls": [server.url], "tolerance": 100},
                "limits.max_reply_tokens": REPLY_TOKENS,
                "budget.steps": steps,
                "dev.tasks": 0,
            }
            state = train(Ramble, model, out=folder / name, config=config)
            assert state.updates == steps
            waits = [step["sampling_seconds"] for step in Run(folder / name).metrics()]
            return (state.seconds - state.warm_start_seconds) / steps, median(waits)

        timed("warm-up", 0, 2)
        sleep, wait_with_no_sleep = timed("calibration", 0, 6)
        server.seconds_per_token = sleep / REPLY_TOKENS
        pairs = [(timed(f"in-step-{n}", 0, steps), timed(f"ahead-{n}", 1, steps)) for n in range(rounds)]
    in_step, ahead = (median(pair[side][0] for pair in pairs) for side in (0, 1))
    shorter, longer = sorted([sleep, in_step - sleep])
    return {
        "sampler_sleeps": sleep,
        "max_lag_0": in_step,
        "max_lag_1": ahead,
        "speedups": sorted(first[0] / second[0] for first, second in pairs),
        # Nothing can overlap the first step's sampling, or the last one's update.
        "ideal": in_step / (longer + shorter / steps),
        "wait_with_max_lag_1": median(second[1] for _, second in pairs),
        "wait_with_no_sleep": wait_with_no_sleep,
    }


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
    parser.add_argument("--speed-steps", type=int, default=20)
    parser.add_argument("--widths", type=int, nargs="+", default=[128, 512], help="of the model, for speed")
    parser.add_argument("--rounds", type=int, default=3, help="for speed")
    parser.add_argument("--learning-steps", type=int, default=80)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 1], help="for the learning task")
    parser.add_argument("--seeds", type=int, default=5, help="for the learning task")
    arguments, figures = parser.parse_args(), {}
    with TemporaryDirectory() as scratch:
        if arguments.only != "learning":
            figures["speed"] = {
                width: speed(Path(scratch, str(width)), arguments.speed_steps, width, arguments.rounds)
                for width in arguments.widths
            }
        if arguments.only != "speed":
            figures["learning"] = learning(
                Path(scratch), arguments.learning_steps, arguments.lags, arguments.seeds
            )
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
