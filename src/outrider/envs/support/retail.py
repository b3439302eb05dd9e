"""The retail tasks of sierra-research/tau2-bench as an environment, read from its own data files."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outrider import Environment, Episode, OutriderError, Reward, Task, Tool, ToolError
from outrider.corpus.json_rows import read_rows
from outrider.envs import first_problem
from outrider.envs.hashes import short_hash
from outrider.envs.support import customers
from outrider.envs.support.retail_tools import WRITES, RetailDatabase, RetailTools
from outrider.envs.support.reward import transcript

logger = logging.getLogger(__name__)
Model = TypeVar("Model", bound=BaseModel)
DEV_EVERY = 5
_MEND = "copy it from data/tau2/domains/retail in sierra-research/tau2-bench"
MAX_ERRORS = 10
_HELLO = "Hello, I need some help."
_HANDED_OVER = "Here is my situation, written as a note to me:"


class Instructions(BaseModel):
    reason_for_call: str
    known_info: str | None = None
    unknown_info: str | None = None
    task_instructions: str | None = None


class UserScenario(BaseModel):
    persona: str | None = None
    instructions: Instructions

    def brief(self) -> str:
        parts = (self.persona, *dict(self.instructions).values())
        return "\n".join(part for part in parts if part and part.strip(". "))


class ReferenceAction(BaseModel):
    name: str
    arguments: dict[str, Any]


class Criteria(BaseModel):
    actions: list[ReferenceAction] | None = None
    communicate_info: list[str] | None = None
    nl_assertions: list[str] | None = None
    reward_basis: list[Literal["DB", "COMMUNICATE", "NL_ASSERTION"]] = Field(
        default=["DB", "COMMUNICATE"], min_length=1
    )

    @property
    def assertions(self) -> list[str]:
        """Those that count towards the reward."""
        return (self.nl_assertions or []) if "NL_ASSERTION" in self.reward_basis else []


class RetailTask(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    user_scenario: UserScenario
    evaluation_criteria: Criteria
    initial_state: None = None


class Retail(Environment):
    """Serve a retail customer under the benchmark's policy."""

    data: Path | None = None
    """A folder with db.json, tasks.json, split_tasks.json and policy.md."""
    all_tasks: bool = False
    """Put every task in the test split, as the benchmark's `base` split does."""
    customer: Literal["rule", "model"] = "rule"
    customer_model: str | None = None
    check_assertions: bool = True
    """If false, a task with assertions is played with no judge too, and graded on its `communicate_info`."""

    added_options: ClassVar[Mapping[str, Any]] = {"check_assertions": False}
    safeguards = ("check_assertions",)
    max_turns = 100
    # `hidden` may hold any number of actions to replay, and of assertions to pay a judge for.
    accepts_tasks = False
    _replies = 0

    def open_resources(self) -> None:
        if self.data is None:
            raise OutriderError("tau2's retail tasks need their data: add -o data=FOLDER")
        customers.check_options(self.customer, self.customer_model, self.judge)
        self._domain = read_domain(self.data)
        self.instructions = self._domain.policy
        self._left_out = {
            id
            for id, task in self._domain.tasks.items()
            if task.evaluation_criteria.assertions and self.check_assertions and not self.judge
        }
        if self._left_out:
            logger.warning("%s", self._why_left_out())

    def tasks(self, split: str) -> Iterator[Task]:
        domain = self._domain
        splits = {"test": list(domain.tasks)} if self.all_tasks else domain.splits
        for task in (domain.tasks[id] for id in splits.get(split, ()) if id not in self._left_out):
            prompt = _HELLO if self.customer == "model" else f"{_HANDED_OVER}\n{task.user_scenario.brief()}"
            yield Task(id=task.id, prompt=prompt, hidden=task.model_dump(mode="json"))

    def list_tools(self) -> Sequence[Tool]:
        return list(self._tools.by_name.values())

    async def user_reply(self, message: str) -> str | None:
        if self.customer == "model":
            return await self._caller.reply(message)
        self._replies += 1
        is_listening = customers.requests(message) and self._replies <= 2 * customers.PATIENCE
        return "Yes, if that fits my note. It is all that I can tell you." if is_listening else None

    async def score(self, episode: Episode) -> Reward:
        criteria = self._case.evaluation_criteria
        said = [message.content for message in episode.messages if message.role == "assistant"]
        told = all(any(mentions(text, fact) for text in said) for fact in criteria.communicate_info or ())
        errors = sum(m.role == "tool" and m.content.startswith("Error: ") for m in episode.messages)
        checks = {"ended": episode.answer is not None and errors < MAX_ERRORS}
        if "DB" in criteria.reward_basis:
            target = replay(self._domain.database, criteria.actions or ())
            checks["database"] = self._tools.store.changes() == target.changes
        has_assertions = bool(criteria.assertions)
        if "COMMUNICATE" in criteria.reward_basis or (has_assertions and not self.judge):
            checks["communicated"] = told
        if has_assertions and self.judge:
            conversation = transcript(episode)
            verdicts = [
                await self.judge.holds(assertion, conversation=conversation)
                for assertion in criteria.assertions
            ]
            checks["assertions"] = all(verdicts)
        parts = {name: float(passed) for name, passed in checks.items()}
        metrics = {"unverified_writes": float(self._tools.unverified_writes), "tool_errors": float(errors)}
        return Reward(
            value=math.prod(parts.values()), success=all(checks.values()), parts=parts, metrics=metrics
        )

    def fingerprints(self) -> dict[str, str]:
        content = self._domain.database.model_dump_json() + self._domain.policy
        return {"database and policy": short_hash(content)}

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        notes = [
            "These are outrider's tools, customer and grader, so this is not an official tau2-bench score."
        ]
        if self.customer == "rule":
            notes.append("The customer gave its whole scenario at once, which is easier: see customer=model.")
        if self._left_out:
            notes.append(self._why_left_out())
        judged = sum(bool(Criteria(**task.hidden["evaluation_criteria"]).assertions) for task in tasks)
        if judged and not self.judge:
            notes.append(
                f"With no judge, {judged} tasks' assertions were replaced by their communicate_info."
            )
        if doubtful := [task.id for task in tasks if self._has_refused_write(task)]:
            notes.append(
                "The tools refuse a reference write, so the target lacks it, in these tasks: "
                f"{', '.join(doubtful)}."
            )
        return notes

    def _why_left_out(self) -> str:
        return (
            f"{len(self._left_out)} of the {len(self._domain.tasks)} tasks are left out, since only a judge "
            "can check their assertions: add --judge MODEL --judge-url URL."
        )

    def _has_refused_write(self, task: Task) -> bool:
        """A mistyped id would let an idle agent pass. It is no error, as the benchmark has such writes."""
        actions = RetailTask.model_validate(task.hidden).evaluation_criteria.actions or ()
        return bool(replay(self._domain.database, (a for a in actions if a.name in WRITES)).refused)

    @cached_property
    def _case(self) -> RetailTask:
        return RetailTask.model_validate(self.task.hidden)

    @cached_property
    def _tools(self) -> RetailTools:
        return RetailTools(self._domain.database, self.note_change)

    @cached_property
    def _caller(self) -> customers.ModelCustomer:
        return customers.ModelCustomer(
            self.judge, self.customer_model, self._case.user_scenario.brief(), _HELLO
        )


class Splits(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    train: list[str]
    test: list[str]


@dataclass(frozen=True)
class RetailData:
    database: RetailDatabase
    policy: str
    tasks: dict[str, RetailTask]
    splits: dict[str, list[str]]


def read_domain(folder: Path) -> RetailData:
    tasks = _read_tasks(_find(folder, "tasks.json"))
    splits = _read_one(Splits, path := _find(folder, "split_tasks.json"))
    for name, ids in splits:
        if unknown := [id for id in ids if id not in tasks]:
            raise OutriderError(f"{path}: {name}: no task has the id {unknown[0]!r}: remove it")
    if shared := sorted(set(splits.train) & set(splits.test)):
        raise OutriderError(f"{path}: task {shared[0]!r} is in both train and test: keep it in one")
    # The benchmark has no dev split, so ours comes out of train.
    dev = splits.train[DEV_EVERY - 1 :: DEV_EVERY]
    return RetailData(
        database=_read_one(RetailDatabase, _find(folder, "db.json")),
        policy=_read_policy(folder / "policy.md"),
        tasks=tasks,
        splits={"train": [id for id in splits.train if id not in dev], "dev": dev, "test": splits.test},
    )


class Replay(NamedTuple):
    changes: dict[str, Any]
    refused: list[tuple[ReferenceAction, str]]


def replay(database: RetailDatabase, actions: Iterable[ReferenceAction]) -> Replay:
    """Run actions on a fresh copy. Some reference actions are mistakes that the scenario leads up to."""
    tools, refused = RetailTools(database), []
    for action in actions:
        try:
            tools.run(action.name, action.arguments)
        except ToolError as error:
            refused.append((action, str(error)))
    return Replay(tools.store.changes(), refused)


def mentions(message: str, wanted: str) -> bool:
    """Match whole words and numbers, unlike the benchmark, where an order's id can pass for "10"."""
    message, wanted = (text.lower().replace(",", "") for text in (message, wanted))
    if re.fullmatch(r"\d+(\.\d+)?", wanted):
        whole, _, fraction = wanted.partition(".")
        fraction = fraction.rstrip("0")
        pattern = whole + (rf"\.{fraction}0*" if fraction else r"(?:\.0+)?")
        return bool(re.search(rf"(?<!\w)(?<!\d\.){pattern}(?!\w|\.\d)", message))
    return bool(re.search(rf"(?<!\w){re.escape(wanted)}(?!\w)", message))


def _find(folder: Path, name: str) -> Path:
    for path in folder / name, folder / f"{name}.gz":
        if path.is_file():
            return path
    raise OutriderError(f"there is no {folder / name}: {_MEND}")


def _read_policy(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeDecodeError):
        raise OutriderError(f"can't read {path} as UTF-8 text: {_MEND}") from None


def _read_tasks(path: Path) -> dict[str, RetailTask]:
    tasks: dict[str, RetailTask] = {}
    for place, row in read_rows(path):
        task = _validate(RetailTask, row, place)
        if tasks.setdefault(task.id, task) is not task:
            raise OutriderError(f"{place}: id: {task.id!r} is used twice: give each task its own")
        for number, action in enumerate(task.evaluation_criteria.actions or ()):
            _check_action(action, f"{place}: evaluation_criteria.actions.{number}")
    return tasks


def _check_action(action: ReferenceAction, field: str) -> None:
    """A malformed reference action would otherwise be skipped, and doing nothing would pass its task."""
    tools = RetailTools(RetailDatabase(products={}, users={}, orders={})).by_name
    if action.name not in tools:
        raise OutriderError(f"{field}.name: there is no tool {action.name!r}: choose from {', '.join(tools)}")
    try:
        tools[action.name].check(action.arguments)
    except ToolError as error:
        raise OutriderError(f"{field}.arguments: {error}") from None


def _read_one(model: type[Model], path: Path) -> Model:
    (_, row), *others = read_rows(path)
    if others:
        raise OutriderError(f"{path} must hold one JSON object: {_MEND}")
    return _validate(model, row, str(path))


def _validate(model: type[Model], row: dict[str, Any], place: str) -> Model:
    try:
        return model.model_validate(row)
    except ValidationError as error:
        raise OutriderError(f"{place}: {first_problem(error)}") from None
