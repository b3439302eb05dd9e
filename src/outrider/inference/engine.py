"""The embedded engine: requests from many episodes join and leave one decoding batch.

Rounding depends on what a batch holds. So that a seeded run repeats bit for bit, requests join at points
that the batch itself decides, once every episode in flight has come back from its tools. A tool slower
than `patience` is not waited for. With no patience, requests join as they arrive.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import regex
import torch
from torch import Tensor

from outrider.core.errors import OutriderError, PolicyError, explain
from outrider.devices import cache_budget, is_out_of_memory, sizes, to_device
from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.check import check_sampling
from outrider.inference.constraints import Matcher, restrict
from outrider.inference.decoding import Decoder, Logits, Stream, make_decoder
from outrider.inference.policy import DEFAULT_REPLY_TOKENS, Completion, Sampling, TokenPolicy
from outrider.inference.sampling import Draw, sample, sample_except
from outrider.inference.scoring import continuation_logprobs
from outrider.models.adapter import Adapter
from outrider.models.cuda.graphs import graphs_for
from outrider.models.model import LanguageModel
from outrider.process import share_heap_between_threads

logger = logging.getLogger(__name__)
_STEPS_AT_ONCE = 16


@dataclass(eq=False, kw_only=True)
class _Generation(Stream):
    sampling: Sampling
    rng: random.Random
    result: asyncio.Future[Completion]
    matcher: Matcher | None
    logprobs: list[float | None] = field(default_factory=list)
    finish: Literal["end", "stop", "length"] | None = None
    chances: list[float] = field(default_factory=list)

    @property
    def sampled(self) -> list[int]:
        return self.tokens[len(self.tokens) - len(self.logprobs) :]

    @property
    def barred(self) -> tuple[int, ...]:
        detour = self.sampling.detour
        return detour.barred if detour and len(self.logprobs) == len(detour.ids) else ()

    def next_chances(self) -> list[float]:
        """Each position has its own draw, so a draft that fails uses up none."""
        end = len(self.logprobs) + 1 + len(self.draft)
        self.chances += [self.rng.random() for _ in range(end - len(self.chances))]
        return self.chances[len(self.logprobs) : end]


class Engine(TokenPolicy):
    """Samples from a model in this process. Change the model's weights only while no request is running.

    By default `max_batch` and `cache_bytes` follow the device. Only a CPU makes `drafts`.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        max_batch: int | None = None,
        cache_bytes: int | None = None,
        patience: float = 3.0,
        drafts: bool = True,
    ) -> None:
        check_sampling(model)
        self.model, self.format, self.window = model, model.format, model.window
        self.number_format = model.number_format
        self.computed_tokens = 0
        """Tokens that have gone through the model, as against those found in the cache."""
        self._max_batch = max_batch or sizes(model.device).replies
        self._cache_bytes, self._patience, self._drafts = cache_bytes, patience, drafts
        self._graphs = graphs_for(model.device)
        share_heap_between_threads()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="outrider-engine")
        self._decoder: Decoder | None = None
        self._decoder_revision = model.revision
        self._in_flight = 0
        self._waiting: list[_Generation] = []
        self._driver: asyncio.Task[None] | None = None
        self._arrival = asyncio.Event()

    def fingerprint(self) -> str:
        return self.model.fingerprint()

    def reserve(self, episodes: int) -> None:
        self._in_flight += episodes
        self._arrival.set()
        if self._patience and not self._in_flight and (self._driver is None or self._driver.done()):
            # This frees memory for the update, and a resumed run starts as cold as an unbroken one.
            self._decoder = None

    async def disconnect(self) -> None:
        if self._driver is not None and not self._driver.done():
            await self._driver
        if not (self._patience and self._in_flight) and (self._driver is None or self._driver.done()):
            self._decoder = None

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        request = _Generation(
            tokens=list(prompt),
            limit=len(prompt) + (sampling.max_tokens or DEFAULT_REPLY_TOKENS),
            sampling=sampling,
            matcher=Matcher(self.format, sampling.grammar) if sampling.grammar else None,
            rng=random.Random(sampling.seed),
            result=asyncio.get_running_loop().create_future(),
        )
        if detour := sampling.detour:
            for token, logprob in zip(detour.ids, detour.logprobs, strict=True):
                self._append(request, token, logprob)
                if request.finish:
                    break
        self._waiting.append(request)
        self._arrival.set()
        if self._driver is None or self._driver.done():
            self._arrival = asyncio.Event()
            self._driver = asyncio.create_task(self._drive())
        return await request.result

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        job = self._thread.submit(continuation_logprobs, self.model, prompt, continuation)
        return await asyncio.wrap_future(job)

    async def _drive(self) -> None:
        running: list[_Generation] = []
        admit_at, in_step = 0, True
        while running or self._waiting:
            admitting = len(running) <= admit_at or not in_step or not self._in_flight or not self._patience
            if admitting and self._patience:
                in_step = await self._gather(len(running), self._patience if in_step else 0)
            self._waiting = [request for request in self._waiting if not request.result.done()]
            joining: list[_Generation] = []
            if admitting:
                # A detour that repeats a whole reply has waited only to keep the episodes in step.
                unfinished = (request for request in self._waiting if not self._deliver(request))
                joining, self._waiting = sorted(unfinished, key=_canonical_order), []
            try:
                loop = asyncio.get_running_loop()
                started = await loop.run_in_executor(
                    self._thread, self._advance_far, running, joining, admitting
                )
            except Exception as error:
                self._recover(error, running + joining)
                running, admit_at = [], 0
                continue
            self._waiting[:0] = joining[started:]
            running += joining[:started]
            if admitting:
                admit_at = len(running) // 2
            running = [request for request in running if not self._deliver(request)]

    def _recover(self, error: Exception, requests: list[_Generation]) -> None:
        """Out of memory, the requests wait to go on in a batch of half the size. Otherwise they fail."""
        self._decoder, cause = None, f"the engine failed: {explain(error)}"
        unfinished = [request for request in requests if not self._deliver(request)]
        if is_out_of_memory(error):
            if half := min(self._max_batch, max(self._in_flight, len(requests))) // 2:
                logger.warning("The engine ran out of memory, and goes on with %d replies at once.", half)
                for request in unfinished:
                    request.plain_cache, request.draft = None, ()
                self._max_batch, self._waiting = half, unfinished + self._waiting
                return
            cause = f"one reply does not fit in the memory of {self.model.device}: lower max_context_tokens"
        for request in unfinished:
            request.result.set_exception(PolicyError(cause))

    async def _gather(self, running: int, patience: float) -> bool:
        """Wait until every episode in flight has a request here, and say whether they all came."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while running + len(self._waiting) < self._in_flight:
                    self._arrival.clear()
                    await self._arrival.wait()
                return True
        return False

    def _deliver(self, request: _Generation) -> bool:
        if request.finish and not request.result.done():
            terms = self.model.version, request.sampling.grammar
            request.result.set_result(Completion(request.sampled, request.logprobs, request.finish, *terms))
        return request.result.done()

    def _advance_far(self, running: list[_Generation], joining: list[_Generation], is_admitting: bool) -> int:
        """Go on while the event loop has nothing to do here. A card idles through each trip to it."""
        started = self._advance(running, joining)
        for _ in range(0 if joining else _STEPS_AT_ONCE - 1):
            if (is_admitting and self._waiting) or any(each.finish or each.result.done() for each in running):
                break
            self._advance(running, [])
        return started

    @torch.no_grad()
    def _advance(self, running: list[_Generation], joining: list[_Generation]) -> int:
        """Sample on for each running request and each that fits. Return how many joined."""
        if self._decoder is None or self._decoder_revision != self.model.revision:
            if running:
                raise PolicyError("the weights changed in the middle of a reply")
            self._decoder = None  # Its cache counts as free.
            # With patience, the cache goes before any update begins.
            budget = self._cache_bytes or cache_budget(self.model.device, is_alone=self._patience > 0)
            self._decoder = make_decoder(self.model, budget, self._graphs, self._drafts)
            self._decoder_revision = self.model.revision
        decoder, before = self._decoder, self._decoder.computed_tokens
        if running:
            self._sample(running, decoder.decode(running))
            decoder.accept(running)
        if joining:
            slots = min(self._max_batch, max(self._in_flight, len(running) + len(joining)))
            joining = joining[: decoder.room(joining, running, slots)]
        if joining:
            self._sample(joining, decoder.prefill(joining, running))
        self.computed_tokens += decoder.computed_tokens - before
        return len(joining)

    def _sample(self, requests: Sequence[_Generation], logits: Logits) -> None:
        """Give each request a token, and one more after each that its draft foresaw."""
        placed = list(zip(requests, logits.rows, strict=True))
        if turning := [(request, first) for request, first in placed if request.barred]:
            placed = [(request, first) for request, first in placed if not request.barred]
            barred = [request.barred for request, _ in turning]
            self._sample_allowed(turning, logits.table, partial(sample_except, barred=barred))
        if free := [(request, first) for request, first in placed if not request.matcher]:
            self._sample_freely(free, logits.table)
        self._sample_by_grammar(
            [(request, first) for request, first in placed if request.matcher], logits.table
        )

    def _sample_freely(self, placed: Sequence[tuple[_Generation, int]], table: Tensor) -> None:
        draws = [
            Draw(row, request.sampling.temperature, chance)
            for request, first in placed
            for row, chance in enumerate(request.next_chances(), first)
        ]
        picks = iter(sample(table, draws))
        for request, first in placed:
            own = [(drafted, *next(picks)) for drafted in (*request.draft, None)]
            for row, (drafted, token, logprob) in enumerate(own, first):
                if request.sampling.pattern and not self._is_allowed(request, token):
                    token, logprob = self._best_allowed(request, table[row])
                self._append(request, token, logprob)
                if request.finish or token != drafted:
                    break

    def _sample_by_grammar(self, placed: Sequence[tuple[_Generation, int]], table: Tensor) -> None:
        """What a grammar allows depends on the token before, so drafts are followed a position at a time."""
        depth = 0
        while placed:
            self._sample_allowed([(request, first + depth) for request, first in placed], table, sample)
            placed = [
                (request, first)
                for request, first in placed
                if not request.finish and [*request.draft[depth : depth + 1]] == request.tokens[-1:]
            ]
            depth += 1

    def _sample_allowed(
        self,
        placed: Sequence[tuple[_Generation, int]],
        table: Tensor,
        pick: Callable[[Tensor, Sequence[Draw]], list[tuple[int, float]]],
    ) -> None:
        """Give each request one token from its row, within its grammar if it has one."""
        requests, rows = [request for request, _ in placed], [row for _, row in placed]
        allowed = [request.matcher.allowed() if request.matcher else None for request in requests]
        draws = [Draw(at, it.sampling.temperature, it.next_chances()[0]) for at, it in enumerate(requests)]
        picks = pick(restrict(table[to_device(rows, table.device)], allowed), draws)
        for request, (token, logprob) in zip(requests, picks, strict=True):
            self._append(request, token, logprob)

    def _append(self, request: _Generation, token: int, logprob: float | None) -> None:
        request.tokens.append(token)
        request.logprobs.append(logprob)
        if request.matcher:
            request.matcher.take(token)
        if token in self.format.end_ids:
            request.finish = "end"
        elif request.sampling.stop and self._reached_stop(request):
            request.finish = "stop"
        elif len(request.tokens) >= request.limit:
            request.finish = "length"

    def _is_allowed(self, request: _Generation, token: int) -> bool:
        is_end = token in self.format.end_ids
        text = self.format.decode(request.sampled if is_end else [*request.sampled, token])
        return bool(regex.fullmatch(str(request.sampling.pattern), text, partial=not is_end))

    def _best_allowed(self, request: _Generation, logits: Tensor) -> tuple[int, float]:
        logprobs = logits.log_softmax(-1, dtype=torch.float32)
        # A token with no text would be allowed for ever.
        tokens = (each for each in logprobs.argsort(descending=True).tolist() if self.format.decode([each]))
        token = next((each for each in tokens if self._is_allowed(request, each)), self.format.end_id)
        return token, float(logprobs[token])

    def _reached_stop(self, request: _Generation) -> bool:
        # A token holds at least one byte, so this many tokens cover the longest stop string.
        reach = max(len(stop.encode()) for stop in request.sampling.stop) + 1
        tail = self.format.decode(request.sampled[-reach:])
        return any(stop in tail for stop in request.sampling.stop)


class EmbeddedBackend(TokenBackend):
    """The engine as one back end of a pool.

    It holds one set of weights, so `load` ends the old ones' service. No call may be running then.
    """

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self.model, self.window = model, model.window
        # A cache slot for each episode, as memory allows, and no waiting for those that are in tools.
        self.engine = Engine(model, max_batch=capacity, patience=0)
        self._layout: object = None

    def vet(self, weights: Weights) -> None:
        if weights.replaced:
            raise OutriderError("no trainer can replace the embedded engine's weights: upload an adapter")
        if weights.adapter and weights.adapter.base_fingerprint not in (None, self.model.base_fingerprint):
            raise OutriderError(f"the adapter was trained on other weights than {self.model.base} has")

    async def load(self, weights: Weights) -> None:
        # A cancelled call's last step may still be on the engine's thread.
        await self.engine.disconnect()
        if weights.adapter:
            await asyncio.to_thread(self._swap, weights.adapter)
        self.model.version = weights.version

    def reserve(self, episodes: int) -> None:
        self.engine.reserve(episodes)

    async def disconnect(self) -> None:
        await self.engine.disconnect()

    async def generate(self, prompt: Sequence[int], sampling: Sampling, weights: Weights) -> Completion:
        return await self.engine.generate(prompt, self._within_window(prompt, sampling))

    def _swap(self, adapter: Adapter) -> None:
        state = self.model.read_adapter(adapter.folder)
        layout = adapter.rank, adapter.alpha, adapter.rank_stabilised, adapter.layers, adapter.experts
        if layout == self._layout:
            self.model.set_adapter_state(state)
        else:
            self._layout = None
            self.model.replace_adapter(adapter.peft_config(), state)
            self._layout = layout


def _canonical_order(request: _Generation) -> tuple[int, list[int], int]:
    """Order by content, not by arrival. Longer histories go first, so that started episodes finish."""
    return -len(request.tokens), request.tokens, request.sampling.seed
