"""vLLM, SGLang and llama.cpp as back ends, on their stock routes.

Their replies are checked, and nothing in them is taken on trust.
"""

import asyncio
import json
import logging
import math
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from outrider.core.errors import ContextFullError, OutriderError, PolicyError, explain
from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.connection import (
    CONTEXT_FULL,
    PROBE_TIMEOUT,
    UNAVAILABLE,
    Response,
    ServerConnection,
    TransientError,
)
from outrider.inference.policy import Completion, Sampling
from outrider.models.adapter import name_by_content
from outrider.models.loading import ModelInfo

logger = logging.getLogger(__name__)

CALL_TIMEOUT = 600.0
_UNTRUNCATED = {
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": False,
}
"""What is left out comes from the server's defaults, which would bias training's ratios."""
_FLOOR = -9999.0
_ROUNDING = 1e-3
LOAD_TIMEOUT = 300.0
TOP_TOKENS = 5
_TOKENIZER_PROBE = "It's 12,345.6 km to Zürich:\n\n    東京 x_y() "
_LOWEST_TEMPERATURE = 0.01  # vLLM raises a lower one to this.
_VOCABULARY_PROBE = "Which 12 words does it know"
_LLAMA_CPP_FINISHES: dict[str, Literal["end", "stop", "length"]] = {
    "eos": "end",
    "word": "stop",
    "limit": "length",
}


@dataclass(frozen=True)
class _ServerReply:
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
    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> _ServerReply:
        """Ask for one reply. Log-probabilities must be at the sampling temperature, or None."""

    def _checked(self, sampled: _ServerReply, prompt_length: int, weights: Weights) -> Completion:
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
            **_UNTRUNCATED,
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


class Vllm(LoraServer):
    """vLLM, through `/v1/completions`."""

    product = "vLLM"
    lora_prefix = "v1/"
    lora_setup = "--enable-lora, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and a large enough --max-lora-rank"
    replacing_setup = "VLLM_SERVER_DEV_MODE=1"
    tempering_setup = "with --logprobs-mode processed_logprobs"

    async def ping(self) -> None:
        response = await self._connection.request("health")
        if not response.ok:
            raise self._connection.failure(response)

    def _replacing_request(self, folder: Path) -> tuple[str, object]:
        return "collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> _ServerReply:
        is_honest = await self._reports_at(sampling.temperature, weights)
        reply = await self._complete(prompt, sampling, weights, top=0)
        choice = reply["choices"][0]
        ids = choice.get("token_ids")
        if ids is None:
            # A release without `return_token_ids` ignores it, and spells the ids out instead.
            spelled = choice["logprobs"]["tokens"]
            if not all(token.startswith("token_id:") for token in spelled):
                raise PolicyError(f"{self.address} returns no token ids: upgrade vLLM")
            ids = [int(token.removeprefix("token_id:")) for token in spelled]
        logprobs = choice["logprobs"]["token_logprobs"] if is_honest else [None] * len(ids)
        read = reply["usage"]["prompt_tokens"]
        if choice["finish_reason"] != "stop":
            return _ServerReply(ids, logprobs, "length", read)
        return _ServerReply(
            ids, logprobs, "stop" if isinstance(choice.get("stop_reason"), str) else "end", read
        )

    async def _top_logprobs(self, prompt: list[int], temperature: float, weights: Weights) -> list[float]:
        reply = await self._complete(prompt, Sampling(temperature, 1), weights, top=TOP_TOKENS)
        return list(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())

    async def _complete(self, prompt: list[int], sampling: Sampling, weights: Weights, top: int) -> Any:
        adapter = self._adapter(weights)
        body = {
            "model": adapter[0] if adapter else self._name,
            "prompt": prompt,
            "max_tokens": sampling.max_tokens,
            **self._sampling_fields(sampling),
            "watermarking": False,
            "seed": sampling.seed,
            "logprobs": top,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "cache_salt": weights.salt,
        }
        reply = await self._ask_for_reply("v1/completions", body)
        # A reply that the server cuts short for repeating itself is the model's doing.
        if (reason := reply["choices"][0]["finish_reason"]) not in ("stop", "length", "repetition"):
            raise self._gave_up(reason)
        return reply


class Sglang(LoraServer):
    """SGLang, through `/generate`."""

    product = "SGLang"
    lora_prefix = ""
    lora_setup = "--enable-lora, with a --max-lora-rank and --lora-target-modules that cover the adapter"
    replacing_setup = "a model of the same architecture"
    tempering_setup = "without SGLANG_RETURN_ORIGINAL_LOGPROB"

    async def ping(self) -> None:
        # Its `/health` generates a token, and so fails while a trainer has paused it.
        await self._served()

    def vet(self, weights: Weights) -> None:
        super().vet(weights)
        if weights.adapter and weights.adapter.rank_stabilised:
            raise OutriderError(
                "SGLang ignores use_rslora: multiply lora_alpha by the rank's square root instead"
            )

    def _replacing_request(self, folder: Path) -> tuple[str, object]:
        return "update_weights_from_disk", {"model_path": str(folder)}

    def _base_name(self, served: Collection[str], weights: Weights) -> str:
        """It renames itself after the last folder that it read, which may be an earlier version's."""
        renamed = (name for name in served if weights.folder and Path(name).parent == weights.folder.parent)
        return next(renamed, self._name)

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> _ServerReply:
        is_honest = await self._reports_at(sampling.temperature, weights)
        reply = await self._complete(prompt, sampling, weights, top=0)
        ids, meta = reply["output_ids"], reply["meta_info"]
        entries, reason = meta["output_token_logprobs"], meta["finish_reason"]
        if [entry[1] for entry in entries] != ids:
            raise ValueError("log-probabilities of other tokens than it sampled")
        logprobs = [entry[0] if is_honest else None for entry in entries]
        if reason["type"] != "stop":
            return _ServerReply(ids, logprobs, "length", meta["prompt_tokens"])
        at_string = isinstance(reason.get("matched"), str)
        return _ServerReply(ids, logprobs, "stop" if at_string else "end", meta["prompt_tokens"])

    async def _top_logprobs(self, prompt: list[int], temperature: float, weights: Weights) -> list[float]:
        reply = await self._complete(prompt, Sampling(temperature, 1), weights, top=TOP_TOKENS)
        return [entry[0] for entry in reply["meta_info"]["output_top_logprobs"][0]]

    async def _complete(self, prompt: list[int], sampling: Sampling, weights: Weights, top: int) -> Any:
        body = {
            "input_ids": prompt,
            "sampling_params": {
                "max_new_tokens": sampling.max_tokens,
                **self._sampling_fields(sampling),
                "sampling_seed": sampling.seed,
            },
            "return_logprob": True,
            "top_logprobs_num": top,
            "cache_salt": weights.salt,
        }
        if adapter := self._adapter(weights):
            body["lora_path"] = adapter[0]  # It takes the adapter's name here.
        reply = await self._ask_for_reply("generate", body)
        if (reason := reply["meta_info"]["finish_reason"] or {}).get("type") not in ("stop", "length"):
            raise self._gave_up(reason.get("message") or reason.get("type"))
        return reply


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

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> _ServerReply:
        # Its log-probabilities are raw. Only those taken after the sampler follow the temperature.
        is_tempered = sampling.temperature not in (0, 1)
        body = {
            "prompt": prompt,
            "n_predict": sampling.max_tokens,
            "temperature": sampling.temperature,
            "samplers": ["temperature"],
            **_UNTRUNCATED,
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
        return _ServerReply(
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
