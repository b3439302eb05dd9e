"""Files and folders on the host, as the names, modes and contents that cross into or out of a sandbox."""

import os
import stat
from pathlib import Path

from outrider.core.errors import OutriderError, ToolError
from outrider.sandbox.guest.wire import pack, unpack
from outrider.sandbox.types import SandboxError


def pack_tree(source: Path, most: int) -> bytes:
    """Follow `source` itself, which the caller chose. A link below it is copied as a link, and not read."""
    root, fields, pending = os.fsencode(source.resolve()), [], [b""]
    try:
        while pending:
            name = pending.pop()
            path = Path(os.fsdecode(root + name))
            found, content = path.lstat(), b""
            if stat.S_ISDIR(found.st_mode):
                pending += [name + b"/" + os.fsencode(child.name) for child in path.iterdir()]
            elif stat.S_ISLNK(found.st_mode):
                content = os.readlink(root + name)  # noqa: PTH115
            elif stat.S_ISREG(found.st_mode):
                if (most := most - found.st_size) < 0:
                    raise OutriderError(f"{source} is larger than the sandbox's disk: raise disk_mb")
                content = path.read_bytes()
            elif name:
                continue
            else:
                raise OutriderError(f"can't copy {source} into the sandbox: give a file or a folder")
            fields += [name, b"%d" % found.st_mode, content]
    except OSError as error:
        raise OutriderError(f"can't copy {error.filename} into the sandbox: {error.strerror}") from None
    return pack(fields)


def unpack_tree(data: bytes, destination: Path) -> None:
    """Create only plain files and folders, and only below `destination`, even where it holds links."""
    fields = unpack(data)
    root = destination.resolve()
    root.parent.mkdir(parents=True, exist_ok=True)
    for name, mode, content in zip(fields[::3], map(int, fields[1::3]), fields[2::3], strict=True):
        path = root / os.fsdecode(name).lstrip("/")
        if ".." in path.parts or path.parent.resolve() != path.parent:
            raise SandboxError(f"the sandbox named a file outside {destination}: its image is not sound")
        if path.is_symlink() or (path.is_file() and not stat.S_ISDIR(mode)):
            path.unlink()
        try:
            if stat.S_ISDIR(mode):
                path.mkdir(exist_ok=True)
            else:
                with path.open("xb") as file:
                    file.write(content)
                path.chmod(0o755 if mode & stat.S_IXUSR else 0o644)
        except FileExistsError:
            raise ToolError(f"can't copy out {path.name}: a file and a folder have that name") from None
