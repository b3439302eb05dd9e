"""llama.cpp's server as a back end."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from outrider.core.errors import OutriderError
from outrider.inference.backend import Weights
from outrider.inference.policy import Sampling
from outrider.inference.servers.base import UNTRUNCATED, ServerReply, TokenServer

_VOCABULARY_PROBE = "Which 12 words does it know"
_LLAMA_CPP_FINISHES: dict[str, Literal["end", "stop", "length"]] = {
    "eos": "end",
    "word": "stop",
    "limit": "length",
}


class LlamaCpp(TokenServer):
    """llama.cpp's server, through `/completion`. It serves one version, and leaves some tokens unscored."""

    product = "llama.cpp"

    async def ping(self) -> None:
        with self._reading():
            await self._ask("health")

    async def check(self, weights: Weights) -> None:
        with self._reading():
            self._limit_window((await self._ask("props"))["default_generation_settings"]["n_ctx"])
            # It answers to any model name, so its vocabulary is the only evidence.
            ids = self._model.format.encode(_VOCABULARY_PROBE)
            read = (await self._ask("detokenize", {"tokens": ids}))["content"].strip()
            adapters = await self._ask("lora-adapters")
        if read != _VOCABULARY_PROBE:
            raise OutriderError(f"{self.address} has another vocabulary than {self._model.base}: serve that")
        if adapters:
            # It misreports their scales, and keeps its cache when they change.
            raise OutriderError(f"{self.address} was started with --lora: merge the adapter into the model")

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> ServerReply:
        # Its log-probabilities are raw. Only those taken after the sampler follow the temperature.
        is_tempered = sampling.temperature not in (0, 1)
        body = {
            "prompt": prompt,
            "n_predict": sampling.max_tokens,
            "temperature": sampling.temperature,
            "samplers": ["temperature"],
            **UNTRUNCATED,
            "top_k": 0,
            "repeat_penalty": 1.0,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            "seed": sampling.seed % 2**31,
            "stop": sampling.stop,
            "return_tokens": True,
            "n_probs": 1,
            "post_sampling_probs": is_tempered,
            "cache_prompt": True,
        }
        reply = await self._ask_for_reply("completion", body)
        if reply["stop_type"] not in _LLAMA_CPP_FINISHES:
            raise self._gave_up(reply["stop_type"])
        entries = reply.get("completion_probabilities") or []
        scored = [(entry["id"], _logprob(entry)) for entry in entries]
        ids = reply["tokens"]
        return ServerReply(
            ids, align(ids, scored), _LLAMA_CPP_FINISHES[reply["stop_type"]], reply["tokens_evaluated"]
        )


def align(ids: Sequence[int], scored: Sequence[tuple[int, float | None]]) -> list[float | None]:
    """Place scores that skip some of the ids. One that could belong to either of two places is dropped.

    The server skips a token that ends inside a UTF-8 character, and those of a stop string.
    """
    wanted = [token for token, _ in scored]
    earliest = _places(enumerate(ids), wanted)
    latest = _places(reversed([*enumerate(ids)]), reversed(wanted))[::-1]
    logprobs: list[float | None] = [None] * len(ids)
    for first, last, (_, logprob) in zip(earliest, latest, scored, strict=True):
        if first == last:
            logprobs[first] = logprob
    return logprobs


def _places(numbered: Iterable[tuple[int, int]], wanted: Iterable[int]) -> list[int]:
    remaining = iter(numbered)
    places = [next((place for place, token in remaining if token == sought), -1) for sought in wanted]
    if -1 in places:
        raise ValueError("log-probabilities of other tokens than it sampled")
    return places


def _logprob(entry: dict[str, Any]) -> float | None:
    if "prob" not in entry:
        return float(entry["logprob"])
    return math.log(entry["prob"]) if entry["prob"] > 0 else None
