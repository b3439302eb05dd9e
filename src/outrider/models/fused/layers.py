"""Llama's and Qwen's decoder layers, forward and backward, in place wherever they can be.

The backward pass needs the normed inputs, the attention's inputs and output, and the gate's two halves.
That is a third of what autograd would keep.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outrider.devices import mapped_zeros
from outrider.models.architectures import is_llama_like, windows
from outrider.models.attention import Attended, AttentionPlan, Layer, TrainingPlan
from outrider.models.fused.elementwise import (
    HeadNorm,
    Normed,
    Rotation,
    gate,
    gate_backward,
    normalise,
    normalise_backward,
)
from outrider.models.fused.projections import (
    Gradients,
    Merged,
    Projection,
    Projections,
    Unmerged,
    is_plain_lora,
)
from outrider.models.matmul import Matrix
from outrider.process import release_free_memory


def can_fuse(network: Any) -> bool:
    """Say whether the fused layers compute this model exactly, and every weight that it trains."""
    if not is_llama_like(network) or network.config.hidden_act != "silu":
        return False
    linears = [module for name, module in network.named_modules() if name.endswith(("_proj", "lm_head"))]
    trained = [name for name, weight in network.named_parameters() if weight.requires_grad]
    return all(map(is_plain_lora, linears)) and all("_proj.lora_" in name for name in trained)


class _Workspace:
    """Buffers that a pass writes into, kept for the next one. Fresh pages cost a fifth of a pass's time."""

    def __init__(self, like: Tensor) -> None:
        self._like = like
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def get(self, name: str, *shape: int, layer: int = -1) -> Tensor:
        """Return a buffer of this shape, with whatever was last written under its name and layer."""
        if not self._like.is_cpu:  # A card's allocator does the same, and shares what is idle.
            return self._like.new_empty(shape)
        size, buffer = math.prod(shape), self._buffers.get((name, layer))
        if buffer is None or len(buffer) < size:
            # Spare pages save growing again, and cost nothing until they are written.
            buffer = self._buffers[name, layer] = mapped_zeros((2 * size,), self._like, huge=True)
        return buffer[:size].view(shape)


@dataclass(frozen=True)
class _Pass:
    """What a pass's layers share. While `sampling`, there will be no backward pass."""

    plan: AttentionPlan
    query_rotation: Rotation
    key_rotation: Rotation
    space: _Workspace
    sampling: bool


class _Saved(NamedTuple):
    before_attention: Normed
    head_norms: tuple[Normed | None, Normed | None]
    attention: Attended
    before_gate: Normed
    gate_and_up: Tensor


class _FusedLayer:
    def __init__(self, layer: Any, place: Layer, projection: type[Projection]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._place, self._epsilon = place, layer.input_layernorm.variance_epsilon
        self._heads, self._group = attention.config.num_key_value_heads, attention.num_key_value_groups
        self._width = attention.head_dim
        norms = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        self._query_norm, self._key_norm = (norm and HeadNorm(norm.weight, self._epsilon) for norm in norms)
        self._inputs = projection(
            [attention.q_proj, attention.k_proj, attention.v_proj], layer.input_layernorm.weight
        )
        self._output = projection([attention.o_proj])
        self._widen = projection([mlp.gate_proj, mlp.up_proj], layer.post_attention_layernorm.weight)
        self._narrow = projection([mlp.down_proj])
        self.projections = self._inputs, self._output, self._widen, self._narrow

    def forward(self, x: Tensor, rows: Tensor | None, run: _Pass, keep: bool) -> tuple[Tensor, _Saved]:
        """Overwrite `x`. Past the attention only `rows` go on. `_Saved` lasts only if `keep`."""
        space, tokens, own = run.space, len(x), self._place.number if keep else -1
        before_attention = normalise(x, self._epsilon, space.get("before attention", *x.shape, layer=own))
        inputs = space.get("inputs", tokens, self._inputs.width)
        *raw, value = self._split_heads(self._inputs.apply(before_attention.unit, inputs, run.sampling))
        query, key = space.get("query", *raw[0].shape, layer=own), space.get("key", *raw[1].shape, layer=own)
        head_norms = (
            run.query_rotation.turn(raw[0], query, self._query_norm, keep=not run.sampling),
            run.key_rotation.turn(raw[1], key, self._key_norm, keep=not run.sampling),
        )
        if not run.sampling:
            value = space.get("value", *value.shape, layer=own).copy_(value)
        attended = space.get("attended", tokens, query[:, 0].numel(), layer=own)
        given = query, key[:, :, 0], value[:, :, 0], self._by_head(attended)
        attention = Attended(*given, run.plan.attend(self._place, *given))
        if rows is not None:
            x, attended = x[rows], attended[rows]
        self._output.add_to(x, attended, run.sampling)

        before_gate = normalise(x, self._epsilon, space.get("before gate", *x.shape, layer=own))
        room = space.get("gate and up", len(x), self._widen.width, layer=own)
        wide = self._widen.apply(before_gate.unit, room, run.sampling)
        if keep and wide is not room:  # Left on the heap, these would break it up.
            wide = room.copy_(wide)
        self._narrow.add_to(x, gate(wide, space.get("gated", len(x), self._widen.width // 2)), run.sampling)
        return x, _Saved(before_attention, head_norms, attention, before_gate, wide)

    def backward(
        self, grad: Tensor, rows: Tensor | None, run: _Pass, saved: _Saved, gradients: Gradients
    ) -> Tensor:
        """Overwrite `grad` and `saved`, add the adapter's gradients, and return the gradient of `x`."""
        space, tokens = run.space, len(saved.before_attention.unit)
        gated = self._narrow.input_gradient(grad, space.get("gated", len(grad), self._widen.width // 2))
        gate_backward(saved.gate_and_up, gated)
        gradients |= self._narrow.adapter_gradients(gated, grad)
        gradients |= self._widen.adapter_gradients(saved.before_gate.unit, saved.gate_and_up)
        grad_unit = self._widen.input_gradient(saved.gate_and_up, space.get("unit", *grad.shape))
        normalise_backward(grad_unit, saved.before_gate, add_to=grad)

        attended = saved.attention.output.transpose(0, 1).flatten(1)
        gradients |= self._output.adapter_gradients(attended if rows is None else attended[rows], grad)
        grad_attended = self._output.input_gradient(grad, space.get("gated", len(grad), attended.shape[1]))
        if rows is not None:
            grad, grad_attended = (_spread(part, rows, tokens) for part in (grad, grad_attended))
        grad_inputs = self._attend_backward(grad_attended, run, saved)
        gradients |= self._inputs.adapter_gradients(saved.before_attention.unit, grad_inputs)
        if self._place.number:  # The embeddings are frozen.
            grad_unit = self._inputs.input_gradient(grad_inputs, space.get("unit", *grad.shape))
            normalise_backward(grad_unit, saved.before_attention, add_to=grad)
        return grad

    def _attend_backward(self, grad: Tensor, run: _Pass, saved: _Saved) -> Tensor:
        assert isinstance(run.plan, TrainingPlan)
        grad_query, grad_key, grad_value = run.plan.attend_backward(
            self._place, saved.attention, self._by_head(grad)
        )
        grad_inputs = run.space.get("inputs", len(grad), self._inputs.width)
        query, key, value = self._split_heads(grad_inputs)
        run.query_rotation.turn_backward(grad_query, query, self._query_norm, saved.head_norms[0])
        run.key_rotation.turn_backward(grad_key[:, :, None], key, self._key_norm, saved.head_norms[1])
        value.copy_(grad_value[:, :, None])
        return grad_inputs

    def _split_heads(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        width = self._heads * self._width
        query, key, value = inputs.split([width * self._group, width, width], 1)
        return self._by_head(query), self._by_head(key), self._by_head(value)

    def _by_head(self, flat: Tensor) -> Tensor:
        return flat.view(len(flat), self._heads, -1, self._width).transpose(0, 1)


class FusedNetwork:
    """The stack of layers: from tokens to hidden states, and from their gradient to the adapter's.

    Sampling keeps packed weights and training keeps activations, and each frees the other's.
    """

    def __init__(self, network: Any, merged: bool) -> None:
        self._stock = network.model
        self._layers = [
            _FusedLayer(layer, Layer(number, window), Merged if merged else Unmerged)
            for number, (layer, window) in enumerate(zip(self._stock.layers, windows(network), strict=True))
        ]
        self.projections = Projections([each for layer in self._layers for each in layer.projections])
        self._factors = [factor for each in self.projections.members for factor in each.factors]
        self._head = Matrix(network.lm_head.weight.detach())
        self._spare_space: _Workspace | None = None

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Tensor, plan: AttentionPlan, recompute: bool
    ) -> Tensor:
        """Return the normed output at `rows`. To `recompute` is to keep only each layer's input."""
        sampling = not (torch.is_grad_enabled() and self._factors)
        with torch.no_grad():
            x = self._stock.embed_tokens(ids)
            run = self._begin(x, positions, plan, sampling)
        if sampling:
            for layer, kept in self._with_rows(rows):
                x = layer.forward(x, kept, run, keep=False)[0]
            self._spare_space = run.space
        else:
            x = _AllLayers.apply(self, x, rows, run, recompute, *self._factors)
        normed: Tensor = self._stock.norm(x)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        return (
            hidden @ self._head.weight.T if hidden.requires_grad else self._head.multiply(hidden, None, True)
        )

    def _begin(self, x: Tensor, positions: Tensor, plan: AttentionPlan, sampling: bool) -> _Pass:
        if self.projections.prepare(sampling):
            self._spare_space = None
            self._head.drop_packed()
            if x.is_cpu:
                release_free_memory()
        # The pass owns its workspace until its backward pass ends, so a second one cannot spoil it.
        space, self._spare_space = self._spare_space or _Workspace(x.new_empty(0)), None
        cos, sin = (part[0, :, None].contiguous() for part in self._stock.rotary_emb(x, positions[None]))
        scale = self._stock.layers[0].self_attn.scaling
        return _Pass(plan, Rotation(cos * scale, sin * scale), Rotation(cos, sin), space, sampling)

    def _with_rows(self, rows: Tensor) -> list[tuple[_FusedLayer, Tensor | None]]:
        """No later token reads the last layer's output, so it is computed only where it is wanted."""
        return [(layer, rows if layer is self._layers[-1] else None) for layer in self._layers]


class _AllLayers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, network: FusedNetwork, x: Tensor, rows: Tensor, run: _Pass, recompute: bool, *_: Tensor
    ) -> Tensor:
        kept: list[_Saved | Tensor] = []
        for layer, wanted in network._with_rows(rows):
            before = x.clone() if recompute else None
            x, saved = layer.forward(x, wanted, run, keep=not recompute)
            kept.append(saved if before is None else before)
            del saved
        ctx.state = network, rows, run, kept
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        network, rows, run, kept = ctx.state
        del ctx.state
        gradients: Gradients = {}
        grad = grad.clone(memory_format=torch.contiguous_format)
        for layer, wanted in reversed(network._with_rows(rows)):
            if isinstance(saved := kept.pop(), Tensor):
                saved = layer.forward(saved, wanted, run, keep=False)[1]
            grad = layer.backward(grad, wanted, run, saved, gradients)
        network._spare_space = run.space
        return *[None] * 5, *(gradients[factor] for factor in network._factors)


def _spread(part: Tensor, rows: Tensor, tokens: int) -> Tensor:
    """Rows may repeat. Each device has its own operator that adds them up in a fixed order."""
    whole = part.new_zeros(tokens, part.shape[1])
    return (
        whole.index_put_((rows,), part, accumulate=True) if part.is_cuda else whole.index_add_(0, rows, part)
    )
