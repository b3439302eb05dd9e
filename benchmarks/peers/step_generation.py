"""Generation for TRL's side of `step.py`: stock Transformers or TRL's vLLM, called once a turn."""

import asyncio
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation import ContinuousBatchingConfig

from outrider.inference.policy import Completion, Sampling, TokenPolicy
from outrider.models.chat.template import ChatFormat

_PAGE = 16


class StockGeneration(TokenPolicy):
    """Waits for every episode in flight, and then generates all their replies."""

    def __init__(self, network: Any, format: ChatFormat, method: str, batch: int, cached_tokens: int) -> None:
        self.format, self._network, self._method, self._batch = format, network, method, batch
        self._cached_tokens, self._in_flight, self._manager = cached_tokens, 0, None
        self.vllm: Any = None
        self._waiting: list[tuple[list[int], Sampling, asyncio.Future[Completion]]] = []

    def reserve(self, episodes: int) -> None:
        self._in_flight += episodes
        self._start_if_all_wait()

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((list(prompt), sampling, result))
        self._start_if_all_wait()
        return await result

    async def disconnect(self) -> None:
        """The update is about to change the weights, so nothing cached stays true."""
        if self._manager:
            self._manager.stop()
            self._manager.destroy()
            self._manager = None

    def _start_if_all_wait(self) -> None:
        if self._waiting and len(self._waiting) >= self._in_flight:
            # By length, so that a batch has little padding.
            turn, self._waiting = sorted(self._waiting, key=lambda request: len(request[0])), []
            self._turn = asyncio.ensure_future(self._answer(*zip(*turn, strict=True)))

    async def _answer(
        self, prompts: Sequence[list[int]], samplings: Sequence[Sampling], results: Any
    ) -> None:
        config = GenerationConfig(
            do_sample=True,
            temperature=samplings[0].temperature,
            top_k=0,
            max_new_tokens=max(sampling.max_tokens for sampling in samplings),
            eos_token_id=sorted(self.format.end_ids),
            pad_token_id=self.format.end_id,
            cache_implementation="static" if self._method == "static" else None,
            disable_compile=True,
        )
        try:
            replies = await asyncio.to_thread(self._complete, prompts, config)
        except Exception as error:
            for result in results:
                result.set_exception(error)
            return
        for ids, sampling, result in zip(replies, samplings, results, strict=True):
            ids = ids[: sampling.max_tokens]
            end = next((place + 1 for place, id in enumerate(ids) if id in self.format.end_ids), None)
            result.set_result(Completion(ids[:end], None, "end" if end else "length"))

    @torch.no_grad()
    def _complete(self, prompts: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
        if self._method == "vllm":
            return [list(ids) for ids in self.vllm.generate(list(prompts), None, 1)[1]]
        if self._method == "continuous":
            return self._continuously(prompts, config)
        replies, device = [], self._network.device
        for start in range(0, len(prompts), self._batch):
            batch = prompts[start : start + self._batch]
            width = max(map(len, batch))
            ids = torch.tensor([[config.pad_token_id] * (width - len(row)) + row for row in batch])
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in batch])
            output = self._network.generate(
                input_ids=ids.to(device), attention_mask=mask.to(device), generation_config=config
            )
            replies += output[:, width:].tolist()
        return replies

    def _continuously(self, prompts: Sequence[list[int]], config: GenerationConfig) -> list[list[int]]:
        """One manager serves the whole step, so that its prefix cache spans a group and its turns."""
        if self._manager is None:
            # Left alone, the cache would take half the memory, in pages longer than a prompt.
            sizes = ContinuousBatchingConfig(
                page_size=_PAGE,
                num_blocks=len(prompts) * self._cached_tokens // _PAGE,
                max_batch_tokens=256,
                max_requests_per_batch=self._batch,
            )
            self._manager = self._network.init_continuous_batching(config, sizes)
            self._manager.start()
        ids = [self._manager.add_request(list(row), max_new_tokens=config.max_new_tokens) for row in prompts]
        outputs = {}
        while len(outputs) < len(ids):
            if (output := self._manager.get_result(timeout=1)) and output.is_finished():
                outputs[output.request_id] = output
            elif not self._manager.is_running():
                raise RuntimeError("continuous batching stopped")
        if errors := [output.error for output in outputs.values() if output.error]:
            raise RuntimeError(errors[0])
        return [outputs[id].generated_tokens for id in ids]
