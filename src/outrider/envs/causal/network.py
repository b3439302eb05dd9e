"""A Bayesian network in ACED-Bench's format: exact inference and sampling, under interventions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import networkx as nx
import numpy as np
from pydantic import Field, model_validator

from outrider.envs.causal.simulator import Part

Condition = Mapping[str, str]
"""Variables that are set, and so cut from their parents."""
MOST_VARIABLES = 50


class Node(Part):
    name: str
    values: list[str] = Field(min_length=1)
    desc: str = ""


class Cpd(Part):
    child: str
    parents: tuple[str, ...] = ()
    values: list[list[float]]
    """A row for each state, and a column for each setting of the parents, the first slowest."""


class Unsettable(Part):
    name: str


class Network(Part):
    story: str = ""
    variables: list[Node] = Field(min_length=1, max_length=MOST_VARIABLES)
    non_intervenable_variables: tuple[Unsettable, ...] = ()
    cpds: list[Cpd]

    @model_validator(mode="after")
    def _is_a_network(self) -> Self:
        names = sorted(node.name for node in self.variables)
        if not names == sorted(self.graph) == sorted(cpd.child for cpd in self.cpds):
            raise ValueError("each variable needs its own name and one CPD, whose parents are variables")
        if not nx.is_directed_acyclic_graph(self.graph):
            raise ValueError("a variable is among its own causes")
        for cpd in self.cpds:
            shape = len(self.states[cpd.child]), math.prod(len(self.states[name]) for name in cpd.parents)
            table = np.array(cpd.values)
            if table.shape != shape or table.min() < 0 or not np.allclose(table.sum(axis=0), 1, atol=1e-3):
                raise ValueError(
                    f"the CPD of {cpd.child} needs {shape[1]} columns of {shape[0]} that sum to 1"
                )
        return self

    @cached_property
    def states(self) -> dict[str, list[str]]:
        return {node.name: node.values for node in self.variables}

    @cached_property
    def settable(self) -> list[str]:
        closed = {each.name for each in self.non_intervenable_variables}
        return [name for name in self.states if name not in closed]

    @cached_property
    def graph(self) -> Any:
        return nx.DiGraph({cpd.child: cpd.parents for cpd in self.cpds}).reverse()

    def joint(self, names: Sequence[str], condition: Condition) -> np.ndarray:
        """Return the exact distribution, with an axis for each name."""
        number = {name: at for at, name in enumerate(self.states)}
        operands: list[Any] = []
        for name, parents, table in self._factors(names, condition):
            operands += table, [number[each] for each in (*parents, name)]
        return np.asarray(
            np.einsum(*operands, [number[name] for name in names], optimize=("greedy", 1 << 22))
        )

    def sample(self, names: Sequence[str], condition: Condition, count: int, rng: np.random.Generator) -> Any:
        """Return the states' indices, with a row for each name."""
        drawn: dict[str, np.ndarray] = {}
        for name, parents, table in self._factors(names, condition):
            bounds = table.cumsum(axis=-1)[..., :-1][tuple(drawn[parent] for parent in parents)]
            drawn[name] = (rng.random((count, 1)) >= bounds).sum(axis=1)
        return np.array([drawn[name] for name in names])

    @cached_property
    def _tables(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        found = {}
        for cpd in self.cpds:
            shape = [len(self.states[name]) for name in (*cpd.parents, cpd.child)]
            found[cpd.child] = cpd.parents, np.array(cpd.values).T.reshape(shape)
        return {name: found[name] for name in nx.topological_sort(self.graph)}

    def _factors(
        self, names: Iterable[str], condition: Condition
    ) -> list[tuple[str, tuple[str, ...], np.ndarray]]:
        """Give the tables that bear on these variables, with parents first."""
        needed, factors = {*names}, []
        for name, (parents, table) in reversed(self._tables.items()):
            if name in needed and name in condition:
                factors.append(
                    (name, parents[:0], np.array([*map(condition[name].__eq__, self.states[name])], float))
                )
            elif name in needed:
                needed.update(parents)
                factors.append((name, parents, table))
        return factors[::-1]
