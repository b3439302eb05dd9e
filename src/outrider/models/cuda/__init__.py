"""What runs on a card: Triton kernels for the work between matrix multiplies, and CUDA graphs.

Each kernel has a twin in PyTorch beside its caller, which runs where Triton can't.
"""

import logging
import os
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from outrider.core.errors import explain

if TYPE_CHECKING:
    from outrider.models.cuda import attention, elementwise

__all__ = ["attention", "elementwise", "has_kernels", "sent"]
logger = logging.getLogger(__name__)
DEVICE_TYPES = ("cuda",)
"""Tests add the CPU, where Triton's interpreter runs the same kernels."""


def has_kernels(device: torch.device) -> bool:
    """Once this has said yes, `attention` and `elementwise` are loaded. They need Triton."""
    return device.type in DEVICE_TYPES and os.environ.get("OUTRIDER_NATIVE") != "0" and _can_launch(device)


def sent(numbers: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Put numbers on a device, without waiting for the work that is queued there."""
    if not isinstance(numbers, Tensor):
        numbers = torch.as_tensor(numbers, dtype=dtype, device="cpu")
    return numbers.to(device, non_blocking=True)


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
