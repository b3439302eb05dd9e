"""The forward and backward pass over a prefix tree, and the log-probabilities of its targets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from outrider.policies import cuda
from outrider.policies.devices import sizes
from outrider.policies.model import LanguageModel, Numbers, take_rows
from outrider.training.packing import Chain, Pack
from outrider.training.tree_attention import TreePlan

_Inputs = tuple[Numbers, Numbers, Numbers, TreePlan]


def target_logprobs(model: LanguageModel, pack: Pack, temperature: float = 1.0) -> Tensor:
    """Return each target's log-probability. Logits are computed only where there is a target."""
    return model.run_pass(lambda: _target_logprobs(model, pack, temperature))


def _target_logprobs(model: LanguageModel, pack: Pack, temperature: float) -> Tensor:
    distinct, repeats = np.unique(
        [each.source << 32 | each.token for each in pack.targets], return_inverse=True
    )
    sources, tokens = distinct >> 32, cuda.sent(distinct & 0xFFFFFFFF, model.device)
    if model.shares_prefixes:
        inputs: _Inputs = pack.ids, pack.positions, sources, TreePlan(pack.chains, model.device)
    else:
        inputs = _as_batch(pack, sources, model.device)
    if model.has_plain_head:
        logprobs = _in_chunks(model.hidden(*inputs), model.network.lm_head.weight, tokens, temperature)
    else:
        logprobs = _pick(model.logits(*inputs), tokens, temperature)
    return take_rows(logprobs, cuda.sent(repeats, model.device))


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
        logits = hidden @ head.T
        if cuda.has_kernels(logits.device):
            chosen, excess = cuda.elementwise.cross_entropy(logits, tokens, temperature), logits
        else:
            logits = logits.float() if temperature == 1 else logits.float().div_(temperature)
            logprobs = torch._log_softmax(logits, -1, False, out=logits)
            chosen = logprobs.gather(1, tokens[:, None])[:, 0]
            excess = logprobs.exp_().scatter_(1, tokens[:, None], chosen.expm1()[:, None])
        ctx.save_for_backward((excess.to(head.dtype) @ head).div_(-temperature))
        return chosen

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        [direction] = ctx.saved_tensors
        return (grad[:, None] * direction).to(direction.dtype), None, None, None
