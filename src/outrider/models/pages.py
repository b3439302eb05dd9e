"""Tensors on pages of their own, which cost nothing until written and go back to the system when freed."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20


def mapped_zeros(shape: tuple[int, ...], like: Tensor, huge: bool = False) -> Tensor:
    """With `huge`, its first half gets huge pages, which are faster to fault in and to read."""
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
