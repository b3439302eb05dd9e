"""LoRA for stock layers of any architecture: each adapted linear layer becomes one projection.

PEFT's own forward pass takes six more kernels, and keeps a copy of each input in fp32.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor

from outrider.models.fused.projection import Merged, Projection, Projections, Unmerged, is_plain_lora


class FusedAdapters:
    def __init__(self, network: Any, merged: bool) -> None:
        self._layers = [
            each for each in network.modules() if type(each) is lora.Linear and is_plain_lora(each)
        ]
        self.projections = Projections([(Merged if merged else Unmerged)([layer]) for layer in self._layers])

    def switch(self, is_on: bool) -> None:
        """It stays on between passes, since a recomputed layer runs again during the backward one."""
        for layer, projection in zip(self._layers, self.projections.members, strict=True):
            vars(layer).pop("forward", None)
            if is_on:
                vars(layer)["forward"] = partial(_forward, projection)


def _forward(projection: Projection, x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    if torch.is_grad_enabled():
        product: Tensor = _Adapted.apply(projection, rows, *projection.factors)
    else:
        product = projection.apply(rows, rows.new_empty(len(rows), projection.width), sampling=True)
    return product.view(*x.shape[:-1], projection.width)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projection: Projection, x: Tensor, *_: Tensor) -> Tensor:
        ctx.projection = projection
        ctx.save_for_backward(x)
        return projection.apply(x, x.new_empty(len(x), projection.width), sampling=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        projection, [x], grad = ctx.projection, ctx.saved_tensors, grad.contiguous()
        gradients = projection.adapter_gradients(x, grad)
        grad_x = projection.input_gradient(grad, x.new_empty(x.shape)) if ctx.needs_input_grad[1] else None
        return None, grad_x, *(gradients[factor] for factor in projection.factors)
