"""The key-value cache: preallocated slots that remember their tokens, and the plans that use them.

A slot outlives its request, so an episode's next turn finds its history there. A prefix that another
slot holds is copied instead of computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.policies.attention import attend_causally, empty_output

_EMPTY = -1
_ROUNDING = 64
_BRIDGED_GAP = 3


class SlotCache:
    """Keys and values `[slots, heads, capacity, width]` for each layer, within a memory budget."""

    def __init__(self, bytes_per_token: int, budget: int) -> None:
        self._budget_tokens = budget // bytes_per_token
        self.tokens = np.full((0, 0), _EMPTY)
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def grow(self, slots: int, length: int, keep: int) -> bool:
        """Hold `length` tokens in up to `slots` slots. Refuse if that would cost one of the first `keep`."""
        old_slots, capacity = self.tokens.shape
        if length > capacity:
            capacity = -(-max(length, capacity * 5 // 4) // _ROUNDING) * _ROUNDING
        slots = max(1, min(max(slots, old_slots), self._budget_tokens // capacity))
        if slots < keep:
            return False
        if (slots, capacity) != self.tokens.shape:
            old, self.tokens = self.tokens[:slots], np.full((slots, capacity), _EMPTY)
            self.tokens[: len(old), : old.shape[1]] = old
            for layer, (keys, values) in self._layers.items():
                self._layers[layer] = self._resized(keys), self._resized(values)
        return True

    def shared_lengths(self, prompt: Sequence[int]) -> np.ndarray:
        """Count, for each slot, the leading tokens that it shares with the prompt."""
        differs = self.tokens[:, : len(prompt)] != np.asarray(prompt)
        return np.where(differs.any(axis=1), differs.argmax(axis=1), len(prompt))

    def lengths(self) -> np.ndarray:
        return np.asarray((self.tokens != _EMPTY).sum(axis=1))

    def assign(self, slot: int, prompt: Sequence[int]) -> None:
        self.tokens[slot] = _EMPTY
        self.tokens[slot, : len(prompt)] = prompt

    def layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = self._resized(key[None, :, :0]), self._resized(value[None, :, :0])
        return self._layers[layer]

    def _resized(self, old: Tensor) -> Tensor:
        slots, capacity = self.tokens.shape
        # Zeros, since a masked NaN would still spoil a product.
        new = old.new_zeros(slots, old.shape[1], capacity, old.shape[3])
        new[: len(old), :, : old.shape[2]] = old[:slots]
        return new


@dataclass(frozen=True)
class Fill:
    """Compute positions `start` to `end` of a slot, after copying the earlier ones from `source`."""

    slot: int
    source: int
    start: int
    end: int


@dataclass(frozen=True)
class PrefillPlan:
    """Fills run in order within each layer, so one may copy what an earlier one has just computed."""

    cache: SlotCache
    fills: Sequence[Fill]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.cache.layer(layer, key, value)
        output, offset = empty_output(query, value), 0
        for fill in self.fills:
            new = slice(offset, offset + fill.end - fill.start)
            for stored, computed in (keys, key), (values, value):
                if fill.source != fill.slot:
                    stored[fill.slot, :, : fill.start] = stored[fill.source, :, : fill.start]
                stored[fill.slot, :, fill.start : fill.end] = computed[:, new]
            seen = fill.slot, slice(None), slice(fill.end)
            attend_causally(query[:, new], keys[seen], values[seen], output[:, new])
            offset = new.stop
        return output


class DecodePlan:
    """One new token for each slot. Neighbouring slots attend in one batched multiply, in place."""

    def __init__(self, cache: SlotCache, slots: Sequence[int], positions: Sequence[int], dtype: torch.dtype):
        self._cache = cache
        self._slots, self._positions = torch.tensor(slots), torch.tensor(positions)
        count, capacity = cache.tokens.shape
        last = torch.zeros(count, dtype=torch.long).index_put_((self._slots,), self._positions)
        ordered = np.sort(slots)
        self._runs: list[tuple[slice, Tensor]] = []
        for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > _BRIDGED_GAP) + 1):
            rows = slice(int(run[0]), int(run[-1]) + 1)
            length = int(last[rows].max()) + 1
            # A bf16 multiply copies a sliced operand first, which costs more than reading the spare part.
            if dtype == torch.bfloat16 and 3 * length > capacity:
                length = capacity
            unseen = torch.arange(length) > last[rows, None, None, None]
            self._runs.append((rows, torch.zeros(unseen.shape, dtype=dtype).masked_fill_(unseen, -torch.inf)))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.layer(layer, key, value)
        keys[self._slots, :, self._positions] = key.transpose(0, 1)
        values[self._slots, :, self._positions] = value.transpose(0, 1)
        heads, _, group, width = query.shape
        queries = query.new_zeros(len(keys), heads, group, width)
        queries[self._slots] = query.transpose(0, 1)
        output = query.new_empty(len(keys), heads, group, values.shape[-1])
        for rows, mask in self._runs:
            length = mask.shape[-1]
            scores = (queries[rows] @ keys[rows, :, :length].mT).add_(mask)
            output[rows] = scores.softmax(-1) @ values[rows, :, :length]
        return output[self._slots].transpose(0, 1)
