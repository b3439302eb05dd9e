"""A user's task files: JSON rows, gzipped or not, in one file or in a folder with a file for each split."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outrider import Environment, OutriderError, Task
from outrider.corpus.json_rows import read_rows

_STEMS = {"train": ("train",), "dev": ("dev", "validation", "val"), "test": ("test",)}
_SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz")


class TaskRow(NamedTuple):
    """`id` is the row's own, or else comes from its content. Rows that would share one are a `family`."""

    id: str
    family: str
    place: str
    row: dict[str, Any]


class SplitFiles:
    """Every split of a single file is the whole file, so that an evaluation uses all of it."""

    def __init__(self, path: Path) -> None:
        self._path, self._is_folder = path, path.is_dir()
        if not self._is_folder:
            whole = list(_entries(path))
            self.splits = dict.fromkeys(_STEMS, whole)
            return
        files = {split: _find(path, stems) for split, stems in _STEMS.items()}
        if not any(files.values()):
            raise OutriderError(f"{path} has no train.jsonl, dev.jsonl or test.jsonl: name one file instead")
        self.splits = {split: list(_entries(file)) if file else [] for split, file in files.items()}

    def fingerprint(self) -> str:
        return digest({split: [entry.row for entry in entries] for split, entries in self.splits.items()})

    def save_for_training(self, folder: Path) -> Path:
        """Write the splits into a folder, and return it. One file gives a tenth each to dev and test."""
        folder.mkdir(parents=True, exist_ok=True)
        for split, entries in (self.splits if self._is_folder else self._divided()).items():
            if entries:
                partial = folder / f"{split}.partial"
                partial.write_text("".join(f"{json.dumps(entry.row)}\n" for entry in entries))
                partial.replace(folder / f"{split}.jsonl")
        return folder

    def _divided(self) -> dict[str, list[TaskRow]]:
        entries = self.splits["train"]
        families = sorted({entry.family for entry in entries}, key=digest)
        if len(families) < len(_STEMS):
            raise OutriderError(f"{self._path} has too few distinct rows to split for training: add more")
        tenth = max(1, len(families) // 10)
        held_out = dict.fromkeys(families[:tenth], "dev") | dict.fromkeys(families[tenth : 2 * tenth], "test")
        return {split: [e for e in entries if held_out.get(e.family, "train") == split] for split in _STEMS}


class ReadsTaskFiles(Environment):
    """The base of an environment with an option that names a file of tasks, or a folder of splits."""

    _files: SplitFiles | None = None

    def prepare_training(self, folder: Path) -> Mapping[str, Any]:
        return {self._option: self._files.save_for_training(folder / self._option)} if self._files else {}

    def fingerprints(self) -> Mapping[str, str]:
        return {self._option: self._files.fingerprint()} if self._files else {}

    def _read_tasks(self, option: str, read_task: Callable[[TaskRow], Task]) -> None:
        """Call this from `open_resources`. If the option is set, `_tasks` then has each split's tasks."""
        if (path := getattr(self, option)) is not None:
            self._option, self._files = option, SplitFiles(path)
            self._tasks = {split: [*map(read_task, rows)] for split, rows in self._files.splits.items()}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _find(folder: Path, stems: tuple[str, ...]) -> Path | None:
    files = (folder / f"{stem}{suffix}" for stem in stems for suffix in _SUFFIXES)
    return next((file for file in files if file.is_file()), None)


def _entries(path: Path) -> Iterator[TaskRow]:
    seen: Counter[str] = Counter()
    for place, row in read_rows(path):
        own = row.get("id")
        family = str(own) if isinstance(own, str | int) and own != "" else digest(row)
        seen[family] += 1
        yield TaskRow(family if seen[family] == 1 else f"{family}~{seen[family]}", family, place, row)
