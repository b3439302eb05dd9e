"""The forward and backward pass over a prefix tree, and the log-probabilities of its targets.

Each chain attends to its own path, block by block. Attention weights are recomputed for the backward
pass, so memory is linear in the number of distinct tokens.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outrider.devices import sizes, to_device
from outrider.inference.check import check_fast_path, probe_tokens
from outrider.models import cuda
from outrider.models.architectures import decoder_layers
from outrider.models.attention import (
    Attended,
    Layer,
    attend_causally,
    blocks,
    capped,
    causal_weights,
    on_card,
)
from outrider.models.matmul import linear
from outrider.models.model import LanguageModel, Numbers, take_rows
from outrider.models.native import NativeAttention
from outrider.training.packing import Chain, Pack, Row, Target, pack_rows

_COMPARED_WEIGHTS = 8
_Inputs = tuple[Numbers, Numbers, Numbers, "TreePlan"]


def target_logprobs(model: LanguageModel, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return each target's log-probability. Logits are computed only where there is a target."""
    return model.run_pass(lambda: _target_logprobs(model, pack, temperature))


def check_training(model: LanguageModel) -> None:
    """Before a run's first update, check this pass against the plain path, and take that if they differ."""
    check_fast_path(model, "log-probabilities or gradients", lambda: _gap_from_plain_path(model))


class TreePlan:
    """Each of the three ways to attend has its own description of the tree, made when it is first needed."""

    def __init__(self, chains: Sequence[Chain], device: torch.device) -> None:
        self._chains, self._device = chains, device

    @cached_property
    def _tree(self) -> "cuda.attention.Tree":
        ends, positions = described = np.empty((2, self._chains[-1].end), dtype=np.int64)
        for start, end, path in self._chains:
            ends[path], positions[start:end] = end, np.arange(len(path) - (end - start), len(path))
        return cuda.attention.Tree(*to_device(described, self._device))

    @cached_property
    def _native(self) -> NativeAttention:
        firsts = accumulate((len(chain.path) for chain in self._chains), initial=0)
        return NativeAttention(
            [
                (start, end, first, len(path))
                for (start, end, path), first in zip(self._chains, firsts, strict=False)
            ],
            [row for chain in self._chains for row in chain.path],
        )

    @cached_property
    def _paths(self) -> list[tuple[int, int, Tensor]]:
        return [(start, end, to_device(path, self._device)) for start, end, path in self._chains]

    def attend(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> Tensor | None:
        if on_card(query, value):
            return self._tree.attend(layer, query, key, value, output)
        if NativeAttention.can_serve(layer, query, value):
            self._native.attend(layer, query, key, value, output)
        else:
            for start, end, path in self._paths:
                keys, values = key.index_select(1, path), value.index_select(1, path)
                attend_causally(layer, query[:, start:end], keys, values, output[:, start:end])
        return None

    def attend_backward(self, layer: Layer, saved: Attended, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = saved[:3]
        if on_card(query, value):
            return self._tree.attend_backward(layer, saved, grad)
        if NativeAttention.can_serve(layer, query, value):
            return self._native.attend_backward(layer, query, key, value, grad)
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


def _target_logprobs(model: LanguageModel, pack: Pack, temperature: float) -> Tensor:
    distinct, repeats = np.unique(
        [each.source << 32 | each.token for each in pack.targets], return_inverse=True
    )
    sources, tokens = distinct >> 32, to_device(distinct & 0xFFFFFFFF, model.device)
    inputs = pass_inputs(model, pack, sources)
    if model.has_plain_head:
        logprobs = _in_chunks(model.hidden(*inputs), model.network.lm_head.weight, tokens, temperature)
    else:
        logprobs = _pick(model.logits(*inputs), tokens, temperature)
    return take_rows(logprobs, to_device(repeats, model.device))


def pass_inputs(model: LanguageModel, pack: Pack, sources: np.ndarray) -> _Inputs:
    """Return what `hidden` and `logits` take, to give a row for each of the pack's tokens at `sources`."""
    if model.shares_prefixes:
        return pack.ids, pack.positions, sources, TreePlan(pack.chains, model.device)
    return _as_batch(pack, sources, model.device)


def _as_batch(pack: Pack, sources: np.ndarray, device: torch.device) -> _Inputs:
    """Give each chain's path a row. Padding follows it, so no token sees any."""
    length, pack_ids = max(len(chain.path) for chain in pack.chains), np.array(pack.ids)
    ids, places = np.zeros((len(pack.chains), length), dtype=np.int64), np.empty_like(pack_ids)
    for row, (start, end, path) in enumerate(pack.chains):
        ids[row, : len(path)] = pack_ids[path]
        places[start:end] = row * length + np.arange(len(path) - (end - start), len(path))
    rows = [Chain(at, at + length, list(range(at, at + length))) for at in range(0, ids.size, length)]
    return ids, np.tile(np.arange(length), (len(ids), 1)), places[sources], TreePlan(rows, device)


def _pick(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _in_chunks(hidden: Tensor, head: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Keep no logits for the backward pass, so that a large vocabulary costs a fixed amount of memory."""

    def through_head(rows: Tensor, chosen: Tensor) -> Tensor:
        return _pick(rows @ head.T, chosen, temperature)

    size = max(1, sizes(head.device).logits // len(head))
    return torch.cat(
        [
            _FrozenHead.apply(rows, head, chosen, temperature)
            if rows.requires_grad and not head.requires_grad
            else checkpoint(through_head, rows, chosen, use_reentrant=False)
            for rows, chosen in zip(hidden.split(size), tokens.split(size), strict=True)
        ]
    )


class _FrozenHead(torch.autograd.Function):
    """A row's gradient has one direction whatever the loss, so it is found while the logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        logits = linear(hidden, head)
        if cuda.has_kernels(logits.device):
            chosen, excess = cuda.elementwise.cross_entropy(logits, tokens, temperature), logits
        else:
            logits = logits.float() if temperature == 1 else logits.float().div_(temperature)
            logprobs = torch._log_softmax(logits, -1, False, out=logits)
            chosen = logprobs.gather(1, tokens[:, None])[:, 0]
            excess = logprobs.exp_().scatter_(1, tokens[:, None], chosen.expm1()[:, None])
        ctx.save_for_backward(linear(excess.to(head.dtype), head.T).div_(-temperature))
        return chosen

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [direction] = ctx.saved_tensors
        return (grad[:, None] * direction).to(direction.dtype), None, None, None


def _gap_from_plain_path(model: LanguageModel) -> float:
    """Train on two rows that part halfway. The first weights' gradient has come through every layer."""
    ids = probe_tokens(model)
    half = len(ids) // 2
    sequences = sorted([ids, ids[:half] + ids[: len(ids) - half]])  # As they are packed.
    rows = [
        Row(each[:-1], [Target(at, token, None, 0, 0) for at, token in enumerate(each[1:])])
        for each in sequences
    ]
    [pack] = pack_rows(rows, 2 * len(ids), model.shares_prefixes)
    layers = decoder_layers(model.network.get_decoder()) or [model.network]
    inner = [
        weight
        for layer in layers
        for weight in layer.parameters()
        if weight.requires_grad and weight.dim() > 1
    ]

    def with_gradient(logprobs: Tensor) -> tuple[Tensor, list[Tensor]]:
        parts = torch.autograd.grad(logprobs.mean(), inner[:_COMPARED_WEIGHTS], materialize_grads=True)
        return logprobs.detach(), [part.float() for part in parts]

    found, gradients = with_gradient(target_logprobs(model, pack))
    with model.plainly():
        inputs = (torch.tensor([each], device=model.device) for each in sequences)
        plain = [
            model.network(input_ids=each, use_cache=False)
            .logits[0, :-1]
            .float()
            .log_softmax(-1)
            .gather(1, each.T[1:])
            for each in inputs
        ]
        expected, wanted = with_gradient(torch.cat(plain)[:, 0])
    errors = torch.stack([(one - other).norm() for one, other in zip(gradients, wanted, strict=True)])
    norms = torch.stack([each.norm() for each in wanted])
    # Rounding moves a gradient more than it does a probability, and most of all a small one.
    slip = (errors / norms.clamp(min=0.01 * norms.max() + 1e-30)).max() / 3
    return torch.maximum((found - expected).abs().mean(), slip).nan_to_num(torch.inf).item()


def _zeros(like: Tensor) -> Tensor:
    """A shared prefix collects from many chains, which bf16 would round away."""
    return like.new_zeros(like.shape, dtype=torch.float32)
