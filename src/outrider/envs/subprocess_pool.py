"""A few Python processes for work that can't be stopped or timed on a thread, such as SQL or algebra."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any


class SubprocessEndedError(RuntimeError):
    """`began` says whether it had sent any line for the request."""

    def __init__(self, name: str, status: int, began: bool) -> None:
        super().__init__(f"the {name} worker ended with status {status}")
        self.status, self.began = status, began


class SubprocessPool:
    """Safe across threads. A process starts when it is needed, and reads a line of JSON for each request."""

    def __init__(self, name: str, arguments: Sequence[str], size: int, quiet: bool = False) -> None:
        self._name, self._arguments, self._quiet = name, arguments, quiet
        # First come, first served: a semaphore lets newcomers pass a waiting request until it times out.
        self._queue = ThreadPoolExecutor(size, f"outrider-{name}")
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[str]] = []
        self._running: set[subprocess.Popen[str]] = set()
        self._closed = False

    def ask(self, request: object, lines: int = 1) -> Any:
        """Wait for so many lines, and return the last one's JSON."""
        return json.loads(self._queue.submit(self._exchange, request, lines).result())

    def close(self) -> None:
        with self._lock:
            self._closed, processes = True, list(self._running)
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            self._retire(process)
        self._queue.shutdown()

    def _exchange(self, request: object, lines: int) -> str:
        process, replies = self._take(), [""]
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
            replies = [process.stdout.readline() for _ in range(lines)]
        if not replies[-1]:
            raise SubprocessEndedError(self._name, self._retire(process), began=bool(replies[0]))
        with self._lock:
            self._idle.append(process)
        return replies[-1]

    def _take(self) -> subprocess.Popen[str]:
        with self._lock:
            if self._closed:
                raise RuntimeError(f"the {self._name} workers have been closed")
            if self._idle:
                return self._idle.pop()
            process = subprocess.Popen(
                [sys.executable, "-P", *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if self._quiet else None,
                text=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the run, which then closes the pool.
            )
            self._running.add(process)
            return process

    def _retire(self, process: subprocess.Popen[str]) -> int:
        with self._lock:
            self._running.discard(process)
        with suppress(BrokenPipeError), process:
            pass  # Leaving the block closes its pipes.
        return process.wait()
