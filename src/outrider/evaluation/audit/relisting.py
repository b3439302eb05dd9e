"""Listing an environment's tasks, here and in a new process, where hash() and the order of a set differ."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_core import to_json

from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.evaluation.audit.task_checks import Fingerprints, fingerprint_splits
from outrider.rollouts.loading import SPLITS, EnvironmentSource, OpenEnvironment

MAX_SECONDS = 1800


def list_splits(environment: OpenEnvironment, limit: int | None = None) -> dict[str, list[Task]]:
    """Leave out a split that the environment itself refuses, as when its file is missing."""
    splits, refusals = {}, []
    for split in SPLITS:
        try:
            splits[split] = environment.tasks(split, limit)
        except OutriderError as error:
            if not _refuses(environment, split):
                raise
            refusals.append(error)
    if not splits:
        raise refusals[0]
    return splits


def list_afresh(source: EnvironmentSource, opened: OpenEnvironment) -> dict[str, Fingerprints]:
    """Another process can't be given a class, a judge or an option that is not JSON, so those stay here."""
    if isinstance(source, str) and not opened.judge:
        with suppress(ValueError, OSError, subprocess.SubprocessError), TemporaryDirectory() as scratch:
            result = Path(scratch, "tasks.json")
            hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
            subprocess.run(
                [sys.executable, "-P", "-m", __name__, source, result],
                input=to_json(opened.given),
                env=os.environ | {"PYTHONHASHSEED": hash_seed},
                capture_output=True,
                timeout=MAX_SECONDS,
                check=True,
            )
            return {"in a new process": json.loads(result.read_bytes())}
    # Something that the first holds, such as a port or a lock, may forbid a second.
    with suppress(OutriderError), OpenEnvironment(source, opened.given, opened.judge) as reopened:
        return {"when opened again": fingerprint_splits(list_splits(reopened))}
    return {}


def _refuses(environment: OpenEnvironment, split: str) -> bool:
    """Tell a refusal from a crash or a repeated id, which `OpenEnvironment` reports in the same way."""
    try:
        next(iter(environment.prototype.tasks(split)), None)
    except Exception as error:
        return isinstance(error, OutriderError)
    return False


if __name__ == "__main__":
    with OpenEnvironment(sys.argv[1], json.load(sys.stdin)) as environment:
        Path(sys.argv[2]).write_text(json.dumps(fingerprint_splits(list_splits(environment))))
