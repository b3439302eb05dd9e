"""The plug into Transformers' attention interface, and the arithmetic that its users share.

A forward pass takes one flat row of tokens and an `AttentionPlan` that says what each attends to. Query
heads are folded onto their key-value head, so keys and values are never repeated.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

NAME = "outrider"
BLOCK = 128
_FUTURE = torch.full((BLOCK, BLOCK), -torch.inf).triu(1)[:, None]
_FUTURE_MASKS = {dtype: _FUTURE.to(dtype) for dtype in (torch.float32, torch.bfloat16)}


class AttentionPlan(Protocol):
    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend with a scaled query `[heads, tokens, group, width]`, and key and value without `group`."""


def plain_path_reason(model: PreTrainedModel) -> str | None:
    """Say why a plan could not serve this model exactly, or return None if it can."""
    config = model.config
    layer_types = set(getattr(config, "layer_types", None) or ())
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if any("sliding" in kind for kind in layer_types) or (
        not layer_types and getattr(config, "sliding_window", None)
    ):
        return "it has sliding-window attention"
    if layer_types - {"full_attention"}:
        return "it has layers other than full attention"
    if getattr(config, "attn_logit_softcapping", None):
        return "it caps attention scores"
    if rope_type in ("dynamic", "longrope"):
        return "its position encoding depends on the sequence's length"
    if not model._supports_attention_backend or config.get_text_config() is not config:
        return "it does not use Transformers' attention interface for text alone"
    return None


def blocks(length: int) -> Iterator[tuple[int, int]]:
    """Cut queries into blocks, which keeps memory linear and skips most of the masked future."""
    return ((start, min(start + BLOCK, length)) for start in range(0, length, BLOCK))


def causal_weights(query: Tensor, key: Tensor) -> Tensor:
    """Return weights `[heads, tokens * group, keys]` for a block of queries that ends with the keys."""
    heads, count, group, _ = query.shape
    scores = query.flatten(1, 2) @ key.mT
    if count > 1:
        scores.view(heads, count, group, -1)[..., -count:] += _FUTURE_MASKS[key.dtype][:count, :, :count]
    return scores.softmax(-1)


def attend_causally(query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
    """Fill `output` for queries at the last positions of the keys."""
    past = key.shape[1] - query.shape[1]
    for start, end in blocks(query.shape[1]):
        mixed = causal_weights(query[:, start:end], key[:, : past + end]) @ value[:, : past + end]
        output[:, start:end] = mixed.unflatten(1, (end - start, -1))


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    """Allocate tokens first, which is the order that the model wants back."""
    heads, tokens, group, _ = query.shape
    return query.new_empty(tokens, heads, group, value.shape[-1]).transpose(0, 1)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: AttentionPlan,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    folded = query[0].unflatten(0, (key.shape[1], -1)).transpose(1, 2)
    scaled = folded * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    output = plan.attend(module.layer_idx, scaled, key[0], value[0])  # type: ignore[arg-type]
    return output.transpose(0, 1).flatten(1, 2)[None], None


AttentionInterface.register(NAME, _attention)
