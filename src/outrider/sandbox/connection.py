"""Starts a runtime and talks to the server inside.

The socket is the sandbox's lifeline. The kernel closes it when the owner dies, even by SIGKILL. A parent-death
signal would not do, since it follows the thread that started the process.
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

from outrider.sandbox.guest.wire import LENGTH_BYTES, pack, unpack
from outrider.sandbox.seccomp import system_call_filter
from outrider.sandbox.types import Launch, SandboxError

_GUEST = "outrider.sandbox.guest"
_MODULES = ("wire", "confine", "processes", "action", "sessions", "files", "server")
_BOOTSTRAP = f"""import marshal, sys
read = sys.stdin.buffer.read
for name, code in marshal.loads(read(int.from_bytes(read({LENGTH_BYTES}), "big"))):
    module = sys.modules[name] = type(sys)(name)
    exec(code, vars(module))
module.main()"""
_AWAIT_USERS = 'echo && read -r _ && exec "$@"'
_INSIDE_USER, _NOBODY = 1000, 65534
_PATIENCE = 60.0
_NO_NAMESPACES = (
    "allow user namespaces: set the sysctl user.max_user_namespaces above 0 and, on Ubuntu, "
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


class Connection:
    def __init__(self, launch: Launch, settings: Mapping[str, Any]) -> None:
        settings = {**settings, "filter": system_call_filter(), "has_second_user": os.geteuid() == 0}
        self._lock = threading.Lock()
        self._runtime = Path(launch.command[0]).name
        unshare = find_program("unshare", "install util-linux")
        try:
            self._socket, far_end = socket.socketpair()
            _open_sockets.add(self._socket)
            with far_end:
                command = [unshare, "--user", "--", "/bin/sh", "-c", _AWAIT_USERS, "sh", *launch.command]
                self._process = subprocess.Popen(
                    [*command, "-I", "-S", "-c", _BOOTSTRAP],
                    stdin=far_end,
                    stdout=far_end,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    start_new_session=True,
                )
        except OSError as error:
            raise SandboxError(f"can't start a sandbox: {error}; open fewer at once") from None
        self._end = weakref.finalize(self, _end, self._socket, self._process, os.getpid())
        try:
            self._map_users()
            self._exchange(b"\n" + pack([_server(launch.is_own_python), marshal.dumps(settings, 4)]), 0)
        except BaseException:
            self.close()
            raise

    def _map_users(self) -> None:
        """The runtime is root in a user namespace. A root owner also lends it `nobody`, to run the code."""
        try:
            self._socket.settimeout(_PATIENCE)
            self._receive(1)
            process = Path(f"/proc/{self._process.pid}")
            if os.geteuid():
                (process / "setgroups").write_bytes(b"deny")
            second = "" if os.geteuid() else f"{_INSIDE_USER} {_NOBODY} 1"
            (process / "uid_map").write_bytes(f"0 {os.geteuid()} 1\n{second}".encode())
            (process / "gid_map").write_bytes(f"0 {os.getegid()} 1\n{second}".encode())
        except OSError as error:
            mend = f"{_NO_NAMESPACES}; or run as an ordinary user" if not os.geteuid() else _NO_NAMESPACES
            raise SandboxError(f"no sandbox can run ({self._end() or error}): {mend}") from None

    def request(self, kind: str, target: object, data: bytes, seconds: float) -> list[bytes]:
        with self._lock:
            return self._exchange(pack([marshal.dumps((kind, target, data, seconds), 4)]), seconds)

    def _exchange(self, message: bytes, seconds: float) -> list[bytes]:
        if not self._end.alive:
            raise SandboxError("the sandbox is closed: open a new one")
        try:
            self._socket.settimeout(seconds + _PATIENCE)
            self._socket.sendall(message, socket.MSG_NOSIGNAL)
            return unpack(self._receive(int.from_bytes(self._receive(LENGTH_BYTES), "big")))
        except (OSError, ValueError) as error:
            cause = self._end() or error
            raise SandboxError(
                f"the sandbox failed ({cause}): `outrider doctor` checks the runtime"
            ) from None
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
    return " ".join(complaints.decode(errors="replace").strip().rpartition("\n")[2].split())[:400]
