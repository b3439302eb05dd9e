"""How often the scripts of the causal and ML-debugging environments succeed, seeing only tool results.

python benchmarks/demonstrations.py
"""

from tempfile import TemporaryDirectory

from outrider import evaluate
from outrider.core.display import percent, percent_range
from outrider.envs.ml_debug import MlDebug
from outrider.inference.scripted import Demonstrator


class Guessing(MlDebug):
    def demonstrate(self):
        return self.cheats()["guessing from the prompt and the files"]()


SETTINGS = [
    ("causal", {}),
    ("causal", {"controls": 4}),
    ("causal", {"level": "easy"}),
    ("causal-query", {}),
    ("ml-debug", {}),
    ("ml-debug", {"level": "code", "held_out": True}),
    ("ml-debug", {"level": "easy"}),
    (Guessing, {}),
    (Guessing, {"level": "code", "held_out": True}),
]

if __name__ == "__main__":
    for environment, options in SETTINGS:
        with TemporaryDirectory() as folder:
            # The scripts were written on the tasks of seed 0.
            summary = evaluate(environment, Demonstrator(), f"{folder}/run", options=options | {"seed": 1})
        worst, result = min(summary.by_topic.items(), key=lambda pair: pair[1].success_rate)
        print(
            f"{environment} {options}: {percent(summary.success_rate)} ({percent_range(summary.interval)}) "
            f"with {summary.errors} errors. The worst kind is {worst}, at {percent(result.success_rate)}.",
            flush=True,
        )
