"""The system calls that a sandbox refuses: those that would get round a limit, or reach past a namespace."""

import errno
import platform
import socket
import struct
from functools import cache

from outrider.sandbox.types import SandboxError

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
# Each call's number, in the order of the architectures above.
_ABSENT = {
    # Memory that belongs to no process and no disk.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The owner's keyring.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Parts of the kernel that ordinary programs do without.
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    # A filter can't see this one's flags. The C library falls back on clone.
    "clone3": (435, 435),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_X32_CALLS, _CLONE_NEWUSER, _SERVER = 0x40000000, 0x10000000, 1
_REFUSED_BY_FIRST_ARGUMENT = {
    # In a new user namespace a process could mount a tmpfs of any size.
    "clone": ((56, 220), _IF_ANY_BIT, _CLONE_NEWUSER),
    "unshare": ((272, 97), _IF_ANY_BIT, _CLONE_NEWUSER),
    "prlimit64": ((302, 261), _IF_EQUAL, _SERVER),
    # A network namespace doesn't cover the channel to a virtual machine's host.
    "socket": ((41, 198), _IF_EQUAL, getattr(socket, "AF_VSOCK", 40)),
}


@cache
def system_call_filter() -> bytes:
    """Assemble the BPF program. An instruction is its code, the skips if true and if false, and a value."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise SandboxError(f"sandboxes don't run on {machine}: use an {' or '.join(_ARCHITECTURES)} machine")
    column = list(_ARCHITECTURES).index(machine)
    absent, allow = (_RETURN, 0, 0, _FAIL | errno.ENOSYS), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[machine]), absent]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32_CALLS), absent]
    for numbers in _ABSENT.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), absent]
    for numbers, test, value in _REFUSED_BY_FIRST_ARGUMENT.values():
        program += [(_IF_EQUAL, 0, 4, numbers[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT), (test, 0, 1, value)]
        program += [(_RETURN, 0, 0, _FAIL | errno.EPERM), allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
