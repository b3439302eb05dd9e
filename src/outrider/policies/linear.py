"""Linear layers with their adapter merged in, for sampling and training alike.

One multiply replaces LoRA's three, and the sampler and trainer use the very same weights. The merged
weight is rebuilt from the untouched base after each update, so rounding never accumulates.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

# PyTorch sends fp32 to MKL, which runs at under half of oneDNN's rate on AMD processors.
_ONEDNN = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2", False)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _ONEDNN:
        return nn.functional.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class MergedLinear:
    """Stands in for the `forward` of a frozen linear layer, or of PEFT's LoRA layer around one."""

    def __init__(self, base: nn.Linear, adapter: lora.Linear | None) -> None:
        self._base = base
        self.factors: tuple[Tensor, ...] = ()
        self.scale = 0.0
        if adapter is not None:
            self.factors = tuple(side["default"].weight for side in (adapter.lora_A, adapter.lora_B))  # type: ignore[misc]
            self.scale = adapter.scaling["default"]
        self._weight: Tensor | None = None
        self._packed: Tensor | None = None

    def forget(self) -> None:
        """Drop what was built from the adapter's earlier values."""
        self._weight = self._packed = None

    @property
    def weight(self) -> Tensor:
        if self._weight is None:
            self._weight = base = self._base.weight.detach()
            if self.factors:
                down, up = (factor.detach() for factor in self.factors)
                self._weight = torch.addmm(base.float(), up, down, alpha=self.scale).to(base.dtype)
        return self._weight

    def __call__(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            output: Tensor = _MergedProduct.apply(x, self.weight, self._base.bias, self.scale, *self.factors)
            return output
        if self._packed is None:
            # oneDNN's blocked layout speeds up the few rows of a decoding step by about a half.
            self._packed = (
                torch.ops.mkldnn._reorder_linear_weight(self.weight, 32) if _ONEDNN else self.weight
            )
        return _multiply(x, self._packed, self._base.bias)


class _MergedProduct(torch.autograd.Function):
    """`x @ (base + scale * up @ down).T`, with gradients for `x` and for the two factors."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, *factors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(weight, *((x, *factors) if factors else ()))
        ctx.scale = scale
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *adapter = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = _multiply(grad, weight.t()) if ctx.needs_input_grad[0] else None
        if not adapter:
            return grad_x, None, None, None
        x, down, up = (tensor.to(grad.dtype) for tensor in adapter)
        x, grad = x.flatten(0, -2), grad.flatten(0, -2)
        grad_down = _multiply(grad, up.t()).t() @ x
        grad_up = (_multiply(x, down).t() @ grad).t()
        return grad_x, None, None, None, grad_down.float() * ctx.scale, grad_up.float() * ctx.scale


def merge_linears(model: nn.Module) -> list[MergedLinear]:
    """Route each plain linear layer and plain LoRA layer through a `MergedLinear`."""
    merged = []
    for module in model.children():
        if type(module) is nn.Linear and not module.weight.requires_grad:
            layer = MergedLinear(module, None)
        elif not isinstance(module, lora.LoraLayer):
            merged += merge_linears(module)
            continue
        elif _is_plain_lora(module):
            layer = MergedLinear(module.base_layer, module)  # type: ignore[arg-type]
        else:
            continue
        module.forward = layer  # type: ignore[method-assign]
        merged.append(layer)
    return merged


def _is_plain_lora(module: lora.LoraLayer) -> bool:
    return (
        type(module.base_layer) is nn.Linear
        and not module.base_layer.weight.requires_grad
        and not (module.base_layer.bias is not None and module.base_layer.bias.requires_grad)
        and not module.lora_variant
        and not module.lora_bias["default"]
    )
