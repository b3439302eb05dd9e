"""The cache: preallocated slots of keys, values and recurrent states, which remember their tokens.

A slot outlives its request, so an episode's next turn finds its history there. A prefix that another
slot holds is copied instead of computed.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from outrider.models.attention import Layer
from outrider.models.cuda import sent
from outrider.models.pages import mapped_zeros

_EMPTY = -1
_ROUNDING = 64


class StatesOnly(DynamicCache):
    """Transformers' cache for a pass's recurrent layers. It lets keys and values through to the plan."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def places(self) -> list[tuple[dict[int, Tensor], int]]:
        """Return where each state `[batch, ...]` is held."""
        holders = (
            getattr(layer, kind, {}) for layer in self.layers for kind in ("conv_states", "recurrent_states")
        )
        return [(holder, key) for holder in holders for key, state in holder.items() if state is not None]


class Layout:
    """What a network keeps of a token. As the plan of a pass of one token, it finds that out."""

    def __init__(self, states: StatesOnly | None) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.states = states

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        if layer.number in self.layers:
            raise NotImplementedError("a layer attends more than once")
        self.layers[layer.number] = key.clone(), value.clone()
        output.copy_(value[:, :, None])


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
        # On a card, growing means recording the graphs again, so it is done by doubling.
        held, capacity, doubles = len(self.tokens), self.capacity, self.device.type == "cuda"
        slots = max(slots, 2 * held if doubles and slots > held else held)
        if length > capacity:
            capacity = -(-max(length, capacity * 5 // 4) // _ROUNDING) * _ROUNDING
            if doubles and self._slots_within_budget(2 * capacity) >= slots:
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

    def assign(self, slot: int, prompt: Sequence[int]) -> None:
        self.tokens[slot] = _EMPTY
        self.tokens[slot, : len(prompt)] = prompt

    def fork(self, sources: Sequence[int], slots: Sequence[int]) -> None:
        """Give each slot all that its source holds, even if that source is being replaced too."""
        self.tokens[slots] = self.tokens[sources]
        fork, position = np.nonzero(self.tokens[slots] != _EMPTY)
        pairs = np.array([sources, slots])
        rows = sent(pairs[:, fork] * self.capacity + position, self.device)
        for stored in chain.from_iterable(self.layers.values()):
            copy_rows(stored, *rows)
        old, new = sent(pairs, self.device)
        for state in self._states:
            state[new] = state[old]

    def clear_states(self, slots: Sequence[int]) -> None:
        cleared = sent(slots, self.device)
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


def copy_rows(stored: Tensor, sources: Tensor, rows: Tensor) -> None:
    stored.index_copy_(1, rows, stored.index_select(1, sources))
