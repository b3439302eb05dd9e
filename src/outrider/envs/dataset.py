"""The base of an environment whose tasks are the rows of a data set."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from outrider import Message, OutriderError, Task
from outrider.corpus.json_rows import describe
from outrider.corpus.questions.columns import plain_name
from outrider.corpus.questions.tables import list_in
from outrider.envs.task_files import ReadsTaskFiles, TaskRow

_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


class DatasetEnvironment(ReadsTaskFiles):
    """Makes a task of each row of `data`, and holds tasks out for training. Add `columns` and `score`."""

    data: Path | None = None
    """A file of JSON, CSV or Parquet, a folder of splits, or `hf://datasets/OWNER/NAME`."""
    columns: ClassVar[Mapping[str, Any]] = {"prompt": str}
    """The columns to read, with their types. They become `Task.hidden`."""

    def prompt_for(self, row: Mapping[str, Any]) -> str | list[Message]:
        """Write a row's prompt. By default it is the first of `columns`."""
        prompt: str | list[Message] = row[next(iter(self.columns))]
        return prompt

    def open_resources(self) -> None:
        if self.data is None:
            raise OutriderError(f"{type(self).__name__} needs a data set: add -o data=FILE_OR_FOLDER")
        # In a tuple, since Pydantic refuses a config for a bare model.
        self._types: dict[str, TypeAdapter[Any]] = {
            name: TypeAdapter(tuple[kind], config=_LENIENT)  # type: ignore[valid-type]
            for name, kind in self.columns.items()
        }
        self._read_tasks("data", self._task, [*self.columns])

    def tasks(self, split: str) -> Iterable[Task]:
        if self._files is None:
            raise OutriderError("the data set is not open: call `super().open_resources()` from your own")
        return self._tasks[split]

    def _task(self, entry: TaskRow) -> Task:
        row = {name: self._value(name, entry) for name in self.columns}
        topic, cluster = (row.get(name) for name in ("topic", "cluster"))
        return Task(id=entry.id, prompt=self.prompt_for(row), hidden=row, topic=topic, cluster=cluster)

    def _kin(self, task: Task) -> str:
        return task.cluster or super()._kin(task)

    def _value(self, name: str, entry: TaskRow) -> Any:
        keys = (
            [name] if name in entry.row else [key for key in entry.row if plain_name(key) == plain_name(name)]
        )
        if keys[1:]:
            raise OutriderError(
                f"{entry.place}: {keys[0]!r} and {keys[1]!r} may both be {name!r}: rename one"
            )
        value, adapter = entry.row[keys[0]] if keys else None, self._types[name]
        # Data frames write NaN for an empty cell.
        value = None if value != value or (isinstance(value, str) and not value.strip()) else value
        try:
            return adapter.validate_python((value,))[0]
        except ValidationError as error:
            cause = describe(error).replace("`0`: ", "").replace("`0.", "`")
        if value is None:
            others = ", ".join(repr(key) for key in entry.row if key not in keys)
            raise OutriderError(
                f"{entry.place}: it has no {name!r}, only {others}: fill it in, or rename a column"
            )
        if isinstance(value, str):  # CSV holds a list or a mapping as text.
            with suppress(ValidationError):
                if (items := list_in(value.strip())) is not None:
                    return adapter.validate_python((items,))[0]
                return adapter.validate_json(f"[{value}]")[0]
        raise OutriderError(f"{entry.place}: {name!r} is {repr(value)[:60]}: {cause}")
