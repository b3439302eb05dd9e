"""The forward and backward pass over a prefix tree.

Each chain attends to its own path, block by block. Attention weights are recomputed for the backward
pass, so memory is linear in the number of distinct tokens.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider.policies.attention import attend_causally, blocks, causal_weights, empty_output
from outrider.policies.model import LanguageModel
from outrider.process import release_free_memory
from outrider.training.packing import Chain, Pack

_Paths = list[tuple[int, int, Tensor]]


def target_logprobs(model: LanguageModel, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return each target's log-probability. Logits are computed only where there is a target."""
    release_free_memory()
    sources, rows = torch.tensor([target.source for target in pack.targets]).unique(return_inverse=True)
    if model.is_fast:
        logits = model.logits(pack.ids, pack.positions, sources.tolist(), _TreePlan(pack.chains))
    else:
        logits = model.network(input_ids=torch.tensor([pack.ids]), use_cache=False).logits[0, sources]
    logits = logits.float() if temperature == 1 else logits.float() / temperature
    tokens = torch.tensor([target.token for target in pack.targets])
    # Unlike indexing, `index_select` adds repeated entries' gradients in a fixed order.
    return logits.log_softmax(-1).flatten().index_select(0, rows * logits.shape[-1] + tokens)


class _TreePlan:
    def __init__(self, chains: Sequence[Chain]) -> None:
        self._paths = [(start, end, torch.tensor(path)) for start, end, path in chains]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = _TreeAttention.apply(query.contiguous(), key, value, self._paths)
        return output


class _TreeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, paths: _Paths) -> Tensor:
        key, value, output = key.contiguous(), value.contiguous(), empty_output(query, value)
        for start, end, path in paths:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            attend_causally(query[:, start:end], keys, values, output[:, start:end])
        ctx.save_for_backward(query, key, value)
        ctx.paths = paths
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad, grad_query = grad.contiguous(), torch.empty_like(query)
        # A shared prefix collects from many chains, which bf16 would round away.
        grad_key, grad_value = torch.zeros(key.shape), torch.zeros(value.shape)
        for start, end, path in ctx.paths:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            grad_keys, grad_values = torch.zeros(keys.shape), torch.zeros(values.shape)
            for first, last in blocks(end - start):
                rows, seen = slice(start + first, start + last), len(path) - (end - start) + last
                weights = causal_weights(query[:, rows], keys[:, :seen])
                grad_mixed = grad[:, rows].flatten(1, 2)
                grad_weights = grad_mixed @ values[:, :seen].mT
                grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
                grad_query[:, rows] = (grad_scores @ keys[:, :seen]).unflatten(1, (last - first, -1))
                grad_keys[:, :seen] += grad_scores.mT @ query[:, rows].flatten(1, 2)
                grad_values[:, :seen] += weights.mT @ grad_mixed
            grad_key.index_add_(1, path, grad_keys)
            grad_value.index_add_(1, path, grad_values)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None
