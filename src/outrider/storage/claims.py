"""One writer for a folder, even where hosts share it and their file locks do not reach each other.

A writer makes a claim file of its own, and then looks for others. It holds a file lock on its claim, which
tells at once on the same machine whether it is alive, and rewrites it every few seconds, which tells any
other host. No clocks are compared. A dead claim is removed, so a writer that was only asleep stops.

filelock's `SoftFileLease` is not enough. It tells a writer that wakes of its loss only two heartbeats later,
after it may have overwritten its successor's work. It can't tell a living writer from a dead one on another
host before the whole lease has passed, and it takes the folder from one that is merely stopped on this host.
"""

import errno
import logging
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import BinaryIO

from outrider.core.digest import digest
from outrider.core.errors import OutriderError

if sys.platform != "win32":
    import fcntl

logger = logging.getLogger(__name__)
SUFFIX = ".lock"
BEAT_SECONDS = 2.0
SILENT_BEATS = 15
_held: dict[Path, list[float]] = {}
"""This process's claims, and when each was last seen to stand."""


@contextmanager
def claim(folder: Path, name: str) -> Iterator[None]:
    path = folder.resolve() / f"{name}.{_machine()}.{secrets.token_hex(4)}{SUFFIX}"
    ended = threading.Event()
    try:
        with path.open("xb", buffering=0) as file:
            _try_lock(file)
            _sign(file, 0)
            heart = threading.Thread(target=_beat, args=(file, ended), name="outrider-claim", daemon=True)
            heart.start()
            try:
                for other in set(path.parent.glob(f"{name}.*{SUFFIX}")) - {path}:
                    if owner := _living_owner(other):
                        raise OutriderError(
                            f"another process is writing to {folder} ({owner}): wait for it to end"
                        )
                    other.unlink(missing_ok=True)
                _held[path] = [time.time()]
                yield
            finally:
                _held.pop(path, None)
                ended.set()
                heart.join()
    finally:
        path.unlink(missing_ok=True)


def is_claimed_here(folder: Path) -> bool:
    return any(path.parent == folder.resolve() for path in list(_held))


def is_under_claim(target: Path) -> bool:
    return any(target.resolve().is_relative_to(path.parent) for path in list(_held))


def check_claims(target: Path) -> None:
    """Refuse to write under a folder that another process has taken over from this one."""
    for path, seen in list(_held.items()):
        # By the wall clock, which unlike the monotonic one runs on while a machine sleeps.
        if abs(time.time() - seen[0]) < BEAT_SECONDS or not target.resolve().is_relative_to(path.parent):
            continue
        # Opening, unlike a look at its status, makes an NFS client ask the server.
        if _read(path) is not None:
            seen[0] = time.time()
        elif path in _held:
            raise OutriderError(
                f"{path.parent} was moved, or taken over while this process was silent, so this one stops"
            )


@cache
def _machine() -> str:
    boot = _read(Path("/proc/sys/kernel/random/boot_id")) or ""
    return digest(socket.gethostname(), boot)[:8]


def _try_lock(file: BinaryIO) -> bool | None:
    """Return None where the file system has no locks."""
    if sys.platform == "win32":
        return None
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        return None
    return True


def _sign(file: BinaryIO, beat: int) -> None:
    """In place and of one length, so that it needs no room on a full disk."""
    file.seek(0)
    file.write(f"process {os.getpid()} on {socket.gethostname()}\n{beat:012}\n".encode())


def _beat(file: BinaryIO, ended: threading.Event) -> None:
    for beat in count(1):
        if ended.wait(BEAT_SECONDS):
            return
        with suppress(OSError):
            _sign(file, beat)
            os.fsync(file.fileno())


def _living_owner(path: Path) -> str | None:
    if (first := _read(path)) is None:
        return None
    owner = first.partition("\n")[0] or "just starting"
    if f".{_machine()}." in path.name:
        with suppress(OSError), path.open("r+b") as file:
            if (is_free := _try_lock(file)) is not None:
                return None if is_free else owner
    logger.info("Waiting up to %g s to see whether %s is alive.", BEAT_SECONDS * SILENT_BEATS, owner)
    for _ in range(4 * SILENT_BEATS):
        time.sleep(BEAT_SECONDS / 4)
        if (now := _read(path)) != first:
            return None if now is None else owner
    return None


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace")
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        raise
