"""The stack of fused layers: from tokens to hidden states, and from their gradient to the adapter's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from outrider.models.architectures import is_llama_like, windows
from outrider.models.attention import AttentionPlan, Layer
from outrider.models.fused.elementwise import Rotation
from outrider.models.fused.layer import FusedLayer, Pass, Saved
from outrider.models.fused.matrix import Matrix
from outrider.models.fused.projection import Gradients, Merged, Projections, Unmerged, is_plain_lora
from outrider.models.fused.workspace import Workspace
from outrider.process import release_free_memory


def can_fuse(network: Any) -> bool:
    """Say whether the fused layers compute this model exactly, and every weight that it trains."""
    if not is_llama_like(network) or network.config.hidden_act != "silu":
        return False
    linears = [module for name, module in network.named_modules() if name.endswith(("_proj", "lm_head"))]
    trained = [name for name, weight in network.named_parameters() if weight.requires_grad]
    return all(map(is_plain_lora, linears)) and all("_proj.lora_" in name for name in trained)


class FusedDecoder:
    """Sampling keeps packed weights and training keeps activations, and each frees the other's."""

    def __init__(self, network: Any, merged: bool) -> None:
        self._stock = network.model
        self._layers = [
            FusedLayer(layer, Layer(number, window), Merged if merged else Unmerged)
            for number, (layer, window) in enumerate(zip(self._stock.layers, windows(network), strict=True))
        ]
        self.projections = Projections([each for layer in self._layers for each in layer.projections])
        self._factors = [factor for each in self.projections.members for factor in each.factors]
        self._head = Matrix(network.lm_head.weight.detach())
        self._spare_space: Workspace | None = None

    def hidden(
        self, ids: Tensor, positions: Tensor, rows: Tensor, plan: AttentionPlan, recompute: bool
    ) -> Tensor:
        """Return the normed output at `rows`. To `recompute` is to keep only each layer's input."""
        sampling = not (torch.is_grad_enabled() and self._factors)
        with torch.no_grad():
            x = self._stock.embed_tokens(ids)
            run = self._begin(x, positions, plan, sampling)
        if sampling:
            for layer, kept in self._stages(rows):
                x = layer.forward(x, kept, run, keep=False)[0]
            self._spare_space = run.space
        else:
            x = _Layers.apply(self, x, rows, run, recompute, *self._factors)
        normed: Tensor = self._stock.norm(x)
        return normed

    def logits(self, hidden: Tensor) -> Tensor:
        few = None if hidden.requires_grad else self._head.multiply_few(hidden)
        return hidden @ self._head.weight.T if few is None else few

    def _begin(self, x: Tensor, positions: Tensor, plan: AttentionPlan, sampling: bool) -> Pass:
        if self.projections.prepare(sampling):
            self._spare_space = None
            self._head.drop_packed()
            if x.is_cpu:
                release_free_memory()
        # The pass owns its workspace until its backward pass ends, so a second one cannot spoil it.
        space, self._spare_space = self._spare_space or Workspace(x.new_empty(0)), None
        cos, sin = (part[0, :, None].contiguous() for part in self._stock.rotary_emb(x, positions[None]))
        scale = self._stock.layers[0].self_attn.scaling
        return Pass(plan, Rotation(cos * scale, sin * scale), Rotation(cos, sin), space, sampling)

    def _stages(self, rows: Tensor) -> list[tuple[FusedLayer, Tensor | None]]:
        """No later token reads the last layer's output, so it is computed only where it is wanted."""
        return [(layer, rows if layer is self._layers[-1] else None) for layer in self._layers]


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, decoder: FusedDecoder, x: Tensor, rows: Tensor, run: Pass, recompute: bool, *_: Tensor
    ) -> Tensor:
        kept: list[Saved | Tensor] = []
        for layer, wanted in decoder._stages(rows):
            before = x.clone() if recompute else None
            x, saved = layer.forward(x, wanted, run, keep=not recompute)
            kept.append(saved if before is None else before)
            del saved
        ctx.state = decoder, rows, run, kept
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        decoder, rows, run, kept = ctx.state
        del ctx.state
        gradients: Gradients = {}
        grad = grad.clone(memory_format=torch.contiguous_format)
        for layer, wanted in reversed(decoder._stages(rows)):
            if isinstance(saved := kept.pop(), Tensor):
                saved = layer.forward(saved, wanted, run, keep=False)[1]
            grad = layer.backward(grad, wanted, run, saved, gradients)
        decoder._spare_space = run.space
        return *[None] * 5, *(gradients[factor] for factor in decoder._factors)
