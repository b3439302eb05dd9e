"""Finding an environment, opening it once, and making an instance for each episode."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from pydantic_core import to_jsonable_python

from outrider.core.digest import digest, source_code
from outrider.core.environment import Environment, RolloutId
from outrider.core.errors import OutriderError, explain, raised_at, suggest
from outrider.core.options import resolve_options
from outrider.core.task import Task
from outrider.rollouts.event_loop import run_to_end
from outrider.runs.folders import DataFolders

if TYPE_CHECKING:
    from outrider.inference.judge import EndpointJudge

ENTRY_POINTS = "outrider.environments"
EnvironmentSource = str | type[Environment]


def find_environment(source: EnvironmentSource) -> type[Environment]:
    """Return the class for an installed environment's name, or for `file.py:Class`."""
    if not isinstance(source, str):
        return source
    file, colon, class_name = source.rpartition(":")
    if source.endswith(".py"):
        raise OutriderError(f"name the class too, as in {source}:MyEnvironment")
    if colon:
        members = vars(_import_file(Path(file).expanduser()))
        classes = {name: value for name, value in members.items() if _is_environment(value)}
        if class_name not in classes:
            raise OutriderError(f"{file} has no environment {class_name!r}: {suggest(class_name, classes)}")
        return classes[class_name]  # type: ignore[no-any-return]
    installed = entry_points(group=ENTRY_POINTS)
    if source not in installed.names:
        raise OutriderError(
            f"there is no environment {source!r}: {suggest(source, installed.names)} (or give file.py:Class)"
        )
    try:
        loaded = installed[source].load()
    except Exception as error:
        raise OutriderError(f"the environment {source!r} failed to load: {explain(error)}") from error
    if not _is_environment(loaded):
        raise OutriderError(f"the entry point {source!r} is not a subclass of outrider.Environment")
    return loaded  # type: ignore[no-any-return]


def _is_environment(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Environment) and value is not Environment


def _import_file(path: Path) -> object:
    name = f"outrider_environment_{digest(str(path.resolve()))}"
    spec = importlib.util.spec_from_file_location(name, path) if path.is_file() else None
    if spec is None:
        raise OutriderError(f"there is no Python file {path}: give file.py:Class or an installed name")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # The file may import its neighbours. They come last, so that they shadow nothing.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        # Cached bytecode would miss an edit that keeps the file's size, within a second of the last.
        exec(compile(path.read_bytes(), str(spec.origin), "exec", dont_inherit=True), vars(module))
    except Exception as error:
        place = "" if isinstance(error, SyntaxError) else raised_at(error)
        raise OutriderError(f"{path} failed to load: {explain(error)}{place}") from error
    return module


SPLITS = ("train", "dev", "test")
MAX_TASKS = 1_000_000


class Hint(NamedTuple):
    """What an environment tells the trainer, and no rollout, about a task."""

    text: str
    answer_prefix: str


class OpenEnvironment:
    """An environment's class and options, with its shared resources open. Use it in a `with` block."""

    def __init__(
        self,
        source: EnvironmentSource,
        options: Mapping[str, Any] | None = None,
        judge: "EndpointJudge | None" = None,
    ) -> None:
        self.judge, self._source = judge, source
        self.cls = find_environment(source)
        self._installed = isinstance(source, str) and ":" not in source
        self.name = str(source) if self._installed else self.cls.__name__
        for required in "tasks", "score":
            if getattr(self.cls, required) is getattr(Environment, required):
                raise OutriderError(f"{self.name} has no `{required}` method: every environment needs one")
        self.given = dict(options or {})
        self.options = resolve_options(self.cls, self.given)
        self._folders = DataFolders(self.options if self.cls.fingerprints is Environment.fingerprints else {})
        with self._users_code("open"):
            self.prototype = self.cls(**self.given)
            before = {name: (value, _contents(value)) for name, value in vars(self.prototype).items()}
            if judge:
                vars(self.prototype).update(judge=judge)
            _finish(self.prototype.open_resources())
        self._shared = {
            name: value
            for name, value in vars(self.prototype).items()
            if name not in before or before[name][0] is not value or before[name][1] != _contents(value)
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        try:
            with self._users_code("close"):
                _finish(self.prototype.close_resources())
        finally:
            self._folders.close()

    @property
    def has_demonstration(self) -> bool:
        return self.cls.demonstrate is not Environment.demonstrate

    def instance(self, task: Task, rollout: RolloutId) -> Environment:
        """Make one episode's environment. It has its own copy of the task, so nothing leaks between them."""
        with self._users_code("start an episode"):
            environment = self.cls(**self.given)
            vars(environment).update(self._shared, task=task.model_copy(deep=True), rollout=rollout)
        return environment

    def tasks(self, split: str, limit: int | None = None) -> list[Task]:
        if split not in SPLITS:
            raise OutriderError(f"there is no split {split!r}: {suggest(split, SPLITS)}")
        with self._users_code(f"list its {split} tasks"):
            tasks = list(islice(self.prototype.tasks(split), limit or MAX_TASKS + 1))
        if len(tasks) > MAX_TASKS:
            raise OutriderError(f"{self.name} has over {MAX_TASKS:,} {split} tasks: make `tasks` end sooner")
        seen = set()
        for task in tasks:
            if not isinstance(task, Task):
                raise OutriderError(f"{self.name}.tasks gave a {type(task).__name__}: yield Task objects")
            if task.id in seen:
                raise OutriderError(f"{self.name} has two {split} tasks with the id {task.id!r}")
            seen.add(task.id)
        return tasks

    def hint(self, task: Task, method: str) -> Hint | None:
        """Ask `gold_answer` or `privileged_context`."""
        instance = self.instance(task, RolloutId())
        with self._users_code(f"give the {method} of task {task.id}"):
            text = getattr(instance, method)()
        if not isinstance(text, str | None):
            raise OutriderError(f"{self.name}.{method} gave a {type(text).__name__}: return text, or None")
        return Hint(text, instance.answer_prefix or "") if text and text.strip() else None

    def prepare_training(self, folder: Path) -> dict[str, Any]:
        """Return the options to replace for training, after the environment has saved what it needs."""
        with self._users_code("prepare for training"):
            return dict(self.prototype.prepare_training(folder))

    @contextmanager
    def prepared(self, folder: Path) -> Iterator["OpenEnvironment"]:
        """Yield the environment to train on: this one, unless it replaces some options for training."""
        if replaced := self.prepare_training(folder):
            with OpenEnvironment(self._source, self.given | replaced, self.judge) as opened:
                yield opened
        else:
            yield self

    def grading_notes(self, tasks: Sequence[Task]) -> list[str]:
        with self._users_code("describe its grading"):
            return list(self.prototype.grading_notes(tasks))

    def interface(self) -> dict[str, Any]:
        """Return the instructions and tool schemas. `tools` is None if only an episode can list them."""
        try:
            tools = [tool.schema() for tool in self.prototype.list_tools()]
        except Exception:  # It reads the task, or what `setup` makes.
            tools = None
        return {"instructions": self.prototype.instructions, "tools": tools}

    def plain_options(self, paths: bool) -> dict[str, Any]:
        """Return as JSON the options that are paths, or those that are not."""
        return {
            name: to_jsonable_python(value, fallback=lambda item: type(item).__qualname__)
            for name, value in self.options.items()
            if isinstance(value, Path) == paths
        }

    def recorded_options(self) -> dict[str, Any]:
        """Return those that identify work. An added option is left out while it behaves as before."""
        options, added = self.plain_options(paths=False), to_jsonable_python(dict(self.cls.added_options))
        return {name: value for name, value in options.items() if (name, value) not in added.items()}

    def fingerprints(self) -> dict[str, str]:
        """Identify the environment and its data. A user's own class is known by its source code too."""
        code = "" if self._installed else code_fingerprint(self.cls)
        with self._users_code("fingerprint its data"):
            data = self.prototype.fingerprints() or {
                f"option {name}": path_fingerprint(value)
                for name, value in self.options.items()
                if isinstance(value, Path)
            }
        return {"environment": digest(self.name, self.cls.version, code), **data}

    def data_folders(self) -> DataFolders:
        """Return the options that are folders, unless the environment fingerprints its data itself."""
        return self._folders

    @contextmanager
    def _users_code(self, doing: str) -> Iterator[None]:
        try:
            yield
        except OutriderError:
            raise
        except Exception as error:
            raise OutriderError(
                f"{self.name} failed to {doing}: {explain(error)}{raised_at(error)}"
            ) from error


def _finish(result: object) -> None:
    if inspect.isawaitable(result):
        run_to_end(result)


def _contents(value: object) -> list[int] | None:
    """Identify what a plain container holds, to notice that it was filled in place."""
    if isinstance(value, dict):
        return [id(item) for pair in value.items() for item in pair]
    return list(map(id, value)) if isinstance(value, list | set) else None


def code_fingerprint(cls: type) -> str:
    """Cover a class, its bases outside outrider, and the functions of their modules.

    Not whole files: the script that defines a class often sets the budget too, and that may change.
    """
    classes = [base for base in cls.__mro__ if base.__module__.partition(".")[0] != "outrider"]
    modules = dict.fromkeys(base.__module__ for base in classes)
    functions = [
        value
        for module in modules
        for name, value in getattr(sys.modules.get(module), "__dict__", {}).items()
        if inspect.isfunction(value) and value.__module__ == module and name != "main"
    ]
    return digest([source_code(code) for code in (*classes, *functions)])


def path_fingerprint(path: Path) -> str:
    """Know a file by its content, and a folder by its name. `runs.folders` watches a folder's files."""
    if not path.is_file():
        return digest(path.resolve().name)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
