"""The run store: a folder with a manifest, and a SQLite file of episodes, metrics and verdicts.

A run is known by its `identity`: the settings and fingerprints that decide its results. It holds no
path, so a run resumes wherever it and its inputs have been moved.
"""

import json
import logging
import shutil
import sqlite3
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from outrider.core.digest import digest
from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.judge import Verdict
from outrider.core.task import Task
from outrider.runs.migrations import with_later_settings
from outrider.storage import FolderFormat
from outrider.storage.database import select, transaction

logger = logging.getLogger(__name__)
RUN = FolderFormat("run", 1)
DATABASE = "episodes.sqlite"
_PACKAGES = ("outrider", "torch", "transformers", "peft", "tantivy")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS tasks (
    split TEXT, id TEXT, digest TEXT NOT NULL, PRIMARY KEY (split, id));
CREATE TABLE IF NOT EXISTS episodes (
    phase TEXT, step INTEGER, task_id TEXT, sample INTEGER, failed INTEGER NOT NULL, episode TEXT NOT NULL,
    PRIMARY KEY (phase, step, task_id, sample));
CREATE TABLE IF NOT EXISTS metrics (
    phase TEXT, step INTEGER, metrics TEXT NOT NULL, PRIMARY KEY (phase, step));
CREATE TABLE IF NOT EXISTS verdicts (key TEXT PRIMARY KEY, holds INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS reasons (key TEXT PRIMARY KEY, reason TEXT NOT NULL);
"""
_PAGE = """SELECT step, task_id, sample, episode FROM episodes
    WHERE phase = ? AND (step, task_id, sample) > (?, ?, ?) AND step <= ?
    ORDER BY step, task_id, sample LIMIT 256"""
_LAST_STEP = 2**63 - 1
_FORGET_FAILED_START = "DELETE FROM tasks; DELETE FROM episodes; DELETE FROM metrics WHERE phase != 'spent';"


class Run:
    """A stored run. An evaluation's phase is `eval`; a training has `warm_start`, `rl`, `guide` and `dev`."""

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.manifest = RUN.read(self.folder)
        if not self.manifest.get("identity"):
            raise OutriderError(f"{folder} stopped before any training: run the same `learn` command again")
        self.before_first_work: list[Callable[[], None]] = []
        """Each is called once, before the next scored episode is stored."""

    @classmethod
    @contextmanager
    def writing(
        cls,
        folder: Path,
        kind: str,
        identity: Mapping[str, Any],
        details: Mapping[str, Any],
        defaults: Mapping[str, Any] | None = None,
    ) -> Iterator[Self]:
        """Start a run, or resume the same one. `details` are recorded, and may change between starts.

        `defaults` are those of the settings in the identity, for a run that is older than some of them.
        """
        with RUN.lock(folder):
            check_same_run(folder, kind, identity, defaults)
            packages = {package: version(package) for package in _PACKAGES}
            earlier = RUN.read(folder) if (resuming := has_work(folder)) else {"packages": packages}
            if changes := differences(earlier["packages"], packages):
                logger.warning("%s was begun with other versions (%s).", folder, "; ".join(changes))
                earlier["later_packages"] = packages
            if resuming:
                # Other runs know this one by the digest of its identity, so that stays as it was written.
                identity = earlier["identity"] | {key: identity[key] for key in identity.keys() & {"judge"}}
            else:
                for leftover in "checkpoints", "adapter":
                    shutil.rmtree(folder / leftover, ignore_errors=True)
            RUN.write(folder, earlier | {"kind": kind, "identity": identity, **details})
            run = cls(folder)
            with run._transaction() as database:
                database.executescript(_SCHEMA + ("" if resuming else _FORGET_FAILED_START))
            yield run

    def episodes(self, phase: str = "eval", step: int | None = None) -> Iterator[Episode]:
        """Yield a phase's episodes, by step, task and sample."""
        return (episode for _, episode in self.episodes_with_steps(phase, step))

    def episodes_with_steps(self, phase: str, step: int | None = None) -> Iterator[tuple[int, Episode]]:
        after: tuple[Any, ...] = (step or 0, "", -1)
        # In pages, since an open read would keep a training from writing.
        while page := self.select(_PAGE, phase, *after, _LAST_STEP if step is None else step):
            for at, task, _, stored in page:
                with self._naming_damage(f"an episode of {task!r} ({phase}, step {at})"):
                    episode = Episode.model_validate_json(stored)
                yield at, episode
            after = page[-1][:3]

    def metrics(self, phase: str = "rl") -> list[dict[str, Any]]:
        """Return a phase's metrics, one entry for each step."""
        rows = self.select("SELECT step, metrics FROM metrics WHERE phase = ? ORDER BY step", phase)
        with self._naming_damage(f"a row of the {phase} metrics"):
            return [{"step": step, **json.loads(metrics)} for step, metrics in rows]

    def update_manifest(self, **fields: Any) -> None:
        self.manifest |= fields
        RUN.write(self.folder, self.manifest)

    def task_digests(self, split: str) -> dict[str, str]:
        return dict(self.select("SELECT id, digest FROM tasks WHERE split = ?", split))

    def scored(self, phase: str) -> set[tuple[str, int]]:
        return set(self.select("SELECT task_id, sample FROM episodes WHERE phase = ? AND NOT failed", phase))

    def failed(self, phase: str) -> set[tuple[str, int]]:
        return set(self.select("SELECT task_id, sample FROM episodes WHERE phase = ? AND failed", phase))

    def count(self, phase: str) -> tuple[int, int]:
        """Count a phase's episodes, and those of them that failed."""
        [(episodes, failed)] = self.select(
            "SELECT count(*), total(failed) FROM episodes WHERE phase = ?", phase
        )
        return episodes, int(failed)

    def forget_after(self, last_steps: Mapping[str, int]) -> None:
        """Delete each phase's episodes and metrics beyond a step."""
        with self._transaction() as database:
            for table in "episodes", "metrics":
                database.executemany(f"DELETE FROM {table} WHERE phase = ? AND step > ?", last_steps.items())

    def verdict(self, key: str) -> Verdict | None:
        """Return what the judge said to a request, if it has been asked."""
        if not (rows := self.select("SELECT holds FROM verdicts WHERE key = ?", key)):
            return None
        # A run of the last release, which `rescore` only reads, has no such table.
        has_reasons = self.select("SELECT 1 FROM sqlite_master WHERE name = 'reasons'")
        reasons = has_reasons and self.select("SELECT reason FROM reasons WHERE key = ?", key)
        return Verdict(bool(rows[0][0]), reasons[0][0] if reasons else "")

    def add_verdict(self, key: str, verdict: Verdict) -> None:
        with self._transaction() as database:
            database.execute("INSERT OR REPLACE INTO verdicts VALUES (?, ?)", (key, verdict.holds))
            if verdict.reason:
                database.execute("INSERT OR REPLACE INTO reasons VALUES (?, ?)", (key, verdict.reason))

    def add_tasks(self, split: str, tasks: Iterable[Task]) -> None:
        rows = ((split, task.id, task_digest(task)) for task in tasks)
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?)", rows)

    def add(
        self, phase: str, step: int, episodes: Iterable[Episode], metrics: Mapping[str, Any] | None = None
    ) -> None:
        episodes = list(episodes)
        while self.before_first_work and not all(each.error for each in episodes):
            self.before_first_work.pop()()
        rows = (
            (phase, step, each.task_id, each.sample, each.error is not None, each.model_dump_json())
            for each in episodes
        )
        with self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO episodes VALUES (?, ?, ?, ?, ?, ?)", rows)
            if metrics is not None:
                row = phase, step, json.dumps(metrics)
                database.execute("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?)", row)

    def select(self, query: str, *values: object) -> list[Any]:
        """Return all the rows of a query, or none if nothing has been stored yet."""
        if not (self.folder / DATABASE).exists():
            return []
        try:
            return select(self.folder / DATABASE, query, values)
        except sqlite3.DatabaseError as error:
            raise OutriderError(f"can't read {self.folder / DATABASE}: {error}") from None

    @contextmanager
    def _naming_damage(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError):
            raise OutriderError(f"{self.folder}: {what} is damaged: `outrider view` shows the rest") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with transaction(self.folder / DATABASE, writing=True) as database:
                yield database
        except sqlite3.DatabaseError as error:
            mend = "finished work is kept, so mend this and run the same command again"
            raise OutriderError(f"can't write {self.folder / DATABASE}: {error}: {mend}") from None


def task_digest(task: Task) -> str:
    """Identify a task by what it asks and expects."""
    return digest(task.prompt, task.hidden)


def has_work(folder: Path) -> bool:
    """Say whether a run has scored anything. Until then it may start over, with its mistake mended."""
    if not RUN.holds(folder) or not RUN.read(folder)["identity"]:
        return False
    run = Run(folder)
    if not run.select("SELECT 1 FROM sqlite_master WHERE name = 'episodes'"):
        return (folder / "checkpoints").exists() or (folder / "adapter").exists()
    return bool(run.select("SELECT 1 FROM episodes WHERE NOT failed LIMIT 1"))


def check_same_run(
    folder: Path, kind: str, identity: Mapping[str, Any] | None, defaults: Mapping[str, Any] | None = None
) -> None:
    """Refuse a folder that holds another run, and name what differs. None checks the kind alone."""
    if not RUN.holds(folder):
        return
    stored = RUN.read(folder)
    if stored["kind"] != kind:
        raise OutriderError(
            f"{folder} holds a run of `{stored['kind']}`, not of `{kind}`: choose another --out"
        )
    if not identity or not has_work(folder):
        return
    has_judges = "judge" in identity and "judge" in stored["identity"]
    if has_judges and not Run(folder).select("SELECT 1 FROM verdicts LIMIT 1"):
        # A judge that has given no verdict, as when its name was mistyped, has decided nothing.
        identity = {**identity, "judge": stored["identity"]["judge"]}
    if changes := changes_since(folder, identity, defaults):
        raise OutriderError(
            f"{folder} holds another run ({'; '.join(changes)}): repeat its settings, or choose another --out"
        )


def changes_since(folder: Path, identity: Mapping[str, Any], defaults: Mapping[str, Any] | None) -> list[str]:
    """Describe how an identity differs from that of the run in a folder."""
    now, usual = json.loads(json.dumps([identity, defaults or {}]))
    known = {key: value for key, value in usual.items() if key in now}
    return differences(with_later_settings(RUN.read(folder)["identity"], known), now)


def differences(first: Mapping[str, Any], second: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Describe each setting or fingerprint that differs."""
    found = []
    for key in {**first, **second}:
        old, new = first.get(key), second.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new, f"{prefix}{key}.")
        elif old != new:
            is_fingerprint = prefix == "fingerprints."
            found.append(f"different {key}" if is_fingerprint else f"{prefix}{key}: {old!r}, then {new!r}")
    return found


PAUSE_SECONDS = 0.1
"""The time between commits. A kill loses the episodes that ended since the last, as it does those in play."""


@contextmanager
def committing(run: Run) -> Iterator[Callable[[Episode], None]]:
    """Yield what takes an evaluation's episodes, and raises if a commit failed. Leaving stores the rest."""
    waiting: deque[Episode] = deque()
    failures: list[Exception] = []
    leaving = threading.Event()

    def commit_until_left() -> None:
        is_last = False
        try:
            while not is_last:
                is_last = leaving.wait(PAUSE_SECONDS)
                if batch := [waiting.popleft() for _ in range(len(waiting))]:
                    _commit(run, batch)
        except Exception as error:
            failures.append(error)

    def add(episode: Episode) -> None:
        if failures:
            raise failures[0]
        waiting.append(episode)

    # No daemon, so that the last commit ends even if another Ctrl-C cuts short the wait for it.
    thread = threading.Thread(target=commit_until_left, name="outrider-commits", daemon=False)
    try:
        thread.start()
        yield add
    finally:
        leaving.set()
        thread.join()
        if failures:
            raise failures[0]


def _commit(run: Run, batch: list[Episode]) -> None:
    try:
        run.add("eval", 0, batch)
    except OutriderError:
        # A disk that is too full for them all may have room for some.
        for episode in batch:
            run.add("eval", 0, [episode])
