"""What a `repair` task hides, and reading it from a row of SWE-bench's or SWE-Gym's."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from outrider import OutriderError, Task
from outrider.envs.code.problems import describe
from outrider.envs.repair.patches import changed_paths
from outrider.envs.repair.protected import is_test
from outrider.envs.split_files import Entry


def _listed(value: Any) -> Any:
    """SWE-bench gives a list as JSON text, and SWE-Gym as a list."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


def _whole_lines(value: Any) -> Any:
    return f"{value}\n" if isinstance(value, str) and value and not value.endswith("\n") else value or ""


TestIds = Annotated[list[str], BeforeValidator(_listed)]
Patch = Annotated[str, BeforeValidator(_whole_lines)]


class Instance(BaseModel):
    """A repository at `base_commit`, or else the `files` of a made-up one, with its fix and its tests."""

    repo: str = ""
    base_commit: str = ""
    files: dict[str, str] = {}
    patch: Patch = Field(min_length=1)
    test_patch: Patch = ""
    failing: TestIds = Field(min_length=1, validation_alias=AliasChoices("FAIL_TO_PASS", "failing"))
    passing: TestIds = Field(default=[], validation_alias=AliasChoices("PASS_TO_PASS", "passing"))

    def task(self, id: str, prompt: str) -> Task:
        return Task(
            id=id, prompt=prompt, hidden=self.model_dump(exclude_defaults=True), topic=self.repo or None
        )

    def test_files(self) -> list[str]:
        """Return the files that hold the graded tests."""
        return sorted({name.partition("::")[0] for name in self.failing + self.passing if "::" in name})

    def graded_files(self) -> set[str]:
        """Return the files that grading takes from the task, whatever the agent did to them."""
        return {*self.test_files(), *changed_paths(self.test_patch)} - changed_paths(self.patch)

    def hidden_files(self, paths: Iterable[str]) -> set[str]:
        return self.graded_files() | (set(filter(is_test, paths)) - changed_paths(self.patch))

    def uses_pytest(self) -> bool:
        return all("::" in name for name in self.failing)


class _Row(BaseModel):
    instance_id: str = Field(pattern=r"^\w[\w.@+-]*$")
    problem_statement: str = Field(pattern=r"\S")
    repo: str = Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)?$")
    base_commit: str = Field(pattern=r"^\w[\w./-]*$")


def read_task(entry: Entry) -> Task:
    try:
        row, instance = _Row.model_validate(entry.row), Instance.model_validate(entry.row | {"files": {}})
        if not changed_paths(instance.patch):
            raise ValueError("`patch` is not a diff")
    except ValueError as error:
        raise OutriderError(f"{entry.place}: {describe(error)}: give rows in SWE-bench's format") from None
    return instance.task(row.instance_id, row.problem_statement.strip())
