"""Which cause befalls which campaign in each task. Planning simulates nothing, so listing tasks is cheap."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from outrider.envs.ads.causes import CAUSES
from outrider.envs.ads.difficulty import DIFFICULTIES, DifficultyName

CAMPAIGNS = {"train": range(100, 700), "dev": range(700, 850), "test": range(850, 1000)}
_SLICE_SIZES: dict[str, Literal[1, 2]] = {"segment_mix": 1, "one_attribute": 1, "two_attributes": 2}


class Plan(BaseModel):
    """A task's hidden part. Its slice, strength, onset and data all follow from this."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cause: str
    slice_size: Literal[0, 1, 2]
    difficulty: DifficultyName
    seed: int = Field(ge=0)
    campaign: int = Field(ge=0)
    number: int = Field(ge=0)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.cause not in (known := DIFFICULTIES[self.difficulty].causes):
            raise ValueError(f"cause must be one of {', '.join(known)}")
        sizes = {"segment_mix": [1], "segment_specific": [1, 2]}.get(CAUSES[self.cause].level, [0])
        if self.slice_size not in sizes:
            raise ValueError(f"slice_size must be {' or '.join(map(str, sizes))} for {self.cause}")
        return self

    @property
    def stratum(self) -> str:
        level = CAUSES[self.cause].level
        return (
            ("one_attribute", "two_attributes")[self.slice_size - 1] if level == "segment_specific" else level
        )


def plan_split(split: str, count: int, difficulty: DifficultyName, seed: int) -> Iterator[Plan]:
    """Space strata evenly and take their causes in turn, so that the first N tasks are balanced for any N."""
    settings, dice = DIFFICULTIES[difficulty], random.Random(f"ads {seed} {split}")
    places = sorted(((n + 0.5) / size, name) for name, size in settings.mix.items() for n in range(size))
    turns = {}
    for stratum in settings.mix:
        level = "segment_specific" if "attribute" in stratum else stratum
        turns[stratum] = cycle([name for name in settings.causes if CAUSES[name].level == level])
    for number, (_, stratum) in enumerate(islice(cycle(places), count)):
        yield Plan(
            cause=next(turns[stratum]),
            slice_size=_SLICE_SIZES.get(stratum, 0),
            difficulty=difficulty,
            seed=seed,
            campaign=dice.choice(CAMPAIGNS[split]),
            number=number,
        )
