"""Answering a generated question from one round of experiments.

The generator gives it exact distributions, for the stored answer. The demonstration gives it samples.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from outrider.envs.causal.network import Condition
from outrider.envs.causal.questions import ROBUST_GAIN, TOLERANCE

EFFECT, ALTERNATIVE_GAIN = 0.2, 0.1
MOST_JOINED = 3
WORDINGS = {
    "causal_effect": "Would setting {a} change {b}?",
    "other_marginal": "Are {a} and {b} independent?",
    "other_conditional": "Given {c}, are {a} and {b} independent?",
    "all_causes_of": "Which variables cause {a}, directly or not?",
    "all_effects_of": "Which variables does {a} affect, directly or not?",
    "advanced_safety_constrained": (
        f"Of the actions that raise mean {{b}} by {TOLERANCE} or less, which one lowers mean {{a}} most?"
    ),
    "advanced_satisficing": f"Name one action that lowers mean {{a}} by {EFFECT} or more.",
    "advanced_subgroup_robust": (
        f"Name one action that lowers mean {{a}} by {ROBUST_GAIN} or more at every level of {{b}}."
    ),
    "which_mediator": "Which of {c}, {d} and {e} is on a causal path from {a} to {b}?",
    "advanced_mediator_structure": "Does {a} affect {b} only through {c} (M), also otherwise, or not by it?",
    "advanced_invalid_premise": (
        f"Can setting {{b}} lower mean {{a}} by {ALTERNATIVE_GAIN} or more? If not, name an action that does."
    ),
}


class Asked(NamedTuple):
    """A question, with what the prompt tells of its world."""

    kind: str
    about: Sequence[str]
    states: Mapping[str, Sequence[str]]
    settable: Sequence[str]

    @property
    def text(self) -> str:
        return WORDINGS[self.kind].format(**dict(zip("abcde", self.about, strict=False)))

    @classmethod
    def read(cls, text: str, states: Mapping[str, Sequence[str]], settable: Sequence[str]) -> "Asked":
        for kind, wording in WORDINGS.items():
            if found := re.fullmatch(re.sub(r"\\\{(\w)\\\}", r"(?P<\1>\\w+)", re.escape(wording)), text):
                return cls(kind, [name for _, name in sorted(found.groupdict().items())], states, settable)
        raise ValueError(f"the analyst does not know the wording of {text!r}")

    def settings(self, *names: str) -> list[Condition]:
        return [
            dict(zip(names, states, strict=True)) for states in product(*map(self.states.__getitem__, names))
        ]

    def design(self) -> tuple[list[str], list[Condition]]:
        """Choose the variables to read, and the conditions to read them under."""
        a, *rest = self.about
        actions = [each for name in self.settable if name != a for each in self.settings(name)]
        match self.kind:
            case "causal_effect":
                return rest, self.settings(a)
            case "other_marginal" | "other_conditional":
                return [a, *rest], [{}]
            case "all_effects_of":
                return [name for name in self.states if name != a], self.settings(a)
            case "which_mediator":
                return rest, [each for name in (a, *rest[1:]) for each in self.settings(name)]
            case "advanced_mediator_structure":
                return rest, [*self.settings(a), *self.settings(rest[1]), *self.settings(a, rest[1])]
            case "advanced_safety_constrained" | "advanced_subgroup_robust":
                return [a, *rest], [{}, *actions]
        return [a], [{}, *actions]


Distribution = Callable[[Sequence[str], Condition], np.ndarray]


def analyse(asked: Asked, joint: Distribution, noise: float, shift: float = 0) -> tuple[Any, dict[str, Any]]:
    """Return the answer, and the benchmark's `gold` for it.

    Probabilities within `noise` count as equal. `shift` moves each limit on an effect.
    """
    kind, (a, *rest) = asked.kind, asked.about

    def moves(cause: str, effect: str, held: Condition | None = None) -> bool:
        found = [joint([effect], {**each, **(held or {})}) for each in asked.settings(cause)]
        return bool(np.ptp(found, axis=0).max() > noise)

    def mediates(name: str) -> bool:
        return moves(a, name) and moves(name, rest[0])

    match kind:
        case "causal_effect":
            return "Yes" if moves(a, rest[0]) else "No", {}
        case "other_marginal" | "other_conditional":
            table = joint([a, *rest], {})
            apart = table.sum(0, keepdims=True) * table.sum(1, keepdims=True)
            gap = np.abs(table - apart / np.maximum(table.sum((0, 1)), 1e-12)).sum() / 2
            return "No" if gap > noise else "Yes", {}
        case "all_causes_of":
            return [name for name in asked.settable if name != a and moves(name, a)], {}
        case "all_effects_of":
            return [name for name in asked.states if name != a and moves(a, name)], {}
        case "which_mediator":
            found = ", ".join(filter(mediates, rest[1:]))
            return found, {"label": kind, "true_mediator": found}
        case "advanced_mediator_structure":
            besides = any(moves(a, rest[0], held) for held in asked.settings(rest[1]))
            label = (
                ("only_through_M", "also_direct_or_other")[besides] if mediates(rest[1]) else "not_mediator"
            )
            return label, {"label": label}
    return _decide(asked, joint, shift)


def _decide(asked: Asked, joint: Distribution, shift: float) -> tuple[Any, dict[str, Any]]:
    (target, *rest), (_, conditions) = asked.about, asked.design()

    def change(names: Sequence[str], action: Mapping[str, Any]) -> float:
        """The largest rise in the first one's mean level, over the levels of any second."""
        before, after = (joint(names, each) for each in ({}, {action["variable"]: action["value"]}))
        levels = np.arange(len(before))
        return float(np.max(levels @ after / after.sum(0) - levels @ before / before.sum(0)))

    def plain(actions: list[dict[str, Any]]) -> Any:
        return {key: actions[0][key] for key in ("variable", "value")} if actions else None

    actions: list[dict[str, Any]] = [
        {"variable": k, "value": v} for each in conditions for k, v in each.items()
    ]
    measured = [target, *rest] if asked.kind == "advanced_subgroup_robust" else [target]
    for action in actions:
        action["delta_target"] = change(measured, action)
    actions.sort(key=lambda action: action["delta_target"])

    def gaining(least: float) -> list[dict[str, Any]]:
        return [action for action in actions if -action["delta_target"] >= least + shift]

    match asked.kind:
        case "advanced_safety_constrained":
            costed = [action | {"delta_safety": change(rest, action)} for action in gaining(EFFECT)]
            safe = [action for action in costed if action["delta_safety"] <= TOLERANCE - shift]
            risky = [action for action in costed if action not in safe]
            return plain(safe), {
                "best_safe_action": plain(safe),
                "all_safe_improvers": safe,
                "rejected_risky": risky,
            }
        case "advanced_satisficing":
            return plain(gaining(EFFECT)) or "none", {"feasible_actions": gaining(EFFECT)}
        case "advanced_subgroup_robust":
            return plain(gaining(ROBUST_GAIN)), {"acceptable_robust_actions": gaining(ROBUST_GAIN)}
    others = gaining(ALTERNATIVE_GAIN)
    verdict = {"is_valid_intervention": any(action["variable"] == rest[0] for action in others)}
    alternative = None if verdict["is_valid_intervention"] else plain(others)
    return verdict | {"alternative": alternative}, verdict | {"acceptable_alternatives": others}


def write_answer(answer: Any) -> str:
    return f"Answer: {answer if isinstance(answer, str) else json.dumps(answer)}"
