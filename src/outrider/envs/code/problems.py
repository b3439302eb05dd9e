"""What a `code` task hides, and reading tasks from HumanEval's rows, MBPP's and our own."""

import ast
import warnings
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from outrider import OutriderError, Task
from outrider.corpus.json_rows import describe
from outrider.envs.task_files import TaskRow

SOLUTION = "solution.py"
LISTS = ("functions", "inputs", "outputs", "test_list", "test_imports")
_FORMATS = "give `prompt` with `tests` and `functions`, or with `inputs` and `outputs`"


class Problem(BaseModel):
    """Either `tests` that call `functions`, or `inputs` with their `outputs`.

    `given` runs before the tests, for their imports and whatever else they use. `example` is a line that
    the prompt shows, with which a demonstration tries its work.
    """

    tests: str = ""
    functions: list[str] = []
    given: str = ""
    inputs: list[str] = []
    outputs: list[str] = []
    solution: str = ""
    example: str = ""

    @model_validator(mode="after")
    def _can_be_graded(self) -> Self:
        if len(self.inputs) != len(self.outputs):
            raise ValueError(f"there are {len(self.inputs)} inputs and {len(self.outputs)} outputs")
        if bool(self.tests.strip() and self.functions) == bool(self.inputs):
            raise ValueError(_FORMATS)
        if wrong := [name for name in self.functions if not name.isidentifier()]:
            raise ValueError(f"{wrong[0]!r} in `functions` is not a name")
        _parse(self.tests, "the tests")
        _parse(self.given, "the code before the tests")
        return self

    def task(self, id: str, prompt: str, topic: str | None = None) -> Task:
        return Task(id=id, prompt=prompt, hidden=self.model_dump(exclude_defaults=True), topic=topic)


class _OwnRow(BaseModel):
    prompt: str = Field(pattern=r"\S")
    task_id: str | int | None = None
    topic: str | None = None

    def problem(self, row: dict[str, Any]) -> tuple[str, Problem]:
        problem = Problem.model_validate(row | {"example": ""})
        if problem.inputs:
            return f"{self.prompt}\n\nThe program reads standard input, and prints its result.", problem
        return f"{self.prompt}\n\nDefine {', '.join(problem.functions)}.", problem


class _HumanEval(_OwnRow):
    entry_point: str
    test: str
    canonical_solution: str = ""

    def problem(self, row: dict[str, Any]) -> tuple[str, Problem]:
        solution = self.canonical_solution and self.prompt + self.canonical_solution
        return f"Complete this code.\n\n{self.prompt.strip()}", Problem(
            tests=f"{self.test}\ncheck({self.entry_point})\n",
            functions=[self.entry_point],
            # Some tests use another function of the prompt, and must not take the solution's word for it.
            given=solution or self.prompt,
            solution=solution,
        )


class _Mbpp(_OwnRow):
    code: str
    test_list: list[str] = Field(min_length=1)
    test_imports: list[str] = []
    test_setup_code: str = ""

    def problem(self, row: dict[str, Any]) -> tuple[str, Problem]:
        tests = "\n".join([*self.test_imports, self.test_setup_code, *self.test_list])
        used = {node.id for node in ast.walk(_parse(tests, "the tests")) if isinstance(node, ast.Name)}
        defined = {node.name for node in _parse(self.code, "code").body if isinstance(node, ast.FunctionDef)}
        if not used & defined:
            raise ValueError("the tests call no function that `code` defines")
        # The text alone does not name the function.
        prompt = f"{self.prompt.strip()}\nIt must pass this test, among others:\n{self.test_list[0]}"
        return prompt, Problem(
            tests=tests, functions=sorted(used & defined), given=self.code, solution=self.code
        )


def read_task(entry: TaskRow) -> Task:
    row = entry.row
    form = _HumanEval if "entry_point" in row else _Mbpp if "test_list" in row else _OwnRow
    try:
        fields = form.model_validate({"prompt": row.get("text"), **row})
        prompt, problem = fields.problem(row)
    except ValueError as error:
        raise OutriderError(f"{entry.place}: {describe(error)}") from None
    return problem.task(
        entry.id if fields.task_id in (None, "") else str(fields.task_id), prompt, fields.topic
    )


def _parse(source: str, what: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{what} can't be read as Python: {error}") from None
