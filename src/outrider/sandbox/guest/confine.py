"""Turns the namespaces that a runtime made into a sandbox, in the same way under every runtime."""

from __future__ import annotations

import _ctypes
import os
import resource

from outrider.sandbox.guest.wire import USER

MEGABYTE = 1 << 20
_MS_NOSUID_NODEV, _MS_BIND_RECURSIVE = 0x6, 0x5000
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CLONE_NEWUSER = 0x10000000
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_SECUREBITS, _PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT = (
    4,
    22,
    28,
    38,
    47,
)
_SECCOMP_FILTER, _AMBIENT_RAISE = 2, 2
_LOCKED_NOROOT_AND_NO_SETUID_FIXUP = 0xF
_CAPABILITY_VERSION, _CAP_DAC_READ_SEARCH = 0x20080522, 2


# These three are all that is needed of ctypes, whose import would be a tenth of the time to start.
class _Long(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "l"


class _Pointer(_ctypes._SimpleCData):  # type: ignore[type-arg]
    _type_ = "z"


class _CFunction(_ctypes.CFuncPtr):
    _flags_ = _ctypes.FUNCFLAG_CDECL | _ctypes.FUNCFLAG_USE_ERRNO


def _call(name: str, *arguments: int | bytes | None) -> None:
    function = _CFunction(_ctypes.dlsym(_ctypes.dlopen(""), name))
    if function(*(_Long(value) if isinstance(value, int) else value for value in arguments)) < 0:
        number = _ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def _words(size: int, *values: int) -> bytes:
    return b"".join(value.to_bytes(size, "little") for value in values)


def _write(path: str, text: str) -> None:
    with open(path, "wb") as file:
        file.write(os.fsencode(text))


def _bind(descriptor: int, target: str) -> None:
    _call("mount", b"/proc/self/fd/%d" % descriptor, os.fsencode(target), None, _MS_BIND_RECURSIVE, None)
    os.close(descriptor)


def _set_read_only(path: bytes, is_read_only: bool, flags: int) -> None:
    attributes = _words(8, _READ_ONLY * is_read_only, _READ_ONLY * (not is_read_only), 0, 0)
    _call("syscall", _SYS_MOUNT_SETATTR, _AT_FDCWD, path, flags, attributes, len(attributes))


def create_files(files: dict[str, str]) -> None:
    for path, text in files.items():
        _write(path, text)
        os.chmod(path, 0o755)


def mount_storage(folders: list[str], mount_points: list[str], disk_mb: int, owner: int) -> None:
    """Make everything read-only but these folders, which share one tmpfs: one limit, and nothing to sweep."""
    _set_read_only(b"/", True, _AT_RECURSIVE)
    _set_read_only(b"/proc", False, 0)
    prefixes = tuple(folder + "/" for folder in folders)
    covered = {path: os.open(path, os.O_PATH) for path in mount_points if path.startswith(prefixes)}
    options = b"size=%dm,nr_inodes=%d" % (disk_mb, 1024 + 256 * disk_mb)
    _call("mount", b"tmpfs", b"/tmp", b"tmpfs", _MS_NOSUID_NODEV, options)
    parts = {}
    for number, folder in enumerate(folders):
        os.mkdir(part := f"/tmp/{number}")
        os.chown(part, owner, owner)
        parts[folder] = os.open(part, os.O_PATH)
    for folder in sorted(parts, key=lambda folder: folder == "/tmp"):
        _bind(parts[folder], folder)
    for path, descriptor in covered.items():
        _make_mount_point(path, os.path.isdir(f"/proc/self/fd/{descriptor}"), owner)
        _bind(descriptor, path)


def _make_mount_point(path: str, is_folder: bool, owner: int) -> None:
    if os.path.exists(path):
        return
    _make_mount_point(os.path.dirname(path), True, owner)
    if is_folder:
        os.mkdir(path)
    else:
        _write(path, "")
    os.chown(path, owner, owner)


def count_processes_apart() -> None:
    """Enter one more user namespace, so that the runtime's own threads don't count against the limit."""
    _call("unshare", _CLONE_NEWUSER)
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{USER} 0 1")
    _write("/proc/self/gid_map", f"{USER} 0 1")


def seal(system_call_filter: bytes) -> None:
    """From here on no program gains a privilege, and none can trace the server or open its descriptors."""
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    _call("prctl", _PR_SET_SECUREBITS, _LOCKED_NOROOT_AND_NO_SETUID_FIXUP, 0, 0, 0)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    header = _words(8, len(system_call_filter) // 8) + bytes(_Pointer(system_call_filter))
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_FILTER, header, 0, 0)


def drop_privileges(memory_mb: int | None, processes: int) -> None:
    """Call this in a new child. Root's code runs as another user, since RLIMIT_NPROC doesn't bind root."""
    _write("/proc/self/oom_score_adj", "1000")
    is_root = os.getuid() == 0
    if is_root:
        os.setgroups([])
        os.setgid(USER)
        os.setuid(USER)
    # What root chose to mount stays readable, as an ordinary owner's own files do.
    kept = is_root << _CAP_DAC_READ_SEARCH
    _call("capset", _words(4, _CAPABILITY_VERSION, 0), _words(4, kept, kept, kept, 0, 0, 0))
    if is_root:
        _call("prctl", _PR_CAP_AMBIENT, _AMBIENT_RAISE, _CAP_DAC_READ_SEARCH, 0, 0)
    for kind, value in (
        (resource.RLIMIT_NPROC, processes + (not is_root)),  # The server is then the same user, and counts.
        (resource.RLIMIT_DATA, memory_mb * MEGABYTE if memory_mb else 1 << 62),
        (resource.RLIMIT_NOFILE, 1024),
        (resource.RLIMIT_CORE, 0),
    ):
        most = resource.getrlimit(kind)[1]
        limit = value if most == resource.RLIM_INFINITY else min(value, most)
        resource.setrlimit(kind, (limit, limit))
