"""The sandbox's one interface, whichever runtime is underneath."""

import os
import platform
import posixpath
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from types import MappingProxyType
from typing import Self

from outrider.core.errors import OutriderError, ToolError
from outrider.sandbox import apptainer, bubblewrap
from outrider.sandbox.connection import SandboxConnection, guest_source
from outrider.sandbox.files import clip, encode, number_lines, pack_tree, replace_once, unpack_tree
from outrider.sandbox.guest.wire import unpack
from outrider.sandbox.packages import find_packages
from outrider.sandbox.types import WORK, WRITABLE, Result, SandboxError, SandboxLimits, check_seconds

# From this version each user namespace counts its own processes.
_OLDEST_LINUX = (5, 14)
_DEFAULT_LIMITS = SandboxLimits()
_FILE_SECONDS, _SLOWEST_MB_PER_SECOND = 20.0, 25
_LARGEST_TEXT = 16 << 20
_VARIABLES = {
    "HOME": "/tmp",
    "PWD": WORK,
    "LANG": "C.UTF-8",
    "TERM": "dumb",
    "PAGER": "cat",
    # Python trusts a cached module by its size and its time in whole seconds, and would miss a quick edit.
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
    # Threads count as processes, and these libraries would start one for each core.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class Sandbox:
    """A private machine with no network, whose work folder is /work. Calls block, and run one at a time.

    With no `image` it runs on bubblewrap and sees the host's programs; with one, on Apptainer. `mounts` maps
    paths inside to host paths, and `packages` names installed Python packages to import; both are read-only.
    Each folder in `writable`, of the image or a mount, is replaced by a private copy that counts as disk.
    """

    def __init__(
        self,
        image: str | Path | None = None,
        limits: SandboxLimits = _DEFAULT_LIMITS,
        mounts: Mapping[str, Path] = MappingProxyType({}),
        packages: Sequence[str] = (),
        writable: Sequence[str] = (),
    ) -> None:
        _check_system()
        self.limits = limits
        found = find_packages((packages,) if isinstance(packages, str) else tuple(packages))
        shown = dict(sorted(_check_mount(inside, host) for inside, host in mounts.items()))
        launch = bubblewrap.launch(shown, found) if image is None else apptainer.launch(image, shown, found)
        settings = asdict(limits) | {
            "work": WORK,
            "writable": list(WRITABLE),
            "copied": [_check_writable(folder) for folder in writable],
            "python_path": launch.python_path,
            "mount_points": list(launch.mount_points),
            "files": dict(launch.files),
            "variables": {**_VARIABLES, **launch.variables},
            "kernel": guest_source("kernel"),
            "keep_bytes": 2 * limits.output_chars + 4,  # At each end: a character takes up to four bytes.
        }
        self._connection = SandboxConnection(launch, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End every process and drop every file. Any thread may call this, even during an action."""
        self._connection.close()

    def shell(self, command: str, timeout: float | None = None) -> Result:
        """Run a Bash command. The directory and variables persist, and `output` has both streams."""
        return self._act("shell", None, encode(command), timeout)

    def python(self, code: str, timeout: float | None = None) -> Result:
        """Run code in a session whose state persists. The value of a last expression is shown."""
        return self._act("python", None, encode(code), timeout)

    def run(self, argv: Sequence[str], stdin: str = "", timeout: float | None = None) -> Result:
        """Run one fresh process in /work, with no shell. `output` is its standard output alone."""
        if isinstance(argv, str) or not argv:
            raise OutriderError(f"run takes a program and its arguments as a list, and got {argv!r}")
        return self._act("run", [encode(os.fspath(word)).decode() for word in argv], encode(stdin), timeout)

    def read(self, path: str) -> bytes:
        """Read a file. Here and below, a relative path starts at /work, and a mistake raises `ToolError`."""
        return self._operate("read", path)

    def write(self, path: str, data: bytes | str) -> None:
        """Create or replace a file, and any folders above it."""
        self._operate("write", path, encode(data) if isinstance(data, str) else bytes(data))

    def view(self, path: str, start: int = 1, end: int | None = None) -> str:
        """Show a file's lines from `start` to `end` with their numbers, or the names in a folder."""
        try:
            data = self._read_text(path)
        except ToolError as error:
            if not str(error).endswith("Is a directory"):
                raise
            names = b"\n".join(unpack(self._operate("names", path)))
            return clip(names.decode(errors="replace"), self.limits.output_chars)
        return number_lines(path, data, start, end, self.limits.output_chars)

    def edit(self, path: str, old: str, new: str) -> None:
        """Replace `old`, which must occur exactly once."""
        self.write(path, replace_once(path, self._read_text(path), old, new))

    def copy_in(self, host_path: str | Path, path: str) -> None:
        """Copy a file, or a folder's contents, to `path`. Links in a folder are copied and not followed."""
        self._operate("import_tree", path, pack_tree(Path(host_path), self.limits.disk_mb << 20))

    def copy_out(self, path: str, host_path: str | Path) -> None:
        """Copy a file, or a folder's contents, to `host_path`. Links and special files are left out."""
        unpack_tree(self._operate("export_tree", path), Path(host_path))

    def _read_text(self, path: str) -> bytes:
        return self._operate("read", path, b"%d" % _LARGEST_TEXT)

    def _act(self, kind: str, target: list[str] | None, data: bytes, timeout: float | None) -> Result:
        seconds = check_seconds(self.limits.seconds if timeout is None else timeout)
        summary, *texts = self._connection.request(kind, target, data, seconds)
        code, timed_out, is_cut, milliseconds = map(int, summary.split())
        output, stderr, notes = (text.decode(errors="replace") for text in texts)
        if kind == "run":
            stderr = _add_notes(stderr, notes)
        else:
            output = _add_notes(output, notes)
        most = self.limits.output_chars
        truncated = bool(is_cut) or max(len(output), len(stderr)) > most
        exit_code = None if timed_out else code
        output, stderr = clip(output, most), clip(stderr, most)
        return Result(output, exit_code, bool(timed_out), truncated, stderr, milliseconds / 1000)

    def _operate(self, kind: str, path: str, data: bytes = b"") -> bytes:
        name = encode(os.fspath(path))
        if not name or b"\0" in name:
            raise ToolError(f"{path!r} is not a path")
        # A trailing slash would make the kernel follow a link.
        if kind.endswith("_tree"):
            name = name.rstrip(b"/") or b"/"
        seconds = _FILE_SECONDS + self.limits.disk_mb / _SLOWEST_MB_PER_SECOND
        summary, output, complaint, _ = self._connection.request(kind, name, data, seconds)
        if int(summary.split()[0]):
            cause = complaint.decode(errors="replace").strip() or "the operation was killed"
            raise ToolError(f"{clip(name.decode(), 200)}: {cause}")
        return output


def require_sandbox(image: str | Path | None = None) -> None:
    """Open a sandbox and try it. If that fails, raise `SandboxError` with the cause and the mend."""
    with Sandbox(image) as box:
        result = box.run(["bash", "-c", ":"])
    if result.exit_code != 0:
        cause = " ".join(result.stderr.split()) or "it gave no reason"
        raise SandboxError(f"Bash doesn't run in the sandbox ({cause}): install it in {image or '/usr'}")


def _check_system() -> None:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if not sys.platform.startswith("linux") or version < _OLDEST_LINUX:
        raise SandboxError(
            f"sandboxes need Linux {'.'.join(map(str, _OLDEST_LINUX))} or later, and this is "
            f"{platform.system()} {platform.release()}: use a newer machine, a virtual one, or WSL 2"
        )


def _check_mount(inside: str, host: Path) -> tuple[str, Path]:
    if not Path(host).exists():
        raise SandboxError(f"can't mount {host}, which does not exist: check the path")
    return _check_mount_point(inside), Path(host).resolve()


def _check_writable(folder: str) -> str:
    path = _check_mount_point(folder)
    if any(map(Path(path).is_relative_to, WRITABLE)):
        raise OutriderError(f"{folder} is in a folder that is writable already: use copy_in to fill it")
    return path


def _check_mount_point(inside: str) -> str:
    path = "/" + posixpath.normpath(inside).lstrip("/")
    is_reserved = path in ("/", "/etc", "/opt", *WRITABLE) or path.split("/")[1] in ("proc", "dev")
    if is_reserved or not posixpath.isabs(inside):
        raise OutriderError(f"can't mount anything at {inside!r}: give an absolute path such as /data")
    return path


def _add_notes(text: str, notes: str) -> str:
    ending = "\n" if notes and text and not text.endswith("\n") else ""
    return text + ending + "".join(f"[{note}]\n" for note in notes.splitlines())
