"""The service's state folder: its jobs, episodes and recordings in SQLite.

An episode is first kept, under its group and sample, and then delivered, at the next position of a job.
Both have unique keys, so whatever is replayed after a kill, a reader gets each episode once.
"""

import asyncio
import json
import logging
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from outrider.core.errors import OutriderError
from outrider.service.schema import JobRequest, JobStatus, RequestError
from outrider.storage import FolderFormat
from outrider.storage.claims import check_claims
from outrider.storage.database import connect

logger = logging.getLogger(__name__)
SERVICE = FolderFormat("service", 1)
DATABASE = "state.sqlite"
_RETRY_SECONDS = 1
# A commit costs the same for one episode or a hundred, so a short wait saves most of them.
_GATHER_SECONDS = 0.025
_PAGE_BYTES = 1 << 20
_ROWS_PER_INSERT = 200
_IN_KEYS = "IN (SELECT value FROM json_each(?))"
# The rollback journal stays, since WAL is unsafe on shared file systems. It is cut, which is quicker than
# making it anew for each transaction.
_SCHEMA = """
PRAGMA journal_mode = TRUNCATE;
PRAGMA foreign_keys = ON;
CREATE TABLE IF NOT EXISTS jobs (
    id TEXT PRIMARY KEY, environment TEXT NOT NULL, status TEXT NOT NULL, total INTEGER NOT NULL,
    finished INTEGER DEFAULT 0, errors INTEGER DEFAULT 0, groups_with_signal INTEGER DEFAULT 0,
    samples INTEGER NOT NULL, stop_after INTEGER, ended REAL, digest TEXT NOT NULL, request TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS groups (
    key INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE,
    is_closed INTEGER DEFAULT 0, split TEXT NOT NULL, task_id TEXT NOT NULL, seed INTEGER NOT NULL,
    task TEXT);
CREATE INDEX IF NOT EXISTS groups_of_job ON groups (job, key);
CREATE TABLE IF NOT EXISTS episodes (
    key INTEGER PRIMARY KEY, group_key INTEGER NOT NULL REFERENCES groups ON DELETE CASCADE,
    sample INTEGER NOT NULL, reward REAL, line BLOB NOT NULL, UNIQUE (group_key, sample));
CREATE TABLE IF NOT EXISTS deliveries (
    job TEXT, position INTEGER, episode INTEGER NOT NULL UNIQUE REFERENCES episodes ON DELETE CASCADE,
    PRIMARY KEY (job, position)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS recordings (id TEXT PRIMARY KEY, ended REAL NOT NULL, line BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS open_recordings (id TEXT PRIMARY KEY, head TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS turns (
    recording TEXT REFERENCES open_recordings ON DELETE CASCADE, position INTEGER, turn TEXT NOT NULL,
    PRIMARY KEY (recording, position));
CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
"""
_COLUMNS = [name for name in JobStatus.model_fields if name != "error"]
_STATUS = f"SELECT {', '.join(_COLUMNS)} FROM jobs"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Group(NamedTuple):
    """`task` is JSON, for one that came with the request."""

    split: str
    task_id: str
    seed: int
    task: str | None = None


class FinishedEpisode(NamedTuple):
    group_key: int
    sample: int
    reward: float | None
    line: bytes


class State:
    """The event loop's way to the database, which is used from one thread and written in batches.

    If the disk is full, finished episodes wait here, and are written when there is room.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.trouble: str | None = None
        """Why episodes can't be written just now."""
        self.on_saved: Callable[[list[FinishedEpisode], list[JobStatus]], None] = lambda episodes, jobs: None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outrider-state")
        try:
            self._database = self._thread.submit(StateDatabase, folder / DATABASE).result()
        except sqlite3.DatabaseError as error:
            raise OutriderError(f"can't open {folder / DATABASE}: {error}") from None
        self._unsaved: list[FinishedEpisode] = []
        self._notes: dict[str, Any] = {}
        self._saving = asyncio.Lock()
        self._writer: asyncio.Task[None] | None = None
        self._is_awaited = asyncio.Event()

    async def call(
        self,
        method: Callable[Concatenate["StateDatabase", Arguments], Result],
        *arguments: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Result:
        def job() -> Result:
            check_claims(self.folder)
            return method(self._database, *arguments, **named)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, job)
        except (sqlite3.OperationalError, OutriderError) as error:
            raise RequestError(503, f"the service can't use its state: {error}", retry_after=5) from None

    def keep(self, episode: FinishedEpisode) -> None:
        self._unsaved.append(episode)
        self._write_soon()

    def hurry(self) -> None:
        """Write what is kept without waiting for more."""
        if self._unsaved and not self.trouble:
            self._is_awaited.set()

    def note(self, **notes: Any) -> None:
        """Keep values that change often, with the next batch."""
        self._notes |= notes
        self._write_soon()

    async def flush(self) -> None:
        """Write what has finished so far, or raise `RequestError`."""
        async with self._saving:
            batch, notes = list(self._unsaved), dict(self._notes)
            jobs = await self.call(StateDatabase.add_episodes, batch, notes)
            if notes == self._notes:
                self._notes.clear()
            del self._unsaved[: len(batch)]
            if self.trouble:
                logger.info("writing again")
            self.trouble = None
            self.on_saved(batch, jobs)

    async def close(self) -> None:
        try:
            await self.flush()
        except RequestError as error:
            logger.error("%s: %d episodes will be played again", error, len(self._unsaved))
        if self._writer:
            self._writer.cancel()
        await asyncio.wrap_future(self._thread.submit(self._database.close))
        self._thread.shutdown()

    def _write_soon(self) -> None:
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        while self._unsaved or self._notes:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RETRY_SECONDS if self.trouble else _GATHER_SECONDS):
                    await self._is_awaited.wait()
            self._is_awaited.clear()
            try:
                await self.flush()
            except Exception as error:
                if not self.trouble:
                    logger.error("%s: no episode starts until it can", error)
                self.trouble = str(error)


class StateDatabase:
    """Each method is one transaction.

    A batch takes a few statements, with its keys as JSON. Each row or statement would cost the event loop a
    turn of the interpreter's lock.
    """

    def __init__(self, path: Path) -> None:
        self._db = connect(path, writing=True)
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        self._db.close()

    def status(self, job: str) -> JobStatus | None:
        return next(iter(self._statuses("WHERE id = ?", job)), None)

    def newest(self, count: int) -> list[JobStatus]:
        return self._statuses("ORDER BY rowid DESC LIMIT ?", count)

    def unfinished(self) -> list[JobStatus]:
        return self._statuses("WHERE ended IS NULL ORDER BY rowid")

    def request(self, job: str) -> tuple[JobRequest, str] | None:
        """Return a job's request, without its tasks, and the digest of the whole one."""
        row = self._db.execute("SELECT request, digest FROM jobs WHERE id = ?", (job,)).fetchone()
        return (JobRequest.model_validate_json(row[0]), row[1]) if row else None

    def add_job(self, job: str, request: JobRequest, digest: str, groups: Iterable[Group]) -> JobStatus:
        text = request.model_dump_json(exclude={"tasks", "task_ids"})
        with self._db as db:
            db.execute(
                "INSERT INTO jobs (id, environment, status, total, samples, stop_after, digest, request) "
                "VALUES (?, ?, 'queued', 0, ?, ?, ?, ?)",
                (job, request.environment, request.samples, request.stop_after_groups, digest, text),
            )
            query = "UPDATE groups SET job = ? WHERE job = ? AND NOT is_closed RETURNING key"
            carried = db.execute(query, (job, request.carry_from)).fetchall()
            query = "INSERT INTO groups (job, split, task_id, seed, task) VALUES (?, ?, ?, ?, ?)"
            count = len(carried) + db.executemany(query, ((job, *group) for group in groups)).rowcount
            db.execute("UPDATE jobs SET total = ? WHERE id = ?", (count * request.samples, job))
            return self._deliver(job, sorted(key for (key,) in carried))

    def open_groups(self, job: str, after: int, count: int) -> list[tuple[int, Group, set[int]]]:
        """Return the job's next unfinished groups: each one's key, itself, and the samples already kept."""
        query = """SELECT key, split, task_id, seed, task,
                (SELECT json_group_array(sample) FROM episodes WHERE group_key = groups.key)
            FROM groups WHERE job = ? AND key > ? AND NOT is_closed ORDER BY key LIMIT ?"""
        rows = self._db.execute(query, (job, after, count))
        return [(row[0], Group(*row[1:5]), set(json.loads(row[5]))) for row in rows]

    def add_episodes(self, episodes: Sequence[FinishedEpisode], notes: Mapping[str, Any]) -> list[JobStatus]:
        """Keep episodes, and return the jobs that they belong to."""
        with self._db as db:
            kept = 0
            for start in range(0, len(episodes), _ROWS_PER_INSERT):
                rows = episodes[start : start + _ROWS_PER_INSERT]
                query = f"""INSERT OR IGNORE INTO episodes (group_key, sample, reward, line)
                    SELECT * FROM (VALUES {", ".join(["(?, ?, ?, ?)"] * len(rows))})
                    WHERE column1 IN (SELECT key FROM groups)"""
                kept += db.execute(query, [value for row in rows for value in row]).rowcount
            if late := len(episodes) - kept:
                logger.warning("dropped a late result", extra={"episodes": late})
            self._note(notes)
            query = f"SELECT job, json_group_array(key) FROM groups WHERE key {_IN_KEYS} GROUP BY job"
            owners = db.execute(query, [json.dumps([episode.group_key for episode in episodes])]).fetchall()
            return [self._deliver(job, sorted(json.loads(keys))) for job, keys in owners]

    def lines(self, job: str, cursor: int) -> list[bytes]:
        """Return a page of the job's episodes, from a position."""
        query = """SELECT line FROM deliveries JOIN episodes ON episodes.key = episode
            WHERE job = ? AND position >= ? ORDER BY position"""
        page, size, rows = [], 0, self._db.execute(query, (job, cursor))
        while size < _PAGE_BYTES and (row := rows.fetchone()):
            page.append(row[0])
            size += len(row[0])
        rows.close()
        return page

    def cancel(self, job: str) -> JobStatus:
        """End a job, delivering what finished even in groups that did not."""
        with self._db as db:
            query = "SELECT DISTINCT group_key FROM groups JOIN episodes ON group_key = groups.key "
            keys = db.execute(query + "WHERE job = ? AND NOT is_closed", (job,)).fetchall()
            return self._deliver(job, [key for (key,) in keys], cancelling=True)

    def end_carrying(self) -> None:
        """Keep what ended jobs left unfinished from joining episodes that are played on other terms."""
        with self._db as db:
            ended = "SELECT id FROM jobs WHERE ended IS NOT NULL"
            db.execute(f"UPDATE groups SET is_closed = 1 WHERE NOT is_closed AND job IN ({ended})")

    def purge(self, job: str) -> None:
        with self._db as db:
            db.execute("DELETE FROM jobs WHERE id = ?", (job,))

    def purge_older(self, seconds: float) -> int:
        """Forget the jobs and recordings that ended so long ago, and count them."""
        with self._db as db:
            return sum(
                db.execute(f"DELETE FROM {table} WHERE ended <= ?", (time.time() - seconds,)).rowcount
                for table in ("jobs", "recordings")
            )

    def keep_open(self, id: str, head: str, turns: Mapping[int, str]) -> None:
        """Store an open recording's state, and the turns that are new, by their positions."""
        with self._db as db:
            query = "INSERT INTO open_recordings VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET head = ?"
            db.execute(query, (id, head, head))
            db.executemany("INSERT OR IGNORE INTO turns VALUES (?, ?, ?)", ((id, *t) for t in turns.items()))

    def open_recordings(self) -> list[tuple[str, str, list[str]]]:
        query = "SELECT turn FROM turns WHERE recording = ? ORDER BY position"
        heads = self._db.execute("SELECT id, head FROM open_recordings").fetchall()
        return [(id, head, [turn for (turn,) in self._db.execute(query, (id,))]) for id, head in heads]

    def end_recording(self, id: str, line: bytes) -> None:
        with self._db as db:
            db.execute("INSERT OR IGNORE INTO recordings VALUES (?, ?, ?)", (id, time.time(), line))
            db.execute("DELETE FROM open_recordings WHERE id = ?", (id,))

    def recording(self, id: str) -> bytes | None:
        row = self._db.execute("SELECT line FROM recordings WHERE id = ?", (id,)).fetchone()
        return row[0] if row else None

    def notes(self) -> dict[str, Any]:
        """Return what else outlives the process: the policy, added back ends and tokens spent."""
        return {name: json.loads(value) for name, value in self._db.execute("SELECT * FROM notes")}

    def add_notes(self, notes: Mapping[str, Any]) -> None:
        with self._db:
            self._note(notes)

    def _note(self, notes: Mapping[str, Any]) -> None:
        rows = ((name, json.dumps(value)) for name, value in notes.items())
        self._db.executemany("INSERT OR REPLACE INTO notes VALUES (?, ?)", rows)

    def _statuses(self, condition: str, *values: object) -> list[JobStatus]:
        rows = self._db.execute(f"{_STATUS} {condition}", values)
        return [JobStatus(**dict(zip(_COLUMNS, row, strict=True))) for row in rows]

    def _kept(self, group_keys: Sequence[int]) -> dict[int, list[tuple[int, float | None, bool]]]:
        """Return each open group's episodes: the key, the reward, and whether it is yet to be delivered."""
        query = f"""SELECT json_group_array(json_array(episodes.key, group_key, reward, position IS NULL))
            FROM groups JOIN episodes ON group_key = groups.key LEFT JOIN deliveries ON episode = episodes.key
            WHERE groups.key {_IN_KEYS} AND NOT is_closed"""
        [(rows,)] = self._db.execute(query, [json.dumps(group_keys)])
        kept = defaultdict(list)
        for key, group_key, reward, is_new in sorted(json.loads(rows)):
            kept[group_key].append((key, reward, bool(is_new)))
        return kept

    def _deliver(self, id: str, group_keys: Sequence[int], cancelling: bool = False) -> JobStatus:
        """A job that may stop early gets whole groups only, so that the rest can pass to another."""
        db, [job] = self._db, self._statuses("WHERE id = ?", id)
        if job.has_ended:
            return job
        samples, stop_after = db.execute(
            "SELECT samples, stop_after FROM jobs WHERE id = ?", (id,)
        ).fetchone()
        episodes_of, first, closed, delivered = self._kept(group_keys), job.finished, [], []
        for group_key in group_keys:
            kept = episodes_of[group_key]
            if len(kept) == samples:
                closed.append(group_key)
                job.groups_with_signal += len({reward for _, reward, _ in kept} - {None}) > 1
            elif stop_after and not cancelling:
                continue
            delivered += [key for key, _, is_new in kept if is_new]
            job.errors += sum(is_new and reward is None for _, reward, is_new in kept)
            if job.groups_with_signal == stop_after and not cancelling:
                break
        job.finished += len(delivered)
        db.execute(f"UPDATE groups SET is_closed = 1 WHERE key {_IN_KEYS}", [json.dumps(closed)])
        query = "INSERT INTO deliveries SELECT ?, ? + key, value FROM json_each(?)"
        db.execute(query, (id, first, json.dumps(delivered)))
        if job.finished == job.total or job.groups_with_signal == stop_after or cancelling:
            job.status = "cancelled" if cancelling else "done"
        elif job.finished:
            job.status = "running"
        db.execute(
            "UPDATE jobs SET status = ?, finished = ?, errors = ?, groups_with_signal = ?, ended = ? "
            "WHERE id = ?",
            (
                job.status,
                job.finished,
                job.errors,
                job.groups_with_signal,
                time.time() if job.has_ended else None,
                id,
            ),
        )
        return job
