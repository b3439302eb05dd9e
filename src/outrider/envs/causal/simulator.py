"""A structural causal model in ACED-Bench's format, and sampling from it.

Values are on an internal scale of about 0 to 100. The order of the random draws is the benchmark's, so the
same seed gives the same rows.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

Columns = dict[str, np.ndarray]
Distribution = Annotated[dict[Literal["normal", "uniform"], tuple[float, float]], Field(min_length=1)]
UNITS = 400
_MOST_VARIABLES = 500
_EXPRESSION = re.compile(r"(1-sat|-overstrip|transient_boost)\(d(?:;([\w=.,-]*))?\)")


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Units(Part):
    unit: str = ""
    lo: float = 0
    hi: float = 100

    @model_validator(mode="after")
    def _has_width(self) -> Self:
        if self.lo == self.hi:
            raise ValueError("lo and hi must differ")
        return self

    def shown(self, internal: Any) -> Any:
        return self.lo + internal / 100 * (self.hi - self.lo)

    def internal(self, shown: float) -> float:
        return (shown - self.lo) / (self.hi - self.lo) * 100


class Variable(Part):
    kind: str = "latent"
    aliases: list[str] = []
    parents: list[str] = []
    dist: Distribution | None = None
    mech: dict[str, Any] | None = None
    noise: Distribution | None = None
    assay_noise: Distribution | None = None
    measurable: bool = False
    units: Units = Units()


class SideEffect(Part):
    target: str
    expr: str | None = None


class Control(Part):
    target: str
    op: Literal["set", "scale", "add"] = "set"
    aliases: list[str] = []
    range: tuple[float, float] = (0, 100)
    default: float = 0
    expr: str | None = None
    side_effect: SideEffect | None = None
    units: Units = Units()

    def setting(self, shown: float) -> float:
        """Convert a setting that the agent gave."""
        low, high = sorted(map(self.units.shown, self.range))
        return round(self.units.internal(round(min(max(shown, low), high), 2)), 4)

    def response(self, expression: str | None, setting: Any) -> Any:
        if not expression:
            return 1.0
        if not (found := _EXPRESSION.fullmatch(expression.replace(" ", ""))):
            raise ValueError(f"there is no expression {expression!r}")
        given = {name: float(value) for name, value in re.findall(r"(\w+)=([^,]+)", found[2] or "")}
        dose = np.clip((setting - self.range[0]) / (self.range[1] - self.range[0]), 0, 1)
        if found[1] == "1-sat":
            return 1 - np.minimum(1, dose / given.get("k", 0.66))
        if found[1] == "-overstrip":
            return -given.get("gain", 25) * np.maximum(0, dose - given.get("thr", 0.66))
        return 8 * dose


class Policy(Part):
    """A setting for each unit, chosen by one of its signals."""

    stratifier: str
    threshold: float
    dose_if_ge: float
    dose_if_lt: float


class Selection(Part):
    node: str
    op: str = ">="
    thresh: float
    soft: float = Field(gt=0)


Settings = Mapping[str, float | Policy]


class CausalModel(Part):
    variables: dict[str, Variable] = Field(max_length=_MOST_VARIABLES)
    controls: dict[str, Control] = Field(alias="actuators", max_length=_MOST_VARIABLES)
    outcome: str
    goal: str | None = None
    selection: Selection | None = None
    higher_is_better: bool = True

    @model_validator(mode="after")
    def _can_be_sampled(self) -> Self:
        try:
            with np.errstate(all="ignore"):
                trials = [self.sample(each, 1, 0) for each in ({}, dict.fromkeys(self.controls, 50.0))]
            aims = [aim for each in self.controls.values() for aim in (each, each.side_effect) if aim]
            for name in self.outcome, self.goal or self.outcome, *(aim.target for aim in aims):
                _ = self.variables[name]
            _ = self.selection and self.variables[self.selection.node]
        except KeyError as error:
            raise ValueError(f"{error} is used and is not defined") from None
        except (TypeError, ArithmeticError) as error:
            raise ValueError(f"a mechanism or a control has a bad parameter: {error}") from None
        if bad := [name for values in trials for name in values if not np.isfinite(values[name]).all()]:
            raise ValueError(f"{bad[0]} has a value that is not a finite number")
        return self

    @cached_property
    def signals(self) -> list[str]:
        kinds = "observable", "outcome"
        return [name for name, each in self.variables.items() if each.measurable or each.kind in kinds]

    @cached_property
    def order(self) -> list[str]:
        done: dict[str, None] = {}

        def visit(name: str, path: frozenset[str]) -> None:
            if name in path:
                raise ValueError(f"{name} is among its own causes")
            if name not in done:
                for parent in self.variables[name].parents:
                    visit(parent, path | {name})
                done[name] = None

        for name in self.variables:
            visit(name, frozenset())
        return [*done]

    def sample(self, settings: Settings, count: int, seed: int) -> Columns:
        """Draw true values, with no selection and no assay noise."""
        used = [(control, settings[name]) for name, control in self.controls.items() if name in settings]
        fixed = {c.target: to for c, to in used if c.op == "set" and not isinstance(to, Policy)}
        rng, values = np.random.default_rng(seed), Columns()
        for name in self.order:
            variable = self.variables[name]
            if name in fixed:
                values[name] = np.full(count, float(fixed[name]))
            elif variable.mech and not variable.dist:
                values[name] = _mechanism(variable.mech, values) + _draw(variable.noise, rng, count)
            else:
                values[name] = _draw(variable.dist, rng, count)

        side_effects: Columns = {}
        for control, setting in sorted(used, key=lambda pair: pair[0].op == "set"):
            dose = _doses(setting, values)
            if control.op == "set":
                values[control.target] = dose + np.zeros(count)
                continue
            combine = np.multiply if control.op == "scale" else np.add
            values[control.target] = combine(values[control.target], control.response(control.expr, dose))
            if side := control.side_effect:
                added = control.response(side.expr, dose)
                side_effects[side.target] = side_effects.get(side.target, 0) + added

        targets = {control.target for control, _ in used}
        moved = targets | side_effects.keys()
        for name in self.order:
            variable = self.variables[name]
            if not moved.isdisjoint(variable.parents):
                moved.add(name)
                if variable.mech and name not in targets:
                    values[name] = _mechanism(variable.mech, values) + np.zeros(count)
            if name in side_effects:
                values[name] = values[name] + side_effects[name]
        return values

    def experiment(self, number: int, signals: Iterable[str], settings: Settings | None) -> Columns:
        """Read signals on new units. With None it only observes, and sees the units that selection keeps."""
        if settings is None and self.selection:
            values = self._selected(self.selection, 1000 + number)
        else:
            values = self.sample(settings or {}, UNITS, 1000 + number)
        rng, count = np.random.default_rng(6000 + number), len(values[self.outcome])
        return {name: values[name] + _draw(self.variables[name].assay_noise, rng, count) for name in signals}

    def utility(self, settings: Settings, count: int = 30_000) -> float:
        mean = float(self.sample(settings, count, seed=999)[self.goal or self.outcome].mean())
        return mean if self.higher_is_better else -mean

    def _selected(self, selection: Selection, seed: int) -> Columns:
        rng, missing = np.random.default_rng(seed ^ 0x5E1EC7), UNITS
        kept: list[Columns] = []
        while missing > 0 and len(kept) < 200:
            values = self.sample({}, 3 * missing + 32, seed + 100_003 * (len(kept) + 1))
            chance = _sigmoid((values[selection.node] - selection.thresh) / selection.soft)
            stays = rng.random(len(chance)) < (1 - chance if selection.op == "<=" else chance)
            kept.append({name: column[stays] for name, column in values.items()})
            missing -= int(stays.sum())
        return {name: np.concatenate([part[name] for part in kept])[:UNITS] for name in self.order}


def _doses(setting: float | Policy, values: Columns) -> Any:
    if not isinstance(setting, Policy):
        return setting
    return np.where(values[setting.stratifier] >= setting.threshold, setting.dose_if_ge, setting.dose_if_lt)


def _draw(distribution: Mapping[Any, Sequence[float]] | None, rng: np.random.Generator, count: int) -> Any:
    if not distribution:
        return np.zeros(count)
    kind, parameters = next(iter(distribution.items()))
    return getattr(rng, kind)(*parameters, count)


def _sigmoid(x: np.ndarray) -> Any:
    return 1 / (1 + np.exp(-np.clip(x, -500, 500)))


def _mechanism(mechanism: Mapping[str, Any], values: Columns) -> Any:
    get = mechanism.get

    def read(key: str) -> np.ndarray:
        return values[mechanism[key]]

    base, gain, scale = get("intercept", 0), get("gain", 1), get("scale", 100)
    match mechanism["form"]:
        case "linear":
            return base + sum(weight * values[name] for name, weight in dict(mechanism["weights"]).items())
        case "hill":
            power = np.maximum(read("of"), 0) ** get("n", 2)
            return get("vmax", 100) * power / (get("k", 50) ** get("n", 2) + power + 1e-9)
        case "interaction":
            return base + gain * (read("a") / scale) * (read("b") / scale)
        case "sign_flip":
            below = np.minimum(read("of"), get("knee", 50))
            return base + get("lo_gain", -0.3) * below + get("hi_gain", 0.9) * (read("of") - below)
        case "abs":
            return base + gain * np.abs(read("of") - get("center", 0))
        case "gated_and":
            a, b = (_sigmoid((read(key) - get(f"t{key}", 50)) / get(f"w{key}", 8)) for key in "ab")
            return base + get("ma", 0) * a + get("mb", 0) * b + get("vmax", 80) * a * b
        case "subtype_effect":
            return np.where(read("subtype") < get("center", 50), -gain, gain) * read("dose") / scale
        case "damped":
            left = np.maximum(read("of") - get("offset", 0), 0)
            for factor in get("factors", ()):
                left = left * (1 - factor["p"] * np.clip(values[factor["dose"]], 0, 100) / 100)
            return left
    raise ValueError(f"there is no mechanism {mechanism['form']!r}")
