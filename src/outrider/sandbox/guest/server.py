"""Process 1. When the owner's socket closes, for whatever reason, it exits and the kernel ends the rest."""

from __future__ import annotations

import marshal
import os
import select
import sys

from outrider.sandbox.guest.confine import (
    MEGABYTE,
    count_processes_apart,
    create_files,
    mount_storage,
    seal,
)
from outrider.sandbox.guest.files import OPERATIONS, copy_original
from outrider.sandbox.guest.processes import (
    KILL,
    OWNER,
    Action,
    Capture,
    Processes,
    kill_all_but,
    living,
    pipe,
    send,
)
from outrider.sandbox.guest.sessions import Python, Session, Shell
from outrider.sandbox.guest.wire import LENGTH_BYTES, USER, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_IDLE_TICK, _TIME_TO_DIE = 0.25, 3.0
_RUNTIMES_OWN = ("APPTAINER", "SINGULARITY", "PROMPT_COMMAND", "PS1")
_NOTHING = Capture(-1, 0)


class Server:
    def __init__(self, settings: dict[str, Any]) -> None:
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_RUNTIMES_OWN)}
        variables.update(settings["variables"])
        if paths := ":".join(filter(None, (settings["python_path"], variables.get("PYTHONPATH")))):
            variables["PYTHONPATH"] = paths
        self._processes = Processes(settings["memory_mb"], settings["processes"], variables)
        self._keep: int = settings["keep_bytes"]
        self._disk: int = settings["disk_mb"] * MEGABYTE
        self._sessions: dict[str, Session] = {
            "shell": Shell(self._processes, ["bash", "--norc", "--noprofile", "--noediting", "-i"]),
            "python": Python(self._processes, ["python3", "-u", "-c", settings["kernel"]]),
        }

    def copy(self, original: int, folder: str) -> None:
        pid = self._processes.start(lambda: copy_original(folder), {0: original, 2: os.dup(2)})
        if os.waitpid(pid, 0)[1]:
            sys.exit(f"can't copy {folder}: it must fit in disk_mb")
        del self._processes.exit_codes[pid]

    def serve(self) -> None:
        while True:
            ready = select.select([OWNER, self._processes.child_ended], [], [], _IDLE_TICK)[0]
            self._processes.reap()
            if OWNER in ready:
                _send(self._perform(*_receive()))
            else:
                self._processes.police()

    def _perform(self, kind: str, target: Any, data: bytes, seconds: float) -> list[bytes]:
        action = Action(self._processes)
        errors = _NOTHING
        if kind in self._sessions:
            code = self._sessions[kind].perform(action, data, seconds, self._keep)
        elif kind == "run":
            code, errors = self._run(action, target, data, seconds, self._keep)
        else:
            code, errors = self._run(action, lambda: self._operate(kind, target, data), b"", seconds, 1 << 40)
        output = action.captures[0]
        is_cut = any(capture.total > len(capture.data) for capture in (output, errors))
        summary = b"%d %d %d %d" % (code, action.timed_out, is_cut, 1000 * action.stopwatch.seconds())
        return [summary, bytes(output.data), bytes(errors.data), "\n".join(action.notes).encode()]

    def _operate(self, kind: str, path: bytes, data: bytes) -> int:
        with open(1, "wb") as output:
            output.write(OPERATIONS[kind](path, data, self._disk))
        return 0

    def _run(
        self, action: Action, job: list[str] | Callable[[], int], data: bytes, seconds: float, keep: int
    ) -> tuple[int, Capture]:
        (stdin, feed), (output, stdout), (errors, stderr) = pipe(1), pipe(0), pipe(0)
        pid = self._processes.start(job, {0: stdin, 1: stdout, 2: stderr})
        action.feed(feed, data, then_close=True)
        action.capture(output, keep)
        complaints = action.capture(errors, self._keep)
        if not action.run(lambda: self._processes.exit_codes[pid] is not None, seconds):
            killed = kill_all_but(action.earlier)
            action.wait(lambda: not killed & living(), _TIME_TO_DIE)
        send(-pid, KILL)
        action.finish()
        os.close(output)
        os.close(errors)
        code = self._processes.exit_codes.pop(pid)
        return 128 + KILL if code is None else code, complaints


def _receive() -> Any:
    if not (header := sys.stdin.buffer.read(LENGTH_BYTES)):
        os._exit(0)
    return marshal.loads(sys.stdin.buffer.read(int.from_bytes(header, "big")))


def _send(fields: list[bytes]) -> None:
    sys.stdout.buffer.write(pack([pack(fields)]))
    sys.stdout.buffer.flush()


def main() -> None:
    settings = _receive()
    # Signalling "everyone" is safe only as the first process of a namespace of our own.
    if os.getpid() != 1:
        sys.exit("the runtime made no process namespace")
    os.closerange(3, 1 + max(map(int, os.listdir("/proc/self/fd"))))
    os.umask(0o022)
    create_files(settings["files"])
    owner = USER if settings["has_second_user"] else 0
    for folder in settings["copied"]:
        if not os.path.isdir(folder):
            sys.exit(f"can't copy {folder}: `writable` must name folders that exist inside")
    originals = {folder: os.open(folder, os.O_PATH | os.O_DIRECTORY) for folder in settings["copied"]}
    mount_storage([*settings["writable"], *originals], settings["mount_points"], settings["disk_mb"], owner)
    os.chdir(settings["work"])
    if not settings["has_second_user"]:
        count_processes_apart()
    seal(settings["filter"])
    server = Server(settings)
    for folder, original in originals.items():
        server.copy(original, folder)
    _send([])
    server.serve()
