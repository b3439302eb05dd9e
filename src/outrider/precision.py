"""The device that models run on, and the number format that it multiplies fastest."""

import os
import re
from typing import Literal

import torch

from outrider.core.errors import OutriderError

VARIABLE = "OUTRIDER_DEVICE"
Precision = Literal["auto", "fp32", "bf16", "4bit"]
"""With `4bit`, the weights are stored so, and multiplied in the format that `auto` has."""


def named_device(name: str = "auto") -> torch.device:
    """Read a device's name. `auto` is the variable's value, or else CUDA if there is a card, or the CPU."""
    if name == "auto":
        name = os.environ.get(VARIABLE, "").strip() or "auto"
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", name):
            raise OutriderError(f"{VARIABLE} is {name!r}: set it to auto, cpu, cuda, cuda:N or mps")
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(name)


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
