"""ACED-Bench's own world files: JSON, gzipped or not."""

import gzip
import json
import zlib
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar, cast

from pydantic import BaseModel, ValidationError

from outrider import OutriderError, Task
from outrider.envs import first_problem
from outrider.envs.hashes import digest, short_hash
from outrider.envs.simulated import SimulatedEnvironment

Model = TypeVar("Model", bound=BaseModel)
MOST_BYTES = 64 << 20
_SPLITS = {"train": "train", "dev": "dev", "validation": "dev", "test": "test", "eval": "test"}


class WorldFiles:
    """A world's split is named by a folder between the root and it, and is otherwise test."""

    def __init__(self, root: Path) -> None:
        ids = (file.relative_to(root).as_posix() for file in sorted(root.rglob("*")))
        # A hidden folder, such as a notebook's checkpoints, holds copies.
        self._by_id = {
            id: root / id for id in ids if id.lower().endswith((".json", ".json.gz")) and "/." not in f"/{id}"
        }
        if root.is_file():
            self._by_id = {root.name: root}
        if not self._by_id:
            raise OutriderError(f"{root} holds no world: give a .json or .json.gz file, or a folder of them")

    def of(self, split: str) -> dict[str, Path]:
        return {
            id: file
            for id, file in self._by_id.items()
            if split == next(filter(None, map(_SPLITS.get, id.lower().split("/"))), "test")
        }

    def path(self, task: Task) -> Path:
        """A service's client may write `hidden`, so it can name only these files."""
        if not (path := self._by_id.get(str(task.hidden.get("world")))):
            raise OutriderError(f"task {task.id}, hidden.world: there is no such world")
        return path

    def fingerprint(self) -> str:
        return digest({id: zlib.crc32(_content(path)) for id, path in self._by_id.items()})


class ReadsWorlds(SimulatedEnvironment):
    """A suite whose worlds come from files, or else from its generator."""

    worlds: Path | None = None

    def fingerprints(self) -> Mapping[str, str]:
        if self.worlds:
            return {"worlds": self._files.fingerprint()}
        return {"generator": short_hash(self._generated())}

    def _generated(self) -> str:
        """Describe one generated world."""
        raise NotImplementedError

    @cached_property
    def _files(self) -> WorldFiles:
        return WorldFiles(self.worlds or Path())


def read_world(path: Path, model: type[Model]) -> Model:
    return cast(Model, _read(path, path.stat().st_mtime_ns, model))


@lru_cache(64)
def _read(path: Path, changed: int, model: type[BaseModel]) -> BaseModel:
    try:
        return model.model_validate(json.loads(_content(path)))
    except ValidationError as error:
        raise OutriderError(f"{path} is not a world of this suite: {first_problem(error)}") from None
    except (ValueError, RecursionError) as error:
        raise OutriderError(f"{path} is not JSON: {error}") from None


def _content(path: Path) -> bytes:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise OutriderError(f"can't read {path}: {error}") from None
    if len(content) > MOST_BYTES:
        raise OutriderError(f"{path} holds over {MOST_BYTES >> 20} MiB, which is the limit for a world")
    return content
