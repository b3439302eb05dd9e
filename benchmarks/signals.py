"""Four experiments on learning signals.

    python benchmarks/signals.py --out runs/signals [turns] [sampler] [proof] [process]

An experiment's two arms go on from one warm start, for the same trained tokens, by GRPO with no guides.
The last checkpoint of each is scored on test. The same command resumes, and each experiment saves
OUT/NAME.json. The contracts are under OUTRIDER_DATA, by default ../shared/data.
"""

import argparse
import json
import sys
from functools import cached_property
from pathlib import Path
from statistics import fmean

import library_defaults  # noqa: F401
from plots import plot_success
from suite import DATA

import outrider
from outrider.cli.arguments import pairs
from outrider.cli.console import working
from outrider.core.progress import Progress
from outrider.corpus import build_index
from outrider.evaluation.intervals import resample_mean
from outrider.evaluation.turn_study import study_turns
from outrider.models import DEFAULT_MODEL
from outrider.runs.store import Run
from outrider.training.checkpoint import LAST, WARM_START
from outrider.training.config import TrainConfig

CUAD = DATA / "cuad"
EXPERIMENTS = "turns", "sampler", "proof", "process"
TURNS = 1, 2, 4
SOKOBAN = {"size": 5, "boxes": 1, "depth": 4, "brief": True}
FOR_A_GAME = {"rl.tasks_per_step": 128, "rl.learning_rate": 4e-5}
"""A board is few tokens. At the defaults, play stops varying long before an arm has trained its tokens."""
TOKENS_IN_A_STEP = 5000
"""About what a step on the contracts trains, so that Proof-of-Use's curriculum ends with its arm."""


class Experiments:
    def __init__(self, given: argparse.Namespace, progress: Progress) -> None:
        self.given, self.out, self.progress = given, given.out, progress
        self.config = TrainConfig.load({"dev.tasks": 0}, pairs(given.set, "--set"))
        self.playing = {"limit": given.limit, "precision": self.config.precision, "progress": progress}
        self.playing["limits"] = self.config.limits.model_dump(exclude_unset=True)

    def turns(self) -> dict:
        """One search seldom finds the evidence in these contracts, and a second one usually does."""
        # With one turn few groups have signal, and the tokens would take hours to gather.
        one_turn = {"limits.max_turns": 1, "budget.minutes": 27}
        tight = self.arm("tight", "search", self.contracts, self.warm, one_turn)
        arms, curves = {"Trained with 1 turn": tight, "Trained with 6": self.plain}, {}
        for name, arm in arms.items():
            folder = self.out / f"{arm.name}-turns"
            study = study_turns(
                "search", arm / LAST, folder, turns=TURNS, options=self.contracts, **self.playing
            )
            curves[name] = [(point.max_turns, point.success_rate, point.interval) for point in study.points]
        plot_success(self.out / "turns.png", "Turn limit when evaluated", curves, TURNS)
        studies = self.out / "tight-turns", self.out / "plain-turns"
        leads = {turns: lead(*(study / f"turns-{turns}" for study in studies)) for turns in TURNS}
        return {"curves": curves, "loose less tight": leads, "training": costs(tight, self.plain)}

    def sampler(self) -> dict:
        leeps = self.arm("leeps", "search", self.contracts, self.warm, {"rl.task_sampler": "leeps"})
        return self.contest("test", "search", self.contracts, self.plain, leeps) | {
            "warm start": self.score(self.out / "warm-test", "search", self.contracts, self.warm),
            "training": costs(self.plain, leeps),
        }

    def proof(self) -> dict:
        """Both arms write verdicts. Only their rewards differ."""
        protocol = {"proof_of_use": True, "proof_reward": False}
        options, settings = self.contracts | protocol, {"rl.min_spread": 0.05}
        paid = {"proof_reward": True, "curriculum_steps": self.given.tokens // TOKENS_IN_A_STEP}
        warm = self.warm_start("proof-warm", "search", options)
        outcome = self.arm("outcome", "search", options, warm, settings)
        proved = self.arm("proved", "search", options | paid, warm, settings)
        trials = {
            "test": options,
            "blank": options | {"blank_evidence": True},
            "without-read": options | {"without_tool": "read"},
            "sample": protocol,
        }
        results = {name: self.contest(name, "search", each, outcome, proved) for name, each in trials.items()}
        return results | {"training": costs(outcome, proved)}

    def process(self) -> dict:
        warm = self.warm_start("sokoban-warm", "sokoban", SOKOBAN)
        settings = FOR_A_GAME | pairs(self.given.set, "--set")
        outcome = self.arm("sokoban-outcome", "sokoban", SOKOBAN, warm, settings)
        # Four replies at each state of one episode, against four episodes.
        by_move = settings | {"rl.process_rewards": True, "rl.group_size": 1}
        process = self.arm("sokoban-process", "sokoban", SOKOBAN, warm, by_move)
        start = self.score(self.out / "sokoban-warm-test", "sokoban", SOKOBAN, warm)
        return self.contest("test", "sokoban", SOKOBAN, outcome, process) | {
            "warm start": start,
            "training": costs(outcome, process),
        }

    @cached_property
    def contracts(self) -> dict:
        index = self.given.index or self.out / "index"
        if not self.given.index:
            build_index([CUAD / "full_contract_txt"], index, semantic=False, progress=self.progress)
        return {"index": index, "questions": CUAD / "questions"}

    @cached_property
    def warm(self) -> Path:
        return self.warm_start("warm", "search", self.contracts)

    @cached_property
    def plain(self) -> Path:
        """The loose turn limit and uniform sampling are the same arm."""
        return self.arm("plain", "search", self.contracts, self.warm, {})

    def warm_start(self, name: str, environment: str, options: dict) -> Path:
        return self.train(name, environment, options, self.given.model, {"budget.steps": 0}) / WARM_START

    def arm(self, name: str, environment: str, options: dict, warm: Path, settings: dict) -> Path:
        plain = {"warm_start.demonstrations": 0, "rl.guided": False, "rl.backtracks": 0}
        plain["budget.tokens"] = self.given.tokens
        return self.train(name, environment, options, warm, plain | settings)

    def train(self, name: str, environment: str, options: dict, model, settings: dict) -> Path:
        run, config = self.out / name, TrainConfig.load(self.config, settings)
        outrider.train(environment, model, out=run, options=options, config=config, progress=self.progress)
        return run

    def contest(self, trial: str, environment: str, options: dict, control: Path, treated: Path) -> dict:
        folders = {arm: self.out / f"{arm.name}-{trial}" for arm in (control, treated)}
        scores = {
            arm.name: self.score(each, environment, options, arm / LAST) for arm, each in folders.items()
        }
        return scores | {f"{treated.name} less {control.name}": lead(*folders.values())}

    def score(self, folder: Path, environment: str, options: dict, model: Path) -> dict:
        summary = outrider.evaluate(environment, model, folder, options=options, **self.playing)
        return summary.model_dump(include={"success_rate", "interval", "episodes", "errors", "metrics"})


def lead(control: Path, treated: Path) -> dict:
    return outrider.compare(control, treated).model_dump(include={"difference", "interval", "gained", "lost"})


def costs(*arms: Path) -> dict:
    """A group with no signal costs sampling and no trained tokens, so episodes are counted too."""
    steps = {arm.name: Run(arm).metrics() for arm in arms}
    return {
        name: {
            "steps": len(own),
            "trained_tokens": own[-1]["trained_tokens"],
            "episodes": sum(step["episodes"] for step in own),
            "signal": fmean(step["signal"] for step in own),
            "signal_interval": resample_mean([step["signal"] for step in own], range(len(own))),
            "seconds": sum(step["sampling_seconds"] + step["training_seconds"] for step in own),
        }
        for name, own in steps.items()
        if own
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("experiments", nargs="*", metavar="EXPERIMENT", help="Default: all.")
    add("--out", type=Path, required=True)
    add("--index", type=Path, help="An index of the contracts, to save building one.")
    add("--model", default=DEFAULT_MODEL)
    add("--tokens", type=int, default=100_000, help="Trained tokens for each arm.")
    add("--limit", type=int, default=200, help="Test tasks in each evaluation.")
    add("--set", action="append", metavar="KEY=VALUE", help="A setting of every training.")
    given = parser.parse_args()
    if unknown := set(given.experiments) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {min(unknown)!r}: choose from {', '.join(EXPERIMENTS)}")
    try:
        with working() as progress:
            experiments = Experiments(given, progress)
            for name in given.experiments or EXPERIMENTS:
                report = json.dumps({name: getattr(experiments, name)()}, indent=2)
                (given.out / f"{name}.json").write_text(report)
                print(report)
    except outrider.OutriderError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
