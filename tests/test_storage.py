"""Folders on a file system that hosts share, whose locks may be missing or reach only one host."""

import errno
import fcntl
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest
from support.playing import Echo

from outrider import Episode, OutriderError, ScriptedPolicy, evaluate, read_episodes
from outrider.runs.store import DATABASE, RUN, Run
from outrider.service.state import StateDatabase
from outrider.storage import claims, database

WRITER = """
import sys
from pathlib import Path
from outrider.storage import FolderFormat, claims

claims.BEAT_SECONDS, folder, format = 0.02, Path(sys.argv[1]), FolderFormat("run", 1)
if sys.argv[2] == "elsewhere":
    claims._machine = lambda: "other"
with format.lock(folder):
    print(flush=True)
    input()
    format.write(folder, {"by": "the sleeper"})
"""
OPTIONS = {"prompts": ["a", "b", "c"]}


@contextmanager
def writer(folder, host):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WRITER, folder, host], text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in "flock", "lockf":
        monkeypatch.setattr(fcntl, name, refuse)
    monkeypatch.setattr(database, "_has_locks", {})


@pytest.mark.parametrize("host", ["here", "elsewhere"])
def test_a_living_writer_is_refused_and_a_killed_ones_run_resumes(host, tmp_path, monkeypatch):
    first = evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=OPTIONS)
    with writer(tmp_path, host) as process:
        with pytest.raises(OutriderError, match=rf"another process is writing .*process {process.pid} on"):
            evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=OPTIONS)
        assert len(list(read_episodes(tmp_path))) == 3
    # On the same machine its lock tells at once, and there is no wait to cut short.
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.02 if host == "elsewhere" else 1000)
    assert evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=OPTIONS) == first
    assert not list(tmp_path.glob("*.lock"))


def test_a_writer_that_was_only_suspended_stops_when_it_wakes(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.02)
    with writer(tmp_path, "elsewhere") as sleeper:
        sleeper.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        with RUN.lock(tmp_path):
            RUN.write(tmp_path, {"by": "the requeued job"})
            sleeper.send_signal(signal.SIGCONT)
            assert "taken over" in sleeper.communicate("\n")[1]
    assert RUN.read(tmp_path)["by"] == "the requeued job"


def test_of_writers_that_start_together_no_two_get_in(tmp_path):
    inside, most, start = [], [], threading.Barrier(4)

    def contend():
        start.wait()
        for _ in range(100):
            try:
                with RUN.lock(tmp_path):
                    inside.append(1)
                    time.sleep(0.001)
                    most.append(len(inside))
                    inside.pop()
            except OutriderError:
                time.sleep(0.002)

    threads = [threading.Thread(target=contend) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert set(most) == {1}


def test_a_file_system_without_locks_holds_a_run_and_refuses_a_second_writer(no_locks, tmp_path):
    assert evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=OPTIONS).success_rate == 1
    assert not database.has_locks(tmp_path)
    with writer(tmp_path, "here"), pytest.raises(OutriderError, match="another process"), RUN.lock(tmp_path):
        pass


def test_a_reader_whom_the_writers_locks_miss_sees_what_is_committed_and_undoes_nothing(no_locks, tmp_path):
    evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, options=OPTIONS)
    text = Episode(task_id="new", answer="x" * 5000).model_dump_json()
    with closing(database.connect(tmp_path / DATABASE, writing=True)) as far:
        # With so small a cache, the open transaction spills into the file.
        far.execute("PRAGMA cache_size = 1")
        far.executemany(
            "INSERT INTO episodes VALUES ('eval', 0, 'new', ?, 0, ?)", [(n, text) for n in range(50)]
        )
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert len(before[tmp_path / DATABASE]) > 100_000
        assert len(list(Run(tmp_path).episodes())) == 3
        assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
        far.commit()
    assert len(list(Run(tmp_path).episodes())) == 53


def test_no_store_is_in_wal_mode(tmp_path):
    evaluate(Echo, ScriptedPolicy(["7"]), tmp_path / "what? #1 %41")
    StateDatabase(tmp_path / "state.sqlite").close()
    for path in tmp_path / "what? #1 %41" / DATABASE, tmp_path / "state.sqlite":
        with closing(sqlite3.connect(path)) as opened:
            assert opened.execute("PRAGMA journal_mode").fetchone() == ("delete",)
            assert opened.execute("SELECT count(*) FROM sqlite_master").fetchone()[0] > 3
