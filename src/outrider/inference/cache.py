"""The engine's cache, and how a sampling pass attends through it.

It is made of preallocated slots of keys, values and recurrent states, which remember their tokens. A slot
outlives its request, so an episode's next turn finds its history there. A prefix that another slot holds is
copied instead of computed. A plan attends by a Triton or C kernel, or else by PyTorch's operators.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from outrider.devices import mapped_zeros, to_device
from outrider.models import cuda
from outrider.models.attention import Layer, Layout, StatesOnly, attend_causally, capped, cut_chains, on_card
from outrider.models.native import NativeAttention

_EMPTY = -1
_ROUNDING = 64
_BRIDGED_GAP = 3


class SlotCache:
    """Each layer's keys and values are `[heads, rows, width]`, with `capacity` rows to a slot.

    After the last slot comes one more row, and one more state, which a padded pass writes its padding to.
    """

    def __init__(self, layout: Layout, budget: int, device: torch.device) -> None:
        self.device, self._budget = device, budget
        self.tokens = np.full((0, 0), _EMPTY, dtype=np.int32)
        self.layers = dict(layout.layers)
        self._passed_states = copy.deepcopy(layout.states)
        places = self._passed_states.places() if self._passed_states is not None else []
        self._states = [holder[key] for holder, key in places]
        self._token_bytes = sum(each.nbytes for each in chain.from_iterable(self.layers.values()))
        # A pass works on a copy of its slots' states.
        self._state_bytes = 2 * sum(state.nbytes for state in self._states)

    @property
    def capacity(self) -> int:
        return int(self.tokens.shape[1])

    def grow(self, slots: int, length: int, keep: int) -> bool:
        """Hold `length` tokens in up to `slots` slots. Refuse if that would cost one of the first `keep`."""
        # Growing copies the cache, and on a card records the graphs again, so it is done by doubling.
        held, capacity = len(self.tokens), self.capacity
        slots = max(slots, 2 * held if self.device.type == "cuda" and slots > held else held)
        if length > capacity:
            capacity = -(-max(length, capacity * 5 // 4) // _ROUNDING) * _ROUNDING
            if self._slots_within_budget(2 * capacity) >= slots:
                capacity *= 2
        slots = max(1, min(slots, self._slots_within_budget(capacity)))
        if slots < keep:
            return False
        if (slots, capacity) != self.tokens.shape:
            old, self.tokens = self.tokens, np.full((slots, capacity), _EMPTY, dtype=np.int32)
            self.tokens[: len(old), : old.shape[1]] = old[:slots]
            for layer, (keys, values) in self.layers.items():
                self.layers[layer] = self._resized(keys, old.shape), self._resized(values, old.shape)
            for number, state in enumerate(self._states):
                self._states[number] = state.new_zeros(slots + 1, *state.shape[1:])
                self._states[number][: min(slots, len(old))] = state[: min(slots, len(old))]
        return True

    def by_slot(self, stored: Tensor) -> Tensor:
        return stored[:, :-1].view(len(stored), *self.tokens.shape, -1)

    def shared_lengths(self, prompt: Sequence[int]) -> np.ndarray:
        """Count, for each slot, the leading tokens that it shares with the prompt."""
        ids, lengths = np.asarray(prompt, dtype=np.int32), np.full(len(self.tokens), len(prompt))
        # Most slots differ early, so stretches that double in length are compared for those still alike.
        alike, start = np.arange(len(self.tokens)), 0
        while len(alike) and start < len(ids):
            end = min(len(ids), 2 * start + 256)
            differs = self.tokens[alike, start:end] != ids[start:end]
            parted = differs.any(axis=1)
            lengths[alike[parted]] = start + differs[parted].argmax(axis=1)
            alike, start = alike[~parted], end
        return lengths

    def histories(self, prompt: Sequence[int], lengths: np.ndarray) -> np.ndarray:
        """Keep the `lengths` of the slots whose tokens all begin the prompt, and make the others 0."""
        return np.where(self.shared_lengths(prompt) == lengths, lengths, 0)

    def lengths(self) -> np.ndarray:
        return np.asarray((self.tokens != _EMPTY).sum(axis=1))

    def assign(self, slot: int, tokens: Sequence[int], start: int = 0) -> None:
        """Replace all that a slot holds from `start` on."""
        self.tokens[slot, start:] = _EMPTY
        self.tokens[slot, start : start + len(tokens)] = tokens

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """Give each slot all that its source holds, even if that source is being replaced too."""
        self.tokens[slots] = self.tokens[sources]
        fork, position = np.nonzero(self.tokens[slots] != _EMPTY)
        pairs = np.array([sources, slots])
        rows = to_device(pairs[:, fork] * self.capacity + position, self.device)
        for stored in chain.from_iterable(self.layers.values()):
            _copy_rows(stored, *rows)
        old, new = to_device(pairs, self.device)
        for state in self._states:
            state[new] = state[old]

    def clear_states(self, slots: Sequence[int]) -> None:
        cleared = to_device(slots, self.device)
        for state in self._states:
            state.index_fill_(0, cleared, 0)

    @contextmanager
    def states_of(self, slots: Tensor) -> Iterator[StatesOnly]:
        """Lend a pass the recurrent states of its slots, and keep what it makes of them."""
        assert self._passed_states is not None
        places = list(zip(self._passed_states.places(), self._states, strict=True))
        for (holder, key), state in places:
            holder[key] = state.index_select(0, slots)
        yield self._passed_states
        for (holder, key), state in places:
            state.index_copy_(0, slots, holder[key])
            holder[key] = state[:0]

    def _slots_within_budget(self, capacity: int) -> int:
        return self._budget // (capacity * self._token_bytes + self._state_bytes)

    def _resized(self, old: Tensor, shape: tuple[int, ...]) -> Tensor:
        # Zeros, since a masked NaN would still spoil a product.
        new = mapped_zeros((len(old), self.tokens.size + 1, old.shape[2]), old)
        before, after = old[:, :-1].unflatten(1, shape)[:, : len(self.tokens)], self.by_slot(new)
        if old.is_cpu:  # A page costs nothing until it is written.
            for slot, length in enumerate(self.lengths()[: before.shape[1]]):
                after[:, slot, :length] = before[:, slot, :length]
        else:
            after[:, : before.shape[1], : shape[1]] = before
        return new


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
        self._copied = to_device(np.stack([origin[is_copied], rows[is_copied]]), cache.device)
        self._tokens, self._rows = to_device(np.stack([~origin[is_new], rows[is_new]]), cache.device)
        self._card_pieces: dict[int, Tensor] = {}

    @cached_property
    def _native(self) -> NativeAttention:
        return NativeAttention(self._chains)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        keys, values = self._cache.layers[layer.number]
        for stored, computed in (keys, key), (values, value):
            if self._copied.numel():
                _copy_rows(stored, *self._copied)
            is_shared = len(self._rows) > computed.shape[1]
            stored.index_copy_(
                1, self._rows, computed.index_select(1, self._tokens) if is_shared else computed
            )
        if on_card(query, value):
            if (size := cuda.attention.tiling(query).held) not in self._card_pieces:
                self._card_pieces[size] = to_device(cut_chains(self._chains, size), query.device)
            cuda.attention.attend_cache(layer, query, keys, values, output, self._card_pieces[size], False)
        elif NativeAttention.can_serve(layer, query, value):
            self._native.attend(layer, query, keys, values, output)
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
    def _native(self) -> NativeAttention:
        return NativeAttention(self._chains.tolist())

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        keys, values = self._cache.layers[layer.number]
        keys.index_copy_(1, self._rows, key)
        values.index_copy_(1, self._rows, value)
        if on_card(query, value):
            cuda.attention.attend_cache(layer, query, keys, values, output, self._chains, True)
        elif NativeAttention.can_serve(layer, query, value):
            self._native.attend(layer, query, keys, values, output)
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
            runs.append((rows, to_device(ages, self._cache.device)))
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


def _copy_rows(stored: Tensor, sources: Tensor, rows: Tensor) -> None:
    stored.index_copy_(1, rows, stored.index_select(1, sources))
