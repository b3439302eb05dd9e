"""Starts a runtime and talks to the server inside.

The socket is the sandbox's lifeline. The kernel closes it when the owner dies, even by SIGKILL. A
parent-death signal would not do, since it follows the thread that started the process.
"""

import marshal
import os
import shutil
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from outrider.sandbox.guest.wire import LENGTH_BYTES, USER, pack, unpack
from outrider.sandbox.seccomp import system_call_filter
from outrider.sandbox.types import Launch, SandboxError, last_line

_GUEST = "outrider.sandbox.guest"
_MODULES = ("wire", "confine", "processes", "sessions", "files", "server")
_BOOTSTRAP = f"""import marshal, sys
read = sys.stdin.buffer.read
for name, code in marshal.loads(read(int.from_bytes(read({LENGTH_BYTES}), "big"))):
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()"""
# The runtime is root in a user namespace. A root owner maps a second user into it, while this shell waits.
_AS_USER = ("--user", "--map-root-user", "--")
_AS_ROOT = ("--user", "--keep-caps", "--", "/bin/sh", "-c", 'echo && read -r _ && exec "$@"', "sh")
_NOBODY = 65534
_PATIENCE = 60.0
_MOST_SLOWDOWN = 20
"""An action's limit leaves out waiting for the processor. Past this many times the limit, it is an error."""
_NO_NAMESPACES = (
    "allow user namespaces, by setting the sysctl user.max_user_namespaces above 0 and, on Ubuntu, "
    "kernel.apparmor_restrict_unprivileged_userns to 0; a container must allow them too"
)
_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_inherited_sockets() -> None:
    for channel in list(_open_sockets):
        channel.close()


# A forked worker that held a lifeline would keep the sandbox alive after its owner.
os.register_at_fork(after_in_child=_close_inherited_sockets)


@cache
def guest_source(module: str) -> str:
    return files(_GUEST).joinpath(f"{module}.py").read_text(encoding="utf-8")


@cache
def _server(is_compiled: bool) -> bytes:
    sources = [(f"{_GUEST}.{module}", guest_source(module)) for module in _MODULES]
    if is_compiled:
        return marshal.dumps([(name, compile(text, name, "exec")) for name, text in sources])
    return marshal.dumps(sources, 4)


def find_program(name: str, mend: str) -> str:
    if found := shutil.which(name):
        return found
    raise SandboxError(f"no sandbox can run, since {name} is not on PATH: {mend}")


class SandboxConnection:
    def __init__(self, launch: Launch, settings: Mapping[str, Any]) -> None:
        is_root = os.geteuid() == 0
        settings = {**settings, "filter": system_call_filter(), "has_second_user": is_root}
        self._lock = threading.Lock()
        self._runtime = Path(launch.command[0]).name
        unshare = find_program("unshare", "install util-linux")
        try:
            self._socket, far_end = socket.socketpair()
            _open_sockets.add(self._socket)
            with far_end:
                command = [unshare, *(_AS_ROOT if is_root else _AS_USER), *launch.command]
                self._process = subprocess.Popen(
                    [*command, "-I", "-S", "-c", _BOOTSTRAP],
                    stdin=far_end.fileno(),
                    stdout=far_end.fileno(),
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    start_new_session=True,
                )
        except OSError as error:
            raise SandboxError(f"can't start a sandbox ({error}): open fewer at once") from None
        self._end = weakref.finalize(self, _end, self._socket, self._process, os.getpid())
        try:
            if is_root:
                self._map_second_user()
            greeting = pack([_server(launch.is_own_python), marshal.dumps(settings, 4)])
            self._exchange(greeting, 0, launch.mend)
        except BaseException:
            self.close()
            raise

    def _map_second_user(self) -> None:
        try:
            self._socket.settimeout(_PATIENCE)
            self._receive(1)
            for name, own in (("uid_map", 0), ("gid_map", os.getegid())):
                Path(f"/proc/{self._process.pid}/{name}").write_text(f"0 {own} 1\n{USER} {_NOBODY} 1")
            self._socket.sendall(b"\n", socket.MSG_NOSIGNAL)
        except OSError as error:
            cause = self._end()
            mend = _NO_NAMESPACES if cause else f"run as an ordinary user, or let root become user {_NOBODY}"
            raise SandboxError(f"the sandbox failed ({cause or error}): {mend}") from None

    def request(
        self, kind: str, target: list[str] | bytes | None, data: bytes, seconds: float
    ) -> list[bytes]:
        with self._lock:
            message = pack([marshal.dumps((kind, target, data, seconds), 4)])
            return self._exchange(
                message, _MOST_SLOWDOWN * seconds, "check the machine's memory and load, then try again"
            )

    def _exchange(self, message: bytes, seconds: float, mend: str) -> list[bytes]:
        if not self._end.alive:
            raise SandboxError("the sandbox is closed: open a new one")
        try:
            self._socket.settimeout(min(seconds + _PATIENCE, threading.TIMEOUT_MAX / 2))
            self._socket.sendall(message, socket.MSG_NOSIGNAL)
            return unpack(self._receive(int.from_bytes(self._receive(LENGTH_BYTES), "big")))
        except (OSError, ValueError) as error:
            cause = self._end() or str(error)
            if cause.startswith("can't copy"):  # The server has named the mend itself.
                raise SandboxError(cause) from None
            mend = _NO_NAMESPACES if cause.startswith("unshare") else mend
            raise SandboxError(f"the sandbox failed ({cause}): {mend}") from None
        except BaseException:
            self.close()  # The reply would be taken for the next request's.
            raise

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self._socket.recv(min(size - len(data), 1 << 20))):
                raise ConnectionError(f"{self._runtime} ended")
            data += chunk
        return bytes(data)

    def close(self) -> None:
        self._end()


def _end(channel: socket.socket, process: subprocess.Popen[bytes], owner: int) -> str:
    """End the sandbox, and return the last line that its runtime complained of."""
    if os.getpid() != owner or process.stderr is None:
        return ""
    with channel, suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)
    try:
        complaints = process.communicate(timeout=10)[1]
    except subprocess.TimeoutExpired:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.stderr.close()
        process.wait()
        return ""
    return last_line(complaints)
