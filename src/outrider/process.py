"""Process-wide settings of the libraries underneath. A value that the user has set is left alone."""

import ctypes
import gc
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

_NO_TELEMETRY = "HF_HUB_DISABLE_TELEMETRY"
_DEFAULTS = {
    _NO_TELEMETRY: "1",
    # OpenMP's threads spin while they wait. Beside any other busy program, long spins starve the partner.
    "GOMP_SPINCOUNT": "10000",
    # oneDNN and PyTorch each keep code for 1,024 shapes. Ours rarely recur past one pass, and cost gigabytes.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "384",
    "LRU_CACHE_CAPACITY": "16",
    # Large tensors come fresh from the kernel in every pass. Huge pages halve the time that it takes.
    "THP_MEM_ALLOC_ENABLE": "1",
    # PEFT imports bitsandbytes, which on some processors would fetch this code from the hub and run it.
    "LOCAL_KERNELS": f"kernels-community/quantization-bitsandbytes={os.devnull}",
}
_M_ARENA_MAX = -8


def set_library_defaults() -> None:
    """Each entry point calls this before it imports PyTorch, and so does whatever fetches a model."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # It would miss that code.
    # The hub client reads the variable once, on import, and has no call that turns its telemetry off.
    hub: Any = sys.modules.get("huggingface_hub.constants")
    if hub and os.environ[_NO_TELEMETRY].upper() in hub.ENV_VARS_TRUE_VALUES:
        hub.HF_HUB_DISABLE_TELEMETRY = True


def share_heap_between_threads() -> None:
    """Let the sampler's thread reuse what the trainer's has freed. glibc would give each its own heap."""
    if (libc := _glibc()) and "MALLOC_ARENA_MAX" not in os.environ:
        libc.mallopt(_M_ARENA_MAX, 1)


def collect_garbage_less_often() -> None:
    """Episodes in flight outlive several collections at Python's default, and are walked by each."""
    gc.set_threshold(50_000, 20, 20)


@contextmanager
def old_objects_unwalked() -> Iterator[None]:
    """A full collection walks all that PyTorch and Transformers define, for a tenth of a step on a card."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_free_memory() -> None:
    """Give the heap's holes back. What sampling has freed seldom fits training's tensors, or the reverse."""
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
