"""A weight matrix, multiplied by whichever library is fastest for the job and the processor."""

from typing import cast

import torch
from torch import Tensor

_FEATURES = torch.cpu.get_capabilities()
_ONEDNN = torch.backends.mkldnn.is_available() and _FEATURES.get("avx2", False)
_ONEDNN_BF16 = _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
# MKL is the faster on Intel's processors, and runs at under half of oneDNN's rate on AMD's.
_MKL = _ONEDNN and torch.backends.mkl.is_available() and "intel" in _FEATURES.get("cpu_name", "").lower()
_FEW_ROWS = 256


class Matrix:
    """For few rows, as in decoding, a copy in the library's blocked layout is about twice as fast."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._packed: Tensor | None = None

    def drop_packed(self) -> None:
        self._packed = None

    def multiply_few(self, x: Tensor) -> Tensor | None:
        """Return `x @ weight.T` if packing pays for so few rows."""
        can_pack = _ONEDNN_BF16 if x.dtype == torch.bfloat16 else _ONEDNN
        if not can_pack or len(x) > _FEW_ROWS or not self.weight.is_cpu:
            return None
        if _MKL and x.dtype == torch.float32:
            if self._packed is None:
                self._packed = torch.ops.mkl._mkl_reorder_linear_weight(self.weight, 32)
            product = torch.ops.mkl._mkl_linear(x, self._packed, self.weight, None, len(x))
        else:
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
            product = torch.ops.mkldnn._linear_pointwise(x, self._packed, None, "none", [], "")
        return cast(Tensor, product)
