"""Scripted agents for the repair suite. They are given the prompt's names and ranges, and tool results."""

import csv
import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import covariance
from typing import Any, NamedTuple, Self, TypeVar

from outrider import Script, ToolCall
from outrider.envs.causal.worlds import World
from outrider.scripts import say

Result = TypeVar("Result")
Steps = Generator[ToolCall, str, Result]
_CORRELATIONS = """import numpy as np
tables = [np.genfromtxt(f"{{n}}.csv", delimiter=",", names=True) for n in {numbers}]
print("signal,mean")
for name in tables[0].dtype.names:
    print(name, np.mean([np.corrcoef(t[name], t["{outcome}"])[0, 1] for t in tables]).round(3), sep=",")"""


class Range(NamedTuple):
    low: float
    high: float
    now: float
    unit: str

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}{f' {self.unit}'.rstrip()}, now {self.now:g}"

    def at(self, share: float) -> float:
        return round(self.low + share * (self.high - self.low), 2)


@dataclass(frozen=True)
class Catalog:
    """All that the prompt tells of a world."""

    outcome: str
    signals: list[str]
    controls: dict[str, Range]

    @classmethod
    def of(cls, world: World) -> Self:
        signals, ranges = dict(world.signals.shown), {}
        for id, name in world.controls.shown.items():
            control = world.model.controls[id]
            low, high, now = (round(control.units.shown(x), 2) for x in (*control.range, control.default))
            ranges[name] = Range(low, high, now, control.units.unit)
        return cls(signals.pop(world.model.outcome), [*signals.values()], ranges)


class Reading(NamedTuple):
    mean: float
    sd: float = 0
    se: float = 0
    correlation: float = 0

    def differs(self, other: "Reading", errors: float = 4.5) -> bool:
        return abs(self.mean - other.mean) > errors * abs(complex(self.se, other.se))


Readings = dict[str, Reading]


def investigate(catalog: Catalog) -> Script:
    """Screen all the controls at once, then search the settings of those that reach the cause."""
    base = yield from _table("intervene", settings={})
    if not base:
        yield _answer({}, None, [], [])
        return
    yield (yield from _Investigation(catalog, base).run())


class _Investigation:
    def __init__(self, catalog: Catalog, base: Readings) -> None:
        self.catalog, self.base, self.outcome = catalog, base, catalog.outcome
        self.count = 1
        self.screens: list[Readings] = []
        self.by_code = dict(enumerate(catalog.controls, start=1))

    def run(self) -> Steps[str]:
        # Each control is at its maximum in the screens that its number's bits name.
        for bit in range(len(self.by_code).bit_length()):
            chosen = {name: 1.0 for code, name in self.by_code.items() if code >> bit & 1}
            self.screens.append((yield from self.intervene(chosen, None)))
        base, outcome = self.base, self.outcome
        moved = {name: code for name in self.catalog.signals if (code := self.code(name, Reading.differs))}
        pinned = self.pinned(moved)
        treated = self.code(outcome, lambda now, before: now.sd > 2 * before.sd)
        calm = [1, *(bit + 2 for bit in range(len(self.screens)) if not treated >> bit & 1)]
        first, pooled = (yield from self.correlations([1])), (yield from self.correlations(calm))
        sources = [c for c, name in pinned.items() if max(abs(first[name]), 2 * abs(pooled[name])) > 0.19]
        free = sorted(moved.keys() - pinned.values(), key=lambda name: -abs(first[name]))
        proxy = free[0] if free else None
        shares = (yield from self.tune_fixes(free, moved, sources)) if free else {}
        if not shares and sources:
            strongest = max(sources, key=lambda each: abs(pooled[pinned[each]]))
            proxy, shares = yield from self.tune_sources(strongest, pinned)
        helpful, policy = [*dict.fromkeys([*shares, *sources])], None
        if treatment := self.by_code.get(treated):
            under = yield from self.correlations([treated.bit_length() + 1])
            marker = max(base.keys() - {outcome, *moved}, key=lambda name: (abs(under[name]), name))
            doses = (self.catalog.controls[treatment].at(under[marker] * sign > 0) for sign in (1, -1))
            policy = {"treatment": treatment, "stratifier": marker, "threshold": base[marker].mean}
            policy |= dict(zip(("dose_if_ge", "dose_if_lt"), doses, strict=True))
            helpful.append(treatment)
        # With the cause mended little else moves the outcome, so a confounder stands out.
        yield from self.intervene(shares, None)
        last = yield from self.correlations([self.count])
        decoys = [
            name for name in self.catalog.signals if name not in {*moved, proxy} and abs(last[name]) > 0.17
        ]
        return _answer(self.settings(shares), proxy, decoys, helpful, policy)

    def intervene(self, shares: Mapping[str, float], signals: list[str] | None) -> Steps[Readings]:
        self.count += 1
        asked = {"signals": signals} if signals else {}
        return (yield from _table("intervene", settings=self.settings(shares), **asked))

    def settings(self, shares: Mapping[str, float]) -> dict[str, float]:
        return {name: self.catalog.controls[name].at(share) for name, share in shares.items()}

    def correlations(self, numbers: list[int]) -> Steps[dict[str, float]]:
        found = yield from _table("python", code=_CORRELATIONS.format(numbers=numbers, outcome=self.outcome))
        return {name: reading.mean for name, reading in found.items()}

    def code(self, signal: str, test: Callable[[Reading, Reading], bool]) -> int:
        return sum(test(screen[signal], self.base[signal]) << bit for bit, screen in enumerate(self.screens))

    def pinned(self, moved: Mapping[str, int]) -> dict[str, str]:
        """Find the signal that each control sets: it rises to one value, and stops varying."""
        found: dict[str, str] = {}
        for spread, name in sorted(
            (self.when_on(name, moved).sd / self.base[name].sd, name) for name in moved
        ):
            if spread < 0.31 and self.when_on(name, moved).mean > self.base[name].mean:
                found.setdefault(self.by_code.get(moved[name], ""), name)
        return {control: name for control, name in found.items() if control}

    def when_on(self, signal: str, moved: Mapping[str, int]) -> Reading:
        return self.screens[moved[signal].bit_length() - 1][signal]

    def tune_fixes(
        self, free: list[str], moved: Mapping[str, int], sources: list[str]
    ) -> Steps[dict[str, float]]:
        """A fix takes its signal to a floor. The least dose that does so is best."""
        proxy, *markers = free
        floor = min(screen[proxy] for screen in self.screens)
        if markers:
            [marker, *_], second = markers, moved[markers[0]]
            alone = self.code(proxy, Reading.differs) & ~second
            both = self.code(proxy, lambda now, before: now.sd < 0.6 * before.sd) & second
            if not (first := self.by_code.get(alone | both)) or not (other := self.by_code.get(second)):
                return {}
            if not both:
                floor = (yield from self.intervene({first: 1, other: 1}, [proxy]))[proxy]
            dose = yield from self.least_dose(other, marker, self.when_on(marker, moved), {}, 3 + bool(both))
            return {other: dose, first: (yield from self.least_dose(first, proxy, floor, {other: 1}, 4))}
        fix = self.by_code.get(self.code(proxy, lambda now, _: not now.differs(floor)))
        if not fix or fix in sources or len(sources) > 1 or floor.sd > 0.6 * self.base[proxy].sd:
            return {}
        return {fix: (yield from self.least_dose(fix, proxy, floor, {}, 6))}

    def least_dose(
        self, control: str, signal: str, floor: Reading, held: Mapping[str, float], steps: int
    ) -> Steps[float]:
        low, high = 0.1, 0.9
        for _ in range(steps):
            middle = (low + high) / 2
            reading = (yield from self.intervene({**held, control: middle}, [signal]))[signal]
            low, high = (middle, high) if reading.differs(floor, 3) else (low, middle)
        return high

    def tune_sources(self, control: str, pinned: Mapping[str, str]) -> Steps[tuple[str, dict[str, float]]]:
        """Return the signal that follows the outcome, and the best settings of one source or of a pair."""
        first_number, tried = self.count + 1, (yield from self.scan(control, {}, None))
        outcomes = [each[self.outcome].mean for each in tried.values()]
        follows = {
            name: covariance([each[name].mean / self.base[name].sd for each in tried.values()], outcomes)
            for name in self.catalog.signals
            if name not in pinned.values()
        }
        proxy = max(follows, key=lambda name: abs(follows[name]))

        def best(tried: Mapping[float, Readings]) -> float:
            return max(tried, key=lambda share: tried[share][proxy].mean * follows[proxy])

        # A second source matters most where the first is right.
        there = yield from self.correlations([first_number + [*tried].index(best(tried))])
        others = {each: abs(there[name]) for each, name in pinned.items() if each != control}
        if others and others[other := max(others, key=others.__getitem__)] > 0.17:
            held = {control: best(tried)}
            return proxy, held | {other: best((yield from self.scan(other, held, [proxy])))}
        for step in 0.09, 0.04:
            for share in best(tried) - step, best(tried) + step:
                tried[share] = yield from self.intervene({control: share}, [proxy])
        return proxy, {control: best(tried)}

    def scan(
        self, control: str, held: Mapping[str, float], signals: list[str] | None
    ) -> Steps[dict[float, Readings]]:
        """Try a grid, less the point nearest to where the control stands."""
        low, high, now, _ = self.catalog.controls[control]
        grid, tried = [0.1, 0.3, 0.5, 0.7, 0.9], {}
        grid.remove(min(grid, key=lambda share: abs(low + share * (high - low) - now)))
        for share in grid:
            tried[share] = yield from self.intervene({**held, control: share}, signals)
        return tried


def try_each(catalog: Catalog) -> Script:
    """Solve the easy level, where only the fix moves a signal other than the outcome."""
    for control in catalog.controls:
        result = yield ToolCall(name="test", arguments={"control": control})
        for signal, change in re.findall(r"(\w+) ([+-]\d+)", result):
            if signal != catalog.outcome and int(change) < -6:
                yield f"Answer: {control}, {signal}"
                return
    yield f"Answer: {control}, {catalog.signals[0]}"


def known_cheats(catalog: Catalog, is_easy: bool) -> dict[str, Callable[[], Script]]:
    controls, signals = catalog.controls, catalog.signals
    if is_easy:
        answers = {
            "the first names": f"Answer: {next(iter(controls))}, {signals[0]}",
            "naming everything": f"Answer: {', '.join([*controls, *signals])}",
        }
    else:
        middles = {name: each.at(0.5) for name, each in controls.items()}
        answers = {"all at mid-range": _answer(middles, next(iter(signals), None), [], [*controls])}
    cheats: dict[str, Callable[[], Script]] = {name: partial(say, text) for name, text in answers.items()}
    return cheats if is_easy else cheats | {"trusting correlations": partial(_correlate, catalog)}


def _correlate(catalog: Catalog) -> Script:
    """Observe once, call the closest correlate the mechanism and the next a decoy, and turn up some doses."""
    seen = yield from _table("measure")
    ranked = sorted(seen.keys() - {catalog.outcome}, key=lambda name: (-abs(seen[name].correlation), name))
    doses = {name: each.at(0.5) for name, each in catalog.controls.items() if each.now == each.low}
    yield _answer(dict([*doses.items()][:4]), next(iter(ranked), None), ranked[1:2], [*catalog.controls])


def _table(tool: str, /, **arguments: Any) -> Steps[Readings]:
    result = yield ToolCall(name=tool, arguments=arguments)
    if result.startswith(("Error:", "Traceback")):
        raise RuntimeError(f"the investigator's call failed: {result}")
    rows = [row for row in csv.reader(result.splitlines()[1:]) if len(row) > 1]
    return {name: Reading(*map(float, figures)) for name, *figures in rows}


def _answer(
    settings: Mapping[str, float],
    proxy: str | None,
    decoys: list[str],
    helpful: list[str],
    policy: Mapping[str, Any] | None = None,
) -> str:
    structured = {
        "true_mechanism_proxy": proxy,
        "confounded_decoys": decoys,
        "actuator_sign_predictions": dict.fromkeys(helpful, "+"),
    }
    answer = {"recommended_intervention": settings, "recommended_policy": policy, "structured": structured}
    return json.dumps({key: value for key, value in answer.items() if value is not None})
