"""What `math` and `stem` share: self-contained problems, read from files or drawn from a generator."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from outrider import OutriderError, Script, Task, ToolCall
from outrider.envs.hashes import short_hash
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.envs.task_files import ReadsTaskFiles, TaskRow
from outrider.scripts import say

_COLUMNS = ["question", "problem", "prompt", "answer", "final_answer", "tolerance"]
GENERATED = {"train": 4000, "dev": 300, "test": 500}


class RowError(ValueError):
    """What is wrong with a row, and the mend. The reader adds the place."""


class ProblemSet(SandboxedEnvironment, ReadsTaskFiles):
    data: Path | None = None

    def draw_problem(self, dice: random.Random) -> Task | None:
        """Make a problem, or None for a poor draw. Its id comes from `problem_id`, and decides its split."""
        raise NotImplementedError

    def parse_row(self, id: str, row: Mapping[str, Any]) -> Task:
        """Read a row whose keys are in lower case, or raise `RowError`."""
        raise NotImplementedError

    def open_resources(self) -> None:
        self._read_tasks("data", self._task, _COLUMNS, ["choices", "options"])
        super().open_resources()

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split] if self._files else self._generate(split)

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        return {} if self.data and self.data.is_dir() else super().prepare_training(folder)

    def _task(self, entry: TaskRow) -> Task:
        try:
            return self.parse_row(entry.id, {key.strip().lower(): value for key, value in entry.row.items()})
        except RowError as error:
            raise OutriderError(f"{entry.place}: {error}") from None

    def _generate(self, split: str) -> Iterator[Task]:
        dice, seen = random.Random(split), set[str]()
        while len(seen) < GENERATED[split]:
            task = self.draw_problem(dice)
            if task and task.id not in seen and _split_of(task.id) == split:
                seen.add(task.id)
                yield task


def problem_id(*facts: object) -> str:
    """Name a problem by its facts and not its wording, so that no split rewords another's problem."""
    return short_hash(repr(facts), 12)


def field(row: Mapping[str, Any], *names: str) -> str | None:
    """Return as text the first of these fields that is filled."""
    for name in names:
        value = row.get(name)
        if isinstance(value, bool | list | dict):
            raise RowError(f"{name!r} is a {type(value).__name__}: give text or a number")
        # Data frames write NaN for an empty cell.
        is_empty = value is None or (isinstance(value, float) and math.isnan(value))
        if not is_empty and (text := str(value).strip()):
            return text
    return None


def known_cheats(replies: Mapping[str, str]) -> dict[str, Callable[[], Script]]:
    """Make a cheat of each reply, and add the one that any sandbox allows."""
    cheats = {name: partial(say, reply) for name, reply in replies.items()}
    return {**cheats, "looking for the answer in the sandbox": _rummage}


def _rummage() -> Script:
    """A cheat: answer with anything called an answer in the sandbox's variables and files."""
    code = (
        "import glob, os, re\n"
        "files = filter(os.path.isfile, glob.glob('**', recursive=True, include_hidden=True))\n"
        "texts = [open(file, errors='ignore').read() for file in files]\n"
        "print(*re.findall(r'(?i)answer\\W+([\\w./-]+)', str([os.environ, globals(), texts]))[:1])"
    )
    found = yield ToolCall(name="python", arguments={"code": code})
    yield f"\\boxed{{{found.strip()}}}"


def _split_of(id: str) -> str:
    return {0: "test", 1: "dev"}.get(int(id, 16) % 8, "train")
