"""Sampling 32 episodes of a tiny sliding-window or recurrent model, batched and on the plain path.

    python benchmarks/batching.py [--rounds 5] [ARCHITECTURE ...]

An episode is three replies of up to 64 tokens. The error is the largest distance of any sampled token's
log-probability from that of one plain Transformers pass.
"""

import argparse
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import library_defaults  # noqa: F401
from peers.step_work import Synthetic
from support.models import save_tiny_model, stock_logprobs
from support.playing import sampled_contexts
from transformers import AutoModelForCausalLM

from outrider.cli.console import print_table
from outrider.inference.engine import Engine
from outrider.models.model import LanguageModel
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

GROUPS, GROUP_SIZE = 4, 8


def play(model, environment):
    runner = Runner(environment, Engine(model), Limits(max_reply_tokens=64), 1.0, GROUPS * GROUP_SIZE)
    jobs, began = plan_rollouts(environment.tasks("train")[:GROUPS], GROUP_SIZE, 0), time.perf_counter()
    episodes = runner.play(jobs)
    return time.perf_counter() - began, episodes


def measure(architecture, rounds):
    with TemporaryDirectory() as folder, OpenEnvironment(Synthetic) as environment:
        save_tiny_model(folder, architecture)
        batched, plain = (LanguageModel(folder, "fp32") for _ in range(2))
        plain.leave_fast_path("it is the baseline")
        stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").requires_grad_(
            False
        )
        errors = [
            (found := stock_logprobs(stock, ids + span.ids, len(ids)))
            .sub(found.new_tensor(span.logprobs))
            .abs()
            .max()
            for episode in play(batched, environment)[1]
            for ids, span in sampled_contexts(episode)
        ]
        fast, slow = zip(
            *([play(each, environment)[0] for each in (batched, plain)] for _ in range(rounds)), strict=True
        )
    ratios = [before / after for before, after in zip(slow, fast, strict=True)]
    gain = f"{median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f})"
    return architecture, f"{median(slow):.2f}", f"{median(fast):.2f}", gain, f"{max(errors):.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "architectures", nargs="*", default=["mistral", "gemma3_text", "qwen3_5_text", "lfm2"]
    )
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    rows = [measure(architecture, given.rounds) for architecture in given.architectures]
    print_table(["model", "plain, s", "batched, s", "times faster (range)", "error"], rows)
