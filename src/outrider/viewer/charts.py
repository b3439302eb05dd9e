"""Which of a training's metrics become line charts, and their geometry. A template turns that into SVG."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from outrider.core.settings import flattened
from outrider.evaluation.intervals import Interval, wilson
from outrider.viewer.runs import Figures, RunContents

_FIGURES = {
    "reward": ("Reward", "Mean of a step's rollouts"),
    "move_reward": ("Move reward", "The oracle's mean score of the candidates"),
    "signal": ("Groups that teach", "The share whose rewards differ"),
    "guided": ("Guided groups", "The share that failed and were shown the demonstration"),
    "rescued": ("Rescued groups", "The share that failed, and in which backtracking found a success"),
    "entropy": ("Entropy", "Mean surprise of sampled tokens, in nats"),
    "turns": ("Turns", "Mean for an episode"),
    "gap": ("Sampler-trainer gap", "Between their log-probabilities"),
    "drift": ("Drift", "From the older weights that sampled"),
    "grad_norm": ("Gradient norm", "Before clipping"),
    "kl": ("KL", "From the warm start"),
    "clipped": ("Clipped tokens", "The share outside the trust region"),
    "errors": ("Errors", "Episodes left out of a step"),
}
_RATES = {"signal", "guided", "rescued", "clipped"}
_ONLY_IF_EVER_SEEN = {"kl", "clipped", "errors"}
WIDTH, HEIGHT = 340, 150
LEFT, RIGHT, TOP, BOTTOM = 44, 328, 10, 126
_MOST_POINTS = 100
_MOST_DOTS = 30


class ChartPoint(NamedTuple):
    x: float
    y: float
    interval: Interval | None = None


class Mark(NamedTuple):
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    last: str
    line: str
    band: str
    whiskers: str
    dots: list[Mark]
    shows_dots: bool
    x_ticks: list[Mark]
    y_ticks: list[Mark]


def curves(contents: RunContents) -> Iterator[Chart]:
    rl, dev = contents.metrics.get("rl", []), contents.metrics.get("dev", [])
    checks = [
        ChartPoint(check["step"], check["success_rate"], contents.dev_intervals.get(int(check["step"])))
        for check in dev
        if "success_rate" in check
    ]
    if checks:
        # Counted from the end, so that the latest check is always there.
        shown = checks[:: -math.ceil(len(checks) / _MOST_POINTS)][::-1]
        yield line_chart("Success on dev", "Greedy, with its 95% interval", shown, rate=True)
    if steps := list(_pooled(rl, "success")):
        settings = flattened(contents.manifest.config)
        # A group's rollouts are related, so the interval counts tasks.
        groups = {step: int(sum(counts)) for step, counts in _pooled(rl, "groups")}
        rates = [(step, min(1, max(0, fmean(values)))) for step, values in steps]
        points = [ChartPoint(step, rate, wilson(rate, max(1, groups.get(step, 1)))) for step, rate in rates]
        # The oracle's choice among the candidates succeeds far more often than the model alone.
        played = "Oracle-aided" if settings.get("rl.process_rewards") else "Sampled"
        yield line_chart("Success in training", f"{played}, with its 95% interval", points, rate=True)
    for name, (title, note) in _FIGURES.items():
        points = _means(rl, name)
        if points and (name not in _ONLY_IF_EVER_SEEN or any(point.y for point in points)):
            yield line_chart(title, note, points, rate=name in _RATES)
    if points := _means(contents.metrics.get("warm_start", []), "loss"):
        yield line_chart("Warm-start loss", "By batch of demonstrations", points)


def line_chart(title: str, note: str, points: Sequence[ChartPoint], *, rate: bool = False) -> Chart:
    """A `rate` is shown as a percentage, on the whole of its scale."""
    spell: Callable[[float], str] = "{:.0%}".format if rate else short
    values = [value for point in points for value in (point.y, *(point.interval or ()))]
    levels = [0, 0.5, 1] if rate else _ticks(min(values), max(values))
    first, last = points[0].x, points[-1].x

    def x(value: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * ((value - first) / (last - first) if last > first else 0.5), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    def label(point: ChartPoint) -> str:
        ends = f" ({' to '.join(map(spell, point.interval))})" if point.interval else ""
        return f"Step {point.x:,.0f}: {spell(point.y)}{ends}"

    ranges = [(x(point.x), y(point.interval[0]), y(point.interval[1])) for point in points if point.interval]
    outline = [f"{at},{high}" for at, _, high in ranges] + [f"{at},{low}" for at, low, _ in reversed(ranges)]
    steps = [step for step in _ticks(first, last, 5) if first <= step <= last and step == int(step)]
    return Chart(
        title=title,
        note=note,
        last=spell(points[-1].y),
        line=" ".join(f"{x(point.x)},{y(point.y)}" for point in points),
        band=" ".join(outline) if len(ranges) > 1 else "",
        whiskers="".join(f"M{at} {low}V{high}" for at, low, high in ranges if len(ranges) == 1),
        dots=[Mark(x(point.x), y(point.y), label(point)) for point in points],
        shows_dots=len(points) <= _MOST_DOTS,
        x_ticks=[Mark(x(step), HEIGHT - 6, f"{step:,.0f}") for step in steps or [first]],
        y_ticks=[Mark(LEFT - 7, y(level), spell(level)) for level in levels],
    )


def short(value: float) -> str:
    for size, suffix in (1e9, "G"), (1e6, "M"), (1e3, "k"):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    if 0 < abs(value) < 1e-3:
        mantissa, exponent = f"{value:.1e}".split("e")
        return f"{mantissa.removesuffix('.0')}e{int(exponent)}"
    return f"{value + 0:.3g}"


def _pooled(rows: list[Figures], name: str) -> Iterator[tuple[float, list[float]]]:
    """A long run's steps are pooled with their neighbours, under the last one's number."""
    rows = [row for row in rows if name in row]
    size = math.ceil(len(rows) / _MOST_POINTS) or 1
    for start in range(0, len(rows), size):
        pool = rows[start : start + size]
        yield pool[-1]["step"], [row[name] for row in pool]


def _means(rows: list[Figures], name: str) -> list[ChartPoint]:
    return [ChartPoint(step, fmean(values)) for step, values in _pooled(rows, name)]


def _ticks(low: float, high: float, about: int = 3) -> list[float]:
    """Return round numbers, at least two, from no more than `low` to no less than `high`."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        margin = abs(low) / 2 if abs(low) > 1e-18 else 1
        low, high = (0, margin) if low == 0 else (low - margin, high + margin)
    rough = (high - low) / about
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next(unit for unit in (1, 2, 5, 10, 20) if unit * power >= rough)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
