"""The sandbox's processes: starting, reaping and stopping them, and the limits that they share."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import fcntl
import os

from outrider.sandbox.guest.confine import MEGABYTE, drop_privileges

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

INTERRUPT, KILL = int(signal.SIGINT), int(signal.SIGKILL)
CANT_RUN = 127
_EVERYONE = -1
_CROWD = 8
_PAGE = os.sysconf("SC_PAGE_SIZE")


def living() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()} - {1}


def send(pid: int, number: int) -> None:
    try:
        os.kill(pid, number)
    except ProcessLookupError:
        pass


def kill_all_but(spared: set[int]) -> set[int]:
    """Freeze everything first, in one atomic call, so that nothing can fork its way past the list."""
    send(_EVERYONE, signal.SIGSTOP)
    doomed = living() - spared
    for pid in doomed:
        send(pid, KILL)
    send(_EVERYONE, signal.SIGCONT)
    return doomed


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _threads(pid: int) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def _own_memory(pid: int) -> int:
    """Count a shared page once between its users, and leave out files that the kernel can drop."""
    # A process whose first thread has ended shows its memory only under the others.
    rollup = next(filter(None, (_read(thread, "smaps_rollup") for thread in _threads(pid))), b"")
    lines = (line.split() for line in rollup.splitlines())
    return 1024 * sum(int(line[1]) for line in lines if line[0] in (b"Pss_Anon:", b"Pss_Shmem:"))


class Processes:
    def __init__(self, memory_mb: int, most: int, variables: dict[str, str]) -> None:
        self.memory_mb, self._most, self._variables = memory_mb, most, variables
        self.exit_codes: dict[int, int | None] = {}
        self.ran_out_of_memory = False
        self._own = 0
        self.child_ended, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # Process 1 gets only the signals that it handles, so nothing inside can stop it.
        for number in (INTERRUPT, signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def start(self, job: list[str] | Callable[[], int], descriptors: dict[int, int]) -> int:
        """Run a program or a function without privileges. The descriptors, by new number, become its own."""
        if pid := os.fork():
            for descriptor in set(descriptors.values()):
                os.close(descriptor)
            self.exit_codes[pid] = None
            self._own = 0 if isinstance(job, list) else pid
            return pid
        code = CANT_RUN
        try:
            self._become_child(descriptors)
            # A function is the server's own, and holds at most what fits on the disk.
            drop_privileges(self.memory_mb if isinstance(job, list) else None, self._most)
            if not isinstance(job, list):
                code = job()
            else:
                os.execvpe(job[0], job, self._variables)
        except (OSError, ValueError, MemoryError) as error:
            name = job[0] + ": " if isinstance(job, list) else ""
            os.write(2, os.fsencode(f"{name}{getattr(error, 'strerror', None) or repr(error)}\n"))
        finally:
            os._exit(code)

    def _become_child(self, descriptors: dict[int, int]) -> None:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        above = max(descriptors) + 1
        moved = {new: fcntl.fcntl(old, fcntl.F_DUPFD, above) for new, old in descriptors.items()}
        os.closerange(0, above)
        for new, old in moved.items():
            os.dup2(old, new)
        os.closerange(above, max(moved.values()) + 64)

    def reap(self) -> None:
        try:
            os.read(self.child_ended, 65536)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._own = 0 if pid == self._own else self._own
                if pid in self.exit_codes:
                    is_signal = os.WIFSIGNALED(status)
                    self.exit_codes[pid] = 128 + os.WTERMSIG(status) if is_signal else os.WEXITSTATUS(status)
        except (BlockingIOError, ChildProcessError):
            pass

    def police(self) -> None:
        """Hold the limits that no rlimit can: memory across processes, and a fair share of the processor."""
        pids = living() - {self._own}
        stats = {pid: stat for pid in pids if (stat := _read(pid, "stat").rpartition(b")")[2].split())}
        allowed = self.memory_mb * MEGABYTE
        is_headless = any(stat[0] == b"Z" and int(stat[17]) > 1 for stat in stats.values())
        if is_headless or _PAGE * sum(int(stat[21]) for stat in stats.values()) > allowed:
            total = 0
            for size, pid in sorted((_own_memory(pid), pid) for pid in stats):
                if (total := total + size) > allowed:
                    send(pid, KILL)
                    self.ran_out_of_memory = True
        if len(busy := [pid for pid, stat in stats.items() if stat[0] == b"R"]) > _CROWD:
            for pid in busy:
                try:
                    os.setpriority(os.PRIO_PROCESS, pid, 19)
                except OSError:
                    pass
