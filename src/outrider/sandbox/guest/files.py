"""File operations. Each runs in a child with the rights of the sandbox's own code, and prints its result."""

from __future__ import annotations

import errno
import os
import stat

from outrider.sandbox.guest.wire import pack, unpack

_MOST_ENTRIES, _LONGEST_NAME, _DEEPEST = 200_000, 1024, 64


def _open(path: bytes, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o644)
    found = os.fstat(descriptor)
    if stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EISDIR, "Is a directory")
    # This child is a copy of the server, so /proc/self is not the caller's to use.
    if not stat.S_ISREG(found.st_mode) or found.st_dev == os.stat("/proc").st_dev:
        raise OSError(errno.EINVAL, "Not a regular file")
    return descriptor


def _read(path: bytes, most: int, flags: int = 0) -> bytes:
    with open(_open(path, os.O_RDONLY | flags), "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size > most:
            raise OSError(errno.EFBIG, f"Too large: the limit here is {most:,} bytes")
        return file.read(size)


def _write(path: bytes, data: bytes, flags: int = 0) -> None:
    if not os.path.lexists(folder := os.path.dirname(path) or b"."):
        os.makedirs(folder)
    with open(_open(path, os.O_WRONLY | os.O_CREAT | flags), "wb") as file:
        if data:  # On a full disk this fails before the old text is lost.
            os.posix_fallocate(file.fileno(), 0, len(data))
        file.write(data)
        file.truncate()


def read(path: bytes, data: bytes, most: int) -> bytes:
    return _read(path, int(data or most))


def write(path: bytes, data: bytes, most: int) -> bytes:
    _write(path, data)
    return b""


def names(path: bytes, data: bytes, most: int) -> bytes:
    with os.scandir(path) as entries:
        return pack(sorted(entry.name + b"/" * entry.is_dir(follow_symlinks=False) for entry in entries))


def export_tree(path: bytes, data: bytes, most: int) -> bytes:
    """Give the name, mode and content of each file and folder. Links and special files are left out."""
    fields: list[bytes] = []
    pending = [b""]
    while pending:
        name = pending.pop()
        if len(name) > _LONGEST_NAME or name.count(b"/") > _DEEPEST or len(fields) > 3 * _MOST_ENTRIES:
            raise OSError(errno.E2BIG, "Too many files, or nested too deeply")
        mode = os.lstat(path + name).st_mode
        if stat.S_ISDIR(mode):
            fields += [name, b"%d" % mode, b""]
            pending += [name + b"/" + child for child in os.listdir(path + name)]
        elif stat.S_ISREG(mode):
            fields += [name, b"%d" % mode, _read(path + name, most, os.O_NOFOLLOW)]
            most -= len(fields[-1])
        elif not name:
            raise OSError(errno.EINVAL, "A link or a special file, which is never copied out")
    return pack(fields)


def import_tree(path: bytes, data: bytes, most: int) -> bytes:
    fields = unpack(data)
    for name, mode, content in zip(fields[::3], map(int, fields[1::3]), fields[2::3]):
        target = path + name
        if os.path.islink(target) or (not stat.S_ISDIR(mode) and os.path.isfile(target)):
            os.unlink(target)
        if stat.S_ISDIR(mode):
            os.makedirs(target, exist_ok=True)
        elif stat.S_ISLNK(mode):
            os.symlink(content, target)
        else:
            _write(target, content, os.O_NOFOLLOW)
            os.chmod(target, 0o755 if mode & stat.S_IXUSR else 0o644)
    return b""


def copy_original(folder: str) -> int:
    """Fill a writable folder from the read-only one that it covers, which is open as descriptor 0."""
    import shutil

    try:
        shutil.copytree("/proc/self/fd/0/", folder, symlinks=True, dirs_exist_ok=True)
    except shutil.Error as error:
        raise OSError(errno.EIO, error.args[0][0][2]) from None
    return 0


OPERATIONS = {operation.__name__: operation for operation in (read, write, names, export_tree, import_tree)}
