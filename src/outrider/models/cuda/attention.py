"""Flash attention, through the cache and over a prefix tree. Each is one launch, whatever it holds.

Queries and their gradient are dense `[heads, tokens, group, width]`, and keys and values `[heads, rows,
width]`. The output and its gradient are dense with the tokens first. Scores are kept in base 2.

In a tree's depth-first order, token i sees token j when `j <= i < ends[j]`, the end of j's subtree.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.models.attention import Attended, Layer
from outrider.models.cuda import launch, padded, parts

_LOG2_E = tl.constexpr(1.4426950408889634)
_SMALLEST_SIDE = 16


class Tiling(NamedTuple):
    """A program keeps a block of `held` rows, and goes through the other side's in blocks of `passed`."""

    held: int
    passed: int
    num_warps: int
    num_stages: int


def tiling(query: Tensor, backward: bool = False) -> Tiling:
    """Choose blocks that fit a small card's shared memory. An H100 gains little from larger ones."""
    row_bytes = padded(query.shape[-1]) * query.itemsize
    if row_bytes > 512 or query.dtype == torch.float32:
        return Tiling(32, 16, 4, 1) if row_bytes <= 1024 and not backward else Tiling(16, 16, 4, 1)
    if row_bytes > 256:
        return Tiling(32, 32, 4, 1) if backward else Tiling(64, 32, 4, 2)
    return Tiling(64, 64, 4, 2)


def _constants(layer: Layer, query: Tensor, tiles: Tiling) -> dict[str, Any]:
    heads, _, group, width = query.shape
    return {
        **{"HEADS": heads, "GROUP": group, "WIDTH": width, "PADDED": padded(width, _SMALLEST_SIDE)},
        **{"WINDOW": layer.window, "CAP": layer.softcap, "HELD": tiles.held, "PASSED": tiles.passed},
        **{"num_warps": tiles.num_warps, "num_stages": tiles.num_stages},
    }


def attend_cache(
    layer: Layer, query: Tensor, keys: Tensor, values: Tensor, output: Tensor, pieces: Tensor, decoding: bool
) -> None:
    """Each piece `(start, end, first, length)` has queries that are the last of `length` keys from `first`.

    It has at most `tiling(query).held` tokens. In `decoding` it has one, and a block holds its whole group.
    """
    heads, tokens, group, _ = query.shape
    tiles, members = tiling(query), padded(group, _SMALLEST_SIDE) if decoding else 1
    if decoding:
        tiles = tiles._replace(held=members, num_stages=tiles.num_stages + 1)
    grid, constants = (len(pieces), heads * parts(group, members)), _constants(layer, query, tiles)
    arguments = query, keys, values, output, pieces, tokens, keys.shape[1]
    launch(_attend_cache, grid, *arguments, MEMBERS=members, **constants)


class Tree:
    """A prefix tree's mask. Each block of queries visits only the blocks of keys that it sees some of."""

    def __init__(self, ends: Tensor, positions: Tensor) -> None:
        self._ends, self._positions = ends.int(), positions.int()
        self._visits: dict[tuple[int, int], Tensor] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Tensor:
        """Return the logarithm of each query's total weight, which the backward pass divides by."""
        totals = query.new_empty(query.shape[:-1], dtype=torch.float32)
        self._by_queries(_attend_tree, layer, tiling(query), query, key, value.contiguous(), output, totals)
        return totals

    def attend_backward(self, layer: Layer, saved: Attended, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value, output, totals = saved
        assert totals is not None
        grad, tiles = grad.transpose(0, 1).contiguous(), tiling(query, backward=True)
        grad_query, grad_key, grad_value, along = map(torch.empty_like, (query, key, value, totals))
        given = query, key, value, grad, totals, along
        self._by_queries(_query_gradient, layer, tiles, *given, output, grad_query)
        grid, mask = (len(key), parts(len(grad), tiles.held)), (self._ends, self._positions, len(grad))
        launch(_key_gradients, grid, *given, grad_key, grad_value, *mask, **_constants(layer, query, tiles))
        return grad_query, grad_key, grad_value

    def _by_queries(self, kernel: Any, layer: Layer, tiles: Tiling, query: Tensor, *tensors: Tensor) -> None:
        heads, tokens, group, _ = query.shape
        if tiles[:2] not in self._visits:
            self._visits[tiles[:2]] = self._list_visits(tiles.held, tiles.passed)
        visits = self._visits[tiles[:2]]
        mask = self._ends, self._positions, tokens, visits, visits.shape[1]
        launch(
            kernel, (heads * group, len(visits)), query, *tensors, *mask, **_constants(layer, query, tiles)
        )

    def _list_visits(self, queries: int, keys: int) -> Tensor:
        """Return a row for each block of queries: how many blocks of keys it sees, how many of those whole,
        and then their numbers. The whole ones come first, and need no mask."""
        tokens, device = len(self._ends), self._ends.device
        earliest, latest = (
            torch.nn.functional.pad(self._ends, (0, -tokens % keys)).view(-1, keys).aminmax(dim=1)
        )
        i, j = (
            torch.arange(0, tokens, queries, device=device)[:, None],
            torch.arange(0, tokens, keys, device=device),
        )
        seen, whole = (j < i + queries) & (i < latest), (j + keys <= i) & (i + queries <= earliest)
        order = (seen.byte() + whole).argsort(dim=1, descending=True, stable=True)
        return torch.cat([seen.sum(1, keepdim=True), whole.sum(1, keepdim=True), order], 1).int()


@triton.jit
def _load(
    base: tl.tensor, rows: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(base + rows[:, None] * WIDTH + columns, inside[:, None] & (columns < WIDTH), 0)


@triton.jit
def _store(
    base: tl.tensor, rows: tl.tensor, inside: tl.tensor, block: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, block.shape[1])[None, :]
    tl.store(base + rows[:, None] * WIDTH + columns, block, inside[:, None] & (columns < WIDTH))


@triton.jit
def _times(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _scores(left: tl.tensor, right: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the scores, and the slope of their cap."""
    scores, slope = tl.dot(left, tl.trans(right), input_precision="ieee"), 1.0
    if CAP > 0:
        tanh = 2 * tl.sigmoid(scores * (2 / CAP)) - 1
        scores, slope = CAP * tanh, 1 - tanh * tanh
    return scores * _LOG2_E, slope


@triton.jit
def _start(HELD: tl.constexpr, PADDED: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score starts finite, since a query may see nothing of its first blocks."""
    return (
        tl.zeros([HELD, PADDED], tl.float32),
        tl.full([HELD], -1e30, tl.float32),
        tl.zeros([HELD], tl.float32),
    )


@triton.jit
def _mix(
    mixed: tl.tensor, highest: tl.tensor, total: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take one more block of keys into the running softmax."""
    raised = tl.maximum(highest, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
    return _times(weights, values, mixed * shrink[:, None]), raised, total * shrink + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _attend_cache(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    pieces: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    MEMBERS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HELD: tl.constexpr,
    PASSED: tl.constexpr,
) -> None:
    piece, head = pieces + 4 * tl.program_id(0), tl.program_id(1) % HEADS
    start, end, length = (
        tl.load(piece).to(tl.int32),
        tl.load(piece + 1).to(tl.int32),
        tl.load(piece + 3).to(tl.int32),
    )
    first = (head.to(tl.int64) * rows + tl.load(piece + 2)) * WIDTH
    token = start + tl.arange(0, HELD) // MEMBERS
    member = tl.program_id(1) // HEADS * MEMBERS + tl.arange(0, HELD) % MEMBERS
    inside, position = (token < end) & (member < GROUP), (length - end + token)[:, None]
    queries = _load(query, (head * tokens + token) * GROUP + member, inside, WIDTH, PADDED)
    mixed, highest, total = _start(HELD, PADDED)
    oldest = tl.maximum(0, length - end + start - WINDOW + 1) if WINDOW else 0
    for at in range(oldest, length, PASSED):
        j = at + tl.arange(0, PASSED)
        sees = j[None, :] <= position
        if WINDOW:
            sees &= j[None, :] > position - WINDOW
        scores, _ = _scores(queries, _load(keys + first, j, j < length, WIDTH, PADDED), CAP)
        scores = tl.where(sees, scores, -float("inf"))
        mixed, highest, total = _mix(
            mixed, highest, total, scores, _load(values + first, j, j < length, WIDTH, PADDED)
        )
    total = tl.where(inside, total, 1)
    _store(output, (token * HEADS + head) * GROUP + member, inside, mixed / total[:, None], WIDTH)


@triton.jit
def _masked(
    scores: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    WINDOW: tl.constexpr,
) -> tl.tensor:
    sees = (j <= i) & (i < tl.load(ends + j, j < tokens, 0))
    if WINDOW:
        sees &= tl.load(positions + i, i < tokens, 0) - tl.load(positions + j, j < tokens, 0) < WINDOW
    return tl.where(sees, scores, -float("inf"))


@triton.jit(do_not_specialize=["tokens", "visits_stride"])
def _attend_tree(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    totals: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    visits: tl.tensor,
    visits_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HELD: tl.constexpr,
    PASSED: tl.constexpr,
) -> None:
    head, member = tl.program_id(0) // GROUP, tl.program_id(0) % GROUP
    i, first = tl.program_id(1) * HELD + tl.arange(0, HELD), head * tokens * WIDTH
    own, inside = (head * tokens + i) * GROUP + member, i < tokens
    queries = _load(query, own, inside, WIDTH, PADDED)
    mixed, highest, total = _start(HELD, PADDED)
    visits += tl.program_id(1) * visits_stride
    whole = 0 if WINDOW else tl.load(visits + 1)
    for visit in range(tl.load(visits)):
        j = tl.load(visits + 2 + visit) * PASSED + tl.arange(0, PASSED)
        scores, _ = _scores(queries, _load(key + first, j, j < tokens, WIDTH, PADDED), CAP)
        if visit >= whole:
            scores = _masked(scores, i[:, None], j[None, :], ends, positions, tokens, WINDOW)
        mixed, highest, total = _mix(
            mixed, highest, total, scores, _load(value + first, j, j < tokens, WIDTH, PADDED)
        )
    total = tl.where(inside, total, 1)
    tl.store(totals + own, highest + tl.log2(total), inside)
    _store(output, i * HEADS * GROUP + tl.program_id(0), inside, mixed / total[:, None], WIDTH)


@triton.jit(do_not_specialize=["tokens", "visits_stride"])
def _query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    totals: tl.tensor,
    along: tl.tensor,
    output: tl.tensor,
    grad_query: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    visits: tl.tensor,
    visits_stride: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HELD: tl.constexpr,
    PASSED: tl.constexpr,
) -> None:
    """This also writes `along`, each output's product with its gradient, which the keys' gradient needs."""
    head, member = tl.program_id(0) // GROUP, tl.program_id(0) % GROUP
    i, first = tl.program_id(1) * HELD + tl.arange(0, HELD), head * tokens * WIDTH
    own, out, inside = (head * tokens + i) * GROUP + member, i * HEADS * GROUP + tl.program_id(0), i < tokens
    queries, grads = _load(query, own, inside, WIDTH, PADDED), _load(grad, out, inside, WIDTH, PADDED)
    product = tl.sum(grads.to(tl.float32) * _load(output, out, inside, WIDTH, PADDED).to(tl.float32), 1)
    tl.store(along + own, product, inside)
    total, found = tl.load(totals + own, inside, 0), tl.zeros([HELD, PADDED], tl.float32)
    visits += tl.program_id(1) * visits_stride
    whole = 0 if WINDOW else tl.load(visits + 1)
    for visit in range(tl.load(visits)):
        j = tl.load(visits + 2 + visit) * PASSED + tl.arange(0, PASSED)
        keys = _load(key + first, j, j < tokens, WIDTH, PADDED)
        values = _load(value + first, j, j < tokens, WIDTH, PADDED)
        scores, slope = _scores(queries, keys, CAP)
        if visit >= whole:
            scores = _masked(scores, i[:, None], j[None, :], ends, positions, tokens, WINDOW)
        grad_weights = tl.dot(grads, tl.trans(values), input_precision="ieee")
        found = _times(
            tl.exp2(scores - total[:, None]) * (grad_weights - product[:, None]) * slope, keys, found
        )
    _store(grad_query, own, inside, found, WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def _key_gradients(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    totals: tl.tensor,
    along: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    ends: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
    HELD: tl.constexpr,
    PASSED: tl.constexpr,
) -> None:
    """One program sums all that a block of keys gets, in a fixed order, so a run repeats bit for bit."""
    head, start = tl.program_id(0), tl.program_id(1) * HELD
    j = start + tl.arange(0, HELD)
    own, inside = head * tokens + j, j < tokens
    keys, values = _load(key, own, inside, WIDTH, PADDED), _load(value, own, inside, WIDTH, PADDED)
    for_keys, for_values = tl.zeros([HELD, PADDED], tl.float32), tl.zeros([HELD, PADDED], tl.float32)
    own_ends = tl.load(ends + j, inside, 0)
    all_seen_until = 0 if WINDOW else tl.min(own_ends)
    for step in range(tl.cdiv(tl.max(own_ends) - start, PASSED) * GROUP):
        first, member = start + step // GROUP * PASSED, step % GROUP
        i = first + tl.arange(0, PASSED)
        asking = (head * tokens + i) * GROUP + member
        queries = _load(query, asking, i < tokens, WIDTH, PADDED)
        grads = _load(grad, (i * HEADS + head) * GROUP + member, i < tokens, WIDTH, PADDED)
        scores, slope = _scores(keys, queries, CAP)
        if (first < start + HELD) | (first + PASSED > all_seen_until):
            scores = _masked(scores, i[None, :], j[:, None], ends, positions, tokens, WINDOW)
        weights = tl.exp2(scores - tl.load(totals + asking, i < tokens, 0)[None, :])
        for_values = _times(weights, grads, for_values)
        grad_weights = tl.dot(values, tl.trans(grads), input_precision="ieee")
        grad_scores = weights * (grad_weights - tl.load(along + asking, i < tokens, 0)[None, :]) * slope
        for_keys = _times(grad_scores, queries, for_keys)
    _store(grad_key, own, inside, for_keys, WIDTH)
    _store(grad_value, own, inside, for_values, WIDTH)
