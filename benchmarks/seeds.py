"""How reliably RL alone learns, over several seeds.

python benchmarks/seeds.py colours                         # the tests' tool task, from a random model
python benchmarks/seeds.py colours --set rl.exploration=0
python benchmarks/seeds.py orders --seeds 3                # the tutorial's, with no demonstration
"""

import argparse
import logging
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider import evaluate, train
from outrider.cli.arguments import pairs
from outrider.models import DEFAULT_MODEL
from outrider.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))


def colours(folder):
    from support.colours import SETTINGS, Colours, save_colour_model

    settings = TrainConfig.load(SETTINGS, {"rl.schedule": "linear", "budget.steps": 160})
    measuring = [{"samples": count, "limits": SETTINGS["limits"], "precision": "fp32"} for count in (1, 16)]
    return Colours, save_colour_model(folder / "model"), settings, measuring


def orders(folder):
    """The environment and the settings are read from the tutorial."""
    page = (ROOT / "docs/tutorials/environment.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    parts = [block for block in blocks if "from orders" not in block]
    (folder / "orders.py").write_text("\n".join(parts))
    (folder / "cold.toml").write_text(re.findall(r"```toml\n(.*?)```", page, re.DOTALL)[0])
    return (
        f"{folder}/orders.py:Orders",
        DEFAULT_MODEL,
        TrainConfig.load(folder / "cold.toml"),
        [{"samples": 1}, {"samples": 2}],
    )


def measure(environment, model, ways, out):
    """Play the test split. One sample of each task is greedy, and more have temperature 1 and no grammar."""
    found = []
    for way in ways:
        summary = evaluate(environment, model, f"{out}-test-{way['samples']}", **way)
        (low, high), name = summary.interval, "greedy" if way["samples"] == 1 else "sampled"
        found.append(f"{name} {summary.success_rate:.1%} ({low:.1%} to {high:.1%})")
    return ", ".join(found)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["colours", "orders"])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command resumes")
    arguments = parser.parse_args()
    logging.getLogger("outrider").setLevel(logging.ERROR)
    with TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        environment, model, settings, measuring = (colours if arguments.task == "colours" else orders)(folder)
        print(f"untrained: {measure(environment, model, measuring, folder / 'untrained')}", flush=True)
        for seed in range(arguments.seeds):
            config = TrainConfig.load(settings, pairs(arguments.set, "--set"), {"seed": seed})
            state = train(environment, model, out=(out := folder / f"seed-{seed}"), config=config)
            results = measure(environment, out, measuring, out)
            print(f"seed {seed}: {results}, {state.trained_tokens:,} tokens", flush=True)


if __name__ == "__main__":
    main()
