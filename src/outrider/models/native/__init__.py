"""Kernels in C for the work between matrix multiplies. Without a compiler, PyTorch does the same work.

They are compiled for this processor on first use, and kept in the user's cache folder.
"""

import ctypes
import hashlib
import logging
import os
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor

from outrider.models.attention import Layer, cut_chains

logger = logging.getLogger(__name__)
_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"]
_FORMATS = {torch.float32: "-DFP32", torch.bfloat16: "-DBF16"}
_PIECE_TOKENS = 128
_WIDTH_UNIT = 16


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


class NativeAttention:
    """Describes a pass's attention to `attention.c`.

    A chain's keys are the rows from its `first`, or if there are `paths`, those from `paths[first]`.
    """

    def __init__(
        self, chains: Iterable[tuple[int, int, int, int]], paths: Sequence[int] | None = None
    ) -> None:
        self._pieces = cut_chains(chains, _PIECE_TOKENS)
        self._longest = int(self._pieces[:, 3].max())
        self._paths = None if paths is None else np.array(paths, dtype=np.int64)

    @staticmethod
    def can_serve(layer: Layer, query: Tensor, value: Tensor) -> bool:
        width = query.shape[-1]
        is_suited = width == value.shape[-1] and width % _WIDTH_UNIT == 0 and not layer.softcap
        return is_suited and kernels_for(query) is not None

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        self._run("attend", layer, [query, key, value, output], [])

    def attend_backward(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_query, key = torch.empty_like(query), key.contiguous()
        grad_key, grad_value = key.new_zeros(2, *key.shape, dtype=torch.float32)
        grad = grad if grad.stride(-1) == 1 else grad.contiguous()
        self._run("attend_backward", layer, [query, key, value, grad, grad_query], [grad_key, grad_value])
        return grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)

    def _run(self, name: str, layer: Layer, tensors: list[Tensor], sums: list[Tensor]) -> None:
        heads, _, group, width = (query := tensors[0]).shape
        kernels = kernels_for(query)
        assert kernels and all(each.stride(-1) == 1 and each.dtype == query.dtype for each in tensors)
        job = _Attention(
            *(heads, group, width, layer.window, len(self._pieces), self._longest),
            *(self._pieces.ctypes.data, None if self._paths is None else self._paths.ctypes.data),
            *(_View(each.data_ptr(), *each.stride()[:3]) for each in tensors),
            *(each.data_ptr() for each in sums),
        )
        if kernels.run(name, job):
            raise MemoryError("no memory is left for attention")


class _View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("head", "row", "member")))


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("heads", "group", "width", "window", "pieces", "longest")),
        *((name, ctypes.c_void_p) for name in ("piece", "paths")),
        *((name, _View) for name in ("query", "key", "value", "output", "grad_query")),
        *((name, ctypes.c_void_p) for name in ("grad_key", "grad_value")),
    )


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
