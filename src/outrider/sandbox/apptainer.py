"""The runtime for a task's own image. Images are unpacked once: a folder starts faster, and needs no FUSE."""

import csv
import hashlib
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from outrider.sandbox.connection import find_program
from outrider.sandbox.packages import Packages
from outrider.sandbox.types import WORK, Launch, SandboxError, last_line

_ADDRESSES = ("docker://", "oras://", "library://")
_MOUNT_POINTS = ("dev", "proc", "tmp")
_SIF_MARK, _SIF_MARK_AT = b"SIF_MAGIC", 32
_BUILD_SECONDS = 3600
INSTALL = "install Apptainer, as with `conda install -c conda-forge apptainer`"
_PACKAGES = "/opt/sandbox/packages"
_ISOLATION = ("--containall", "--no-init", "--no-eval", "--net", "--network", "none", "--hostname", "sandbox")


def launch(image: str | Path, mounts: Mapping[str, Path], packages: Packages) -> Launch:
    program = find_program("apptainer", INSTALL)
    command = [program, "--quiet", "exec", *_ISOLATION, "--no-mount", "hostfs,bind-paths,cwd,home,sys"]
    command += ["--scratch", WORK, "--cwd", "/"]
    shown = {**{f"{_PACKAGES}/{name}": path for name, path in packages.entries.items()}, **mounts}
    for inside, host in shown.items():
        command += ["--mount", _csv_row("type=bind", f"source={host}", f"destination={inside}", "readonly")]
    return Launch(
        [*command, str(_prepare_image(image, program)), "python3"],
        mount_points=list(mounts),
        python_path=_PACKAGES if packages.entries else "",
        mend=f"the image {image} must hold bash and python3 (3.8 or later), built for this processor",
    )


def _image_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "outrider" / "images"


def _prepare_image(image: str | Path, apptainer: str) -> Path:
    """Return the root folder of an image: a folder, a SIF file, or an address that Apptainer can fetch."""
    try:
        if str(image).startswith(_ADDRESSES):
            return _unpack(str(image), str(image), apptainer)
        path = Path(image).expanduser().resolve()
        if not str(image) or not path.exists():
            raise SandboxError(
                f"the image {str(image)!r} does not exist: give a SIF file, a folder, or docker://NAME"
            )
        if path.is_dir():
            return _check_folder(path)
        _check_sif(path)
        found = path.stat()
        return _unpack(str(path), f"{path} {found.st_size} {found.st_mtime_ns} {found.st_ino}", apptainer)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(
            f"can't prepare the image {image} ({error}): check it, and the cache that XDG_CACHE_HOME names"
        ) from None


def _check_folder(path: Path) -> Path:
    if missing := [name for name in _MOUNT_POINTS if not (path / name).is_dir()]:
        raise SandboxError(
            f"the image {path} has no folder {' or '.join(missing)}: give a root file system, "
            f"in which {', '.join(_MOUNT_POINTS)} exist, even if empty"
        )
    return path


def _check_sif(path: Path) -> None:
    """Apptainer would take any other file for a recipe, and run its commands on the host."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(_SIF_MARK_AT + len(_SIF_MARK))[_SIF_MARK_AT:] == _SIF_MARK:
                return
    raise SandboxError(f"the image {path} is not a SIF file: make one with `apptainer build`")


def _unpack(source: str, identity: str, apptainer: str) -> Path:
    folder = _image_cache() / hashlib.sha256(os.fsencode(identity)).hexdigest()[:24]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(exist_ok=True)
            try:
                # A killed owner's build may still be running, so each attempt has a folder of its own.
                _build(source, Path(tempfile.mkdtemp(dir=partial)), apptainer).rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _build(source: str, scratch: Path, apptainer: str) -> Path:
    root = scratch / "root"
    # Root unpacks as an ordinary user would: with no rights, and into files that are all its own.
    as_user = () if os.geteuid() else ("unshare", "--map-user=1000", "--map-group=1000", "--")
    done = subprocess.run(
        [
            *as_user,
            apptainer,
            "--quiet",
            "build",
            "--sandbox",
            "--fix-perms",
            "--disable-cache",
            root,
            source,
        ],
        env={**os.environ, "APPTAINER_TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_BUILD_SECONDS,
    )
    if done.returncode:
        raise SandboxError(f"can't unpack the image {source} ({last_line(done.stderr)}): get a sound copy")
    for name in _MOUNT_POINTS:
        (root / name).mkdir(exist_ok=True)
    return root


def _csv_row(*fields: str) -> str:
    csv.writer(row := io.StringIO(), lineterminator="").writerow(fields)
    return row.getvalue()
