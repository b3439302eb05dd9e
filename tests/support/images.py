"""A small root file system made from this machine's programs, since tests reach no image registry."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

PROGRAMS = "bash cat chmod cp env head ln ls mkdir mkfifo rm setsid sleep touch truncate yes"
UNUSED = (
    "*.opt-?.pyc *-packages config-* test tests idlelib tkinter turtledemo lib2to3 ensurepip pydoc_data "
    "distutils venv _test* _tkinter* _curses* _codecs_* _ssl* _sqlite3* _hashlib* _dbm* _gdbm* nis.*"
)


def build_image(root, programs=PROGRAMS, python=None):
    """Put Bash, a few tools and a Python in `root`. It has no mount points and no Apptainer metadata."""
    python = Path(python or sys._base_executable).resolve()
    library = Path(sysconfig.get_path("stdlib")).resolve()
    if python != Path(sys._base_executable).resolve():
        library = python.parents[1] / "lib" / python.name
    (root / "bin").mkdir(parents=True)
    binaries = [Path(shutil.which(name)) for name in programs.split()]
    for binary in binaries:
        shutil.copy(binary, root / "bin")
    (root / "bin/sh").symlink_to("bash")
    (root / "bin/python3").symlink_to(python)
    shutil.copytree(library, inside(root, library), ignore=shutil.ignore_patterns(*UNUSED.split()))
    extensions = [library / path.relative_to(inside(root, library)) for path in root.rglob("*.so")]
    linked = subprocess.run(["ldd", python, *binaries, *extensions], capture_output=True, text=True).stdout
    for path in {python, *map(Path, re.findall(r"(/\S+) \(0x", linked))}:
        shutil.copy(path, inside(root, path))
    (root / "project").mkdir()
    (root / "project/notes.txt").write_text("from the image\n")
    return root


def inside(root, path):
    target = root / path.relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target
