"""Matrix products, by whichever of PyTorch's libraries is fastest for the job and the processor."""

from typing import cast

import torch
from torch import Tensor

_FEATURES = torch.cpu.get_capabilities()
_ONEDNN = torch.backends.mkldnn.is_available() and _FEATURES.get("avx2", False)
_ONEDNN_BF16 = _ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_MKL = _ONEDNN and torch.backends.mkl.is_available() and "intel" in _FEATURES.get("cpu_name", "").lower()
# `torch.mm` calls MKL for fp32, which leaves AVX-512 unused on AMD's processors and so has half the rate.
_ONEDNN_ALWAYS = _ONEDNN and not _MKL and _FEATURES.get("avx512_f", False)
_FEW_ROWS = 256


def linear(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `x @ weight.T`, which may or may not be in `out`. It takes no part in autograd."""
    return _by_onednn(x, weight) if _wants_onednn(x) else torch.mm(x, weight.T, out=out)


class Matrix:
    """For few rows, as in decoding, a copy of a weight in a library's blocked layout is twice as fast."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._packed: Tensor | None = None

    def drop_packed(self) -> None:
        self._packed = None

    def multiply(self, x: Tensor, out: Tensor | None, may_pack: bool) -> Tensor:
        """Do what `linear` does."""
        return self._by_packed(x) if may_pack and self._pays_to_pack(x) else linear(x, self.weight, out)

    def add_product(self, total: Tensor, x: Tensor, may_pack: bool) -> None:
        if _wants_onednn(x) or (may_pack and self._pays_to_pack(x)):
            total.add_(self.multiply(x, None, may_pack))
        else:
            total.addmm_(x, self.weight.T)

    def _pays_to_pack(self, x: Tensor) -> bool:
        can_pack = _ONEDNN_BF16 if x.dtype == torch.bfloat16 else _ONEDNN
        return bool(can_pack) and len(x) <= _FEW_ROWS and x.is_cpu

    def _by_packed(self, x: Tensor) -> Tensor:
        if _MKL and x.dtype == torch.float32:
            if self._packed is None:
                self._packed = torch.ops.mkl._mkl_reorder_linear_weight(self.weight, 32)
            return cast(Tensor, torch.ops.mkl._mkl_linear(x, self._packed, self.weight, None, len(x)))
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_linear_weight(self.weight, 32)
        return _by_onednn(x, self._packed)


def _wants_onednn(x: Tensor) -> bool:
    return bool(_ONEDNN_ALWAYS) and x.is_cpu and x.dtype == torch.float32


def _by_onednn(x: Tensor, weight: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], ""))
