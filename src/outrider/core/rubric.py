"""A rubric: weighted criteria that a judge checks one at a time, with a reason for each."""

import asyncio
import math
from collections import Counter
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from outrider.core.episode import Reward
from outrider.core.judge import Judge, JudgeError, Verdict


class Criterion(BaseModel):
    """A statement that the judge finds true or false. A negative weight makes it a penalty."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"\S")
    text: str = Field(pattern=r"\S")
    weight: FiniteFloat = 1.0


class Rubric(BaseModel):
    """Criteria, scaled so that the best reply earns 1. A success earns `pass_mark` or more."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    criteria: list[Criterion]
    pass_mark: FiniteFloat = Field(default=1.0, le=1)

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if twice := [name for name, n in Counter(each.name for each in self.criteria).items() if n > 1]:
            raise ValueError(f"two criteria are named {twice[0]!r}")
        if not any(each.weight > 0 for each in self.criteria):
            raise ValueError("no criterion has a positive weight")
        return self

    async def grade(self, judge: Judge | None, /, **material: str) -> Reward:
        """Ask the judge about named texts. The reward has a part and a reason for each criterion."""
        if judge is None:
            raise JudgeError("a rubric needs a judge: add --judge MODEL --judge-url URL")
        asked = (judge.explain(each.text, **material) for each in self.criteria)
        # Every answer is awaited, so that what was paid for is kept when another fails.
        verdicts: list[Verdict] = []
        for outcome in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            verdicts.append(outcome)
        judged = [*zip(self.criteria, verdicts, strict=True)]
        best = math.fsum(each.weight for each in self.criteria if each.weight > 0)
        value = math.fsum(each.weight for each, verdict in judged if verdict.holds) / best
        return Reward(
            value=value,
            success=value >= self.pass_mark or math.isclose(value, self.pass_mark),
            parts={each.name: each.weight / best if verdict.holds else 0.0 for each, verdict in judged},
            reasons={
                each.name: f"{'Yes' if verdict.holds else 'No'}. {verdict.reason}".strip()
                for each, verdict in judged
            },
        )
