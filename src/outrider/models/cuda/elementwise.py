"""A layer's element-wise steps and the loss, each in one pass over memory. Arithmetic is always fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.models.cuda import launch, padded, parts

_GATE_BLOCK, _TURN_BLOCK, _LOGITS_BLOCK = 1024, 1024, 8192


def normalise(x: Tensor, epsilon: float, out: Tensor, factor: Tensor) -> None:
    width = x.shape[-1]
    launch(_normalise, (factor.numel(),), x, out, factor, epsilon, width, padded(width))


def normalise_backward(grad: Tensor, unit: Tensor, factor: Tensor, total: Tensor) -> None:
    width = grad.shape[-1]
    launch(_normalise_backward, (factor.numel(),), grad, unit, factor, total, width, padded(width))


@triton.jit
def _normalise(
    x: tl.tensor,
    unit: tl.tensor,
    factor: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    values = tl.load(x + at, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon)
    tl.store(factor + row, scale)
    tl.store(unit + at, values * scale, inside)


@triton.jit
def _normalise_backward(
    grad: tl.tensor,
    unit: tl.tensor,
    factor: tl.tensor,
    total: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = row * WIDTH + columns, columns < WIDTH
    slopes, units = tl.load(grad + at, inside, 0).to(tl.float32), tl.load(unit + at, inside, 0).to(tl.float32)
    added = (slopes - units * (tl.sum(slopes * units) / WIDTH)) * tl.load(factor + row)
    tl.store(total + at, tl.load(total + at, inside, 0).to(tl.float32) + added, inside)


def turn(
    flat: Tensor,
    turned: Tensor,
    rotation: tuple[Tensor, Tensor],
    norm: tuple[Tensor, float] | None,
    normed: tuple[Tensor, Tensor] | None,
    backward: bool = False,
) -> None:
    """Norm each head if there is a `norm`, a gain and an epsilon, and rotate it.

    Both are `[heads, tokens, group, width]`. `turned` is dense, and in `flat` a token's heads lie side by
    side. Going `backward`, `flat` is written. `normed` keeps the unit vectors and their factors for that.
    """
    heads, tokens, group, width = turned.shape
    (gain, epsilon), half = norm or (None, 0.0), padded(width // 2)
    rows = max(1, _TURN_BLOCK // half)
    launch(
        _turn,
        (parts(heads * tokens * group, rows),),
        flat,
        *(turned, *rotation, gain, *(normed or (None, None)), epsilon, tokens, flat.stride(1)),
        *(heads, group, width // 2, half, rows, backward),
    )


@triton.jit(do_not_specialize=["tokens"])
def _turn(
    flat: tl.tensor,
    turned: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    gain: tl.tensor,
    unit: tl.tensor,
    factor: tl.tensor,
    epsilon: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = (row // (HEADS * GROUP)).to(tl.int64), row % (HEADS * GROUP)
    inside = (token < tokens) & (columns < HALF)
    flat += token * token_stride + head * 2 * HALF + columns
    turned += ((head // GROUP * tokens + token) * GROUP + head % GROUP) * 2 * HALF + columns
    cosine = tl.load(cos + token * 2 * HALF + columns, inside, 0).to(tl.float32)
    sine = tl.load(sin + token * 2 * HALF + columns, inside, 0).to(tl.float32)
    if gain is not None:
        gain_a, gain_b = _halves(gain + columns, columns < HALF, HALF)
    if unit is not None:
        unit += row.to(tl.int64) * 2 * HALF + columns

    if BACKWARD:
        a, b = _halves(turned, inside, HALF)
        a, b = a * cosine + b * sine, b * cosine - a * sine
        if gain is not None:
            unit_a, unit_b = _halves(unit, inside, HALF)
            a, b, scale = a * gain_a, b * gain_b, tl.load(factor + row, token < tokens, 0)
            along = tl.sum(a * unit_a + b * unit_b, 1, keep_dims=True) / (2 * HALF)
            a, b = (a - unit_a * along) * scale, (b - unit_b * along) * scale
        _store_halves(flat, a, b, inside, HALF)
    else:
        a, b = _halves(flat, inside, HALF)
        if gain is not None:
            scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + epsilon)
            a, b = a * scale, b * scale
            if unit is not None:
                _store_halves(unit, a, b, inside, HALF)
                tl.store(factor + row, scale, token < tokens)
            a, b = a * gain_a, b * gain_b
        _store_halves(turned, a * cosine - b * sine, b * cosine + a * sine, inside, HALF)


@triton.jit
def _halves(at: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at, inside, 0).to(tl.float32), tl.load(at + HALF, inside, 0).to(tl.float32)


@triton.jit
def _store_halves(at: tl.tensor, a: tl.tensor, b: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(at, a, inside)
    tl.store(at + HALF, b, inside)


def gate(gate_and_up: Tensor, other: Tensor, backward: bool = False) -> None:
    """Write the output to `other`. Going `backward` it holds its gradient, and the inputs get theirs."""
    rows, width = other.shape
    launch(_gate, (rows, parts(width, _GATE_BLOCK)), gate_and_up, other, width, _GATE_BLOCK, backward)


@triton.jit
def _gate(
    gate_and_up: tl.tensor, other: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BACKWARD: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inputs, output, inside = (
        gate_and_up + 2 * row * WIDTH + columns,
        other + row * WIDTH + columns,
        columns < WIDTH,
    )
    closed, up = _halves(inputs, inside, WIDTH)
    sigmoid = tl.sigmoid(closed)
    opened = closed * sigmoid
    if BACKWARD:
        grad = tl.load(output, inside, 0).to(tl.float32)
        _store_halves(inputs, grad * up * (sigmoid + opened * (1 - sigmoid)), grad * opened, inside, WIDTH)
    tl.store(output, opened * up, inside)


def cross_entropy(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    """Return the tokens' log-probabilities, and turn the logits into probabilities less the tokens' ones."""
    chosen = logits.new_empty(len(logits), dtype=torch.float32)
    arguments = logits, tokens.contiguous(), chosen, 1 / temperature, logits.shape[1], _LOGITS_BLOCK
    launch(_cross_entropy, (len(logits),), *arguments, num_warps=16)
    return chosen


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    sharpness: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    token, highest, total, own = tl.load(tokens + row), -float("inf"), 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, -float("inf")).to(tl.float32) * sharpness
        raised = tl.maximum(highest, tl.max(values))
        total = total * tl.exp(highest - raised) + tl.sum(tl.exp(values - raised))
        own += tl.sum(tl.where(columns == token, values, 0))
        highest = raised
    tl.store(chosen + row, own - highest - tl.log(total))
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < WIDTH, 0).to(tl.float32) * sharpness
        excess = tl.exp(values - highest) / total - tl.where(columns == token, 1.0, 0.0)
        tl.store(logits + columns, excess, columns < WIDTH)
