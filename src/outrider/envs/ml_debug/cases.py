"""From a task's plan to its project, which is drawn again until its one fault is all that matters."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from outrider import OutriderError
from outrider.envs.ml_debug import probe
from outrider.envs.ml_debug.causes import EASY, FAULTS, NONE, REPAIRS
from outrider.envs.ml_debug.data import DOMAINS, HELD_OUT, Data, draw_data
from outrider.envs.ml_debug.project import Config, Project

Level = Literal["easy", "config", "code"]
LEAST_SCORE, LEAST_GAP, MOST_SLACK, MOST_BY_RIVALS = 0.75, 0.08, 0.02, 0.5
_MOST_DRAWS = 4000  # In code, about one draw in 50 of `rate_high` is kept.
# What looks like a fault and is none, with what it can't stand beside.
_ODDITIES = {
    "drift": (),
    "idle sentinel": (),
    "converted units": ("target_leak",),
    # With both rare positives and few entities, validation may have no positive.
    "repeats": ("imbalance", "rare positives"),
    "rare positives": ("bad_source", "duplicate_rows", "repeats"),
}
# Data on which these causes do no harm. Half of the projects have each, so the files often hold false leads.
_EXCUSES = {"standard units": ("unscaled", "scaler_skew"), "sorted rows": ("misaligned",)}
_WRONG_STATEMENTS = 5
_DORMANT = [name for name in FAULTS if name not in ("rate_high", "undertrained", "over_regularised")]


class Plan(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    seed: int = Field(ge=0)
    cause: str
    domain: str

    @field_validator("cause", "domain")
    @classmethod
    def _is_known(cls, value: str, info: Any) -> str:
        if value not in (known := [*FAULTS, NONE] if info.field_name == "cause" else [*DOMAINS]):
            raise ValueError(f"choose from {', '.join(known)}")
        return value


@dataclass(frozen=True)
class Case:
    data: Data
    project: Project
    repaired: Project
    faulty_score: float
    repaired_score: float
    is_brief: bool

    def job(self, project: Project, table: probe.Table) -> probe.Job:
        return _job(self.data, project, table)._replace(is_brief=self.is_brief)

    @cached_property
    def reports(self) -> dict[str, str]:
        return probe.inspect(self.job(self.project, self.data.live))


def causes_at(level: Level) -> list[str]:
    """About one task in seven has no fault."""
    return [*EASY, NONE] if level == "easy" else [*FAULTS, NONE, NONE]


def other_plan(plan: Plan, level: Level) -> Plan:
    """Draw another task of the same domain. Its cause is independent, and so is sometimes the same."""
    rng = random.Random(plan.seed)
    return Plan(seed=rng.getrandbits(52), cause=rng.choice(causes_at(level)), domain=plan.domain)


def balanced_accuracy(labels: np.ndarray, predictions: Sequence[bool]) -> float:
    right = np.asarray(predictions) == labels
    return float(right[labels == 1].mean() + right[labels == 0].mean()) / 2


def score_here(data: Data, project: Project) -> float:
    """Score a project in this process. Its code must be our own."""
    return balanced_accuracy(data.hidden_labels, probe.predict(_job(data, project, data.hidden)))


@lru_cache(64)
def generate(plan: Plan, level: Level) -> Case:
    """The demonstration has no say in what is kept, so its success rate is a measurement."""
    rng, cause = np.random.default_rng(plan.seed), plan.cause
    for _ in range(_MOST_DRAWS):
        traits = {cause} if level == "easy" else _draw_traits(rng, cause)
        data = draw_data(rng, plan.domain, traits)
        sound = repaired = Project(_sound_config(rng, data, traits, level))
        if level == "code":
            dormant = _draw_dormant(rng, cause, traits)
            sound = repaired = sound.configured(_in_use(sound.config, data, dormant))
            for name in dormant:
                repaired = _with_bug(rng, repaired, name, plan.domain)
        if cause == NONE:
            faulty = repaired
        elif level == "code":
            faulty = _with_bug(rng, repaired, cause, plan.domain)
        else:
            faulty = repaired.configured(_bad_setting(rng, repaired.config, cause, data.place))
        if (high := score_here(data, repaired)) < LEAST_SCORE:
            continue
        low = high if cause == NONE else score_here(data, faulty)
        if cause != NONE and high - low < LEAST_GAP:
            continue
        # No oddity or dormant bug is a second fault.
        if score_here(data, sound.configured(REPAIRS)) > high + MOST_SLACK:
            continue
        if cause != NONE:
            others = {key: value for key, value in REPAIRS.items() if key != FAULTS[cause].setting}
            if score_here(data, faulty.configured(others)) > low + MOST_BY_RIVALS * (high - low):
                continue
        return Case(data, faulty, repaired, low, high, level == "easy")
    raise OutriderError(f"no sound project came of {plan}: choose another seed")


def _job(data: Data, project: Project, table: probe.Table) -> probe.Job:
    return probe.Job(project.sources, dict(project.config), data.labelled, table)


def _draw_traits(rng: np.random.Generator, cause: str) -> set[str]:
    traits = {cause}
    for name in rng.permutation([*_ODDITIES])[: rng.integers(3)].tolist():
        if traits.isdisjoint(_ODDITIES[name]):
            traits.add(name)
    traits |= {name for name, causes in _EXCUSES.items() if cause not in causes and rng.random() < 0.5}
    return traits - {"idle sentinel"} if "standard units" in traits else traits


def _draw_dormant(rng: np.random.Generator, cause: str, traits: set[str]) -> list[str]:
    """As many statements are wrong in every project, or their number would tell whether there is a fault."""
    harmful = {cause}.union(*(causes for name, causes in _EXCUSES.items() if name not in traits))
    order = rng.permutation([name for name in _DORMANT if name not in harmful])
    return [*map(str, order[: _WRONG_STATEMENTS - (cause != NONE)])]


def _sound_config(rng: np.random.Generator, data: Data, traits: set[str], level: Level) -> Config:
    """Safeguards that the data does not need are often off, and lists often name something harmless."""

    def maybe(chance: float = 0.5) -> bool:
        return level != "easy" and rng.random() < chance

    def listed(cause: str, harmless: str) -> list[str]:
        return sorted({*[str(data.place)] * (cause in traits), *[harmless] * maybe(0.3)})

    # In code, the false leads are the dormant bugs.
    off: set[str] = set()
    if level == "config":
        off = {FAULTS[rng.choice(causes)].setting for name, causes in _EXCUSES.items() if name in traits}
    return Config(
        drop=listed("target_leak", data.numbers[-1]),
        missing=listed("sentinel", data.numbers[-1]),
        lowercase=listed("category_mismatch", data.categories[-1]),
        live_divisor=data.divisors,
        exclude=listed("bad_source", data.sources[-1]),
        sort_labels="sort_labels" not in off,
        split_by_entity=bool(traits & {"duplicate_rows", "repeats"}) or maybe(0.3),
        scale="scale" not in off,
        scale_live="scale_live" not in off,
        balance=bool(traits & {"imbalance", "rare positives"}) or maybe(),
        try_nearest="duplicate_rows" in traits or maybe(0.6),
        rate=_between(rng, 0.3, 3),
        steps=int(_between(rng, 40, 400)),
        penalty=_between(rng, 0.0002, 0.003),
    )


def _in_use(config: Config, data: Data, dormant: list[str]) -> dict[str, Any]:
    """Turn on these bugs' settings, harmlessly. Otherwise the files alone would show which bug matters."""
    harmless = {"drop": data.numbers, "missing": data.numbers, "lowercase": data.categories}
    settings: dict[str, Any] = {key: getattr(config, key) or names[-1:] for key, names in harmless.items()}
    settings |= {"exclude": config.exclude or data.sources[-1:], "split_by_entity": True, "balance": True}
    return {key: settings[key] for name in dormant if (key := FAULTS[name].setting) in settings}


def _bad_setting(rng: np.random.Generator, config: Config, cause: str, place: str | None) -> dict[str, Any]:
    value = getattr(config, key := FAULTS[cause].setting)
    if isinstance(value, list):
        return {key: [name for name in value if name != place]}
    if isinstance(value, dict):
        return {key: {name: divisor for name, divisor in value.items() if name != place}}
    bad = {
        "rate": _between(rng, 30, 1000),
        "steps": int(rng.integers(2, 8)),
        "penalty": _between(rng, 0.2, 2),
    }
    return {key: bad.get(key, False)}


def _with_bug(rng: np.random.Generator, project: Project, cause: str, domain: str) -> Project:
    fault = FAULTS[cause]
    return project.assigning(fault.variable, fault.bugs[-1 if domain in HELD_OUT else rng.integers(2)])


def _between(rng: np.random.Generator, low: float, high: float) -> float:
    return float(f"{low * (high / low) ** rng.random():.2g}")
