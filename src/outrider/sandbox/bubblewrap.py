"""The default runtime: the host's /usr and this Python's standard library, read-only, and nothing else."""

import site
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from outrider.sandbox.connection import find_program
from outrider.sandbox.packages import Packages
from outrider.sandbox.types import WORK, Launch

INSTALL = "install bubblewrap, as with `apt install bubblewrap` or `conda install -c conda-forge bubblewrap`"
_PROGRAMS = "/opt/sandbox/bin"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_NAMESPACES = ("--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try")
_ETC = {
    "/etc/passwd": "root:x:0:0::/tmp:/bin/bash\nagent:x:1000:1000::/tmp:/bin/bash\n",
    "/etc/group": "root:x:0:\nagent:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}


def launch(mounts: Mapping[str, Path], packages: Packages) -> Launch:
    python, site_packages = _interpreter()
    shown = {**{f"{site_packages}/{name}": path for name, path in packages.entries.items()}, **mounts}
    command = [find_program("bwrap", INSTALL), *_NAMESPACES, "--hostname", "sandbox", "--as-pid-1"]
    # The server needs these rights, which hold only in its own namespace, to finish the confinement.
    command += ["--cap-add", "ALL", "--clearenv", "--proc", "/proc", "--dev", "/dev"]
    for folder in ("/etc", "/tmp", WORK, _PROGRAMS):
        command += ["--perms", "0755", "--dir", folder]
    system, system_points = _system()
    command += system
    for name in ("python", "python3"):
        command += ["--symlink", python, f"{_PROGRAMS}/{name}"]
    for inside, host in shown.items():
        command += ["--ro-bind", str(host), inside]
    scripts = {f"{_PROGRAMS}/{name}": text for name, text in packages.scripts.items()}
    return Launch(
        [*command, "--", python],
        mount_points=[*system_points, *mounts],
        variables={"PATH": f"{_PROGRAMS}:/usr/local/bin:/usr/bin:/bin"},
        files={**_ETC, **scripts},
        is_own_python=True,
        mend="use bubblewrap 0.5 or later, on a machine that lets user namespaces mount /proc",
    )


@cache
def _interpreter() -> tuple[str, str]:
    """Find the real Python behind any virtual environment, and the folder where it looks for packages."""
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    return str(python), str(next(iter(_package_folders()), _library() / "site-packages"))


def _library() -> Path:
    return Path(sysconfig.get_path("stdlib")).resolve()


def _package_folders() -> list[Path]:
    folders = map(Path, site.getsitepackages([sys.base_prefix]))
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))


@cache
def _system() -> tuple[list[str], list[str]]:
    """Give the arguments that lay out the system, and the paths that they mount."""
    arguments: list[str] = []
    shown: list[Path] = []
    library = _library()
    # The folder around the standard library has the shared libraries that it needs. In a prefix such as
    # ~/.local it has much else too, so only the standard library and those libraries are taken from there.
    is_dedicated = Path(sys.base_prefix).resolve() not in (Path.home(), Path.home() / ".local")
    libraries = [library.parent] if is_dedicated else [library, *library.parent.glob("libpython*")]
    for path in (*map(Path, _SYSTEM), *libraries, Path(_interpreter()[0])):
        if path.is_symlink() and path.parent == Path("/"):
            arguments += ["--symlink", str(path.readlink()), str(path)]
        elif path.exists() and not any(map(path.is_relative_to, shown)):
            arguments += ["--ro-bind", str(path), str(path)]
            shown.append(path)
    prefix = Path(sys.base_prefix)
    if prefix != prefix.resolve() and not any(map(prefix.is_relative_to, shown)):
        arguments += ["--symlink", str(prefix.resolve()), str(prefix)]
    # Any of these may lie under /usr, as in a container, and may hold graders, answers or keys.
    private = [Path("/usr/src"), *_package_folders(), Path(__file__).resolve().parents[1]]
    private += [Path(sys.prefix).resolve()] * (sys.prefix != sys.base_prefix)
    hidden: list[Path] = []
    for path in private:
        is_visible = any(map(path.is_relative_to, shown)) and not any(map(path.is_relative_to, hidden))
        if is_visible and path.is_dir():
            arguments += ["--tmpfs", str(path)]
            hidden.append(path)
    return arguments, list(map(str, shown))
