"""Reading a folder of tau2-bench's retail data. A fault is named by file, row and field."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from outrider import OutriderError, ToolError
from outrider.envs.support.retail.records import Database
from outrider.envs.support.retail.tools import RetailTools
from outrider.envs.task_files import read_rows

Model = TypeVar("Model", bound=BaseModel)
DEV_EVERY = 5
_MEND = "copy it from data/tau2/domains/retail in sierra-research/tau2-bench"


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


class Action(BaseModel):
    name: str
    arguments: dict[str, Any]


class Criteria(BaseModel):
    actions: list[Action] | None = None
    communicate_info: list[str] | None = None
    nl_assertions: list[str] | None = None
    reward_basis: list[Literal["DB", "COMMUNICATE", "NL_ASSERTION"]] = Field(
        default=["DB", "COMMUNICATE"], min_length=1
    )


class RetailTask(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    user_scenario: UserScenario
    evaluation_criteria: Criteria
    initial_state: None = None


class Splits(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    train: list[str]
    test: list[str]


@dataclass(frozen=True)
class Domain:
    database: Database
    policy: str
    tasks: dict[str, RetailTask]
    splits: dict[str, list[str]]


def read_domain(folder: Path) -> Domain:
    tasks = _read_tasks(_find(folder, "tasks.json"))
    splits = _read_one(Splits, path := _find(folder, "split_tasks.json"))
    for name, ids in splits:
        if unknown := [id for id in ids if id not in tasks]:
            raise OutriderError(f"{path}: {name}: no task has the id {unknown[0]!r}: remove it")
    if shared := sorted(set(splits.train) & set(splits.test)):
        raise OutriderError(f"{path}: task {shared[0]!r} is in both train and test: keep it in one")
    # The benchmark has no dev split, so ours comes out of train.
    dev = splits.train[DEV_EVERY - 1 :: DEV_EVERY]
    return Domain(
        database=_read_one(Database, _find(folder, "db.json")),
        policy=_read_policy(folder / "policy.md"),
        tasks=tasks,
        splits={"train": [id for id in splits.train if id not in dev], "dev": dev, "test": splits.test},
    )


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


def _check_action(action: Action, field: str) -> None:
    """A malformed reference action would otherwise be skipped, and doing nothing would pass its task."""
    tools = RetailTools(Database(products={}, users={}, orders={})).by_name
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
        problem = error.errors()[0]
        raise OutriderError(f"{place}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
