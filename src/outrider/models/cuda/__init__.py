"""What runs on a card: Triton kernels for the work between matrix multiplies, and CUDA graphs.

Each kernel has a twin in PyTorch beside its caller, which runs where Triton can't.
"""

import logging
import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from outrider.core.errors import explain

if TYPE_CHECKING:
    from outrider.models.cuda import attention, elementwise

__all__ = ["attention", "elementwise", "has_kernels"]
logger = logging.getLogger(__name__)
DEVICE_TYPES = ("cuda",)
"""Tests add the CPU, where Triton's interpreter runs the same kernels."""


def has_kernels(device: torch.device) -> bool:
    """Once this has said yes, `attention` and `elementwise` are loaded. They need Triton."""
    return device.type in DEVICE_TYPES and os.environ.get("OUTRIDER_NATIVE") != "0" and _can_launch(device)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Triton uses the thread's current card, which need not be the one that holds the tensors."""
    with torch.cuda.device(first.get_device()):
        kernel[grid](first, *arguments, **constants)


def padded(size: int, least: int = 1) -> int:
    """A block's sides are powers of two."""
    return max(least, 1 << (size - 1).bit_length())


def parts(size: int, each: int) -> int:
    return -(-size // each)


@cache
def _can_launch(device: torch.device) -> bool:
    try:
        import_module(f"{__name__}.attention")
        import_module(f"{__name__}.elementwise").gate(*(torch.ones(1, n, device=device) for n in (2, 1)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It may be missing, or lack a C compiler or support for the card.
        logger.warning("Going on much more slowly, since Triton can't run on %s: %s", device, explain(error))
        return False
    return True
