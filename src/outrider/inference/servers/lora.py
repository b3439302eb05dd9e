"""Servers that take new weights while they run, as a trainer needs."""

import asyncio
import json
import logging
from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar

from outrider.core.errors import OutriderError
from outrider.inference.backend import Weights
from outrider.inference.connection import (
    UNAVAILABLE,
    Response,
    TransientError,
)
from outrider.inference.policy import Sampling
from outrider.inference.servers.base import UNTRUNCATED, TokenServer
from outrider.models.adapter import name_by_content
from outrider.models.loading import ModelInfo

logger = logging.getLogger(__name__)

LOAD_TIMEOUT = 300.0
TOP_TOKENS = 5
_TOKENIZER_PROBE = "It's 12,345.6 km to Zürich:\n\n    東京 x_y() "
_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this.


class LoraServer(TokenServer):
    """vLLM and SGLang both load adapters by name, and what their log-probabilities mean is a setting."""

    lora_prefix: ClassVar[str]
    lora_setup: ClassVar[str]
    """What the server needs in order to load adapters."""
    replacing_setup: ClassVar[str]
    """What it needs in order to read a whole model."""
    tempering_setup: ClassVar[str]
    """What it needs in order to report log-probabilities at the sampling temperature."""

    def __init__(self, url: str, name: str | None, api_key: str | None, model: ModelInfo) -> None:
        super().__init__(url, name, api_key, model)
        own = model.adapter
        self._own_adapter = (name_by_content(own), str(own.resolve())) if own else None
        self._tempers: bool | None = None
        self._measuring, self._replacing = asyncio.Lock(), asyncio.Lock()

    async def check(self, weights: Weights) -> None:
        windows = await self._served()
        if (name := self._base_name(windows, weights)) not in windows:
            served = self._connection.quote(", ".join(windows))
            raise OutriderError(f"{self.address} serves {served}, not {self._name}: give its `model` name")
        self._limit_window(windows[name])
        await self._check_tokenizer(name)
        self._tempers = None  # It may have restarted with other settings.

    def vet(self, weights: Weights) -> None:
        if weights.adapter and weights.adapter.experts:
            raise OutriderError(
                f"{self.product} can't be relied on to apply LoRA on fused experts: serve this adapter with "
                "the embedded engine, or merge it with `outrider export --merged`"
            )

    async def load(self, weights: Weights) -> None:
        if weights.folder:
            await self._load_whole(weights.folder)
        adapter = self._adapter(weights)
        if adapter is None or adapter[0] in await self._served():
            return
        body = {"lora_name": adapter[0], "lora_path": adapter[1]}
        response = await self._connection.request(f"{self.lora_prefix}load_lora_adapter", body, LOAD_TIMEOUT)
        if response.status in UNAVAILABLE:
            raise self._connection.failure(response)
        # The list decides: a loaded name is refused, and a success may load nothing.
        if adapter[0] not in await self._served():
            raise OutriderError(
                f"{self.address} did not load the adapter ({self._connection.quote(response.text)}): "
                f"it needs {self.lora_setup}, and must see the adapter's folder at the same path"
            )

    async def unload(self, weights: Weights, kept: Weights) -> None:
        adapter, needed = self._adapter(weights), self._adapter(kept)
        if adapter and not (needed and needed[0] == adapter[0]):
            await self._connection.request(
                f"{self.lora_prefix}unload_lora_adapter", {"lora_name": adapter[0]}
            )

    @abstractmethod
    async def _top_logprobs(self, prompt: list[int], temperature: float, weights: Weights) -> list[float]:
        """Return what it reports for the `TOP_TOKENS` likeliest next tokens."""

    @abstractmethod
    def _replacing_request(self, folder: Path) -> tuple[str, object]:
        """Return the route and the body that make it read a whole model."""

    def _base_name(self, served: Collection[str], weights: Weights) -> str:
        return self._name

    def _sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Return those that both servers spell alike."""
        return {
            "temperature": sampling.temperature,
            **UNTRUNCATED,
            "top_k": -1,
            "repetition_penalty": 1.0,
            "stop": sampling.stop,
            "stop_token_ids": sorted(self._model.format.end_ids),
            "skip_special_tokens": False,
        }

    async def _load_whole(self, folder: Path) -> None:
        async with self._replacing:
            response = await self._connection.request(*self._replacing_request(folder), LOAD_TIMEOUT)
        if response.status in UNAVAILABLE:
            raise self._connection.failure(response)
        if not response.ok:
            raise OutriderError(
                f"{self.address} did not load the weights ({self._connection.quote(response.text)}): "
                f"it needs {self.replacing_setup}, and must see their folder at the same path"
            )

    async def _check_tokenizer(self, name: str) -> None:
        tokenizer = self._model.format.tokenizer
        text = _TOKENIZER_PROBE + tokenizer.convert_ids_to_tokens([self._model.format.end_id])[0]
        body = {"model": name, "prompt": text, "add_special_tokens": False}
        response = await self._connection.request("tokenize", body)
        if not response.ok:
            # As behind a router, or in a server that was started without a tokenizer.
            logger.info("%s does not answer at /tokenize, so its tokenizer was not compared.", self.address)
            return
        with self._reading():
            theirs = json.loads(response.content)["tokens"]
        if theirs != self._model.format.encode(text):
            raise OutriderError(f"{self.address} has another tokenizer than {self._model.base}: serve that")

    def _adapter(self, weights: Weights) -> tuple[str, str] | None:
        """Return the name and path of the adapter that these weights need."""
        if weights.adapter:
            return weights.adapter.name, str(weights.adapter.folder)
        return None if weights.replaced else self._own_adapter

    async def _served(self) -> dict[str, int | None]:
        with self._reading():
            cards = (await self._ask("v1/models"))["data"]
            return {str(card["id"]): int(card.get("max_model_len") or 0) or None for card in cards}

    async def _reports_at(self, temperature: float, weights: Weights) -> bool:
        """Say whether its log-probabilities are for this temperature. No route tells, so it is measured."""
        if temperature in (0, 1):
            return True
        async with self._measuring:
            if self._tempers is None:
                prompt = self._model.format.encode("Once upon a time, the")
                plain, sharp = [await self._spread(prompt, trial, weights) for trial in (1.0, 0.5)]
                self._tempers = 1.5 * plain < sharp < 2.5 * plain
                if not self._tempers:
                    logger.warning(
                        "%s ignores the temperature in its log-probabilities, so they are left out. "
                        "Sample at temperature 1, or start it %s.",
                        self.address,
                        self.tempering_setup,
                    )
            return self._tempers and temperature >= _LOWEST_TEMPERATURE

    async def _spread(self, prompt: list[int], temperature: float, weights: Weights) -> float:
        top = sorted(await self._top_logprobs(prompt, temperature, weights), reverse=True)
        # The last place may be the sampled token's, whatever its rank.
        return top[0] - top[TOP_TOKENS - 2]

    def _failure(self, response: Response) -> Exception:
        if response.status == 404 or (response.status == 400 and "lora" in response.text.lower()):
            # It has restarted and lost the adapter, which the pool's next probe loads again.
            return TransientError(str(self._connection.failure(response)), response.status)
        return super()._failure(response)
