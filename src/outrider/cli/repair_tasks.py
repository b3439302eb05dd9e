"""Making `repair` tasks from a repository, and writing a run's patches as SWE-bench predictions."""

import hashlib
import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.envs.repair.environment import REPOSITORIES, Repair
from outrider.envs.repair.planting import Planter
from outrider.envs.repair.project import Project
from outrider.envs.repair.trees import Tree, from_archive, from_commit, from_folder, git
from outrider.runs.store import Run
from outrider.sandbox import SandboxLimits
from outrider.storage import FolderFormat, write_atomically

logger = logging.getLogger(__name__)
PLANTED = FolderFormat("planted", 1)
TASKS = "tasks.jsonl"


def plant_bugs(
    source: Path,
    out: Path,
    *,
    count: int = 50,
    seed: int = 0,
    packages: Sequence[str] = (),
    progress: Progress = no_progress,
) -> int:
    """Write up to `count` tasks to `out`, and return how many it holds. The same call again continues."""
    if source.is_dir() and not (source / ".git").exists() and out.resolve().is_relative_to(source.resolve()):
        raise OutriderError(
            f"{out} is inside {source}, so tasks would hold their answers: choose another --out"
        )
    PLANTED.check_writable(out)
    name, tree = _read_source(source)
    contents = {path: hashlib.sha256(file.data).hexdigest() for path, file in tree.items()}
    identity = {"name": name, "source": digest(contents), "seed": seed, "packages": sorted(packages)}
    planter = Planter(Project(tree, SandboxLimits(disk_mb=Repair.sandbox_disk_mb), packages), name)
    with PLANTED.lock(out):
        if PLANTED.holds(out) and PLANTED.read(out)["identity"] != identity:
            raise OutriderError(
                f"{out} has tasks from another source, seed or packages: choose another --out"
            )
        PLANTED.write(out, {"identity": identity})
        (repository := out / REPOSITORIES / name).mkdir(parents=True, exist_ok=True)
        git(repository, "init", "--quiet", "--bare")
        lines = (out / TASKS).read_text().splitlines(keepends=True) if (out / TASKS).exists() else []
        bugs, made = planter.bugs(seed), {json.loads(line)["instance_id"] for line in lines}
        tried = max((at for at, bug in enumerate(bugs, 1) if planter.instance_id(bug) in made), default=0)
        for bug in bugs[tried:]:
            if len(lines) >= count:
                break
            progress("Planting bugs", len(lines), count)
            if row := planter.attempt(bug, repository):
                lines.append(f"{json.dumps(row)}\n")
                write_atomically(out / TASKS, "".join(lines))
    progress("Planting bugs", count, count)
    if not lines:
        raise OutriderError(f"the tests of {name} catch none of its {len(bugs)} possible bugs: add tests")
    if len(lines) < count:
        logger.warning("The tests of %s catch only %d of its %d possible bugs.", name, len(lines), len(bugs))
    return len(lines)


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


def _read_source(source: Path) -> tuple[str, Tree]:
    name = re.sub(r"\.(tar(\.\w+)?|tgz)$", "", source.resolve().name)
    name = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "repository"
    if not source.exists():
        raise OutriderError(f"{source} does not exist: give a repository, a folder or a source distribution")
    if source.is_dir():
        return name, from_commit(source, "HEAD") if (source / ".git").exists() else from_folder(source)
    with source.open("rb") as archive:
        return name, from_archive(archive, str(source))
