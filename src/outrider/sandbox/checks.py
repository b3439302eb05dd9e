"""What is checked before a sandbox starts: the system, and the paths that it is asked to show."""

import platform
import posixpath
import re
import sys
from pathlib import Path

from outrider.core.errors import OutriderError
from outrider.sandbox.types import WRITABLE, SandboxError

# From this version each user namespace counts its own processes.
_OLDEST_LINUX = (5, 14)


def check_system() -> None:
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if not sys.platform.startswith("linux") or version < _OLDEST_LINUX:
        raise SandboxError(
            f"sandboxes need Linux {'.'.join(map(str, _OLDEST_LINUX))} or later, and this is "
            f"{platform.system()} {platform.release()}: use a newer machine, a virtual one, or WSL 2"
        )


def check_mount(inside: str, host: Path) -> tuple[str, Path]:
    if not Path(host).exists():
        raise SandboxError(f"can't mount {host}, which does not exist: check the path")
    return _check_mount_point(inside), Path(host).resolve()


def check_writable(folder: str) -> str:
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
