"""Which of a training's metrics become charts."""

import math
from collections.abc import Iterator
from statistics import fmean

from outrider.core.settings import flattened
from outrider.evaluation.intervals import wilson
from outrider.viewer.charts import MOST_POINTS, Chart, Point, line_chart
from outrider.viewer.runs import Contents, Figures

_FIGURES = {
    "reward": ("Reward", "Mean of a step's rollouts"),
    "move_reward": ("Move reward", "The oracle's mean score of the candidates"),
    "signal": ("Groups that teach", "The share whose rewards differ"),
    "guided": ("Guided groups", "The share that failed and were shown the demonstration"),
    "entropy": ("Entropy", "Mean surprise of sampled tokens, in nats"),
    "turns": ("Turns", "Mean for an episode"),
    "gap": ("Sampler-trainer gap", "Between their log-probabilities"),
    "drift": ("Drift", "From the older weights that sampled"),
    "grad_norm": ("Gradient norm", "Before clipping"),
    "kl": ("KL", "From the warm start"),
    "clipped": ("Clipped tokens", "The share outside the trust region"),
    "errors": ("Errors", "Episodes left out of a step"),
}
_RATES = {"signal", "guided", "clipped"}
_ONLY_IF_EVER_SEEN = {"kl", "clipped", "errors"}


def curves(contents: Contents) -> Iterator[Chart]:
    rl, dev = contents.metrics.get("rl", []), contents.metrics.get("dev", [])
    checks = [
        Point(check["step"], check["success_rate"], contents.dev_intervals.get(int(check["step"])))
        for check in dev
        if "success_rate" in check
    ]
    if checks:
        # Counted from the end, so that the latest check is always there.
        shown = checks[:: -math.ceil(len(checks) / MOST_POINTS)][::-1]
        yield line_chart("Success on dev", "Greedy, with its 95% interval", shown, rate=True)
    if steps := list(_pooled(rl, "success")):
        settings = flattened(contents.manifest.config)
        # A group's rollouts are related, so the interval counts tasks.
        groups = {step: int(sum(counts)) for step, counts in _pooled(rl, "groups")}
        rates = [(step, min(1, max(0, fmean(values)))) for step, values in steps]
        points = [Point(step, rate, wilson(rate, max(1, groups.get(step, 1)))) for step, rate in rates]
        # The oracle's choice among the candidates succeeds far more often than the model alone.
        played = "Oracle-aided" if settings.get("rl.process_rewards") else "Sampled"
        yield line_chart("Success in training", f"{played}, with its 95% interval", points, rate=True)
    for name, (title, note) in _FIGURES.items():
        points = _means(rl, name)
        if points and (name not in _ONLY_IF_EVER_SEEN or any(point.y for point in points)):
            yield line_chart(title, note, points, rate=name in _RATES)
    if points := _means(contents.metrics.get("warm_start", []), "loss"):
        yield line_chart("Warm-start loss", "By batch of demonstrations", points)


def _pooled(rows: list[Figures], name: str) -> Iterator[tuple[float, list[float]]]:
    """A long run's steps are pooled with their neighbours, under the last one's number."""
    rows = [row for row in rows if name in row]
    size = math.ceil(len(rows) / MOST_POINTS) or 1
    for start in range(0, len(rows), size):
        pool = rows[start : start + size]
        yield pool[-1]["step"], [row[name] for row in pool]


def _means(rows: list[Figures], name: str) -> list[Point]:
    return [Point(step, fmean(values)) for step, values in _pooled(rows, name)]
