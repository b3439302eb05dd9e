"""Next-token logits for a changing batch of sequences, on the fast path or the plain one."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from outrider.devices import sizes, to_device
from outrider.inference.cache import DecodePlan, Fill, PrefillPlan, SlotCache
from outrider.inference.drafting import Drafter, Guess
from outrider.models.cuda.graphs import Graphs
from outrider.models.model import LanguageModel


@dataclass(eq=False)
class Stream:
    """A prompt and what has been sampled after it, which will never exceed `limit` tokens."""

    tokens: list[int]
    limit: int
    slot: int = -1
    plain_cache: dict[str, Any] | None = None
    draft: Sequence[int] = ()
    """Tokens that may come next, which the last pass has computed too."""


class Logits(NamedTuple):
    """Each stream's row of the table. Those after each token of its draft follow that row."""

    table: Tensor
    rows: Sequence[int]


class Decoder(Protocol):
    """Runs the model for the engine, and keeps what the streams have cached."""

    computed_tokens: int

    def room(self, joining: Sequence[Stream], running: Sequence[Stream], slots: int) -> int:
        """Say how many of the joining streams can start now, with up to `slots` in memory."""

    def prefill(self, joining: Sequence[Stream], running: Sequence[Stream]) -> Logits:
        """Start streams, and return the logits after each one's prompt."""

    def decode(self, running: Sequence[Stream]) -> Logits:
        """Return the logits after each stream's newest token, and after the draft that this gives it."""

    def accept(self, running: Sequence[Stream]) -> None:
        """Hear that tokens have been sampled from the last `decode`."""


def make_decoder(
    model: LanguageModel, cache_bytes: int, graphs: Graphs | None = None, drafts: bool = False
) -> Decoder:
    if not model.is_fast:
        return PlainDecoder(model)
    if model.is_recurrent:
        return RecurrentDecoder(model, cache_bytes, graphs)
    is_drafting = drafts and model.device.type == "cpu" and not graphs
    return (DraftingDecoder if is_drafting else FastDecoder)(model, cache_bytes, graphs)


class FastDecoder:
    """Computes each distinct prefix once, and decodes all streams in one pass.

    Streams with the same tokens share a slot and a row of the pass, until they sample different ones.
    """

    def __init__(self, model: LanguageModel, cache_bytes: int, graphs: Graphs | None = None) -> None:
        self._model, self._graphs = model, graphs
        self._cache = SlotCache(model.layout(), cache_bytes, model.device)
        self._prefill_tokens = sizes(model.device).prefill_tokens
        self._last_used: dict[int, int] = {}
        self._clock = count(1)
        self.computed_tokens = 0

    def room(self, joining: Sequence[Stream], running: Sequence[Stream], slots: int) -> int:
        # Streams that share a slot need one each as soon as they part.
        keep, before = max([len(running), *(stream.slot + 1 for stream in running)]), self._cache.tokens
        if not self._cache.grow(slots, max(stream.limit for stream in joining), keep):
            return 0
        if self._graphs and self._cache.tokens is not before:
            self._graphs.forget()
        return max(0, min(len(self._cache.tokens), slots) - len(running))

    def prefill(self, joining: Sequence[Stream], running: Sequence[Stream]) -> Logits:
        leaders, rows = _distinct(joining, lambda stream: tuple(stream.tokens))
        self._choose_slots(leaders, running)
        for stream, row in zip(joining, rows, strict=True):
            stream.slot = leaders[row].slot
        return Logits(self._read_prompts(leaders), rows)

    def decode(self, running: Sequence[Stream]) -> Logits:
        leaders, rows = self._part(running)
        return Logits(self._read_newest(leaders), rows)

    def accept(self, running: Sequence[Stream]) -> None:
        pass

    def _read_newest(self, leaders: Sequence[Stream]) -> Tensor:
        table = np.array([(stream.tokens[-1], len(stream.tokens) - 1, stream.slot) for stream in leaders]).T
        ids, positions, slots = table
        self._cache.tokens[slots, positions] = ids
        self.computed_tokens += len(leaders)
        if self._graphs:
            spare = len(self._cache.tokens)
            padded = np.tile([[0], [0], [spare]], min(_graph_rows(len(leaders)), spare))
            padded[:, : len(leaders)] = table
            return self._graphs.run(self._step, torch.from_numpy(padded))[: len(leaders)]
        return self._step(to_device(table.copy(), self._model.device))

    def _step(self, table: Tensor) -> Tensor:
        ids, positions, slots = table
        every = torch.arange(len(ids), device=ids.device)
        return self._model.logits(ids, positions, every, DecodePlan(self._cache, slots, positions))

    def _part(self, running: Sequence[Stream]) -> tuple[list[Stream], list[int]]:
        """Find the distinct streams. Of those that shared a slot, all but the first go on in a copy of it."""
        leaders, rows = _distinct(running, lambda each: (each.slot, len(each.tokens), each.tokens[-1]))
        firsts = {stream.slot: stream for stream in reversed(leaders)}
        if parting := [stream for stream in leaders if stream is not firsts[stream.slot]]:
            sources = [stream.slot for stream in parting]
            spare = self._longest_unused(set(range(len(self._cache.tokens))) - firsts.keys())
            for stream in parting:
                stream.slot = next(spare)
                self._last_used[stream.slot] = next(self._clock)
            self._cache.fork(sources, [stream.slot for stream in parting])
        for stream, row in zip(running, rows, strict=True):
            stream.slot = leaders[row].slot
        return leaders, rows

    def _longest_unused(self, free: set[int]) -> Iterator[int]:
        return iter(sorted(free, key=lambda slot: (self._last_used.get(slot, 0), slot)))

    def _choose_slots(self, joining: Sequence[Stream], running: Sequence[Stream]) -> None:
        """A stream returns to the slot that holds its history; the others take the longest unused."""
        lengths = self._cache.lengths()
        is_free = np.ones(len(lengths), dtype=bool)
        is_free[[stream.slot for stream in running]] = False
        for stream in joining:
            held = self._cache.histories(stream.tokens, lengths) * is_free
            stream.slot = int(held.argmax()) if held.any() else -1
            if stream.slot >= 0:
                is_free[stream.slot] = False
        spare = self._longest_unused(set(np.flatnonzero(is_free).tolist()))
        for stream in joining:
            if stream.slot < 0:
                stream.slot = next(spare)
            self._last_used[stream.slot] = next(self._clock)

    def _read_prompts(self, streams: Sequence[Stream]) -> Tensor:
        passes: list[list[tuple[Stream, Fill]]] = []
        space = 0
        for stream in streams:
            shared = self._cache.shared_lengths(stream.tokens)
            source = stream.slot if shared[stream.slot] == shared.max() else int(shared.argmax())
            # The last token is always computed, since its logits are not kept.
            start = min(int(shared[source]), len(stream.tokens) - 1)
            self._cache.assign(stream.slot, stream.tokens)
            while start < len(stream.tokens):
                if not space:
                    passes.append([])
                    space = self._prefill_tokens
                end = min(len(stream.tokens), start + space)
                passes[-1].append((stream, Fill(stream.slot, source, start, end)))
                space, source, start = space - (end - start), stream.slot, end
        return torch.cat([self._fill(fills) for fills in passes])

    def _fill(self, fills: Sequence[tuple[Stream, Fill]]) -> Tensor:
        ids: list[int] = []
        positions: list[int] = []
        ends = []
        for stream, fill in fills:
            ids += stream.tokens[fill.start : fill.end]
            positions += range(fill.start, fill.end)
            if fill.end == len(stream.tokens):
                ends.append(len(ids) - 1)
        self.computed_tokens += len(ids)
        plan = PrefillPlan(self._cache, [fill for _, fill in fills])
        return self._model.logits(ids, positions, ends or [0], plan)[: len(ends)]


class DraftingDecoder(FastDecoder):
    """Also computes a guess at each stream's next tokens, so that a pass can give it several."""

    def __init__(self, model: LanguageModel, cache_bytes: int, graphs: Graphs | None = None) -> None:
        super().__init__(model, cache_bytes, graphs)
        self._drafter = Drafter(model.format.end_ids)
        self._guesses: list[tuple[Stream, int, Guess]] = []

    def decode(self, running: Sequence[Stream]) -> Logits:
        leaders, places = self._part(running)
        self._guesses = [(each, len(each.tokens), self._drafter.guess(each.tokens)) for each in leaders]
        fills, ids = [], list[int]()
        for stream, length, guess in self._guesses:
            stream.draft = self._drafter.draft(guess, len(leaders))[: stream.limit - length - 1]
            self._cache.assign(stream.slot, [stream.tokens[-1], *stream.draft], length - 1)
            fills.append(Fill(stream.slot, stream.slot, length - 1, length + len(stream.draft)))
            ids += stream.tokens[-1], *stream.draft
        for stream, place in zip(running, places, strict=True):
            stream.draft = leaders[place].draft
        if len(ids) == len(leaders):
            return Logits(self._read_newest(leaders), places)
        self.computed_tokens += len(ids)
        positions = [position for fill in fills for position in range(fill.start, fill.end)]
        table = self._model.logits(ids, positions, np.arange(len(ids)), PrefillPlan(self._cache, fills))
        firsts = list(accumulate((fill.end - fill.start for fill in fills), initial=0))
        return Logits(table, [firsts[place] for place in places])

    def accept(self, running: Sequence[Stream]) -> None:
        """A slot forgets what no stream kept of its draft, so that a next turn knows it for its history."""
        for stream, length, guess in self._guesses:
            self._drafter.observe(guess, stream.tokens[length:])
        longest = {each.slot: len(each.tokens) for each in sorted(running, key=lambda each: len(each.tokens))}
        for slot, length in longest.items():
            self._cache.assign(slot, [], length - 1)


class RecurrentDecoder(FastDecoder):
    """For a model with recurrent layers, whose pass is a batch of rows of one length.

    A state can't be wound back, so a prompt goes on from a slot only if it begins with all of it.
    """

    def _step(self, table: Tensor) -> Tensor:
        ids, positions, slots = table
        with self._cache.states_of(slots) as states:
            plan = DecodePlan(self._cache, slots, positions)
            return self._model.last_logits(ids[:, None], positions[:, None], plan, states)

    def _read_prompts(self, streams: Sequence[Stream]) -> Tensor:
        starts = self._take_histories(streams)
        left = np.array([len(stream.tokens) for stream in streams]) - starts
        logits: dict[int, Tensor] = {}
        self.computed_tokens += int(left.sum())
        while left.any():
            # Each round leaves every prompt less than a power of two to read, with no padding.
            longer = np.flatnonzero(left >= min(1 << int(left.max()).bit_length() - 1, self._prefill_tokens))
            length = min(int(left[longer].min()), self._prefill_tokens)
            for at in range(0, len(longer), self._prefill_tokens // length):
                batch = longer[at : at + self._prefill_tokens // length]
                found = self._read_stretch([streams[each] for each in batch], starts[batch], length)
                logits.update(zip(batch, found, strict=True))
            starts[longer] += length
            left[longer] -= length
        return torch.stack([logits[number] for number in range(len(streams))])

    def _take_histories(self, streams: Sequence[Stream]) -> np.ndarray:
        """Put the longest usable history in each stream's slot, and return their lengths."""
        lengths, starts, forks = self._cache.lengths(), [], []
        for stream in streams:
            held = self._cache.histories(stream.tokens[:-1], lengths)
            starts.append(held.max())
            if held[stream.slot] < held.max():
                forks.append((int(held.argmax()), stream.slot))
        if forks:
            self._cache.fork(*map(list, zip(*forks, strict=True)))
        self._cache.clear_states(
            [stream.slot for stream, start in zip(streams, starts, strict=True) if not start]
        )
        for stream in streams:
            self._cache.assign(stream.slot, stream.tokens)
        return np.array(starts)

    def _read_stretch(self, streams: Sequence[Stream], starts: np.ndarray, length: int) -> Tensor:
        device, pairs = self._model.device, list(zip(streams, starts.tolist(), strict=True))
        ids = to_device([stream.tokens[start : start + length] for stream, start in pairs], device)
        plan = PrefillPlan(
            self._cache, [Fill(each.slot, each.slot, start, start + length) for each, start in pairs]
        )
        with self._cache.states_of(to_device([stream.slot for stream in streams], device)) as states:
            return self._model.last_logits(
                ids, to_device(starts[:, None] + np.arange(length), device), plan, states
            )


class PlainDecoder:
    """One stream at a time on Transformers' own cache, which is kept for one reply only."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.computed_tokens = 0

    def room(self, joining: Sequence[Stream], running: Sequence[Stream], slots: int) -> int:
        return 1 - len(running)

    def prefill(self, joining: Sequence[Stream], running: Sequence[Stream]) -> Logits:
        return self.decode(joining)

    def decode(self, running: Sequence[Stream]) -> Logits:
        [stream] = running
        ids = stream.tokens[-1:] if stream.plain_cache else stream.tokens
        output = self._model.network(
            input_ids=torch.tensor([ids], device=self._model.device),
            use_cache=True,
            logits_to_keep=1,
            **stream.plain_cache or {},
        )
        names = ("cache", "past_key_values", "cache_params")
        stream.plain_cache = next(({name: output[name]} for name in names if name in output), None)
        self.computed_tokens += len(ids)
        return Logits(output.logits[:, -1], [0])

    def accept(self, running: Sequence[Stream]) -> None:
        pass


def _graph_rows(rows: int) -> int:
    """Round up to one of a few sizes, each with its graph. The spare rows cost little beside the weights."""
    return next(size for size in (1, 8, 32, 64, -(-rows // 128) * 128) if size >= rows)


def _distinct(streams: Sequence[Stream], key: Callable[[Stream], Hashable]) -> tuple[list[Stream], list[int]]:
    """Return the first stream of each key, and each stream's place among those."""
    places: dict[Hashable, tuple[int, Stream]] = {}
    rows = [places.setdefault(key(stream), (len(places), stream))[0] for stream in streams]
    return [stream for _, stream in places.values()], rows
