"""A repair world with its truth, an answer about it, and ACED-Bench's grade for that answer."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import AliasPath, Field, ValidationError, model_validator

from outrider import Reward
from outrider.envs import first_problem
from outrider.envs.causal.simulator import CausalModel, Control, Part, Policy, Settings, Variable
from outrider.final_answer import json_objects

FIXED, UNDERSTOOD, FREE_CONTROLS = 0.9, 0.8, 4
_PARTS = "recommended_intervention", "recommended_policy", "structured"
_ANY_OBJECT, _ANSWER = re.compile(r'\{(?=\s*")'), re.compile(rf'\{{(?=\s*"(?:{"|".join(_PARTS)})")')


def _at(path: str, **more: Any) -> Any:
    return Field(validation_alias=AliasPath(*path.split(".")), **more)


def fold(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


class Names:
    """The agent is shown each thing's first alias, and may use its id or any alias."""

    def __init__(self, things: Mapping[str, Variable] | Mapping[str, Control]) -> None:
        self._ids = {fold(alias): id for id, thing in things.items() for alias in thing.aliases}
        self._ids |= {fold(id): id for id in things}
        shown = {id: next((a for a in things[id].aliases if self.id(a) == id), id) for id in things}
        # A file's order tells of the causal order.
        self.shown = dict(sorted(shown.items(), key=lambda pair: pair[1]))

    def id(self, name: str) -> str | None:
        return self._ids.get(fold(name))

    def ids(self, names: Iterable[str]) -> list[str]:
        return [*dict.fromkeys(filter(None, map(self.id, names)))]


class RecommendedPolicy(Policy):
    treatment: str


class Answer(Part):
    """In the agent's own names and units, until `World.resolve`."""

    settings: dict[str, float] | None = _at("recommended_intervention", default=None)
    policy: RecommendedPolicy | None = _at("recommended_policy", default=None)
    proxy: str | None = _at("structured.true_mechanism_proxy", default=None)
    decoys: list[str] | None = _at("structured.confounded_decoys", default=None)
    signs: dict[str, Any] | None = _at("structured.actuator_sign_predictions", default=None)


def read_answer(reply: str) -> tuple[Answer, dict[str, str]]:
    """Read the last answer. A malformed part, such as an empty policy, is left out, and the reason given."""
    # It may start with a key of the model's own, or else be inside another object.
    found = [each for each in json_objects(reply, _ANY_OBJECT) if each.keys() & _PARTS]
    said: dict[str, Any] = [{}, *(found or json_objects(reply, _ANSWER))][-1]
    try:
        return Answer.model_validate(said), {}
    except ValidationError as error:
        for part, *inner in (problem["loc"] for problem in error.errors()):
            holder, key = (said["structured"], inner[0]) if part == "structured" else (said, part)
            holder.pop(str(key), None)
        return Answer.model_validate(said), {"answer": first_problem(error)}


class World(Part):
    """The fields are read from the places where ACED-Bench's files have them."""

    model: CausalModel = _at("scm")
    scenario: str = ""
    roles: dict[str, str] = _at("ground_truth.roles")
    best_utility: float = _at("oracle.gold.expected_utility")
    baseline_utility: float = _at("oracle.gold.baseline_utility")
    proxies: list[str] = _at("oracle.counterfactual_battery.valid_mechanism_proxies")
    decoys: list[str] = _at("oracle.counterfactual_battery.confounded_decoys")
    signs: dict[str, str] = _at("oracle.counterfactual_battery.actuator_sign_predictions")
    targeted: str | None = _at("oracle.counterfactual_battery.targeted_actuator", default=None)

    @model_validator(mode="after")
    def _names_its_own(self) -> Self:
        if unknown := {self.model.outcome, *self.proxies, *self.decoys} - {*self.model.signals}:
            raise ValueError(f"{min(unknown)} is not a signal")
        if unknown := self.roles.keys() - self.model.controls:
            raise ValueError(f"{min(unknown)} is not a control")
        return self

    @cached_property
    def signals(self) -> Names:
        return Names({id: self.model.variables[id] for id in self.model.signals})

    @cached_property
    def controls(self) -> Names:
        return Names(self.model.controls)

    def settings(self, given: Mapping[str, float]) -> dict[str, float]:
        """Unknown controls are dropped, and a repeated one keeps its first setting."""
        found: dict[str, float] = {}
        for name, value in given.items():
            if id := self.controls.id(name):
                found.setdefault(id, self.model.controls[id].setting(value))
        return found

    def resolve(self, answer: Answer) -> Answer:
        """Change names to ids, and units to the internal scale. An unknown decoy stays, and counts."""
        policy, given = None, answer.policy
        if given and (id := self.controls.id(given.treatment)) and (by := self.signals.id(given.stratifier)):
            policy = RecommendedPolicy.model_construct(  # A huge threshold may become infinite.
                treatment=id,
                stratifier=by,
                threshold=self.model.variables[by].units.internal(given.threshold),
                dose_if_ge=self.model.controls[id].setting(given.dose_if_ge),
                dose_if_lt=self.model.controls[id].setting(given.dose_if_lt),
            )
        return Answer.model_construct(
            settings=self.settings(answer.settings or {}),
            policy=policy,
            proxy=self.signals.id(answer.proxy or ""),
            decoys=[self.signals.id(name) or name for name in answer.decoys or ()],
            signs={self.controls.id(name) or name: sign for name, sign in (answer.signs or {}).items()},
        )

    def grade(self, answer: Answer) -> Reward:
        """Grade a resolved answer, with the reward that the benchmark's authors trained on."""
        settings: Settings = answer.settings or {}
        if answer.policy:
            settings = {**settings, answer.policy.treatment: answer.policy}
        utility, gain = self.model.utility(settings), self.best_utility - self.baseline_utility
        if gain > 1e-6:
            benefit = (utility - self.baseline_utility) / gain
        else:
            benefit = float(utility >= self.best_utility - 2)
        mechanism = self._mechanism(answer, settings)
        accepted = benefit >= FIXED and mechanism >= UNDERSTOOD - 1e-9
        focus = FREE_CONTROLS / max(len(settings), FREE_CONTROLS)
        parts = {"accepted": float(accepted), "benefit": 0.5 * min(max(benefit, 0), 1) * focus}
        metrics = {"fixed": benefit >= FIXED, "mechanism": mechanism, "benefit": max(benefit, 0)}
        return Reward(value=sum(parts.values()), success=accepted, parts=parts, metrics=metrics)

    def _mechanism(self, answer: Answer, settings: Settings) -> float:
        said, listed, true = answer.signs or {}, {*(answer.decoys or ())}, {*self.decoys}
        decoys = len(listed & true) / len(listed | true) if listed | true else 1
        acting = [id for id, sign in self.signs.items() if sign != "0"]
        required = self.targeted
        if required not in said:
            required = next((id for id in settings if id in acting), required)
        scope = [id for id in {*acting, *said, required} if self.roles.get(id or "") == "primary"]
        signs = sum(str(said.get(id or "")).strip() == self.signs.get(id or "") for id in scope)
        points = (answer.proxy in self.proxies) + decoys * listed.isdisjoint(self.proxies) + signs
        return points / (2 + len(scope))
