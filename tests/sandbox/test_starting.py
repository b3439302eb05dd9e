"""Images and their cache, and every way in which a sandbox refuses to start."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.marks import needs_sandbox

from outrider import OutriderError
from outrider.sandbox import Sandbox, SandboxError, SandboxLimits, require_sandbox
from outrider.sandbox.types import WORK


def test_a_sif_file_is_unpacked_once_and_again_when_it_changes(image_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = tmp_path / "outrider/images"
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(require_sandbox, [image_file] * 2))
    [folder] = [path for path in cache.iterdir() if path.is_dir()]
    (folder / "project/notes.txt").write_text("from the cache\n")
    with Sandbox(image_file, writable=["/project"]) as box:
        assert (
            box.shell("cd /project; echo mine >> notes.txt; cat notes.txt").output == "from the cache\nmine\n"
        )
    assert (folder / "project/notes.txt").read_text() == "from the cache\n"
    os.utime(image_file)
    with Sandbox(image_file) as box:
        assert box.read("/project/notes.txt") == b"from the image\n"


def test_a_missing_or_broken_image_is_an_error(image_file, image_cache, tmp_path):
    recipe, cut, empty = tmp_path / "recipe.sif", tmp_path / "cut.sif", tmp_path / "empty"
    recipe.write_text("Bootstrap: scratch\n")
    with image_file.open("rb") as whole:
        cut.write_bytes(whole.read(50_000))
    for name in ("dev", "proc", "tmp"):
        (empty / name).mkdir(parents=True)
    for image, message in {
        tmp_path / "absent.sif": "does not exist",
        "": "does not exist",
        recipe: "not a SIF file",
        cut: "can't unpack the image",
        tmp_path: "has no folder dev or proc or tmp",
        empty: "must hold bash and python3",
    }.items():
        with pytest.raises(SandboxError, match=message) as refusal:
            require_sandbox(image)
        assert str(refusal.value).isprintable()
    assert not list(image_cache.glob("outrider/images/*.partial"))


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ("bwrap", r"\(bwrap: it broke\): use bubblewrap"),
        ("unshare", r"\(unshare: it broke\): allow user namespaces"),
    ],
)
@needs_sandbox
def test_a_broken_runtime_is_an_error(broken, message, tmp_path, monkeypatch):
    (tmp_path / broken).write_text(f"#!/bin/sh\necho {broken}: it broke >&2; exit 1")
    (tmp_path / broken).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(SandboxError, match=message):
        require_sandbox()


def test_a_machine_with_no_runtime_is_told_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SandboxError, match="install bubblewrap"):
        require_sandbox()
    with pytest.raises(SandboxError, match="install Apptainer"):
        require_sandbox(tmp_path)
    monkeypatch.setattr(platform, "release", lambda: "4.18.0-553.el8")
    with pytest.raises(SandboxError, match=r"Linux 5\.14 or later"):
        require_sandbox()


@pytest.mark.parametrize(
    "limits",
    [{"seconds": 0}, {"seconds": float("nan")}, {"memory_mb": 1}, {"disk_mb": 0}, {"processes": 8.5}],
)
def test_a_limit_must_be_finite_and_usable(limits):
    with pytest.raises(OutriderError, match="give a"):
        SandboxLimits(**limits)


@needs_sandbox
def test_what_cannot_be_shown_inside_is_refused(tmp_path):
    (tmp_path / "large").write_bytes(bytes(2 << 20))
    small = SandboxLimits(disk_mb=1)
    for options, message in (
        ({"mounts": {"data": tmp_path}}, "absolute path"),
        ({"mounts": {f"/data/..{WORK}/": tmp_path}}, "can't mount anything"),
        ({"mounts": {"/data": tmp_path / "absent"}}, "does not exist"),
        ({"packages": ["no-such-package"]}, "pip install no-such-package"),
        ({"packages": ["outrider"]}, "no sandbox may have it"),
        ({"writable": ["/absent"]}, "can't copy /absent"),
        ({"mounts": {"/data": tmp_path}, "writable": ["/data"], "limits": small}, "disk_mb"),
    ):
        with pytest.raises(OutriderError, match=message):
            Sandbox(**options)
    with Sandbox(limits=small) as box:
        for source, message in ((tmp_path, "raise disk_mb"), (tmp_path / "absent", "No such file")):
            with pytest.raises(OutriderError, match=message):
                box.copy_in(source, "copy")


@needs_sandbox
def test_the_default_sandbox_has_this_python_and_a_packages_commands():
    with Sandbox(packages=["pygments"]) as box:
        assert box.shell("python -V; python3 -V").output == f"Python {platform.python_version()}\n" * 2
        assert box.shell("pygmentize -V").output.startswith("Pygments version")
