"""The base of environments whose agent runs code: a sandbox for each episode, and tools to choose from."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from outrider import Environment
from outrider.sandbox import Result, Sandbox, SandboxError, SandboxLimits, require_sandbox

_DEFAULTS = SandboxLimits()
_SECONDS_TO_RECOVER = 10
_MOST_DELAY = 0.1
_opening = threading.Lock()


class SandboxedEnvironment(Environment):
    """Offer any of its tools from `list_tools`, as in `[Tool.from_function(self.python)]`."""

    sandbox_seconds: float = _DEFAULTS.seconds
    sandbox_memory_mb: int = _DEFAULTS.memory_mb
    sandbox_processes: int = _DEFAULTS.processes
    sandbox_disk_mb: int = _DEFAULTS.disk_mb
    sandbox_output_chars: int = 4000

    _sandbox = None
    _is_over = False
    _busy_seconds = 0.0

    @property
    def limits(self) -> SandboxLimits:
        """The limits that the options set. An action ends in time to be scored as the model's own doing."""
        return SandboxLimits(
            min(self.sandbox_seconds, self._seconds_in_a_call),
            self.sandbox_memory_mb,
            self.sandbox_processes,
            self.sandbox_disk_mb,
            self.sandbox_output_chars,
        )

    @property
    def _seconds_in_a_call(self) -> float:
        """How long a model's code may run within one tool call or `score`, and still be stopped in time."""
        call = self.time_limits.call
        return max(call - _SECONDS_TO_RECOVER, call / 4)

    def make_sandbox(self) -> Sandbox:
        """Override this for an image, mounts, packages or first files. Pass on `limits=self.limits`."""
        return Sandbox(limits=self.limits)

    @property
    def sandbox(self) -> Sandbox:
        """This episode's sandbox. It opens on first use, so an episode that calls no tool pays nothing."""
        if self._sandbox is not None:
            return self._sandbox
        box = self.make_sandbox()
        # A cancelled episode is torn down on another thread, perhaps while this one was still opening.
        with _opening:
            if not self._is_over:
                self._sandbox = box
                return box
        box.close()
        raise SandboxError("the episode is over, so its sandbox is closed")

    def open_resources(self) -> None:
        _ = self.limits
        require_sandbox()

    def teardown(self) -> None:
        with _opening:
            self._is_over = True
        if self._sandbox is not None:
            self._sandbox.close()

    def python(self, code: str) -> str:
        """Run Python code. Variables persist."""
        return self._act(self.sandbox.python, code, shows_status=False)

    def shell(self, command: str) -> str:
        """Run a Bash command."""
        return self._act(self.sandbox.shell, command, shows_status=True)

    def view(self, path: str, start: int = 1, end: int | None = None) -> str:
        """Show a file's numbered lines, or list a folder."""
        return self.sandbox.view(path, start, end) or "(empty)"

    def create(self, path: str, text: str) -> str:
        """Write a file."""
        self.sandbox.write(path, text)
        return "ok"

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace text that occurs once in a file."""
        self.sandbox.edit(path, old, new)
        return "ok"

    def _act(self, action: Callable[[str], Result], text: str, shows_status: bool) -> str:
        result = action(text)
        self._spend(result.seconds)
        lines = [result.output.rstrip()]
        if result.timed_out:
            lines.append(f"[timed out after {self.sandbox.limits.seconds:g} s]")
        elif shows_status and result.exit_code:
            lines.append(f"[exit {result.exit_code}]")
        return "\n".join(filter(None, lines)) or "(no output)"

    def _spend(self, seconds: float) -> None:
        """End a slow episode in time to score it, or a model could dodge a low score by its timeout."""
        self._busy_seconds += seconds
        if self._busy_seconds > self.time_limits.episode / 2:
            self.end_episode()


@contextmanager
def pipe_folder() -> Iterator[Path]:
    """Make the pipes `calls` and `replies`, through which two sandboxes that mount their folder can talk."""
    with TemporaryDirectory(prefix="outrider-pipes-") as folder:
        for pipe in Path(folder, "calls"), Path(folder, "replies"):
            os.mkfifo(pipe)
            pipe.chmod(0o666)  # A sandbox may run as another user. The folder keeps out everyone else.
        yield Path(folder)


def run_pair(serve: Callable[[], Result], test: Callable[[], Result]) -> Result:
    """Run the two ends of the pipes, and return how the tests ended.

    One end's time runs while the other waits for the processor, so a timeout may be the machine's fault.
    """

    def with_delay(run: Callable[[], Result]) -> tuple[Result, float]:
        began, result = time.monotonic(), run()
        return result, time.monotonic() - began - result.seconds

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(with_delay, serve)
        (tested, tests_delay), (served, servers_delay) = with_delay(test), serving.result()
    late, delay = (served, tests_delay) if served.timed_out else (tested, servers_delay)
    if late.timed_out and delay > _MOST_DELAY * late.seconds:
        raise SandboxError("the tests ran out of time while the machine was busy: lower the concurrency")
    return tested
