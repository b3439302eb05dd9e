"""The host's side of file operations: text as a model reads and edits it, and trees that are copied."""

import os
import stat
from pathlib import Path

from outrider.core.errors import OutriderError, ToolError
from outrider.sandbox.guest.wire import pack, unpack
from outrider.sandbox.types import SandboxError

_GAP = "\n[... cut ...]\n"


def clip(text: str, most: int) -> str:
    """Keep the start and the end, since an error usually comes last."""
    if len(text) <= most:
        return text
    head = (most - len(_GAP)) // 2
    return text[:head] + _GAP + text[len(text) - (most - len(_GAP) - head) :]


def encode(text: str) -> bytes:
    """A model can write half of a surrogate pair, which UTF-8 can't hold."""
    return text.encode(errors="replace")


def number_lines(path: str, data: bytes, start: int, end: int | None, most: int) -> str:
    if b"\0" in data[:8192]:
        raise ToolError(f"{path} is not a text file")
    # Only a line feed ends a line, as in compilers' and grep's numbering.
    count = data.count(b"\n") + (not data.endswith(b"\n") and bool(data))
    last = count if end is None or end == -1 else min(end, count)
    if not 1 <= start <= max(last, not count):
        raise ToolError(f"no such lines: {path} has {count}")
    shown: list[str] = []
    room = most - len(f"\n[... lines {count} to {count} not shown]")
    position = len(data) - len(data.split(b"\n", start - 1)[-1])
    for number in range(start, last + 1):
        begin, position = position, data.find(b"\n", position) + 1 or len(data)
        line = f"{number} " + data[begin:position].decode("utf-8-sig", errors="replace").rstrip("\r\n")
        if len(line) > room and shown:
            shown.append(f"[... lines {number} to {last} not shown]")
            break
        shown.append(clip(line, room))
        room -= len(line) + 1
    return "\n".join(shown)


def replace_once(path: str, data: bytes, old: str, new: str) -> bytes:
    """Work on bytes, so that the rest of the file stays as it was, whatever its encoding."""
    before, after = encode(old), encode(new)
    if not before:
        raise ToolError("give the text to replace")
    if b"\r" not in before + after and 0 < data.count(b"\r\n") == data.count(b"\n"):
        before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
    if (first := data.find(before)) < 0:
        raise ToolError(f"that text is not in {path}")
    if data.find(before, first + 1) >= 0:
        raise ToolError(f"that text is in {path} more than once: include more of it")
    return data[:first] + after + data[first + len(before) :]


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
