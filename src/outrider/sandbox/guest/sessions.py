"""The shell and the Python session, which outlive their commands. Each says "NUMBER STATUS" when done."""

from __future__ import annotations

import os

from outrider.sandbox.guest.processes import (
    INTERRUPT,
    KILL,
    Action,
    Processes,
    kill_all_but,
    living,
    pipe,
    send,
)

COMMANDS, OUTPUT, STATUS = 60, 61, 62
_GRACE = 0.5
_ATTEMPTS = 6


class Session:
    name: str

    def __init__(self, processes: Processes, command: list[str]) -> None:
        self._processes, self._command = processes, command
        self._pid = self._count = 0

    def descriptors(self, commands: int, output: int, status: int) -> dict[int, int]:
        raise NotImplementedError

    def request(self, number: int, text: bytes, is_first: bool) -> bytes:
        raise NotImplementedError

    def perform(self, action: Action, text: bytes, seconds: float, keep: int) -> int:
        """Run a command and return its status. The action's first capture is its output."""
        if self._pid and self._has_ended():
            self._discard(action)
        if is_first := not self._pid:
            self._start()
        action.capture(self._output, keep)
        self._reports = action.capture(self._status, 256)
        self._submit(action, text, is_first)
        is_finished = action.run(self._is_done, seconds)
        if not is_finished:
            self._interrupt(action)
        action.finish()
        if (code := self._reported()) is None:
            return self._discard(action)
        return code if is_finished else 128 + INTERRUPT

    def _submit(self, action: Action, text: bytes, is_first: bool = False) -> None:
        self._count += 1
        action.feed(self._commands, self.request(self._count, text, is_first), then_close=False)

    def _reported(self) -> int | None:
        lines = (line.split() for line in self._reports.data.split(b"\n")[:-1])
        ours = (line[1] for line in lines if len(line) == 2 and line[0] == b"%d" % self._count)
        return next((int(code) % 256 for code in ours if code.isdigit()), None)

    def _is_done(self) -> bool:
        return self._reported() is not None or self._has_ended()

    def _interrupt(self, action: Action) -> None:
        """Ask as Ctrl-C does, then kill what the command started. Earlier background jobs are spared."""
        for pid in (self._pid, *living() - action.earlier - {self._pid}):
            send(pid, INTERRUPT)
        for _ in range(_ATTEMPTS):
            is_done = action.wait(self._is_done, _GRACE)
            if not is_done:
                send(self._pid, INTERRUPT)
            kill_all_but(action.earlier | {self._pid})
            if is_done:
                break
        # An interrupt that came late would hit the next command, so spend it on an empty one.
        for _ in range(_ATTEMPTS * self._is_done()):
            self._submit(action, b"")
            if action.wait(self._is_done, 2 * _GRACE):
                return
        kill_all_but(action.earlier - {self._pid})

    def _has_ended(self) -> bool:
        return self._processes.exit_codes[self._pid] is not None

    def _start(self) -> None:
        commands, self._commands = pipe(own_end=1)
        self._output, output = pipe(own_end=0)
        self._status, status = pipe(own_end=0)
        self._pid = self._processes.start(self._command, self.descriptors(commands, output, status))

    def _discard(self, action: Action) -> int:
        for descriptor in (self._commands, self._output, self._status):
            os.close(descriptor)
        code = self._processes.exit_codes.pop(self._pid)
        self._pid = 0
        action.notes.append(f"{self.name} ended, and its variables are lost")
        return 128 + KILL if code is None else code


class Shell(Session):
    """An interactive Bash, since only that lives on and drops the rest of its line when interrupted."""

    name = "the shell"
    _PREAMBLE = (
        b"set +H +o history; unset HISTFILE; __begin() { __number=$1; return $2; }; readonly -f __begin; "
        b"readonly PROMPT_COMMAND='builtin echo \"${__number-} $?\" >&%d'\n" % STATUS
    )

    def descriptors(self, commands: int, output: int, status: int) -> dict[int, int]:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        return {0: commands, 1: nowhere, 2: nowhere, OUTPUT: output, STATUS: status}

    def request(self, number: int, text: bytes, is_first: bool) -> bytes:
        for plain, escaped in ((b"\\", b"\\\\"), (b"'", b"\\'"), (b"\n", b"\\n"), (b"\0", b"")):
            text = text.replace(plain, escaped)
        redirections = b"</dev/null >&%d 2>&1 %d>&- %d>&-" % (OUTPUT, OUTPUT, STATUS)
        line = b"__begin %d $? && :; \\builtin eval -- $'%s' %s\n" % (number, text, redirections)
        return self._PREAMBLE * is_first + line


class Python(Session):
    name = "Python"

    def descriptors(self, commands: int, output: int, status: int) -> dict[int, int]:
        return {0: os.open(os.devnull, os.O_RDONLY), 1: output, 2: output, COMMANDS: commands, STATUS: status}

    def request(self, number: int, text: bytes, is_first: bool) -> bytes:
        return b"%d %d\n%s" % (number, len(text), text)
