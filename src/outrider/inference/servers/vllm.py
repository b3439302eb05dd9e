"""vLLM as a back end."""

from pathlib import Path
from typing import Any

from outrider.core.errors import PolicyError
from outrider.inference.backend import Weights
from outrider.inference.policy import Sampling
from outrider.inference.servers.base import ServerReply
from outrider.inference.servers.lora import TOP_TOKENS, LoraServer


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

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> ServerReply:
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
            return ServerReply(ids, logprobs, "length", read)
        return ServerReply(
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
