"""A few worker processes that run math-verify, which can't be stopped or timed on a thread."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache
from queue import LifoQueue

MAX_WORKERS = 4


class Verifiers:
    """Safe across threads. A worker starts when it is first needed, and ends when its input closes."""

    def __init__(self, seconds: float) -> None:
        self._command = [sys.executable, "-P", "-m", "outrider.envs.math.worker", str(seconds)]
        self._started: list[subprocess.Popen[str]] = []
        self._idle: LifoQueue[subprocess.Popen[str] | None] = LifoQueue()
        for _ in range(min(MAX_WORKERS, max(1, (os.cpu_count() or 1) // 2))):
            self._idle.put(None)
        self.equal = lru_cache(maxsize=4096)(self._ask)

    def close(self) -> None:
        while self._started:
            _stop(self._started.pop())

    def _ask(self, reference: str, answer: str) -> bool | None:
        """Return None if the answer outran the limits. A worker that fails is an exception."""
        worker = self._idle.get()
        try:
            worker = worker or self._start()
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                print(json.dumps([reference, answer]), file=worker.stdin, flush=True)
            if not (line := worker.stdout.readline()):
                _stop(worker)
                status, worker = worker.returncode, None
                raise RuntimeError(f"the math-verify worker ended with status {status}")
            verdict: bool | None = json.loads(line)
            return verdict
        finally:
            self._idle.put(worker)

    def _start(self) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        worker = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        self._started.append(worker)
        return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    if worker.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), worker:
            pass  # Leaving the block closes its pipes and waits.
