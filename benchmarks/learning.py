"""Sets ways of training side by side, at equal trained tokens or equal minutes.

    python benchmarks/learning.py orders --out runs/methods --seeds 3
    python benchmarks/learning.py 2wiki --out runs/2wiki       # or hotpotqa, ads, support, causal, ml-debug
    python benchmarks/learning.py contracts --out runs/contracts --learned runs/suite/cuad
    python benchmarks/learning.py ENV --out runs/ENV --tokens 30000 --methods sft grpo

Every method goes on from one start, which is the model after the environment's SFT, and the checkpoint that
dev chose is scored on test. The same command again resumes, and may add methods or seeds. It prints a table,
and saves the figures as OUT/report.json. Public data is under OUTRIDER_DATA, by default ../shared/data.
"""

import argparse
import json
import sys
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean

from seeds import write_orders
from suite import inputs

from outrider import OutriderError, evaluate, read_episodes, train
from outrider.cli.arguments import pairs
from outrider.cli.console import print_table, say, working
from outrider.core.display import percent, percent_range
from outrider.core.progress import Progress
from outrider.corpus import build_index
from outrider.corpus.questions import Question, read_splits, write_splits
from outrider.evaluation.intervals import difference_interval, rate_interval
from outrider.models import DEFAULT_MODEL
from outrider.runs.store import Run
from outrider.search.config import ASSISTED
from outrider.training.config import ConfigSource, TrainConfig

NO_SFT = {"warm_start.demonstrations": 0}
METHODS = {
    # As many passes as the budget allows.
    "sft": {"budget.steps": 0, "warm_start": {"demonstrations": 2000, "epochs": 50, "budget_share": 1}},
    "rejection": NO_SFT | {"rl.method": "rejection", "rl.backtracks": 0},
    "rejection_backtracking": NO_SFT | {"rl.method": "rejection"},
    "plain": NO_SFT | {"rl.exploration": 0, "rl.credit": "episode", "rl.backtracks": 0},
    "no_backtracking": NO_SFT | {"rl.backtracks": 0},
    "grpo": NO_SFT,
    "guided": NO_SFT | {"rl.guided": True},
    "answer_gain": NO_SFT | {"rl.turn_reward": "answer_gain"},
    "privileged": NO_SFT | {"rl.turn_reward": "privileged"},
    "other_context": NO_SFT | {"rl.turn_reward": "privileged"},
    "abstention": NO_SFT | {"rl.abstention": 0.5},
    "teacher": NO_SFT,
}
OPTIONS = {"other_context": {"context": "other"}}
FEW_EPOCHS = 14
START_SEED = 1000
"""No method has it, so none repeats the start's order of tasks."""


@dataclass(frozen=True)
class Comparison:
    """`settings` are for every training, and `start` for the first. `imitations` are what RL must beat."""

    environment: str
    options: dict = field(default_factory=dict)
    settings: ConfigSource = field(default_factory=dict)
    start: dict = field(default_factory=dict)
    tokens: int = 100_000
    methods: tuple[str, ...] = ("sft", "rejection", "grpo")
    imitations: tuple[str, ...] = ("start", "sft", "rejection")
    controls: bool = False
    """Also score the untrained model, and each trained one with its tool results blanked."""
    unanswerable: Path | None = None
    """More questions for `search`, on which abstaining is right."""


def orders(given: argparse.Namespace, progress: Progress) -> Comparison:
    """The tutorial's cold start. Only `sft`, which is then the teacher, has the demonstration."""
    environment, config = write_orders(given.out)
    settings = {"rl": config.rl.model_dump(exclude_unset=True), "dev.tasks": 0}
    methods = "sft", "rejection", "plain", "grpo", "answer_gain", "privileged", "teacher"
    return Comparison(environment, {}, settings, NO_SFT, 6000, methods, imitations=("rejection",))


def answers_alone(name: str, given: argparse.Namespace, progress: Progress) -> Comparison:
    """With no evidence, the demonstration can only answer from the opening hits, and never searches."""
    documents, labelled = inputs(name, given.out)
    index, questions = given.index or given.out / "index", given.out / "questions"
    if not given.index:
        build_index([documents], index, progress=progress)
    splits = read_splits(labelled).items()
    write_splits(
        questions, {key: [replace(q, documents=(), evidence=()) for q in some] for key, some in splits}
    )
    own = {
        "rl": {"constrained": True, "group_size": 8, "learning_rate": 3e-4},
        "limits.max_turns": 1,
        "dev": {"every": 10, "tasks": 80},
    }
    return Comparison(
        "search",
        {"index": index, "questions": questions, "assist": True, "listed_queries": True},
        TrainConfig.load(ASSISTED, own),
        {},
        150_000,
        ("sft", "rejection", "grpo", "answer_gain"),
    )


def ads(given: argparse.Namespace, progress: Progress) -> Comparison:
    methods, start = ("sft", "rejection", "grpo", "guided", "privileged"), {"warm_start.demonstrations": 800}
    return Comparison("ads", {"difficulty": "easy"}, {"dev.every": 10}, start, 60_000, methods)


def support(given: argparse.Namespace, progress: Progress) -> Comparison:
    """The full level's kinds that turn on comparing numbers, which a small model is slow to learn."""
    kinds = "refund,replacement,out_of_stock,expired,over_limit,fraud"
    settings = {
        "dev.tasks": 60,
        "warm_start.batch_size": 4,
        "limits": {"max_turns": 9, "max_reply_tokens": 48},
    }
    start = {"warm_start.demonstrations": 400}
    return Comparison("support", {"kinds": kinds}, settings, start, 60_000, ("sft", "rejection", "guided"))


def diagnosis(name: str, given: argparse.Namespace, progress: Progress) -> Comparison:
    methods = ("sft", "rejection", "grpo", *["privileged", "other_context"] * (name == "ml-debug"))
    settings = {"dev": {"every": 10, "tasks": 70}, "warm_start.batch_size": 4}
    start = {"warm_start.demonstrations": 800}
    return Comparison(name, {"level": "easy"}, settings, start, 25_000, methods, controls=True)


def contracts(given: argparse.Namespace, progress: Progress) -> Comparison:
    from answering import about_missing_contracts

    if not (run := given.learned):
        raise OutriderError("contracts needs --learned, the run of `suite.py cuad --no-agent`")
    asked = about_missing_contracts(argparse.Namespace(split="test"))
    missing = given.out / "missing"
    write_splits(missing, {"test": [Question(str(at), text, "absent") for at, text in enumerate(asked)]})
    options = {name: run / name for name in ("index", "questions", "pipeline")} | {"assist": True}
    methods = "guided", "grpo", "abstention"
    return Comparison("search", options, ASSISTED, tokens=60_000, methods=methods, unanswerable=missing)


COMPARISONS = {
    "orders": orders,
    "2wiki": partial(answers_alone, "2wiki"),
    "hotpotqa": partial(answers_alone, "hotpotqa"),
    "ads": ads,
    "support": support,
    "causal": partial(diagnosis, "causal"),
    "ml-debug": partial(diagnosis, "ml-debug"),
    "contracts": contracts,
}


class Contest:
    def __init__(self, given: argparse.Namespace, progress: Progress) -> None:
        given.out.mkdir(parents=True, exist_ok=True)
        named = COMPARISONS.get(given.comparison)
        self.terms = terms = named(given, progress) if named else Comparison(given.comparison)
        self.given, self.progress, self.options = given, progress, terms.options | pairs(given.option)
        if given.demonstrations:
            few = {"warm_start.demonstrations": given.demonstrations, "warm_start.epochs": FEW_EPOCHS}
            self.terms = terms = replace(terms, start=few)
        self.config = TrainConfig.load(terms.settings, pairs(given.set, "--set"))

    def measure(self) -> dict[str, dict]:
        given, terms = self.given, self.terms
        start = {"budget.steps": 0, "seed": START_SEED}
        trials = {
            "start": [self.trial("start", given.model, TrainConfig.load(self.config, terms.start, start))]
        }
        if terms.controls:
            untrained = TrainConfig.load(self.config, NO_SFT, start, {"dev.tasks": 0})
            trials = {"untrained": [self.trial("untrained", given.model, untrained)]} | trials
        budget = {"minutes": given.minutes} if given.minutes else {"tokens": given.tokens or terms.tokens}
        for seed in range(given.seeds):
            for method in given.methods or terms.methods:
                own = {"seed": seed, "budget": budget}
                if method == "sft" and given.demonstrations:
                    own |= {"seed": START_SEED, "warm_start.demonstrations": given.demonstrations}
                if method == "teacher":
                    own["rl.teacher"] = given.teacher or str(given.out / f"sft-{seed}")
                config = TrainConfig.load(self.config, METHODS[method], own)
                trials.setdefault(method, []).append(
                    self.trial(f"{method}-{seed}", given.out / "start", config)
                )
        rows = {name: pooled(own) for name, own in trials.items()}
        rivals = [name for name in terms.imitations if name in rows] or ["start"]
        best = max(rivals, key=lambda name: rows[name]["success"])
        return {name: row | {"rival": best, **lead(trials[best], trials[name])} for name, row in rows.items()}

    def trial(self, name: str, model: str | Path, config: TrainConfig) -> dict:
        """Train and score one run, unless its figures have been saved."""
        run, environment = self.given.out / name, self.terms.environment
        saved = run.with_suffix(".json")
        terms = {"config": config.model_dump(mode="json"), "limit": self.given.limit, "model": str(model)}
        options = self.options | OPTIONS.get(name.partition("-")[0], {})
        terms["options"] = {key: str(value) for key, value in options.items()}
        if saved.exists() and (found := json.loads(saved.read_text()))["terms"] == terms:
            return found
        state = train(environment, model, out=run, options=options, config=config, progress=self.progress)
        play = partial(evaluate, environment, run, limit=self.given.limit, progress=self.progress)
        play = partial(play, limits=config.limits.model_dump(exclude_unset=True), precision=config.precision)
        # A run that is trained further is scored in a new folder.
        scored = f"{run}-test-{state.trained_tokens}"
        summary = play(scored, options=self.options)
        if summary.errors:
            raise OutriderError(f"{summary.errors} episodes of {scored} failed: run the same command again")
        found = {
            "terms": terms,
            "outcomes": {
                e.task_id: (e.reward.success, e.cluster or e.task_id) for e in read_episodes(scored)
            },
            "tokens": state.trained_tokens,
            "minutes": state.seconds / 60,
            "episodes": state.episodes + sum(step.get("backtracks", 0) for step in Run(run).metrics("rl")),
            "dev": [(check.step, check.success_rate) for check in state.dev_checks],
            "abstained": summary.metrics.get("abstained"),
        }
        if self.terms.controls and name != "untrained":
            blanked = {"blank_results": True}
            found["blanked"] = play(f"{scored}-blanked", options=self.options | blanked).success_rate
        if missing := self.terms.unanswerable:
            found["declined"] = play(
                f"{scored}-missing", options=self.options | {"questions": missing}
            ).success_rate
        saved.write_text(json.dumps(found))
        say(f"{name}: {percent(summary.success_rate)}")
        return found


def by_task(trials: list[dict]) -> dict[str, float]:
    return {task: fmean(each["outcomes"][task][0] for each in trials) for task in trials[0]["outcomes"]}


def pooled(trials: list[dict]) -> dict:
    """Intervals are over tasks, and leave out the variation between seeds, which `seeds` shows."""
    rates, clusters = by_task(trials), [cluster for _, cluster in trials[0]["outcomes"].values()]
    means = "tokens", "minutes", "episodes", "abstained", "declined", "blanked"
    return {
        "success": fmean(rates.values()),
        "interval": rate_interval([*rates.values()], clusters, len(rates)),
        "seeds": [fmean(by_task([each]).values()) for each in trials],
        "dev": [each["dev"] for each in trials],
        **{name: fmean(each[name] for each in trials) for name in means if trials[0].get(name) is not None},
    }


def lead(rivals: list[dict], trials: list[dict]) -> dict:
    theirs, own = by_task(rivals), by_task(trials)
    differences = [own[task] - theirs[task] for task in own]
    clusters = [trials[0]["outcomes"][task][1] for task in own]
    return {"lead": fmean(differences), "lead_interval": difference_interval(differences, clusters)}


def show(rows: dict[str, dict]) -> None:
    rival, shares = (
        rows["start"]["rival"],
        [each for each in ("abstained", "declined", "blanked") if each in rows["start"]],
    )
    titles = {"abstained": "Abstains", "declined": "Abstains, missing", "blanked": "Results blanked"}
    print_table(
        (
            *("Method", "Success", "95% interval", "Each seed", f"Over {rival}"),
            *("Tokens", "Rollouts", "Minutes", *map(titles.get, shares)),
        ),
        (
            (
                *(name, percent(row["success"]), percent_range(row["interval"])),
                " ".join(f"{100 * each:.0f}" for each in row["seeds"]),
                "{:+.1f} ({:+.1f} to {:+.1f})".format(
                    *(100 * x for x in (row["lead"], *row["lead_interval"]))
                ),
                *(f"{row['tokens']:,.0f}", f"{row['episodes']:,.0f}", f"{row['minutes']:.1f}"),
                *(percent(row[each]) if each in row else "" for each in shares),
            )
            for name, row in rows.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("comparison", metavar="NAME", help=f"One of {', '.join(COMPARISONS)}, or any environment.")
    add("--out", type=Path, required=True)
    add("--methods", nargs="+", choices=METHODS, help="Default: the comparison's own.")
    add("--seeds", type=int, default=1)
    add("--tokens", type=int, help="Trained tokens for each method, after the start.")
    add("--minutes", type=float, help="Minutes for each method, in place of tokens.")
    add(
        "--demonstrations", type=int, help=f"SFT has only these few, and the start takes {FEW_EPOCHS} passes."
    )
    add("--limit", type=int, help="Test tasks. Default: all.")
    add("--model", default=DEFAULT_MODEL)
    add("--teacher", help="A local model for the method `teacher`. Default: the run of `sft`.")
    add("--index", type=Path, help="For 2wiki or hotpotqa: an index of its documents, to save building one.")
    add("--learned", type=Path, help="For contracts: the run of `suite.py cuad --no-agent`.")
    add("-o", "--option", action="append", metavar="KEY=VALUE", help="An environment's option.")
    add("--set", action="append", metavar="KEY=VALUE", help="A setting of every training.")
    given = parser.parse_args()
    try:
        with working() as progress:
            rows = Contest(given, progress).measure()
    except OutriderError as error:
        sys.exit(f"Error: {error}")
    (given.out / "report.json").write_text(json.dumps(rows, indent=2))
    show(rows)


if __name__ == "__main__":
    main()
