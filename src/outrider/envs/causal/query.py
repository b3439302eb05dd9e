"""The query suite: answer a question about a hidden Bayesian network, by sampling it under interventions."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from outrider import Episode, OutriderError, Reward, Script, Task, Tool, ToolCall, ToolError
from outrider.envs import read_hidden
from outrider.envs.causal.analyst import MOST_JOINED, WORDINGS, Asked, analyse, write_answer
from outrider.envs.causal.files import ReadsWorlds, read_world
from outrider.envs.causal.network import Condition
from outrider.envs.causal.query_generator import (
    CLEAR,
    FEWEST_VARIABLES,
    MOST_VARIABLES,
    QueryPlan,
    generate_query,
)
from outrider.envs.causal.questions import QueryWorld, Question
from outrider.scripts import say

MOST_ROWS, MOST_CONDITIONS, ROW_BUDGET, QUERY_BUDGET = 10_000, 100, 5000, 10
MOST_COUNTS = 800
"""In one result, which a model must be able to read. The demonstration needs nearly so many."""
_BUDGETS = {
    "turns": "You have 4 replies, and the last must answer.",
    "rows": f"You have {QUERY_BUDGET} queries, and {ROW_BUDGET:,} rows in all.",
}


class CausalQuery(ReadsWorlds):
    """Answer a causal question about a hidden Bayesian network, by experiment."""

    variables: Annotated[int, Field(ge=FEWEST_VARIABLES, le=MOST_VARIABLES)] = 10
    budget: Literal["turns", "rows"] = "turns"
    worlds: Path | None = None
    """A file or folder of ACED-Bench's query worlds, in place of generated ones."""

    max_turns = 3
    max_reply_tokens = 2048
    answer_prefix = "Answer:"
    demonstration_rate = 0.9

    def __init__(self) -> None:
        if self.budget == "rows":
            self.max_turns = QUERY_BUDGET + 1
        self.instructions = (
            f"Answer the question by sampling. {_BUDGETS[self.budget]} End with `Answer:` and your answer."
        )
        self._rows = self._queries = 0

    def tasks(self, split: str) -> Iterator[Task]:
        if not self.worlds:
            for id, kind, seed in self.draw(split, [*WORDINGS]):
                plan = QueryPlan(kind=kind, seed=seed, variables=self.variables)
                yield Task(id=id, prompt="Answer a causal question.", hidden=plan.model_dump(), topic=kind)
            return
        for id, path in self._files.of(split).items():
            for at, question in enumerate((world := read_world(path, QueryWorld)).questions):
                prompt, hidden = _prompt(world, question), {"world": id, "question": at}
                yield Task(id=f"{id}#{at}", prompt=prompt, hidden=hidden, topic=question.kind, cluster=id)

    def open_resources(self) -> None:
        if self.worlds:
            _ = self._files

    def setup(self) -> None:
        self.task = self.task.model_copy(update={"prompt": _prompt(self._world, self._question)})
        self._rng = np.random.default_rng(self.rollout.seed)

    def list_tools(self) -> Sequence[Tool]:
        return self.offer([Tool.from_function(self.sample)])

    def sample(
        self,
        n: Annotated[int, Field(ge=1, le=MOST_ROWS)] = 100,
        variables: list[str] | None = None,
        conditions: Annotated[list[dict[str, str]], Field(max_length=MOST_CONDITIONS)] | None = None,
    ) -> str:
        """Draw n rows under each condition, and count them: jointly for up to 3 variables, or else singly.

        A result may hold 800 counts.

        Args:
            variables: By default all.
            conditions: Each sets variables to states. An empty one only observes.
        """
        states = self._world.states
        names = [*dict.fromkeys(_find(name, states, "variable") for name in variables or states)]
        settings = [self._condition(each) for each in conditions or [{}]]
        groups = [names] if len(names) <= MOST_JOINED else [[name] for name in names]
        shapes = [[len(states[name]) for name in group] for group in groups]
        if (size := len(settings) * sum(min(n, math.prod(shape)) for shape in shapes)) > MOST_COUNTS:
            raise ToolError(
                f"that could give {size} counts, and a result may hold {MOST_COUNTS}: "
                "ask for fewer variables or conditions"
            )
        if self.budget == "rows" and (
            self._rows + n * len(settings) > ROW_BUDGET or self._queries == QUERY_BUDGET
        ):
            raise ToolError(
                f"{ROW_BUDGET - self._rows} rows and {QUERY_BUDGET - self._queries} queries are left"
            )
        self._rows, self._queries = self._rows + n * len(settings), self._queries + 1
        lines = []
        for condition in settings:
            drawn = dict(zip(names, self._world.sample(names, condition, n, self._rng), strict=True))
            lines.append(_heading(condition))
            for group, shape in zip(groups, shapes, strict=True):
                # Counting whole rows, with `axis`, takes most of a minute for the largest request.
                codes, counts = np.unique(
                    np.ravel_multi_index([drawn[k] for k in group], shape), return_counts=True
                )
                cells = np.transpose(np.unravel_index(codes, shape))
                shown = ("/".join(states[k][v] for k, v in zip(group, cell, strict=True)) for cell in cells)
                lines.append(f"{'/'.join(group)}: {', '.join(map('{} {}'.format, shown, counts))}")
        return "\n".join(lines)

    def score(self, episode: Episode) -> Reward:
        right = self._question.is_right(episode.answer or "")
        metrics = {"qual" if self._question.kind == "yes_no" else "core": float(right), "rows": self._rows}
        return Reward(value=float(right), success=right, metrics=metrics)

    def demonstrate(self) -> Script | None:
        if self.worlds or self.budget == "rows":
            return None
        return _experiment(Asked.read(self._question.question, self._world.states, self._world.settable))

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        states = self._world.states
        actions = [{"variable": name, "value": state} for name in states for state in states[name]]
        answers = {
            "always yes": "Yes",
            "always no": "No",
            "always none": "none",
            "naming every variable": [*states],
            "naming every action": actions,
        }
        return {name: partial(say, write_answer(answer)) for name, answer in answers.items()}

    def _generated(self) -> str:
        """NumPy may change its random streams, and with them every network."""
        world = generate_query(QueryPlan(kind="causal_effect", seed=0, variables=FEWEST_VARIABLES))
        return str(sorted(world.graph.edges))

    @cached_property
    def _world(self) -> QueryWorld:
        if self.worlds:
            return read_world(self._files.path(self.task), QueryWorld)
        return generate_query(read_hidden(self.task, QueryPlan))

    @cached_property
    def _question(self) -> Question:
        if (at := self.task.hidden.get("question", 0)) not in range(len(self._world.questions)):
            raise OutriderError(f"task {self.task.id}, hidden.question: there is no such question")
        return self._world.questions[int(at)]

    def _condition(self, given: Mapping[str, str]) -> Condition:
        states = self._world.states
        named = {_find(name, states, "variable"): state for name, state in given.items()}
        if closed := [name for name in named if name not in self._world.settable]:
            raise ToolError(f"{closed[0]} can't be set")
        return {name: _find(state, states[name], f"state of {name}") for name, state in named.items()}


def _find(given: str, known: Iterable[str], what: str) -> str:
    if given in (names := [*known]):
        return given
    if found := [name for name in names if name.casefold() == given.strip().casefold()]:
        return found[0]
    raise ToolError(f"{given[:40]!r} is no {what}: choose from {', '.join(names)}")


def _heading(condition: Condition) -> str:
    return f"Setting {', '.join(map('='.join, condition.items())) or 'nothing'}"


def _prompt(world: QueryWorld, question: Question) -> str:
    lines = [world.story, ""]
    for node in world.variables:
        closed = " It can't be set." * (node.name not in world.settable)
        lines.append(f"- {node.name} ({', '.join(node.values)}). {node.desc}".rstrip() + closed)
    return "\n".join([*lines, "", question.question, f"Give the answer as: {question.form}"])


def _experiment(asked: Asked) -> Script:
    """The demonstration: it knows what the prompt says, and reads one tool result."""
    names, conditions = asked.design()
    result = yield ToolCall(
        name="sample", arguments={"n": MOST_ROWS, "variables": names, "conditions": conditions}
    )
    blocks = dict(block.partition("\n")[::2] for block in re.split(r"\n(?=Setting )", result))

    def joint(wanted: Sequence[str], condition: Condition) -> np.ndarray:
        counts: Counter[tuple[int, ...]] = Counter()
        for line in blocks.get(_heading(condition), "").splitlines():
            group, _, cells = line.partition(": ")
            for cell, count in re.findall(r"(\S+) (\d+)", cells):
                if (row := dict(zip(group.split("/"), cell.split("/"), strict=True))).keys() >= {*wanted}:
                    counts[tuple(asked.states[name].index(row[name]) for name in wanted)] += int(count)
        table = np.full([len(asked.states[name]) for name in wanted], 1e-9)
        for cell, count in counts.items():
            table[cell] += count
        return np.asarray(table / table.sum())

    yield write_answer(analyse(asked, joint, CLEAR / 2)[0])
