"""What a training needs of its device's memory, worked out from the model's shapes alone."""

import logging
import math
from bisect import bisect
from dataclasses import dataclass
from typing import Any

import torch

from outrider.core.errors import OutriderError
from outrider.devices import CACHE_SHARE, can_hold_twice, sizes, total_memory
from outrider.models import architectures, quantised
from outrider.models.loading import linear_layers
from outrider.models.model import LanguageModel
from outrider.training.config import TrainConfig

logger = logging.getLogger(__name__)
GIB = 1 << 30
_USABLE_SHARE = 0.9
_SLEEPING_VLLM = 2 * GIB


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes in the first process. A pass costs `kept` for each token, or `recomputed` if it checkpoints.

    The sampler has `sampler_weights` of its own, and `cached` for each token. If it `takes_turns`, it gives
    them up for the update.
    """

    parameters: int
    weights: int
    optimizer: int
    sampler_weights: int
    cached: int
    takes_turns: bool
    logits: int
    kept: int
    recomputed: int
    longest_episode: int

    def sampler(self, tokens: int) -> int:
        return self.sampler_weights + tokens * self.cached

    def beside_a_pass(self, tokens: int) -> int:
        return self.weights + self.optimizer + self.logits + (0 if self.takes_turns else self.sampler(tokens))

    def peak(self, tokens: int) -> int:
        """Return the least memory in which an episode of this length is sampled and trained."""
        sampling = self.weights + self.optimizer + self.sampler(tokens)
        return max(sampling, self.beside_a_pass(tokens) + tokens * self.recomputed)

    @property
    def needed(self) -> int:
        return self.peak(self.longest_episode)

    def parts(self) -> dict[str, int]:
        return {
            "weights": self.weights,
            "gradients and optimizer": self.optimizer,
            "embedded sampler": self.sampler(self.longest_episode),
            "logits": self.logits,
            f"a pass of {self.longest_episode:,} tokens": self.longest_episode * self.recomputed,
        }

    def require(self, memory: int, config: TrainConfig) -> None:
        """Refuse only what is sure not to fit, which is counted exactly. Warn of episodes that may not."""
        spread = (
            "start more processes" if config.parallel == "fsdp" else 'set parallel = "fsdp" on several cards'
        )
        shrink = "" if config.full or config.precision == "4bit" else 'set precision = "4bit", '
        mends = {
            "weights": (self.weights, f"{shrink}choose a smaller model, or {spread}"),
            "gradients and optimizer": (
                self.optimizer,
                f"set full = false, or {spread}" if config.full else "lower lora.rank",
            ),
            "the sampler's weights": (self.sampler_weights, "sample on servers, with [sampler]"),
        }
        if sum(size for size, _ in mends.values()) > memory:
            part, (size, mend) = max(mends.items(), key=lambda each: each[1][0])
            raise OutriderError(
                f"this training needs about {self.needed / GIB:,.1f} GiB in a process, and the device has "
                f"{memory / GIB:,.1f}. The largest part is {part}, at {size / GIB:,.1f} GiB: {mend}"
            )
        if self.needed > _USABLE_SHARE * memory:
            logger.warning(
                "An episode of over %d tokens may not fit in %.1f GiB, and would stop the training. To "
                "prevent that, lower limits.max_context_tokens from %d.",
                bisect(range(1, self.longest_episode), _USABLE_SHARE * memory, key=self.peak),
                *(memory / GIB, self.longest_episode),
            )


def estimate_memory(
    network: Any,
    config: TrainConfig,
    device: torch.device,
    dtype: torch.dtype,
    processes: int,
    memory: int | None = None,
) -> MemoryEstimate:
    """The network may have no storage. `memory` describes a card that is not here."""
    shape, size, on_card = _Shape.of(network), dtype.itemsize, device.type == "cuda"
    parameters, is_sharded = _count(network), config.parallel == "fsdp" and processes > 1
    is_fast = architectures.plain_path_reason(network, device, is_sharded) is None
    has_fused_adapter = is_fast and not (config.full or is_sharded)
    is_fused = has_fused_adapter and architectures.is_llama_like(network)
    adapted = [widths for name, widths in linear_layers(network).items() if name != "lm_head"]
    trained = parameters if config.full else config.lora.rank * sum(map(sum, adapted))
    whole = weights = parameters * size
    if config.precision == "4bit":
        small = sum(getattr(*each).weight.numel() for each in quantised.quantisable(network))
        weights -= int(small * (size - quantised.BYTES_PER_WEIGHT))
    elif has_fused_adapter and can_hold_twice(whole, device, memory):
        weights += size * sum(map(math.prod, adapted))
    # The optimizer has a master, a gradient and two moments, in fp32.
    one_copy, optimizer = weights, 16 * trained
    if is_sharded:
        layers = [_count(layer) for layer in architectures.decoder_layers(network)]
        gathered = parameters - sum(layers) + 2 * max(layers, default=0)
        weights = weights // processes + gathered * size
        optimizer = optimizer // processes + (gathered * (size + 4) if config.full else 0)

    window = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    longest = min(config.limits.max_context_tokens, window or config.limits.max_context_tokens)
    is_here, takes_turns = not config.sampler.urls, not (config.rl.max_lag or is_sharded)
    has_own_weights = is_here and (config.sampler.kind != "embedded" or not takes_turns)
    sampler_weights = has_own_weights * (one_copy if config.sampler.kind == "embedded" else whole)
    cached = is_here * 2 * architectures.attending_layers(network) * shape.keys * size

    layer = shape.fused_layer(size) if is_fused else shape.stock_layer(size, config.full, has_fused_adapter)
    chunked = architectures.has_plain_head(network)
    # Without the card's kernel, each logit also has its log-probability and that one's gradient in fp32.
    per_logit = size if on_card and not config.full else size + 8
    logits = chunked * min(sizes(device).logits, longest * shape.vocabulary) * per_logit
    # On a CPU, a block of queries has scores, their gradient and the softmax's, for each head and key.
    working = layer if on_card else layer // 2 + 3 * 64 * shape.heads * size
    working += 0 if chunked else shape.vocabulary * (2 * size + 4)
    kept = shape.layers * layer + shape.recurrent_layers * shape.recurrence + working
    recomputed = min(kept, shape.layers * shape.hidden * size + layer + shape.recurrence + working)
    sampler = sampler_weights, cached, takes_turns
    return MemoryEstimate(parameters, weights, optimizer, *sampler, logits, kept, recomputed, longest)


def limit_passes(model: LanguageModel, config: TrainConfig, processes: int) -> None:
    """Hold a pass to `memory_gib`. On a card, the default is what the rest of the training leaves."""
    on_card = model.device.type == "cuda"
    if config.memory_gib is None and not on_card:
        return
    costs = estimate_memory(model.skeleton(), config, model.device, model.dtype, processes)
    if config.memory_gib is None:
        left = _USABLE_SHARE * total_memory(model.device) - costs.beside_a_pass(0)
        budget = 0.8 * left  # The allocator leaves gaps.
        if costs.cached and not costs.takes_turns:
            budget *= 1 - CACHE_SHARE  # A second copy's engine keeps its cache through the update.
        elif costs.sampler_weights:
            budget -= _SLEEPING_VLLM
    elif (budget := config.memory_gib * GIB) < costs.longest_episode * costs.recomputed:
        logger.warning(
            "An episode can't be split, so one of over %d tokens will take more than memory_gib.",
            budget // costs.recomputed,
        )
    # Splitting repeats a shared prefix, and recomputing costs a third more, so only long passes recompute.
    per_token = costs.recomputed if config.pass_tokens > model.recompute_above else costs.kept
    model.longest_pass = max(1, int(budget // per_token))
    fitting = max(0, int(budget // costs.kept))
    model.recompute_above = fitting if on_card else min(model.recompute_above, fitting)


@dataclass(frozen=True)
class _Shape:
    layers: int
    hidden: int
    heads: int
    queries: int
    keys: int
    inner: int
    vocabulary: int
    norms: int
    has_head_norms: bool
    recurrent_layers: int
    recurrence: int
    """The bytes that PyTorch's linear attention keeps of a token, beyond what a stock layer does."""

    @classmethod
    def of(cls, network: Any) -> "_Shape":
        config = network.config.get_text_config()

        def size(name: str, default: int = 0) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value else default

        hidden, heads = size("hidden_size"), size("num_attention_heads", 1)
        width = size("head_dim", hidden // heads)
        # Each of a token's experts also gets a copy of its input.
        experts = size("num_experts_per_tok") * (
            size("moe_intermediate_size", size("intermediate_size")) + hidden
        )
        inner = experts + size("shared_expert_intermediate_size") or size("intermediate_size", 4 * hidden)
        keys = size("num_key_value_heads", heads) * width
        layers = architectures.decoder_layers(network)[-1:]
        norms = sum("norm" in name for layer in layers for name, _ in layer.named_children())
        key, value = size("linear_key_head_dim"), size("linear_value_head_dim")
        # It works in fp32 on chunks of 64 tokens, and keeps a state for each.
        recurrence = 4 * size("linear_num_value_heads") * (10 * key + 8 * value + 5 * 64 + key * value // 64)
        return cls(
            layers=size("num_hidden_layers", 1),
            hidden=hidden,
            heads=heads,
            queries=heads * width,
            keys=keys,
            inner=inner,
            vocabulary=size("vocab_size"),
            norms=max(2, norms),
            has_head_norms=config.model_type == "qwen3",
            recurrent_layers=architectures.recurrent_layers(network),
            recurrence=recurrence,
        )

    def fused_layer(self, size: int) -> int:
        return size * (
            2 * (self.hidden + self.inner) + (2 + self.has_head_norms) * (self.queries + self.keys)
        )

    def stock_layer(self, size: int, is_full: bool, has_fused_adapter: bool) -> int:
        """Norms keep their inputs in fp32. So do PEFT's adapters, and in bf16 each takes a copy."""
        norms = (4 + (size if is_full else 0)) * (self.norms * self.hidden + self.queries + self.keys)
        inputs = size * (2 * self.hidden + self.queries + self.inner)
        if size < 4 and not (is_full or has_fused_adapter):
            inputs = 4 * (5 * self.hidden + self.queries + self.inner) + size * self.queries
        return norms + inputs + size * (self.queries + 2 * self.keys + 3 * self.inner)


def _count(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
