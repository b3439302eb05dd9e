"""What a task hides, reading it from a row of SWE-bench's, and the paths that no patch may change."""

import json
import re
import sys
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from outrider import OutriderError, Task
from outrider.corpus.json_rows import describe
from outrider.envs.repair.patches import changed_paths
from outrider.envs.task_files import TaskRow

IMPORT_ROOTS = ("", "src/", "lib/")
_TEST = re.compile(r"^(tests?|testing)(/|\.py$)|(^|/)(test_[^/]*|[^/]*_test|tests|conftest)\.py$")
# A package may import a `tests` folder of its own, so the files there stay in view, unless named as tests.
_NEAR_TESTS = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|tests)/")
_STEERING = re.compile(
    r"(^|/)("
    r"(conftest|sitecustomize|usercustomize)([./]|$)"
    r"|(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)$"
    r"|[^/]*\.(pth|py[cod]|so)$"
    r"|([^/]*\.(dist-info|egg-info|egg)|__pycache__|\.[a-z]+_cache|\.hypothesis)/"
    r"|\.git(/|$|attributes$|modules$)"
    r")",
    re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile(r'[\x00-\x1f\x7f"\\\ud800-\udfff]|(^|/)(\.{0,2}|[^/]* )(/|$)')
_TEST_LIBRARIES = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments", "py")


def _listed(value: Any) -> Any:
    """SWE-bench gives a list as JSON text, and SWE-Gym as a list."""
    return json.loads(value) if isinstance(value, str) and value.lstrip().startswith("[") else value


TestIds = Annotated[list[str], BeforeValidator(_listed)]


def _whole_lines(value: Any) -> Any:
    return f"{value}\n" if isinstance(value, str) and value and not value.endswith("\n") else value or ""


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

    def graded_tests(self) -> set[str]:
        return {name for name in self.failing + self.passing if "::" in name}

    def test_files(self) -> list[str]:
        return sorted({name.partition("::")[0] for name in self.graded_tests()})

    def graded_files(self) -> set[str]:
        """Return the files that grading takes from the task, whatever the agent did to them."""
        return {*self.test_files(), *changed_paths(self.test_patch)} - changed_paths(self.patch)

    def hidden_files(self, paths: Iterable[str]) -> set[str]:
        return self.graded_files() | (set(filter(is_test, paths)) - changed_paths(self.patch))

    def uses_pytest(self) -> bool:
        return all("::" in name for name in self.failing)


def read_task(entry: TaskRow) -> Task:
    try:
        row, instance = (
            _SweBenchRow.model_validate(entry.row),
            Instance.model_validate(entry.row | {"files": {}}),
        )
        if not changed_paths(instance.patch):
            raise ValueError("`patch` is not a diff")
    except ValueError as error:
        raise OutriderError(f"{entry.place}: {describe(error)}: give rows in SWE-bench's format") from None
    return instance.task(row.instance_id, row.problem_statement.strip())


def is_test(path: str) -> bool:
    return _TEST.search(path) is not None


def is_protected(path: str, is_new: bool, fixed: Collection[str], packages: Collection[str] = ()) -> bool:
    """What the true fix changes is source, even in a folder with a name such as `testing`."""
    if _STEERING.search(path) or _NEEDS_QUOTES.search(path):
        return True
    if path in fixed:
        return False
    return is_test(path) or bool(_NEAR_TESTS.search(path)) or (is_new and _shadows(path, packages))


class _SweBenchRow(BaseModel):
    instance_id: str = Field(pattern=r"^\w[\w.@+-]*$")
    problem_statement: str = Field(pattern=r"\S")
    repo: str = Field(pattern=r"^\w[\w.+-]*(/\w[\w.+-]*)?$")
    base_commit: str = Field(pattern=r"^\w[\w./-]*$")


def _shadows(path: str, packages: Collection[str]) -> bool:
    """Say whether tests would import a new file in place of a library."""
    libraries = {*sys.stdlib_module_names, *_TEST_LIBRARIES, *packages}
    tops = (re.split(r"[./]", path.removeprefix(root))[0] for root in IMPORT_ROOTS if path.startswith(root))
    return not libraries.isdisjoint(tops)
