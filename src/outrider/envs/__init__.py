"""Built-in environments, found by entry point like anyone's plug-in."""

from importlib.util import find_spec
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from outrider import OutriderError, Task

Model = TypeVar("Model", bound=BaseModel)


def require_extra(extra: str, *modules: str) -> None:
    """Name a missing library before any episode, without paying for its import."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise OutriderError(f"{missing[0]} is not installed: run `pip install '.[{extra}]'` in a clone")


def read_hidden(task: Task, model: type[Model]) -> Model:
    """Check a task's hidden data, which a service's client may have written."""
    try:
        return model.model_validate(task.hidden)
    except ValidationError as error:
        raise OutriderError(f"task {task.id}, {first_problem(error, 'hidden')}") from None


def first_problem(error: ValidationError, *place: str) -> str:
    problem = error.errors()[0]
    field = ".".join(map(str, (*place, *problem["loc"])))
    return ": ".join(filter(None, [field, problem["msg"].removeprefix("Value error, ")]))
