"""Does a model learn in an environment? Train it, and compare it on test tasks with what needs no learning.

Run `python benchmarks/learning.py ENV --tokens 30000 --limit 64 --out runs/ENV`. The same command again
resumes. It prints a table, and saves the figures as OUT/report.json.
"""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path

from outrider import OutriderError, ScriptedPolicy, compare, evaluate, read_episodes, train
from outrider.cli.arguments import pairs
from outrider.cli.console import print_table, say, working
from outrider.core.display import number, percent, percent_range
from outrider.core.progress import Progress
from outrider.evaluation.compare import Comparison, in_points
from outrider.models import DEFAULT_MODEL
from outrider.runs.store import Run
from outrider.training.checkpoint import LAST, WARM_START
from outrider.training.config import TrainConfig

CANDIDATES, TASKS_TO_CHOOSE_ON = 8, 64


def always(answer: str) -> ScriptedPolicy:
    return ScriptedPolicy(lambda messages: answer)


def best_constant(arguments: argparse.Namespace, limits: dict) -> str:
    """Try the demonstrations' commonest last words on training tasks. Test plays no part in the choice."""
    saved = arguments.out / "constant.json"
    if not saved.exists():
        last_words = Counter(
            next(
                (m.content for m in episode.messages[::-1] if m.role == "assistant" and not m.tool_calls), ""
            )
            for episode in read_episodes(arguments.out / "train", "warm_start")
        )

        def merit(answer: str) -> tuple[float, float]:
            terms = {"split": "train", "limit": TASKS_TO_CHOOSE_ON, "limits": limits}
            summary = evaluate(
                arguments.environment, always(answer), options=pairs(arguments.option), **terms
            )
            return summary.success_rate or 0, summary.mean_reward or 0

        answers = [answer for answer, _ in last_words.most_common(CANDIDATES)] or ["I don't know."]
        saved.write_text(json.dumps(max(answers, key=merit)))
    return json.loads(saved.read_text())


def measure(arguments: argparse.Namespace, progress: Progress) -> dict:
    out, options = arguments.out, pairs(arguments.option)
    config = TrainConfig.load(pairs(arguments.set, "--set"), {"budget.tokens": arguments.tokens})
    limits = config.limits.model_dump()
    state = train(
        arguments.environment,
        arguments.model,
        out=out / "train",
        options=options,
        config=config,
        progress=progress,
    )
    constant = best_constant(arguments, limits)
    play = partial(evaluate, arguments.environment, options=options, limit=arguments.limit, limits=limits)
    # After RL is the last checkpoint, whichever one dev kept. Its folder is named for the step.
    policies = [
        ("Untrained", "untrained", arguments.model, 0),
        ("Best constant", "constant", always(constant), 0),
        ("Warm start", "warm-start", out / "train" / WARM_START, state.warm_start_tokens),
        ("After RL", f"step-{state.steps}", out / "train" / LAST, state.trained_tokens),
    ]
    if not state.updates:
        policies[-1] = ("After RL", *policies[-2][1:])
    rows = []
    for name, folder, policy, tokens in policies:
        summary = play(policy, out / folder, precision=config.precision, progress=progress)
        shown = {"success_rate", "interval", "mean_reward", "mean_tool_calls", "by_stop"}
        row = summary.model_dump(mode="json", include=shown)
        row |= {
            "name": name,
            "episodes": summary.episodes,
            "errors": summary.errors,
            "trained_tokens": tokens,
        }
        earlier = {
            base: compare(out / base, out / folder).model_dump() for _, base, _, _ in policies[: len(rows)]
        }
        rows.append(row | {"metrics": summary.metrics, "against": earlier})
    return {
        "environment": arguments.environment,
        "model": arguments.model,
        "constant": constant,
        "rows": rows,
        "training": state.model_dump(mode="json"),
        "gradient_norms": [step.get("grad_norm") or 0.0 for step in Run(out / "train").metrics("rl")],
    }


def show(report: dict) -> None:
    def lead(row: dict, base: str) -> str:
        return in_points(Comparison(**row["against"][base]) if base in row["against"] else None)

    headers = "Success", "95% interval", "Reward", "Tool calls", "Trained tokens", "Errors"
    print_table(
        (f"Test ({report['rows'][0]['episodes']} tasks)", *headers, "Over untrained", "Over constant"),
        (
            (
                *(row["name"], percent(row["success_rate"]), percent_range(row["interval"])),
                *(number(row["mean_reward"], 3), number(row["mean_tool_calls"], 2)),
                *(f"{row['trained_tokens']:,}", row["errors"], lead(row, "untrained"), lead(row, "constant")),
            )
            for row in report["rows"]
        ),
    )
    norms = report["gradient_norms"]
    training = report["training"]
    say(f"Training: {training['seconds'] / 60:.0f} minutes, {training['demonstrations']} demonstrations")
    say(f"The untrained model's episodes ended: {report['rows'][0]['by_stop']}")
    say(f"The constant answer: {report['constant']!r}")
    say(f"RL over the warm start: {lead(report['rows'][-1], 'warm-start')} points")
    say(f"RL steps with a non-zero gradient: {sum(norm > 0 for norm in norms)} of {len(norms)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", metavar="ENV")
    parser.add_argument(
        "-o", "--option", action="append", metavar="KEY=VALUE", help="An environment's option."
    )
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="A setting, as for outrider train."
    )
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument(
        "--tokens", type=int, required=True, help="Trained tokens, the warm start's included."
    )
    parser.add_argument("--limit", type=int, help="Test tasks. Default: all.")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    try:
        with working() as progress:
            report = measure(arguments, progress)
    except OutriderError as error:
        sys.exit(f"Error: {error}")
    (arguments.out / "report.json").write_text(json.dumps(report, indent=2))
    show(report)


if __name__ == "__main__":
    main()
