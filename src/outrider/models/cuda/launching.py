"""Starting a Triton kernel."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton uses the thread's current card, which need not be the one that holds the tensors."""
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *arguments, **constants)


def padded(size: int, least: int = 1) -> int:
    """A block's sides are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def parts(size: int, each: int) -> int:
    return -(-size // each)
