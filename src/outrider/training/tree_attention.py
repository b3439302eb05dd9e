"""Attention over a prefix tree.

Each chain attends to its own path, block by block. Attention weights are recomputed for the backward
pass, so memory is linear in the number of distinct tokens.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from outrider.policies import cuda
from outrider.policies.attention import (
    Attended,
    Layer,
    attend_causally,
    blocks,
    capped,
    causal_weights,
    on_card,
)
from outrider.policies.native import Pieces
from outrider.training.packing import Chain


class TreePlan:
    """Each of the three ways to attend has its own description of the tree, made when it is first needed."""

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self._chains, self._device = chains, device

    @cached_property
    def _tree(self) -> "cuda.attention.Tree":
        ends, positions = described = np.empty((2, self._chains[-1].end), dtype=np.int64)
        for start, end, path in self._chains:
            ends[path], positions[start:end] = end, np.arange(len(path) - (end - start), len(path))
        return cuda.attention.Tree(*cuda.sent(described, self._device))

    @cached_property
    def _pieces(self) -> Pieces:
        firsts = accumulate((len(chain.path) for chain in self._chains), initial=0)
        return Pieces(
            [
                (start, end, first, len(path))
                for (start, end, path), first in zip(self._chains, firsts, strict=False)
            ],
            [row for chain in self._chains for row in chain.path],
        )

    @cached_property
    def _paths(self) -> list[tuple[int, int, Tensor]]:
        return [(start, end, cuda.sent(path, self._device)) for start, end, path in self._chains]

    def attend(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> Tensor | None:
        if on_card(query, value):
            return self._tree.attend(layer, query, key, value, output)
        if Pieces.can_serve(layer, query, value):
            self._pieces.attend(layer, query, key, value, output)
        else:
            for start, end, path in self._paths:
                keys, values = key.index_select(1, path), value.index_select(1, path)
                attend_causally(layer, query[:, start:end], keys, values, output[:, start:end])
        return None

    def attend_backward(self, layer: Layer, saved: Attended, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = saved[:3]
        if on_card(query, value):
            return self._tree.attend_backward(layer, saved, grad)
        if Pieces.can_serve(layer, query, value):
            return self._pieces.attend_backward(layer, query, key, value, grad)
        grad, grad_query = grad.contiguous(), torch.empty_like(query)
        grad_key, grad_value = _zeros(key), _zeros(value)
        for start, end, path in self._paths:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            grad_keys, grad_values, past = _zeros(keys), _zeros(values), len(path) - (end - start)
            for first, last in blocks(past, end - start, key.device):
                rows, seen = slice(start + first, start + last), past + last
                weights = causal_weights(layer, query[:, rows], keys[:, :seen])
                grad_mixed = grad[:, rows].flatten(1, 2)
                grad_values[:, :seen].add_(torch.bmm(weights.mT, grad_mixed))
                grad_weights = torch.bmm(grad_mixed, values[:, :seen].mT)
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                if layer.softcap:
                    scores = capped(layer, torch.bmm(query[:, rows].flatten(1, 2), keys[:, :seen].mT))
                    grad_scores.mul_(1 - scores.div_(layer.softcap).square_())
                grad_query[:, rows] = torch.bmm(grad_scores, keys[:, :seen]).unflatten(1, (last - first, -1))
                grad_keys[:, :seen].add_(torch.bmm(grad_scores.mT, query[:, rows].flatten(1, 2)))
            grad_key.index_add_(1, path, grad_keys)
            grad_value.index_add_(1, path, grad_values)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def _zeros(like: Tensor) -> Tensor:
    """A shared prefix collects from many chains, which bf16 would round away."""
    return like.new_zeros(like.shape, dtype=torch.float32)
