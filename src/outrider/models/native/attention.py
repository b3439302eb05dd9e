"""Describes a pass's attention to `attention.c`."""

import ctypes
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.models.attention import Layer, cut_chains
from outrider.models.native.library import kernels_for

_PIECE_TOKENS = 128
_WIDTH_UNIT = 16


class _View(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *((name, ctypes.c_int64) for name in ("head", "row", "member")))


class _Attention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("heads", "group", "width", "window", "pieces", "longest")),
        *((name, ctypes.c_void_p) for name in ("piece", "paths")),
        *((name, _View) for name in ("query", "key", "value", "output", "grad_query")),
        *((name, ctypes.c_void_p) for name in ("grad_key", "grad_value")),
    )


class Pieces:
    """A chain's keys are the rows from its `first`, or if there are `paths`, those from `paths[first]`."""

    def __init__(
        self, chains: Iterable[tuple[int, int, int, int]], paths: Sequence[int] | None = None
    ) -> None:
        self._pieces = cut_chains(chains, _PIECE_TOKENS)
        self._longest = int(self._pieces[:, 3].max())
        self._paths = None if paths is None else np.array(paths, dtype=np.int64)

    @staticmethod
    def can_serve(layer: Layer, query: Tensor, value: Tensor) -> bool:
        width = query.shape[-1]
        is_suited = width == value.shape[-1] and width % _WIDTH_UNIT == 0 and not layer.softcap
        return is_suited and kernels_for(query) is not None

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        self._run("attend", layer, [query, key, value, output], [])

    def attend_backward(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, grad: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        grad_query, key = torch.empty_like(query), key.contiguous()
        grad_key, grad_value = key.new_zeros(2, *key.shape, dtype=torch.float32)
        grad = grad if grad.stride(-1) == 1 else grad.contiguous()
        self._run("attend_backward", layer, [query, key, value, grad, grad_query], [grad_key, grad_value])
        return grad_query, grad_key.to(key.dtype), grad_value.to(key.dtype)

    def _run(self, name: str, layer: Layer, tensors: list[Tensor], sums: list[Tensor]) -> None:
        heads, _, group, width = (query := tensors[0]).shape
        kernels = kernels_for(query)
        assert kernels and all(each.stride(-1) == 1 and each.dtype == query.dtype for each in tensors)
        job = _Attention(
            *(heads, group, width, layer.window, len(self._pieces), self._longest),
            *(self._pieces.ctypes.data, None if self._paths is None else self._paths.ctypes.data),
            *(_View(each.data_ptr(), *each.stride()[:3]) for each in tensors),
            *(each.data_ptr() for each in sums),
        )
        if kernels.run(name, job):
            raise MemoryError("no memory is left for attention")
