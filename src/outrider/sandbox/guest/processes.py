"""The sandbox's processes and the limits that they share, and one action: feeding one until it is done."""

from __future__ import annotations

import _signal as signal  # type: ignore[import-not-found]
import fcntl
import os
import select
import time

from outrider.sandbox.guest.confine import MEGABYTE, drop_privileges

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

INTERRUPT, KILL = int(signal.SIGINT), int(signal.SIGKILL)
CANT_RUN = 127
_EVERYONE = -1
_CROWD = 8
_PAGE, _HERTZ = os.sysconf("SC_PAGE_SIZE"), os.sysconf("SC_CLK_TCK")
# Places in /proc/PID/stat, counted from the state.
_TIMES, _NICE, _THREADS, _RESIDENT, _IGNORED, _POLICY = slice(11, 15), 16, 17, 21, 30, 38
OWNER = 0
"""The socket to the owner. It sends nothing during an action, so an event then means that it has gone."""
_TICK = 0.05
_FLOOD = 32 << 20
_PIPE_CAPACITY = 1 << 20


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


def _stat(pid: int | str) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()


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
        self._own, self._server = 0, _stat(1)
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
        stats = {pid: stat for pid in pids if (stat := _stat(pid))}
        allowed = self.memory_mb * MEGABYTE
        is_headless = any(stat[0] == b"Z" and int(stat[_THREADS]) > 1 for stat in stats.values())
        if is_headless or _PAGE * sum(int(stat[_RESIDENT]) for stat in stats.values()) > allowed:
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

    def load(self) -> tuple[float, bool]:
        """Return the processor time used so far, and whether the code is now at the machine's mercy.

        Code can't buy itself time by lowering its priority, or by having children that go uncounted.
        """
        ended = os.times()
        stats = {pid: stat for pid in living() if (stat := _stat(pid))}
        used = sum(int(ticks) for stat in stats.values() for ticks in stat[_TIMES]) / _HERTZ
        used += ended.children_user + ended.children_system
        if any(int(stat[_IGNORED]) >> (signal.SIGCHLD - 1) & 1 for stat in stats.values()):
            return used, False
        threads = (_stat(thread) for pid in stats for thread in _threads(pid))
        return used, any(
            stat[0] in b"RD" and (stat[_NICE], stat[_POLICY]) == (self._server[_NICE], self._server[_POLICY])
            for stat in filter(None, threads)
        )


class Stopwatch:
    """Counts the time that code sleeps or computes, and not the time that it waits for a busy machine."""

    def __init__(self, processes: Processes) -> None:
        self._processes, self._began = processes, time.monotonic()
        self._read_at, self._asleep, self._used = self._began, 0.0, 0.0
        self._used_before = processes.load()[0]

    def sample(self) -> None:
        used, is_active = self._processes.load()
        now = time.monotonic()
        self._asleep += 0 if is_active else now - self._read_at
        self._read_at, self._used = now, max(self._used, used - self._used_before)

    def seconds(self) -> float:
        """Several processes at once are charged no more than the clock."""
        now = time.monotonic()
        return min(now - self._began, self._asleep + self._used + min(now - self._read_at, _TICK))


def pipe(own_end: int) -> tuple[int, int]:
    """Make a pipe whose one end, the server's, never blocks. Anyone may reopen it, as /dev/stdout does."""
    ends = os.pipe()
    os.fchmod(ends[0], 0o666)
    os.set_blocking(ends[own_end], False)
    return ends


class Capture:
    """Keeps the first and the last `keep` bytes that come from a pipe."""

    def __init__(self, descriptor: int, keep: int) -> None:
        self.descriptor, self.keep = descriptor, keep
        self.data = bytearray()
        self.total = 0

    def pull(self) -> bool:
        """Take what is there, and say whether more may come."""
        try:
            chunk = os.read(self.descriptor, _PIPE_CAPACITY)
        except BlockingIOError:
            return True
        self.total += len(chunk)
        self.data += chunk
        del self.data[self.keep : -self.keep]
        return bool(chunk)


class Action:
    def __init__(self, processes: Processes) -> None:
        self.processes = processes
        self.earlier = living()
        self.captures: list[Capture] = []
        self.notes: list[str] = []
        self.timed_out = False
        self.stopwatch = Stopwatch(processes)
        self._poll = select.poll()
        self._poll.register(OWNER, select.POLLIN)
        self._poll.register(processes.child_ended, select.POLLIN)
        self._unsent = memoryview(b"")
        self._input = -1
        self._closes_input = False

    def capture(self, descriptor: int, keep: int) -> Capture:
        self.captures.append(Capture(descriptor, keep))
        self._poll.register(descriptor, select.POLLIN)
        return self.captures[-1]

    def feed(self, descriptor: int, data: bytes, then_close: bool) -> None:
        self._input, self._unsent, self._closes_input = descriptor, memoryview(data), then_close
        self._poll.register(descriptor, select.POLLOUT)

    def run(self, is_done: Callable[[], bool], seconds: float) -> bool:
        """Wait within the action's limits, and say whether it finished by itself."""
        if self.wait(lambda: is_done() or self._is_flooding(), seconds) and not is_done():
            self.notes.append("stopped for printing too much")
        else:
            self.timed_out = not is_done()
        return is_done()

    def wait(self, is_done: Callable[[], bool], seconds: float) -> bool:
        deadline, next_round = self.stopwatch.seconds() + seconds, time.monotonic() + _TICK
        while not is_done():
            for descriptor, _ in self._poll.poll(1000 * max(next_round - time.monotonic(), 0)):
                self._serve(descriptor)
            if time.monotonic() >= next_round and not is_done():
                self.processes.police()
                self.stopwatch.sample()
                if self.stopwatch.seconds() >= deadline:
                    break
                next_round = time.monotonic() + _TICK
        return is_done()

    def finish(self) -> None:
        self._stop_feeding()
        for capture in self.captures:
            capture.pull()
        if self.processes.ran_out_of_memory:
            self.processes.ran_out_of_memory = False
            self.notes.append(f"killed for using over {self.processes.memory_mb} MB of memory")

    def _is_flooding(self) -> bool:
        return any(capture.total > _FLOOD + 2 * capture.keep for capture in self.captures)

    def _serve(self, descriptor: int) -> None:
        if descriptor == OWNER:
            os._exit(0)
        elif descriptor == self.processes.child_ended:
            self.processes.reap()
        elif descriptor == self._input:
            self._push()
        elif not next(capture for capture in self.captures if capture.descriptor == descriptor).pull():
            self._poll.unregister(descriptor)

    def _push(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._input, self._unsent) :]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            self._stop_feeding()

    def _stop_feeding(self) -> None:
        if self._input >= 0:
            self._poll.unregister(self._input)
            if self._closes_input:
                os.close(self._input)
            self._input = -1
