"""Where a model runs: the device, the number format that it multiplies fastest, and its memory."""

import math
import mmap
import os
import re
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from outrider.core.errors import OutriderError

DEVICE_VARIABLE = "OUTRIDER_DEVICE"
Precision = Literal["auto", "fp32", "bf16", "4bit"]
"""With `4bit`, the weights are stored so, and multiplied in the format that `auto` has."""
_CPU_CACHE_BYTES = 2 << 30
CACHE_SHARE = 0.6
_WORKING_BYTES = 8 << 30
_NO_MEMORY = "DefaultCPUAllocator: can't allocate memory", "MPS backend out of memory"
_HUGE_PAGE = 2 << 20


class Sizes(NamedTuple):
    """How much work a device takes at once. Memory may allow less."""

    replies: int
    prefill_tokens: int
    pass_tokens: int
    logits: int


def named_device(name: str = "auto") -> torch.device:
    """Read a device's name. `auto` is the variable's value, or else CUDA if there is a card, or the CPU."""
    if name == "auto":
        name = os.environ.get(DEVICE_VARIABLE, "").strip() or "auto"
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", name):
            raise OutriderError(f"{DEVICE_VARIABLE} is {name!r}: set it to auto, cpu, cuda, cuda:N or mps")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(name)


def open_device(name: str = "auto") -> torch.device:
    """Return the device if this machine has it. Plain `cuda` is the process's current card."""
    device = named_device(name)
    if not is_present(device):
        raise OutriderError(
            f"PyTorch {torch.__version__} finds no device {str(device)!r} here: "
            f"see `outrider doctor`, or change the setting `device` or {DEVICE_VARIABLE}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if str(device) == "cuda" else device


def is_present(device: torch.device) -> bool:
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or torch.backends.mps.is_available()


def best_dtype(device: torch.device | None = None) -> torch.dtype:
    """Choose bf16 where it is built in, by default on the CPU. Emulated, it is slower than fp32."""
    if device is None or device.type == "cpu":
        # Asking oneDNN is not enough: it also says yes where it would emulate.
        features = torch.cpu.get_capabilities()
        is_built_in = features.get("avx512_bf16") or features.get("amx_bf16")
    else:
        is_built_in = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if is_built_in else torch.float32


def choose_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    return {"fp32": torch.float32, "bf16": torch.bfloat16}.get(precision) or best_dtype(device)


def sizes(device: torch.device) -> Sizes:
    """A CPU does best with what its caches hold. A card needs enough to hide the launching of its kernels."""
    if device.type == "cuda":
        return Sizes(replies=256, prefill_tokens=8192, pass_tokens=32768, logits=1 << 28)
    return Sizes(replies=64, prefill_tokens=1024, pass_tokens=2048, logits=1 << 24)


def to_device(numbers: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Put numbers on a device, without waiting for the work that is queued there."""
    if not isinstance(numbers, Tensor):
        numbers = torch.as_tensor(numbers, dtype=dtype, device="cpu")
    return numbers.to(device, non_blocking=True)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        share = torch.cuda.get_per_process_memory_fraction(device.index)
        return int(share * torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def can_hold_twice(weights: int, device: torch.device, memory: int | None = None) -> bool:
    """Say whether a merged copy of the weights is worth its room. A larger model gains less from one."""
    return (6 if device.type == "cuda" else 4) * weights <= (memory or total_memory(device))


def cache_budget(device: torch.device, is_alone: bool = True) -> int:
    """Return the bytes for the cache. The rest is for prefill and logits, and unless `is_alone`, training."""
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    free = _free_memory(device)
    return max(int(CACHE_SHARE * free), free - _WORKING_BYTES if is_alone else 0)


def is_out_of_memory(error: BaseException) -> bool:
    kinds = torch.OutOfMemoryError, MemoryError
    return isinstance(error, kinds) or any(text in str(error) for text in _NO_MEMORY)


def mapped_zeros(shape: tuple[int, ...], like: Tensor, huge: bool = False) -> Tensor:
    """Make a tensor on pages that cost nothing until written, and go back to the system when freed.

    With `huge`, its first half gets huge pages, which are faster to fault in and to read.
    """
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < mmap.PAGESIZE:
        return like.new_zeros(shape)
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"can't map {size:,} bytes: {error.strerror}") from None
    if huge and (length := size // 2 // _HUGE_PAGE * _HUGE_PAGE):
        with suppress(AttributeError, OSError):  # Only Linux has them, and only if it was built so.
            pages.madvise(mmap.MADV_HUGEPAGE, 0, length)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def _free_memory(device: torch.device) -> int:
    """Return what this process could still take of a card, beside any others."""
    reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(min(reachable, total_memory(device)) - torch.cuda.memory_allocated(device))
