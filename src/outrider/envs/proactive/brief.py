"""A task as the environment keeps it: what the user says, and the graph that would satisfy them."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

Language = Literal["en", "zh"]
Mode = Literal["direct", "staged", "simulated"]
Needs = dict[str, str | None]
"""By an aspect's key: the value that a match must have, or None if the user wants to be told it."""


class Triple(NamedTuple):
    head: str
    relation: str
    tail: str


class Stage(BaseModel):
    """The user says `line`, and so reveals `needs`, once the agent does what `trigger` names."""

    trigger: Literal["asks", "reports", "completes"]
    needs: Needs
    line: str


class Plot(BaseModel):
    """What a user played by rule follows. Only generated tasks have one."""

    domain: str
    opening: Needs
    stages: list[Stage]

    @property
    def needs(self) -> Needs:
        return self.opening | {key: value for stage in self.stages for key, value in stage.needs.items()}


class Brief(BaseModel):
    id: str
    language: Language
    topic: str
    cluster: str | None = None
    initial_query: str
    final_query: str
    sub_queries: list[str]
    persona: str
    triples: list[Triple]
    plot: Plot | None = None
