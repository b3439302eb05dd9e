"""RMS norm, rotary position encoding and the gate: each by a Triton or C kernel, or else by PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from outrider.models import cuda
from outrider.models.native import Kernels, kernels_for


class Normed(NamedTuple):
    """`unit` is the input times `factor`, which is in fp32."""

    unit: Tensor
    factor: Tensor


def normalise(x: Tensor, epsilon: float, out: Tensor | None = None) -> Normed:
    x, out = x.contiguous(), x.new_empty(x.shape) if out is None else out
    factor = x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    if cuda.has_kernels(x.device):
        cuda.elementwise.normalise(x, epsilon, out, factor)
    elif kernels := _dense_kernels(x, out):
        kernels.run("normalise", factor.numel(), x.shape[-1], x, out, factor, float(epsilon))
    else:
        torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32, out=factor)
        torch.mul(x, factor.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_(), out=out)
    return Normed(out, factor)


def normalise_backward(grad: Tensor, normed: Normed, add_to: Tensor) -> None:
    """Add the gradient of the norm's input to `add_to`. This may overwrite `grad`."""
    if cuda.has_kernels(grad.device):
        cuda.elementwise.normalise_backward(grad, *normed, add_to)
    elif kernels := _dense_kernels(grad, *normed, add_to):
        kernels.run("normalise_backward", normed.factor.numel(), grad.shape[-1], grad, *normed, add_to)
    else:
        along = (grad * normed.unit).sum(-1, keepdim=True)
        add_to.addcmul_(grad.addcmul_(normed.unit, along, value=-1 / grad.shape[-1]), normed.factor)


class HeadNorm(NamedTuple):
    """Qwen3 norms each head of the queries and keys before it rotates them."""

    gain: Tensor
    epsilon: float


class Rotation(NamedTuple):
    """Both are `[tokens, 1, width]`, and repeat themselves in their second half.

    It turns each pair of a head's first and second half, in `[heads, tokens, group, width]`.
    """

    cos: Tensor
    sin: Tensor

    def turn(self, x: Tensor, out: Tensor, norm: HeadNorm | None, keep: bool) -> Normed | None:
        """Return what the norm's backward pass needs, at least if it is to `keep` that."""
        if cuda.has_kernels(x.device):
            normed = None
            if norm and keep:
                normed = Normed(torch.empty_like(out), out.new_empty(out.shape[:-1], dtype=torch.float32))
            cuda.elementwise.turn(x, out, self, norm, normed)
            return normed
        normed = normalise(x, norm.epsilon) if norm else None
        self._rotate(normed.unit * norm.gain if norm and normed else x, out, 1.0)
        return normed

    def turn_backward(self, grad: Tensor, out: Tensor, norm: HeadNorm | None, normed: Normed | None) -> None:
        if cuda.has_kernels(grad.device):
            cuda.elementwise.turn(out, grad, self, norm, normed, backward=True)
            return
        self._rotate(grad, out, -1.0)
        if norm and normed:
            normalise_backward(out * norm.gain, normed, add_to=out.zero_())

    def _rotate(self, x: Tensor, out: Tensor, sign: float) -> None:
        half = x.shape[-1] // 2
        if (kernels := _dense_kernels(*self)) and x.stride(-1) == out.stride(-1) == 1:
            kernels.run("turn", *x.shape, x, *x.stride()[:3], out, *out.stride()[:3], *self, sign)
        else:
            torch.mul(x, self.cos, out=out)
            out[..., :half].addcmul_(x[..., half:], self.sin[..., :half], value=-sign)
            out[..., half:].addcmul_(x[..., :half], self.sin[..., half:], value=sign)


def gate(gate_and_up: Tensor, out: Tensor) -> Tensor:
    if cuda.has_kernels(out.device):
        cuda.elementwise.gate(gate_and_up, out)
    elif kernels := _dense_kernels(gate_and_up, out):
        kernels.run("gate", *out.shape, gate_and_up, out)
    else:
        closed, up = gate_and_up.chunk(2, 1)
        torch.ops.aten.silu.out(closed, out=out).mul_(up)
    return out


def gate_backward(gate_and_up: Tensor, grad: Tensor) -> None:
    """Replace the gate's input with its gradient, and its output's gradient with that output."""
    if cuda.has_kernels(grad.device):
        cuda.elementwise.gate(gate_and_up, grad, backward=True)
    elif kernels := _dense_kernels(gate_and_up, grad):
        kernels.run("gate_backward", *grad.shape, gate_and_up, grad)
    else:
        closed, up = gate_and_up.chunk(2, 1)
        opened = torch.nn.functional.silu(closed)
        torch.ops.aten.silu_backward.grad_input(grad * up, closed, grad_input=closed)
        grad_up = grad * opened
        torch.mul(opened, up, out=grad)
        up.copy_(grad_up)


def _dense_kernels(*tensors: Tensor) -> Kernels | None:
    return kernels_for(tensors[0]) if all(tensor.is_contiguous() for tensor in tensors) else None
