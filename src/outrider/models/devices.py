"""Where a model runs, and how much memory there is."""

import os
from typing import NamedTuple

import torch

from outrider.core.errors import OutriderError
from outrider.precision import VARIABLE, named_device

_CPU_CACHE_BYTES = 2 << 30
CACHE_SHARE = 0.6
_WORKING_BYTES = 8 << 30
_NO_MEMORY = "DefaultCPUAllocator: can't allocate memory", "MPS backend out of memory"


class Sizes(NamedTuple):
    """How much work a device takes at once. Memory may allow less."""

    replies: int
    prefill_tokens: int
    pass_tokens: int
    logits: int


def sizes(device: torch.device) -> Sizes:
    """A CPU does best with what its caches hold. A card needs enough to hide the launching of its kernels."""
    if device.type == "cuda":
        return Sizes(replies=256, prefill_tokens=8192, pass_tokens=32768, logits=1 << 28)
    return Sizes(replies=64, prefill_tokens=1024, pass_tokens=2048, logits=1 << 24)


def open_device(name: str = "auto") -> torch.device:
    """Return the device if this machine has it. Plain `cuda` is the process's current card."""
    device = named_device(name)
    if not is_present(device):
        raise OutriderError(
            f"PyTorch {torch.__version__} finds no device {str(device)!r} here: "
            f"see `outrider doctor`, or change the setting `device` or {VARIABLE}"
        )
    return torch.device("cuda", torch.cuda.current_device()) if str(device) == "cuda" else device


def is_present(device: torch.device) -> bool:
    if device.type == "cuda":
        return (device.index or 0) < torch.cuda.device_count()
    return device.type == "cpu" or torch.backends.mps.is_available()


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        share = torch.cuda.get_per_process_memory_fraction(device.index)
        return int(share * torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def can_hold_twice(weights: int, device: torch.device, memory: int | None = None) -> bool:
    """Say whether a merged copy of the weights is worth its room. A larger model gains less from one."""
    return (6 if device.type == "cuda" else 4) * weights <= (memory or total_memory(device))


def free_memory(device: torch.device) -> int:
    """Return what this process could still take of a card, beside any others."""
    reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(min(reachable, total_memory(device)) - torch.cuda.memory_allocated(device))


def cache_budget(device: torch.device, is_alone: bool = True) -> int:
    """Return the bytes for the cache. The rest is for prefill and logits, and unless `is_alone`, training."""
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    free = free_memory(device)
    return max(int(CACHE_SHARE * free), free - _WORKING_BYTES if is_alone else 0)


def is_out_of_memory(error: BaseException) -> bool:
    kinds = torch.OutOfMemoryError, MemoryError
    return isinstance(error, kinds) or any(text in str(error) for text in _NO_MEMORY)
