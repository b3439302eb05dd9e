"""One decoder layer, forward and backward, in place wherever it can be.

The backward pass needs the normed inputs, the attention's inputs and output, and the gate's two halves.
That is a third of what autograd would keep.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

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
from outrider.models.fused.projection import Gradients, Projection
from outrider.models.fused.workspace import Workspace


@dataclass(frozen=True)
class Pass:
    """What a pass's layers share. While `sampling`, there will be no backward pass."""

    plan: AttentionPlan
    query_rotation: Rotation
    key_rotation: Rotation
    space: Workspace
    sampling: bool


class Saved(NamedTuple):
    before_attention: Normed
    head_norms: tuple[Normed | None, Normed | None]
    attention: Attended
    before_gate: Normed
    gate_and_up: Tensor


class FusedLayer:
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

    def forward(self, x: Tensor, rows: Tensor | None, run: Pass, keep: bool) -> tuple[Tensor, Saved]:
        """Overwrite `x`. Past the attention only `rows` go on. `Saved` lasts only if `keep`."""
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
        wide = space.get("gate and up", len(x), self._widen.width, layer=own)
        wide = self._widen.apply(before_gate.unit, wide, run.sampling)
        self._narrow.add_to(x, gate(wide, space.get("gated", len(x), self._widen.width // 2)), run.sampling)
        return x, Saved(before_attention, head_norms, attention, before_gate, wide)

    def backward(
        self, grad: Tensor, rows: Tensor | None, run: Pass, saved: Saved, gradients: Gradients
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

    def _attend_backward(self, grad: Tensor, run: Pass, saved: Saved) -> Tensor:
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


def _spread(part: Tensor, rows: Tensor, tokens: int) -> Tensor:
    """Rows may repeat. Each device has its own operator that adds them up in a fixed order."""
    whole = part.new_zeros(tokens, part.shape[1])
    return (
        whole.index_put_((rows,), part, accumulate=True) if part.is_cuda else whole.index_add_(0, rows, part)
    )
