"""How reliably RL alone learns small tasks, over several seeds.

python benchmarks/seeds.py colours                         # the tests' tool task, from a random model
python benchmarks/seeds.py colours --set rl.exploration=0
python benchmarks/seeds.py orders --seeds 3                # the tutorial's, with no demonstration
python benchmarks/seeds.py mixture --seeds 3               # two tasks alone, and together
python benchmarks/seeds.py abstaining --seeds 3            # a fixed reward for it, and rl.abstention
"""

import argparse
import logging
import re
import sys
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from outrider import evaluate, read_episodes, train
from outrider.cli.arguments import pairs
from outrider.models import DEFAULT_MODEL
from outrider.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
TINY = {
    "rl": {"tasks_per_step": 16, "group_size": 4, "schedule": "linear"},
    "budget.steps": 160,
    "checkpoint_every": 20,
}
LONGER = {"budget.steps": 400, "dev.every": 50, "checkpoint_every": 50}
"""With more words, the random model may need 250 steps just to tell its second turn from its first."""


def write_orders(folder: Path) -> tuple[str, TrainConfig]:
    """Take the environment and its settings from the manual."""
    tutorial, guide = (
        (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
        for page in ("tutorials/environment", "guides/turn-rewards")
    )
    blocks = re.findall(r"```python\n(.*?)```", tutorial + guide, re.DOTALL)
    (folder / "orders.py").write_text("\n".join(block for block in blocks if "from orders" not in block))
    (folder / "cold.toml").write_text(re.findall(r"```toml\n(.*?)```", tutorial, re.DOTALL)[0])
    return f"{folder}/orders.py:Orders", TrainConfig.load(folder / "cold.toml")


def greedy_and_sampled(environment, model, out, samples, **terms) -> str:
    """Play the test split. Sampled replies have temperature 1 and no grammar."""
    found = []
    for name, count in ("greedy", 1), ("sampled", samples):
        summary = evaluate(environment, model, f"{out}-test-{count}", samples=count, **terms)
        low, high = summary.interval
        found.append(f"{name} {summary.success_rate:.1%} ({low:.1%} to {high:.1%})")
    return ", ".join(found)


def orders(folder, seeds, settings):
    environment, config = write_orders(folder)
    yield f"untrained: {greedy_and_sampled(environment, DEFAULT_MODEL, folder / 'untrained', 2)}"
    for seed in seeds:
        out = folder / f"seed-{seed}"
        state = train(environment, out=out, config=TrainConfig.load(config, settings, {"seed": seed}))
        yield f"seed {seed}: {greedy_and_sampled(environment, out, out, 2)}, {state.trained_tokens:,} tokens"


class Tiny:
    """Trains and plays a random model of two layers."""

    def __init__(self, folder, settings, more_words=()):
        from support.colours import SETTINGS, save_colour_model

        self.folder, self.model = folder, save_colour_model(folder / "model", more_words)
        self.config = TrainConfig.load(SETTINGS, TINY, settings)
        self.terms = {"limits": SETTINGS["limits"], "precision": "fp32"}

    def train(self, name, environment, settings, options=None):
        config = TrainConfig.load(self.config, settings)
        train(environment, self.model, out=self.folder / name, options=options, config=config)
        return self.folder / name


def colours(folder, seeds, settings):
    from support.colours import Colours

    tiny = Tiny(folder, {"rl.learning_rate": 0.003, "budget.steps": 200} | settings)
    yield f"untrained: {greedy_and_sampled(Colours, tiny.model, folder / 'untrained', 16, **tiny.terms)}"
    for seed in seeds:
        run = tiny.train(f"seed-{seed}", Colours, {"seed": seed})
        yield f"seed {seed}: {greedy_and_sampled(Colours, run, run, 16, **tiny.terms)}"


def mixture(folder, seeds, settings):
    """A step of the mixture has twice the tasks, so each task has as many rollouts as it has alone."""
    from support.colours import MORE_WORDS, Noisy, Shifted

    tiny, both = Tiny(folder, LONGER | settings, MORE_WORDS), [Noisy, Shifted]
    for seed in seeds:
        twice = {"seed": seed, "rl.tasks_per_step": 2 * tiny.config.rl.tasks_per_step, "dev.tasks": 80}
        mixed = tiny.train(f"mixed-{seed}", both, twice)
        for each in both:
            alone = tiny.train(f"{each.__name__}-{seed}", each, {"seed": seed, "dev.tasks": 40})
            for name, run in ("alone", alone), ("mixed", mixed):
                found = greedy_and_sampled(each, run, f"{run}-{each.__name__}", 16, **tiny.terms)
                yield f"seed {seed}, {each.__name__} {name}: {found}"


def abstaining(folder, seeds, settings):
    """Dev chooses by success alone, so the last checkpoint is played."""
    from support.colours import MORE_WORDS, Foggy

    tiny = Tiny(folder, LONGER | settings, MORE_WORDS)
    for seed in seeds:
        for price, weight in (0, 0), (0.5, 0), (0.5, 0.5):
            own = {"seed": seed, "rl.abstention": weight, "dev.tasks": 0}
            run = tiny.train(f"{price}-{weight}-{seed}", Foggy, own, {"abstain_reward": price})
            summary = evaluate(Foggy, run, f"{run}-test", **tiny.terms)
            episodes = list(read_episodes(f"{run}-test"))
            clear, fog = (
                fmean(each.answer == "pass" for each in episodes if each.topic == topic)
                for topic in ("clear", "fog")
            )
            yield (
                f"seed {seed}, abstaining pays {price}, rl.abstention = {weight}: right on "
                f"{summary.by_topic['clear'].success_rate:.0%} of clear tasks, and abstains on {clear:.0%} "
                f"of them and {fog:.0%} in fog"
            )


def main():
    experiments = {each.__name__: each for each in (colours, orders, mixture, abstaining)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=experiments)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="a folder for the runs, so that the same command resumes")
    given = parser.parse_args()
    logging.getLogger("outrider").setLevel(logging.ERROR)
    with TemporaryDirectory() as scratch:
        (folder := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for line in experiments[given.task](folder, range(given.seeds), pairs(given.set, "--set")):
            print(line, flush=True)


if __name__ == "__main__":
    main()
