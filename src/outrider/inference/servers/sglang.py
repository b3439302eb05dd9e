"""SGLang as a back end."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from outrider.core.errors import OutriderError
from outrider.inference.backend import Weights
from outrider.inference.policy import Sampling
from outrider.inference.servers.base import ServerReply
from outrider.inference.servers.lora import TOP_TOKENS, LoraServer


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

    async def _sample(self, prompt: list[int], sampling: Sampling, weights: Weights) -> ServerReply:
        is_honest = await self._reports_at(sampling.temperature, weights)
        reply = await self._complete(prompt, sampling, weights, top=0)
        ids, meta = reply["output_ids"], reply["meta_info"]
        entries, reason = meta["output_token_logprobs"], meta["finish_reason"]
        if [entry[1] for entry in entries] != ids:
            raise ValueError("log-probabilities of other tokens than it sampled")
        logprobs = [entry[0] if is_honest else None for entry in entries]
        if reason["type"] != "stop":
            return ServerReply(ids, logprobs, "length", meta["prompt_tokens"])
        at_string = isinstance(reason.get("matched"), str)
        return ServerReply(ids, logprobs, "stop" if at_string else "end", meta["prompt_tokens"])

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
