"""Runs the model's SQL in a few worker processes, where a runaway query can't take the run down with it."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from outrider import ToolError

MAX_QUERY_CHARS = 20_000
_WORKERS = 4
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)


class QueryPool:
    """Safe across threads. Workers start when needed, and keep nothing from one query to the next."""

    def __init__(self) -> None:
        # First come, first served: a semaphore lets newcomers pass a waiting query until it times out.
        self._queue = ThreadPoolExecutor(_WORKERS, "outrider-sql")
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[str]] = []
        self._running: set[subprocess.Popen[str]] = set()
        self._closed = False

    def query(self, database: Path, query: str, seconds: float, most_chars: int) -> str:
        """Return the rows as CSV. Bad SQL, and a query that passes a limit, raise `ToolError`."""
        if len(query) > MAX_QUERY_CHARS:
            raise ToolError(f"a query may have {MAX_QUERY_CHARS:,} characters")
        reply = self._queue.submit(self._exchange, database, query, seconds, most_chars).result()
        failed, text = json.loads(reply)
        if failed:
            raise ToolError(text)
        return str(text)

    def close(self) -> None:
        with self._lock:
            self._closed, workers = True, list(self._running)
        for worker in workers:
            worker.kill()
            self._retire(worker)
        self._queue.shutdown()

    def _exchange(self, database: Path, query: str, seconds: float, most_chars: int) -> str:
        worker, opened, reply = self._take(), "", ""
        assert worker.stdin and worker.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([str(database), query, seconds, most_chars]), file=worker.stdin, flush=True)
            opened, reply = worker.stdout.readline(), worker.stdout.readline()
        if not reply:
            status = self._retire(worker)
            if opened and status == -signal.SIGALRM:
                raise ToolError(f"the query was stopped after {seconds:g} s")
            if opened and -status in _CRASHES:
                raise ToolError("the query was stopped: it is too large or too deeply nested")
            raise RuntimeError(f"the SQL worker ended with status {status}")
        with self._lock:
            self._idle.append(worker)
        return reply

    def _take(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._closed:
                raise RuntimeError("the SQL workers have been closed")
            if self._idle:
                return self._idle.pop()
            worker = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("sql_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the run, which then closes the pool.
                process_group=0,
            )
            self._running.add(worker)
            return worker

    def _retire(self, worker: subprocess.Popen[str]) -> int:
        with self._lock:
            self._running.discard(worker)
        with suppress(BrokenPipeError), worker:
            pass
        return worker.wait()
