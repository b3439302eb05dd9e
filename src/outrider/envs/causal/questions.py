"""The query suite's questions: their stored answers, in ACED-Bench's format, and the grade for a reply."""

import json
import re
from contextlib import suppress
from typing import Any, Self

from pydantic import AliasPath, Field, model_validator

from outrider.envs.causal.network import Network
from outrider.envs.causal.simulator import Part
from outrider.final_answer import json_objects, marked_answer

TOLERANCE, ROBUST_GAIN = 0.05, 0.15
_WRAPPING = " \n.*`'\""
_ACTION = '{"variable": "NAME", "value": "STATE"}'
_FORMS = {
    "yes_no": "Yes or No",
    "all_causes_of": '["NAME", ...]',
    "all_effects_of": '["NAME", ...]',
    "safety_constrained": _ACTION,
    "satisficing": f"{_ACTION}, or none",
    "subgroup_robust": _ACTION,
    "which_mediator": "the variable's name",
    "mediator_structure": "only_through_M, also_direct_or_other or not_mediator",
    "invalid_premise": f'{{"is_valid_intervention": true or false, "alternative": {_ACTION} or null}}',
}
_OBJECT = re.compile(r'\{(?=\s*"(?:variable|value|is_valid_intervention|alternative|chosen_mediator|label)")')
_REMARK = re.compile(r"(?s)(?:\s\(|\s-\s|[\u2013\u2014]|\.\s).*")
_VERDICT = re.compile(r"(?is)(yes|no)[*`]*[,;:](?!\s*(?:or )?(?:yes|no)\s*(?:[,;]|$)).*")


class Question(Part):
    id: int | str = 0
    question: str
    question_type: str
    answer: Any = None
    gold: dict[str, Any] = Field({}, validation_alias=AliasPath("metadata", "gold"))

    @model_validator(mode="after")
    def _can_be_graded(self) -> Self:
        if self.kind not in _FORMS:
            raise ValueError(f"there is no question type {self.question_type!r}")
        try:
            self._accepted()
        except (KeyError, TypeError, AttributeError, StopIteration) as error:
            raise ValueError(f"the stored answer of question {self.id} is not whole: {error!r}") from None
        return self

    @property
    def kind(self) -> str:
        if re.search("causal_effect|_marginal$|_conditional$", self.question_type):
            return "yes_no"
        is_which = self.gold.get("label") == "which_mediator" or self.answer == "which_mediator"
        return "which_mediator" if is_which else self.question_type.removeprefix("advanced_")

    @property
    def form(self) -> str:
        return _FORMS[self.kind]

    def is_right(self, reply: str) -> bool:
        return self._read(reply) in self._accepted()

    def _accepted(self) -> list[Any]:
        gold = self.gold
        match self.kind:
            case "yes_no":
                return [self.answer.casefold()]
            case "all_causes_of" | "all_effects_of":
                return [{name.casefold() for name in self.answer}]
            case "which_mediator":
                return [gold["true_mediator"].casefold()]
            case "mediator_structure":
                return [gold["label"].casefold()]
            case "safety_constrained":
                safe, best = gold["all_safe_improvers"], _action(gold["best_safe_action"])
                most = next(each["delta_target"] for each in safe if _action(each) == best) + TOLERANCE
                good = [
                    each
                    for each in safe
                    if each["delta_safety"] <= TOLERANCE and each["delta_target"] <= most
                ]
            case "satisficing":
                return [*map(_action, gold["feasible_actions"])] or ["none"]
            case "subgroup_robust":
                listed = gold.get("acceptable_robust_actions") or [gold["robust_action"]]
                good = [each for each in listed if each.get("min_improvement", ROBUST_GAIN) >= ROBUST_GAIN]
            case _:
                good = [] if gold["is_valid_intervention"] else gold["acceptable_alternatives"]
                return [True] if gold["is_valid_intervention"] else [(False, _action(each)) for each in good]
        return [*map(_action, good)]

    def _read(self, reply: str) -> Any:
        """Read one answer. Several actions side by side are none, or listing them all would pay."""
        text = re.split(r"(?i)\banswer\W{0,2}:", reply)[-1]
        objects = [*json_objects(text, _OBJECT)]
        said = objects[0] if objects and all(each == objects[0] for each in objects) else {}
        if self.kind == "invalid_premise":
            verdict = said.get("is_valid_intervention")
            return verdict is True or (verdict is False and (False, _action(said.get("alternative"))))
        if "variable" in said:
            return _action(said)
        words = str(said.get("chosen_mediator") or said.get("label") or marked_answer(reply) or reply)
        words = _REMARK.sub("", re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", words).strip()).strip(_WRAPPING)
        if not self.kind.startswith("all_"):
            return (found[1] if (found := _VERDICT.fullmatch(words)) else words).casefold()
        with suppress(ValueError, RecursionError):
            words = ",".join(map(str, [*json.loads(text[text.index("[") : text.rindex("]") + 1])])) or "none"
        names = {name.strip(f"{_WRAPPING}[]").casefold() for name in re.split(r",? and |,", words)}
        return set() if names == {"none"} else names


class QueryWorld(Network):
    questions: list[Question] = Field(min_length=1)


def _action(given: Any) -> tuple[str, str] | None:
    if not isinstance(given, dict):
        return None
    return str(given.get("variable")).casefold(), str(given.get("value")).casefold()
