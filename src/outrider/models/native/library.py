"""Compiles the kernels for this processor on first use, and keeps them in the user's cache folder."""

import ctypes
import hashlib
import logging
import os
import subprocess
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

logger = logging.getLogger(__name__)
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"]
_FORMATS = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))

    def run(self, name: str, *arguments: Any) -> int:
        """Call a kernel. Nothing checks the shapes here: each caller does, beside its PyTorch twin."""
        status: int = getattr(self._library, name)(*map(_to_c, arguments))
        return status


def kernels_for(tensor: Tensor) -> Kernels | None:
    wanted = tensor.is_cpu and tensor.dtype in _FORMATS and os.environ.get("OUTRIDER_NATIVE") != "0"
    return _load(tensor.dtype) if wanted else None


@cache
def _load(dtype: torch.dtype) -> Kernels | None:
    features = torch.cpu.get_capabilities()
    wide = ["-mprefer-vector-width=512"] if features.get("avx512_f") else []
    command = [os.environ.get("CC", "cc"), *_FLAGS, *wide, _FORMATS[dtype]]
    # Hosts with different processors may share a home folder.
    recipe = repr([command, sorted(features.items()), *(source.read_bytes() for source in _SOURCES)])
    try:
        with _private_folder() as folder:
            path = Path(folder, f"kernels-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so")
            if not path.exists():
                _compile(command, path)
            return Kernels(path)
    except (OSError, subprocess.SubprocessError) as error:
        logger.info("Going on more slowly, for want of a C compiler with OpenMP.")
        logger.debug("%s", getattr(error, "stderr", error))
        return None


def _private_folder() -> AbstractContextManager[str]:
    """A library is code. If the cache is read-only or others could write to it, it is built for this run."""
    folder = user_cache_path("outrider") / "kernels"
    with suppress(OSError, AttributeError):  # Windows has no `geteuid`.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid == os.geteuid() and not status.st_mode & 0o077 and os.access(folder, os.W_OK):
            return nullcontext(str(folder))
    return TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True)


def _compile(command: list[str], path: Path) -> None:
    with TemporaryDirectory(dir=path.parent) as folder:
        built, sources = Path(folder, path.name), [source for source in _SOURCES if source.suffix == ".c"]
        subprocess.run([*command, *sources, "-lm", "-o", built], check=True, capture_output=True, timeout=300)
        built.replace(path)


def _to_c(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, ctypes.Structure):
        return ctypes.byref(argument)
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument)
