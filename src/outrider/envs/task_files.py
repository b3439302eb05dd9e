"""A user's task files: one file, a folder of splits, or a data set on the Hugging Face hub."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from outrider import Environment, OutriderError, Task
from outrider.corpus.split_files import STEMS, find_splits, is_on_hub
from outrider.corpus.table_rows import read_table
from outrider.envs.hashes import digest


class TaskRow(NamedTuple):
    """`id` is the row's own, or else comes from its content. Rows that would share one are a `family`."""

    id: str
    family: str
    place: str
    row: dict[str, Any]


class SplitFiles:
    """Every split of a single file is the whole file, so that an evaluation uses all of it."""

    def __init__(self, path: Path, columns: Sequence[str] = (), lists: Sequence[str] = ()) -> None:
        """CSV is read only with `columns`, some names in its header. Those in `lists` hold lists as text."""
        self._path, files = path, find_splits(path)
        if isinstance(files, list):
            whole = list(_entries(files, columns, lists))
            self.splits = dict.fromkeys(STEMS, whole)
            self._to_hold_out = ["dev", "test"]
        else:
            self.splits = {split: list(_entries(files.get(split, []), columns, lists)) for split in STEMS}
            self._to_hold_out = ["dev"] * (is_on_hub(path) and "dev" not in files)

    @cached_property
    def names(self) -> list[str]:
        """The columns that any row fills."""
        return [*{name: None for entries in self.splits.values() for entry in entries for name in entry.row}]

    def fingerprint(self) -> str:
        return digest({split: [entry.row for entry in entries] for split, entries in self.splits.items()})

    def save_for_training(self, folder: Path, kin: Sequence[str] = ()) -> Path:
        """Write the splits into a folder, and return it. One file gives a tenth each to dev and test.

        `kin` has a key for each row of train. Rows with one key stay together, as those of a family do.
        """
        folder.mkdir(parents=True, exist_ok=True)
        for split, entries in (self.splits | self._divided(kin)).items():
            if entries:
                partial = folder / f"{split}.partial"
                partial.write_text("".join(f"{json.dumps(entry.row)}\n" for entry in entries))
                partial.replace(folder / f"{split}.jsonl")
        return folder

    def _divided(self, kin: Sequence[str]) -> dict[str, list[TaskRow]]:
        if not (names := self._to_hold_out):
            return {}
        entries = self.splits["train"]
        joined = _joined([entry.family for entry in entries], kin)
        families = sorted(set(joined.values()), key=digest)
        if len(families) <= len(names):
            raise OutriderError(f"{self._path} has too few distinct rows to split for training: add more")
        tenth = max(1, len(families) // 10)
        homes = {family: names[at // tenth] for at, family in enumerate(families[: len(names) * tenth])}
        return {
            split: [e for e in entries if homes.get(joined[e.family], "train") == split]
            for split in ("train", *names)
        }


class ReadsTaskFiles(Environment):
    """The base of an environment with an option that names a file of tasks, or a folder of splits."""

    _files: SplitFiles | None = None

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        if not self._files:
            return {}
        kin = [digest(self._kin(task)) for task in self._tasks["train"]]
        return {self._option: self._files.save_for_training(folder / self._option, kin)}

    def fingerprints(self) -> Mapping[str, str]:
        return {self._option: self._files.fingerprint()} if self._files else {}

    def _kin(self, task: Task) -> str:
        """Tasks that give the same text are never held out from each other, whatever their rows' ids."""
        return repr((task.prompt, task.hidden))

    def _read_tasks(
        self,
        option: str,
        read_task: Callable[[TaskRow], Task],
        columns: Sequence[str] = (),
        lists: Sequence[str] = (),
    ) -> None:
        """Call this from `open_resources`. If the option is set, `_tasks` then has each split's tasks."""
        if (path := getattr(self, option)) is not None:
            self._option, self._files = option, SplitFiles(path, columns, lists)
            self._tasks = {split: [*map(read_task, rows)] for split, rows in self._files.splits.items()}


def _joined(families: Sequence[str], kin: Sequence[str]) -> dict[str, str]:
    """Name one family to stand for all those that are linked by a key.

    Its name decides their split, and networkx's union-find would choose another.
    """
    parents: dict[str, str] = {}
    firsts: dict[str, str] = {}

    def root(family: str) -> str:
        while family in parents:
            family = parents[family]
        return family

    for family, key in zip(families, kin, strict=False):
        if (own := root(family)) != (first := root(firsts.setdefault(key, family))):
            parents[own] = first
    return {family: root(family) for family in families}


def _entries(files: Sequence[Path], columns: Sequence[str], lists: Sequence[str]) -> Iterator[TaskRow]:
    seen: Counter[str] = Counter()
    for place, row in (each for file in files for each in read_table(file, columns, lists)):
        own = row.get("id")
        family = str(own) if isinstance(own, str | int) and own != "" else digest(row)
        seen[family] += 1
        yield TaskRow(family if seen[family] == 1 else f"{family}~{seen[family]}", family, place, row)
