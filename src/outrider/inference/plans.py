"""How a sampling pass attends through the cache: by a Triton or C kernel, or else by PyTorch's operators."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from outrider.models import cuda
from outrider.models.attention import Layer, attend_causally, capped, cut_chains, on_card
from outrider.models.cache import SlotCache, copy_rows
from outrider.models.native import Pieces

_BRIDGED_GAP = 3


@dataclass(frozen=True)
class Fill:
    """Compute positions `start` to `end` of a slot, after copying the earlier ones from `source`."""

    slot: int
    source: int
    start: int
    end: int


class PrefillPlan:
    """Fills act as if in order, so one may copy what an earlier one computes. A slot has at most one."""

    def __init__(self, cache: SlotCache, fills: Sequence[Fill]) -> None:
        self._cache, self._chains, capacity = cache, list[tuple[int, int, int, int]](), cache.capacity
        # Where each position of a slot comes from: a row of the cache, or else `~token` of this pass.
        origins: dict[int, np.ndarray] = {}
        end = 0
        for fill in fills:
            start, end = end, end + fill.end - fill.start
            self._chains.append((start, end, fill.slot * capacity, fill.end))
            held = origins.get(fill.source, fill.source * capacity + np.arange(fill.start))
            origins[fill.slot] = np.concatenate([held[: fill.start], ~np.arange(start, end)])
        origin = np.concatenate(list(origins.values()))
        rows = np.concatenate([slot * capacity + np.arange(len(each)) for slot, each in origins.items()])
        is_new, is_copied = origin < 0, (origin >= 0) & (origin != rows)
        self._copied = cuda.sent(np.stack([origin[is_copied], rows[is_copied]]), cache.device)
        self._tokens, self._rows = cuda.sent(np.stack([~origin[is_new], rows[is_new]]), cache.device)
        self._card_pieces: dict[int, Tensor] = {}

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._chains)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        keys, values = self._cache.layers[layer.number]
        for stored, computed in (keys, key), (values, value):
            if self._copied.numel():
                copy_rows(stored, *self._copied)
            is_shared = len(self._rows) > computed.shape[1]
            stored.index_copy_(
                1, self._rows, computed.index_select(1, self._tokens) if is_shared else computed
            )
        if on_card(query, value):
            if (size := cuda.attention.tiling(query).held) not in self._card_pieces:
                self._card_pieces[size] = cuda.sent(cut_chains(self._chains, size), query.device)
            cuda.attention.attend_cache(layer, query, keys, values, output, self._card_pieces[size], False)
        elif Pieces.can_serve(layer, query, value):
            self._pieces.attend(layer, query, keys, values, output)
        else:
            for start, end, first, length in self._chains:
                seen = slice(None), slice(first, first + length)
                attend_causally(layer, query[:, start:end], keys[seen], values[seen], output[:, start:end])


class DecodePlan:
    """One new token for each slot. With the card's kernel, the host never reads which those are."""

    def __init__(self, cache: SlotCache, slots: Tensor, positions: Tensor) -> None:
        self._cache, self._slots, tokens = cache, slots, torch.arange(len(slots), device=slots.device)
        self._chains = torch.stack([tokens, tokens + 1, slots * cache.capacity, positions + 1], 1)
        self._rows = self._chains[:, 2] + positions

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._chains.tolist())

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        keys, values = self._cache.layers[layer.number]
        keys.index_copy_(1, self._rows, key)
        values.index_copy_(1, self._rows, value)
        if on_card(query, value):
            cuda.attention.attend_cache(layer, query, keys, values, output, self._chains, True)
        elif Pieces.can_serve(layer, query, value):
            self._pieces.attend(layer, query, keys, values, output)
        else:
            self._attend_plainly(layer, query, self._cache.by_slot(keys), self._cache.by_slot(values), output)

    @cached_property
    def _runs(self) -> list[tuple[slice, Tensor]]:
        """Return each run of neighbouring slots, with how long before its slot's query each key came."""
        slots, runs = np.array(self._slots.tolist()), []
        lengths = np.ones(len(self._cache.tokens) + 1, dtype=int)
        lengths[slots] = self._chains[:, 3].tolist()
        slots = np.sort(slots[slots < len(self._cache.tokens)])
        for run in np.split(slots, np.flatnonzero(np.diff(slots) > _BRIDGED_GAP) + 1):
            rows = slice(int(run[0]), int(run[-1]) + 1)
            ages = lengths[rows, None, None] - 1 - np.arange(lengths[rows].max())
            runs.append((rows, cuda.sent(ages, self._cache.device)))
        return runs

    def _attend_plainly(
        self, layer: Layer, query: Tensor, keys: Tensor, values: Tensor, output: Tensor
    ) -> None:
        """Neighbouring slots attend in one batched multiply."""
        heads, _, group, width = query.shape
        queries = query.new_zeros(heads, keys.shape[1] + 1, group, width).index_copy_(1, self._slots, query)
        mixed = query.new_zeros(*queries.shape[:-1], values.shape[-1])
        for rows, ages in self._runs:
            seen = slice(None), rows, slice(ages.shape[-1])
            hidden = (ages < 0) | (ages >= layer.window) if layer.window else ages < 0
            # Head by head, each operand is a plain view, which a multiply need not copy first.
            for head, (own_keys, own_values) in enumerate(zip(keys[seen], values[seen], strict=True)):
                scores = capped(layer, torch.bmm(queries[head, rows], own_keys.mT))
                torch.bmm(
                    scores.masked_fill_(hidden, -torch.inf).softmax(-1), own_values, out=mixed[head, rows]
                )
        output.copy_(mixed.index_select(1, self._slots))
