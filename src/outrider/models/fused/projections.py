"""Linear layers that read the same input, with their adapters, as one product."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from outrider.models import quantised
from outrider.models.matmul import Matrix, linear

Gradients = dict[Tensor, Tensor]
"""The gradient of each of the adapter's factors."""


class _Adapter(NamedTuple):
    rows: slice
    down: Tensor
    up: Tensor
    scale: float


class Projection(ABC):
    """`gain` is that of the norm before it. Call `refresh` after the adapters change."""

    def __init__(self, layers: Sequence[Any], gain: Tensor | None = None) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        ends = list(accumulate(base.out_features for base in bases))
        self._bases = [
            (slice(end - base.out_features, end), base) for end, base in zip(ends, bases, strict=True)
        ]
        self._adapters = [
            _Adapter(rows, *_factors(layer), layer.scaling["default"])
            for (rows, _), layer in zip(self._bases, layers, strict=True)
            if isinstance(layer, lora.Linear)
        ]
        self._gain = gain
        self._bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
        self.width = ends[-1]
        self.factors = [factor for adapter in self._adapters for factor in (adapter.down, adapter.up)]

    @abstractmethod
    def refresh(self) -> None: ...

    def drop_packed(self) -> None:  # noqa: B027
        """Free what only sampling needs."""

    @abstractmethod
    def apply(self, x: Tensor, out: Tensor, sampling: bool) -> Tensor:
        """Return the product, which may or may not be in `out`."""

    @abstractmethod
    def add_to(self, total: Tensor, x: Tensor, sampling: bool) -> None: ...

    @abstractmethod
    def input_gradient(self, grad: Tensor, out: Tensor) -> Tensor: ...

    def adapter_gradients(self, x: Tensor, grad: Tensor) -> Gradients:
        """Siblings share the two products that read `x`."""
        if not self._adapters:
            return {}
        gain = 1.0 if self._gain is None else self._gain
        downs = torch.cat([adapter.down for adapter in self._adapters]).mul_(gain).to(x.dtype)
        ranks = [len(adapter.down) for adapter in self._adapters]
        lowered, grad_lowered, gradients = (x @ downs.T.contiguous()).split(ranks, 1), [], {}
        for (rows, _, up, scale), low in zip(self._adapters, lowered, strict=True):
            grad_lowered.append(grad[:, rows] @ (up * scale).to(x.dtype))
            gradients[up] = (low.T @ grad[:, rows]).T.float().contiguous().mul_(scale)
        grad_downs = (torch.cat(grad_lowered, 1).T @ x).float().mul_(gain).split(ranks)
        return gradients | dict(zip(self.factors[::2], grad_downs, strict=True))


class Merged(Projection):
    """One matrix, with the adapters and the gain merged in. One multiply replaces up to nine.

    It is rebuilt from the untouched base after each update, so rounding never accumulates.
    """

    def __init__(self, layers: Sequence[Any], gain: Tensor | None = None) -> None:
        super().__init__(layers, gain)
        base = self._bases[0][1]
        self.matrix = Matrix(base.weight.new_empty(self.width, base.in_features))

    def drop_packed(self) -> None:
        self.matrix.drop_packed()

    def refresh(self) -> None:
        self.matrix.drop_packed()
        weight = self.matrix.weight
        merged = weight if weight.dtype == torch.float32 else torch.empty_like(weight, dtype=torch.float32)
        for rows, base in self._bases:
            merged[rows] = base.weight
        for rows, down, up, scale in self._adapters:
            merged[rows].addmm_(up, down, alpha=scale)
        if self._gain is not None:
            merged.mul_(self._gain)
        elif self._adapters and merged is not weight:
            _round_without_bias(merged)
        weight.copy_(merged)

    def apply(self, x: Tensor, out: Tensor, sampling: bool) -> Tensor:
        product = self.matrix.multiply(x, out, sampling)
        return product if self._bias is None else product.add_(self._bias)

    def add_to(self, total: Tensor, x: Tensor, sampling: bool) -> None:
        self.matrix.add_product(total, x, sampling)
        if self._bias is not None:
            total.add_(self._bias)

    def input_gradient(self, grad: Tensor, out: Tensor) -> Tensor:
        return linear(grad, self.matrix.weight.T, out)


class Unmerged(Projection):
    """The base weights as they are, which may have 4 bits. It takes more multiplies, and no second copy."""

    def refresh(self) -> None:
        if not self._adapters:
            return
        downs = torch.cat([adapter.down for adapter in self._adapters])
        ups, column = downs.new_zeros(self.width, len(downs)), 0
        for rows, down, up, scale in self._adapters:
            ups[rows, column : column + len(down)] = scale * up
            column += len(down)
        dtype = quantised.compute_dtype(self._bases[0][1])
        self._downs, self._ups = downs.to(dtype), ups.to(dtype)

    def apply(self, x: Tensor, out: Tensor, sampling: bool) -> Tensor:
        x = x if self._gain is None else x * self._gain
        for rows, base in self._bases:
            quantised.multiply(x, base, out[:, rows])
        if self._adapters:
            out.addmm_(x @ self._downs.T, self._ups.T)
        return out if self._bias is None else out.add_(self._bias)

    def add_to(self, total: Tensor, x: Tensor, sampling: bool) -> None:
        total.add_(self.apply(x, torch.empty_like(total), sampling))

    def input_gradient(self, grad: Tensor, out: Tensor) -> Tensor:
        for rows, base in self._bases:
            out.addmm_(grad[:, rows], quantised.weight_of(base), beta=int(rows.start > 0))
        if self._adapters:
            out.addmm_(grad @ self._ups, self._downs)
        return out if self._gain is None else out.mul_(self._gain)


class Projections:
    """All of a model's, kept in step with its adapter."""

    def __init__(self, members: Sequence[Projection]) -> None:
        self.members = members
        self.is_current = self._was_sampling = False

    @torch.no_grad()
    def prepare(self, sampling: bool) -> bool:
        """Call this before each pass. Say whether it turns from sampling to training, or back."""
        has_turned, self._was_sampling = sampling != self._was_sampling, sampling
        for member in self.members if has_turned else ():
            member.drop_packed()
        for member in () if self.is_current else self.members:
            member.refresh()
        self.is_current = True
        return has_turned


class FusedLinear(lora.Linear):
    """PEFT's layer, whose own forward pass takes six more kernels and keeps a copy of each input in fp32."""

    projection: Projection | None = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (projection := self.projection) is None:
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if torch.is_grad_enabled():
            product: Tensor = _Adapted.apply(projection, rows, *projection.factors)
        else:
            product = projection.apply(rows, rows.new_empty(len(rows), projection.width), sampling=True)
        return product.view(*x.shape[:-1], projection.width)


def use_fused_linear(config: LoraConfig) -> None:
    """Have PEFT adapt linear layers with ours, by its documented hook for custom LoRA layers."""

    def make(layer: nn.Module, adapter: str, **settings: Any) -> FusedLinear | None:
        if settings.get("parameter_name"):  # A weight that is adapted by name, as an expert's is.
            return None
        config.fan_in_fan_out = False  # As PEFT does for a linear layer.
        return FusedLinear(layer, adapter, **settings)

    config._register_custom_module({nn.Linear: make})  # type: ignore[dict-item]


class FusedAdapters:
    """LoRA for stock layers of any architecture: each adapted linear layer becomes one projection."""

    def __init__(self, network: Any, merged: bool) -> None:
        self._layers = [
            each for each in network.modules() if isinstance(each, FusedLinear) and is_plain_lora(each)
        ]
        self.projections = Projections([(Merged if merged else Unmerged)([layer]) for layer in self._layers])

    def switch(self, is_on: bool) -> None:
        """It stays on between passes, since a recomputed layer runs again during the backward one."""
        for layer, projection in zip(self._layers, self.projections.members, strict=True):
            layer.projection = projection if is_on else None


def is_plain_lora(layer: nn.Module) -> bool:
    """Say whether this is a frozen linear layer, with at most a plain LoRA adapter."""
    base = getattr(layer, "base_layer", layer)
    is_linear = type(base) is nn.Linear or quantised.is_quantised(base)
    if not is_linear or any(weight.requires_grad for weight in base.parameters()):
        return False
    is_ours = isinstance(layer, FusedLinear) and not (layer.lora_variant or layer.lora_bias["default"])
    return is_ours or layer is base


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


def _round_without_bias(matrix: Tensor) -> None:
    """Round to bf16, up or down by a fixed dither.

    With no gain the base weights are bf16 already, so rounding to the nearest would undo a small update.
    """
    rows, columns = _dither(*matrix.shape, matrix.device)
    matrix.view(torch.int32).add_(rows[:, None] ^ columns).bitwise_and_(-(1 << 16))


@cache
def _dither(rows: int, columns: int, device: torch.device) -> tuple[Tensor, ...]:
    numbers = np.random.default_rng(0).integers(1 << 16, size=rows + columns, dtype=np.int32)
    return tuple(torch.from_numpy(numbers).to(device).split([rows, columns]))


def _factors(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight
