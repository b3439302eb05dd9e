"""The patches that a run's episodes noted, as SWE-bench predictions."""

import json
import logging
from pathlib import Path

from outrider.core.errors import OutriderError
from outrider.runs.store import Run
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)


def write_predictions(run: Path, out: Path, *, sample: int = 0) -> int:
    """Write one sample's patches as JSON Lines, and return how many. A failed episode's patch is empty."""
    stored = Run(run)
    episodes = [episode for episode in stored.episodes() if episode.sample == sample]
    notes = {e.task_id: [change for event in e.trace for change in event.changes] for e in episodes}
    patches = {task: note["patch"] for task, each in notes.items() for note in each if "patch" in note}
    if not patches:
        raise OutriderError(f"{run} has no patch for sample {sample}: give a run of `outrider eval repair`")
    if missing := len(episodes) - len(patches):
        logger.warning("%d episodes failed before they had a patch: run the evaluation again.", missing)
    model = stored.manifest["model"]
    rows = (
        {"instance_id": task, "model_name_or_path": model, "model_patch": patches.get(task, "")}
        for task in notes
    )
    lines = [f"{json.dumps(row)}\n".encode() for row in rows]
    # Only an earlier form of these predictions may be replaced, where failed episodes had no patch.
    lost = set(out.read_bytes().splitlines(keepends=True)) - set(lines) if out.exists() else ()
    if not all(line.endswith(b'"model_patch": ""}\n') for line in lost):
        raise OutriderError(f"{out} exists, with other contents: remove it, or choose another --out")
    write_atomically(out, b"".join(lines))
    return len(notes)
