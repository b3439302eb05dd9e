"""What the runs of a search benchmark come to."""

import platform
from collections import Counter
from pathlib import Path
from statistics import fmean

from plots import plot_success

from outrider import Episode
from outrider.cli.console import print_table, say
from outrider.cli.figures import percent, percent_range, points
from outrider.corpus import Index
from outrider.envs.search import parse_answer
from outrider.envs.search.results import document_of
from outrider.evaluation.intervals import wilson
from outrider.evaluation.paired import Comparison, pair
from outrider.evaluation.summary import summarise
from outrider.rollouts.store import Run

CAUSES = (
    "wrong document",
    "evidence never shown",
    "shown but not cited",
    "wrong value",
    "format",
    "abstained",
)
OCCASIONS = ("no answer exists", "evidence never shown", "evidence shown")
RIVALS = {"warm-start": "RL minus the warm start", "imitation": "RL minus continued imitation"}


def processor() -> str:
    about = Path("/proc/cpuinfo")
    lines = about.read_text().splitlines() if about.exists() else []
    return next(
        (line.split(": ", 1)[1] for line in lines if line.startswith("model name")), platform.machine()
    )


def describe_training(run: Run) -> dict:
    warm, steps, checks = map(run.metrics, ("warm_start", "rl", "dev"))
    warm_tokens = warm[-1]["trained_tokens"] if warm else 0
    tokens = {0: warm_tokens} | {step["step"]: step["trained_tokens"] for step in steps}
    last = max(tokens)
    return {
        "warm_start_tokens": warm_tokens,
        "rl_tokens": tokens[last] - warm_tokens,
        "steps": last,
        "kept_step": max((check["step"] for check in checks if check["kept"]), default=last),
        "rl_minutes": sum(step["sampling_seconds"] + step["training_seconds"] for step in steps) / 60,
        "signal": fmean(step["signal"] for step in steps) if steps else None,
        "guided": fmean(step.get("guided", 0) for step in steps) if steps else None,
        "config": run.manifest["config"],
        "warm_start_curve": [{key: batch[key] for key in ("trained_tokens", "loss")} for batch in warm],
        "rl_curve": [
            {key: step[key] for key in ("step", "trained_tokens", "success", "reward", "signal")}
            for step in steps
        ],
        "dev_curve": [
            {"trained_tokens": tokens[check["step"]]}
            | {key: check[key] for key in ("step", "success_rate", "interval", "episodes")}
            for check in checks
        ],
    }


def describe_rows(rows: dict[str, tuple[str, Path, int]], index: Path) -> dict:
    """`rows` gives each name its key, its evaluation's folder and its trained tokens."""
    described, played = [], {}
    with Index(index) as corpus:
        for name, (key, folder, tokens) in rows.items():
            episodes = played[key] = list(Run(folder).episodes())
            fields = {"episodes", "errors", "success_rate", "interval", "by_topic", "metrics", "mean_turns"}
            row = {"name": name, "run": folder.name, "trained_tokens": tokens}
            row |= summarise(episodes).model_dump(mode="json", include=fields)
            if key != "one-shot":
                scored = [episode for episode in episodes if episode.reward]
                causes = Counter(cause_of(e, corpus) for e in scored if not e.reward.success)
                row |= {"causes": {cause: causes[cause] for cause in CAUSES}, "abstains": abstentions(scored)}
            described.append(row)
    differences = {
        name: pair(played[key], played["rl"]).model_dump(mode="json")
        for key, name in RIVALS.items()
        if {key, "rl"} <= played.keys()
    }
    return {"rows": described, "differences": differences}


def cause_of(episode: Episode, index: Index) -> str:
    """Name the first thing that went wrong. A reply that cites nothing, yet does not abstain, is `format`."""
    metrics, citations = episode.reward.metrics, parse_answer(episode.answer).citations
    if metrics["abstained"] or not citations:
        return "abstained" if metrics["abstained"] else "format"
    named = index.find_documents(episode.cluster or "")
    right = {each.id for document in named for each in (document, *index.copies(document.id))}
    if document_of(citations[0]) not in right:
        return "wrong document"
    if not metrics.get("evidence_cited"):
        return "shown but not cited" if metrics.get("evidence_shown") else "evidence never shown"
    return "wrong value"


def abstentions(episodes: list[Episode]) -> dict:
    """It should abstain on the first occasion, may on the second, and should not on the third."""
    counts = {occasion: {"abstained": 0, "of": 0} for occasion in OCCASIONS}
    for metrics in (episode.reward.metrics for episode in episodes):
        count = counts[OCCASIONS[1 + int(metrics["evidence_shown"]) if "evidence_shown" in metrics else 0]]
        count["abstained"] += int(metrics["abstained"])
        count["of"] += 1
    return {
        occasion: n | {"interval": wilson(n["abstained"] / n["of"], n["of"]) if n["of"] else None}
        for occasion, n in counts.items()
    }


def plot_learning(path: Path, training: dict) -> None:
    lines = {
        "Training batches, sampled": [
            (step["trained_tokens"], step["success"], None) for step in training["rl_curve"]
        ],
        "Dev, with 95% intervals": [
            (check["trained_tokens"], check["success_rate"], check["interval"])
            for check in training["dev_curve"]
        ],
    }
    if drawn := {name: points for name, points in lines.items() if points}:
        plot_success(path, "Trained tokens, the warm start's included", drawn)


def show(report: dict) -> None:
    rows = report["rows"]
    agents = [row for row in rows if "causes" in row]

    def table(headers, lines) -> None:
        if lines := list(lines):
            print_table(headers, lines)
            say()

    table(
        (report["split"].capitalize(), "Success", "95% interval", "Cited", "Trained tokens", "N", "Errors"),
        (
            (
                *(row["name"], percent(row["success_rate"]), percent_range(row["interval"])),
                percent(row["metrics"].get("evidence_cited")),
                *(f"{row['trained_tokens']:,}", row["episodes"], row["errors"]),
            )
            for row in rows
        ),
    )
    table(
        ("Paired", "Points (95% interval)", "Gained", "Lost"),
        (
            (name, points(Comparison(**d)), d["gained"], d["lost"])
            for name, d in report["differences"].items()
        ),
    )
    topics = {topic: part["episodes"] for row in rows for topic, part in row["by_topic"].items()}
    table(
        ("Topic", "N", *(row["run"].partition("-")[2] for row in rows)),
        (
            (topic, count, *(percent(row["by_topic"].get(topic, {}).get("success_rate")) for row in rows))
            for topic, count in topics.items()
        ),
    )
    table(("Failures", *CAUSES), ((row["name"], *row["causes"].values()) for row in agents))
    table(
        ("Abstained when", *OCCASIONS),
        (
            (row["name"], *(f"{n['abstained']} of {n['of']}" for n in row["abstains"].values()))
            for row in agents
        ),
    )
    if training := report["training"]:
        sampled = {step["step"]: step for step in training["rl_curve"]}
        checked = {check["step"]: check for check in training["dev_curve"]}
        table(
            ("RL step", "Trained tokens", "Success in training", "Success on dev"),
            (
                (
                    *(step, f"{(sampled.get(step) or checked[step])['trained_tokens']:,}"),
                    percent(sampled.get(step, {}).get("success")),
                    percent(checked.get(step, {}).get("success_rate")),
                )
                for step in sorted(sampled | checked)
            ),
        )
        say(
            f"RL sampled and trained for {training['rl_minutes']:.0f} minutes. Of its groups, "
            f"{percent(training['signal'])} had signal and {percent(training['guided'])} got a guide."
        )
    say(f"Model: {report['model']}. Processor: {report['processor']}.")
