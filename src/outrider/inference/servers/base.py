"""What every token server shares. Its replies are checked, and nothing in them is taken on trust."""

import json
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.connection import (
    CONTEXT_FULL,
    PROBE_TIMEOUT,
    Response,
    ServerConnection,
    TransientError,
)
from outrider.inference.policy import Completion, Sampling
from outrider.models.loading import ModelInfo

CALL_TIMEOUT = 600.0
UNTRUNCATED = {
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": False,
}
"""What is left out comes from the server's defaults, which would bias training's ratios."""
_FLOOR = -9999.0
_ROUNDING = 1e-3


@dataclass(frozen=True)
class ServerReply:
    """A reply in the server's own judgement, and how many of the prompt's tokens it says it read."""

    ids: list[int]
    logprobs: list[float | None]
    finish: Literal["end", "stop", "length"]
    prompt_tokens: int


class TokenServer(TokenBackend):
    """A server that takes token ids and gives token ids. A new kind writes `ping`, `check` and `_sample`."""

    product: ClassVar[str]

    def __init__(self, url: str, name: str | None, api_key: str | None, model: ModelInfo) -> None:
        self._connection = ServerConnection(url, api_key, suffix="/v1")
        self._model, self._name = model, name or model.base
        self.address, self.window = self._connection.address, model.window

    async def generate(self, prompt: Sequence[int], sampling: Sampling, weights: Weights) -> Completion:
        with self._reading():
            sampled = await self._sample(list(prompt), self._within_window(prompt, sampling), weights)
            return self._checked(sampled, len(prompt), weights)

    def vet(self, weights: Weights) -> None:
        """A kind that can `load` weights replaces this. Any other would serve old ones as the new."""
        if not weights.is_original or self._model.adapter:
            raise OutriderError(
                f"{self.product} at {self.address} can't take an adapter or new weights while it runs: "
                "serve a merged model, or use the embedded engine, vLLM or SGLang"
            )

    async def disconnect(self) -> None:
        await self._connection.close()

    @abstractmethod
    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> ServerReply:
        """Ask for one reply. Log-probabilities must be at the sampling temperature, or None."""

    def _checked(self, sampled: ServerReply, prompt_length: int, weights: Weights) -> Completion:
        ids, logprobs, finish = sampled.ids, sampled.logprobs, sampled.finish
        if sampled.prompt_tokens != prompt_length:
            raise PolicyError(
                f"{self.address} read {sampled.prompt_tokens:d} of the prompt's {prompt_length} tokens: "
                "turn off its truncation"
            )
        if not ids or len(ids) != len(logprobs):
            raise ValueError(f"{len(ids)} token ids, with {len(logprobs)} log-probabilities")
        if not all(type(token) is int and 0 <= token < self._model.vocabulary_size for token in ids):
            raise ValueError(f"ids outside the vocabulary of {self._model.base}")
        if any(value is not None and (value > _ROUNDING or math.isnan(value)) for value in logprobs):
            raise ValueError("logits or NaN in place of log-probabilities")
        # Not every server stops at every end token.
        end = next((index for index, token in enumerate(ids) if token in self._model.format.end_ids), None)
        if end is not None:
            ids, logprobs, finish = ids[: end + 1], logprobs[: end + 1], "end"
        known = [None if value is None or value <= _FLOOR else float(value) for value in logprobs]
        return Completion(ids, known, finish, weights.version)

    def _limit_window(self, window: int | None) -> None:
        self.window = min((int(limit) for limit in (self._model.window, window) if limit), default=None)

    async def _ask(self, route: str, body: object = None, seconds: float = PROBE_TIMEOUT) -> Any:
        response = await self._connection.request(route, body, seconds)
        if not response.ok:
            raise self._failure(response)
        return json.loads(response.content) if response.content else None

    async def _ask_for_reply(self, route: str, body: object) -> Any:
        """A server that fails after sending its status puts the error in the body."""
        reply = await self._ask(route, body, CALL_TIMEOUT)
        if reply.get("error") or reply.get("object") == "error":
            raise self._gave_up(reply.get("error") or reply.get("message"))
        return reply

    def _gave_up(self, reason: object) -> TransientError:
        cause = self._connection.quote(str(reason))
        return TransientError(f"{self.address} gave up in the middle of a reply ({cause})")

    def _failure(self, response: Response) -> Exception:
        # Errors come in three shapes, which have these words in common.
        if response.status == 400 and CONTEXT_FULL.search(response.text):
            return ContextFullError()
        return self._connection.failure(response)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = self._connection.quote(explain(error))
            raise PolicyError(f"{self.address} does not answer as {self.product} does ({cause})") from None
