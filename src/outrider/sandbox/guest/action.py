"""One action: feeding a process and collecting its output, until it is done or a limit comes."""

from __future__ import annotations

import os
import select
import time

from outrider.sandbox.guest.processes import Processes, living

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

OWNER = 0
"""The socket to the owner. It sends nothing during an action, so an event then means that it has gone."""
_TICK = 0.05
_FLOOD = 32 << 20
_PIPE_CAPACITY = 1 << 20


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
        now = time.monotonic()
        deadline, next_round = now + seconds, now + _TICK
        while not is_done() and now < deadline:
            for descriptor, _ in self._poll.poll(1000 * (min(deadline, next_round) - now)):
                self._serve(descriptor)
            if (now := time.monotonic()) >= next_round:
                self.processes.police()
                next_round = now + _TICK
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
