"""The plug into Transformers' attention interface, and the arithmetic that its users share.

A forward pass takes one flat row of tokens and an `AttentionPlan` that says what each attends to. Query
heads are folded onto their key-value head, so keys and values are never repeated.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from outrider.models.cuda import has_kernels

NAME = "outrider"
_CPU_BLOCK, _GPU_BLOCK = 64, 512
_WIDEST_ON_CARD = 512


class Layer(NamedTuple):
    """A query sees the last `window` positions, its own among them, with scores squeezed into `softcap`.

    0 turns either off.
    """

    number: int
    window: int = 0
    softcap: float = 0.0


class Attended(NamedTuple):
    """What `attend` took and gave. `totals` is what it returned."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    totals: Tensor | None


class AttentionPlan(Protocol):
    def attend(
        self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor
    ) -> Tensor | None:
        """Fill `output`. It and the scaled query are `[heads, tokens, group, width]`; keys lack `group`."""


@runtime_checkable
class TrainingPlan(AttentionPlan, Protocol):
    def attend_backward(self, layer: Layer, saved: Attended, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the query, key and value, given that of the output."""


class StatesOnly(DynamicCache):
    """Transformers' cache for a pass's recurrent layers. It lets keys and values through to the plan."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> list[tuple[dict[int, Tensor], int]]:
        """Return where each state `[batch, ...]` is held."""
        holders = (
            getattr(layer, kind, {}) for layer in self.layers for kind in ("conv_states", "recurrent_states")
        )
        return [(holder, key) for holder in holders for key, state in holder.items() if state is not None]


class Layout:
    """What a network keeps of a token. As the plan of a pass of one token, it finds that out."""

    def __init__(self, states: StatesOnly | None) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.states = states

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        if layer.number in self.layers:
            raise NotImplementedError("a layer attends more than once")
        self.layers[layer.number] = key.clone(), value.clone()
        output.copy_(value[:, :, None])


def on_card(query: Tensor, value: Tensor) -> bool:
    """Say whether the Triton kernels take this attention."""
    return query.shape[-1] == value.shape[-1] <= _WIDEST_ON_CARD and has_kernels(query.device)


def cut_chains(chains: Iterable[tuple[int, int, int, int]], longest: int) -> np.ndarray:
    """Cut chains into pieces for a kernel, with the dearest first, so that its threads finish together.

    Each is `(start, end, first, length)`: the queries from `start` to `end` are the last of `length` keys.
    """
    pieces = [
        (begin, stop := min(end, begin + longest), first, length - (end - stop))
        for start, end, first, length in chains
        for begin in range(start, end, longest)
    ]
    return np.array(sorted(pieces, key=lambda piece: (piece[0] - piece[1]) * piece[3]), dtype=np.int64)


def blocks(past: int, length: int, device: torch.device) -> Iterator[tuple[int, int]]:
    """Cut queries into blocks, which keeps memory linear and skips most of the masked future.

    A block ends where its keys are a round number, which multiplies faster.
    """
    size = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    cuts = range(size // 4 + -(past + size // 4) % size, length - size // 4, size)
    return pairwise([0, *cuts, length])


def causal_weights(layer: Layer, query: Tensor, key: Tensor) -> Tensor:
    """Return weights `[heads, tokens * group, keys]` for a block of queries that ends with the keys."""
    heads, count, group, _ = query.shape
    scores, past = capped(layer, torch.bmm(query.flatten(1, 2), key.mT)), key.shape[1] - count
    by_token = scores.view(heads, count, group, -1)
    if count > 1:
        by_token[..., -count:].add_(_future(key.dtype, key.device)[:count, :, :count])
    if 0 < layer.window < key.shape[1]:
        too_old = key.new_ones(count, key.shape[1], dtype=torch.bool).tril_(past - layer.window)
        by_token.masked_fill_(too_old[:, None], -torch.inf)
    return torch._softmax(scores, -1, False, out=scores)


def capped(layer: Layer, scores: Tensor) -> Tensor:
    return scores.div_(layer.softcap).tanh_().mul_(layer.softcap) if layer.softcap else scores


def attend_causally(layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
    """Fill `output` for queries at the last positions of the keys."""
    past = key.shape[1] - query.shape[1]
    for start, end in blocks(past, query.shape[1], key.device):
        weights = causal_weights(layer, query[:, start:end], key[:, : past + end])
        output[:, start:end] = torch.bmm(weights, value[:, : past + end]).unflatten(1, (end - start, -1))


@cache
def _future(dtype: torch.dtype, device: torch.device) -> Tensor:
    size = 2 * (_CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK)
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)[:, None]


class _PlannedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, layer: Layer, plan: AttentionPlan
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        heads, tokens, group, _ = query.shape
        output = query.new_empty(tokens, heads, group, value.shape[-1])
        totals = plan.attend(layer, query, key, value, output.transpose(0, 1))
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.layer, ctx.plan = layer, plan
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *given, output, totals = ctx.saved_tensors
        saved = Attended._make([*given, output.transpose(0, 1), totals])
        return *ctx.plan.attend_backward(ctx.layer, saved, grad.transpose(0, 1)), None, None


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: AttentionPlan,
    windows: Sequence[int],
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    position_ids: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """A batch's rows are laid end to end."""
    layer = Layer(module.layer_idx, windows[module.layer_idx], softcap or 0.0)
    has_more = any(isinstance(each, Tensor) for each in (attention_mask, *others.values()))
    if has_more or (sliding_window or 0) != layer.window:
        raise NotImplementedError("its attention has sinks, biases or a mask of its own")
    batch, length, width = len(query), *query.shape[2:]
    query, key, value = (each.transpose(0, 1).flatten(1, 2) for each in (query, key, value))
    scaled = query.unflatten(0, (len(key), -1)).transpose(1, 2) * (
        width**-0.5 if scaling is None else scaling
    )
    output = _PlannedAttention.apply(scaled, key, value, layer, plan)
    return output.view(batch, length, -1, value.shape[-1]), None


AttentionInterface.register(NAME, _attention)
