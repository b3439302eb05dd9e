"""The memory estimate against measured peaks on a card: one pass of each length, kept and recomputed.

python benchmarks/card_memory.py qwen3-0.6b qwen3-4b qwen3-8b:4bit qwen3-0.6b:full [--models FOLDER]
"""

import argparse
import gc
import random
from pathlib import Path
from tempfile import TemporaryDirectory

import library_defaults  # noqa: F401
import torch
from peers.random_models import save_random_model

from outrider.cli.console import print_table
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup
from outrider.training.learner import Learner, load_model
from outrider.training.memory import GIB, estimate_memory
from outrider.training.packing import Row, Target, pack_rows

WAYS = {"": {}, "4bit": {"precision": "4bit"}, "full": {"full": True}}
PASSES = (4096, False), (8192, True)


def measure(case, models):
    name, _, way = case.partition(":")
    if not (models / name).exists():
        save_random_model(name, models / name, "cuda")
    config, dice = TrainConfig.load({"device": "cuda"}, WAYS[way]), random.Random(0)
    learner = Learner(model := load_model(models / name, config, ProcessGroup()), config, ProcessGroup())
    costs = estimate_memory(model.skeleton(), config, model.device, model.dtype, 1)
    for tokens, recomputed in PASSES:
        targets = [Target(at, dice.randrange(250), None, 1, 1 / tokens) for at in range(tokens - 1, 0, -4)]
        packs = pack_rows([Row(dice.choices(range(250), k=tokens), targets)], tokens)
        model.recompute_above = 0 if recomputed else tokens
        # The second update has Adam's moments, and its second pass the first one's gradient.
        learner.imitate(packs, 1, 0.0)
        torch.cuda.reset_peak_memory_stats()
        learner.imitate(2 * packs, 1, 0.0)
        peak = torch.cuda.max_memory_allocated() / GIB
        expected = (costs.beside_a_pass(0) + tokens * (costs.recomputed if recomputed else costs.kept)) / GIB
        yield case, f"{tokens:,}", str(recomputed), f"{expected:.1f}", f"{peak:.1f}", f"{expected / peak:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="SHAPE[:4bit|:full]")
    parser.add_argument("--models", type=Path, help="a folder that keeps random models for the next run")
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        rows = []
        for case in given.cases:
            rows += measure(case, given.models or Path(scratch))
            gc.collect()
    print_table(["model", "tokens", "recomputed", "estimate, GiB", "peak, GiB", "ratio"], rows)
