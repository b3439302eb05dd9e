"""Fingerprint the tokens and weights of a few short, seeded trainings of the real 135M model.

A change that should alter no result must print the same lines before and after it, on one machine.
"""

import hashlib
from pathlib import Path
from tempfile import TemporaryDirectory

from safetensors.numpy import load_file

import outrider

SHORT = {
    "warm_start.demonstrations": 6,
    "rl.tasks_per_step": 2,
    "budget.steps": 2,
    "dev.tasks": 2,
    "limits.max_reply_tokens": 24,
}
TRAININGS = {
    "SFT, then GRPO with tools": ("search", {}, {"rl.kl": 0.01, "limits.max_turns": 3}),
    "process rewards": ("sudoku", {"size": 4, "blanks": 2}, {"rl.process_rewards": True, "rl.group_size": 1}),
}


def fingerprints(run: Path) -> tuple[str, str]:
    tokens, weights = hashlib.sha256(), hashlib.sha256()
    for phase in "warm_start", "rl", "guide", "dev":
        for episode in outrider.read_episodes(run, phase):
            tokens.update(episode.model_dump_json(include={"spans", "reward"}).encode())
    for _, tensor in sorted(load_file(run / "checkpoints/last/adapter_model.safetensors").items()):
        weights.update(tensor.tobytes())
    return tokens.hexdigest()[:16], weights.hexdigest()[:16]


def main() -> None:
    for name, (environment, options, config) in TRAININGS.items():
        with TemporaryDirectory() as run:
            state = outrider.train(environment, out=run, options=options, config=SHORT | config)
            tokens, weights = fingerprints(Path(run))
        print(f"{name}: {state.updates} updates, tokens {tokens}, weights {weights}", flush=True)


if __name__ == "__main__":
    main()
