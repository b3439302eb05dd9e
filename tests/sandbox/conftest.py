import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from support.images import build_image

from outrider.sandbox import Sandbox, SandboxLimits


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")


@pytest.fixture(scope="session")
def image_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def private_cache(image_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(image_cache))


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory):
    need("apptainer")
    root = build_image(tmp_path_factory.mktemp("image"))
    for name in ("dev", "proc", "tmp"):
        (root / name).mkdir(exist_ok=True)
    return root


@pytest.fixture(scope="session")
def image_file(image_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("sif") / "image.sif"
    uncompressed = "--mksquashfs-args=-noI -noD -noF -noX"
    subprocess.run(["apptainer", "--quiet", "build", uncompressed, path, image_folder], check=True)
    return path


@pytest.fixture(params=["bubblewrap", "apptainer"])
def image(request):
    """Each runtime in turn: None for bubblewrap, then a folder, or the image that the variable names."""
    if request.param == "bubblewrap":
        return need("bwrap")
    return os.environ.get("OUTRIDER_TEST_IMAGE") or request.getfixturevalue("image_folder")


@pytest.fixture
def open_box(image):
    with ExitStack() as boxes:

        def open_one(mounts=None, packages=(), writable=(), **limits):
            limits = SandboxLimits(**{"seconds": 120, **limits})
            return boxes.enter_context(Sandbox(image, limits, mounts or {}, packages, writable))

        yield open_one


@pytest.fixture
def box(open_box):
    return open_box()
