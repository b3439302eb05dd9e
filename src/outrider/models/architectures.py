"""What a network's config says of the paths that can compute it."""

from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

_LLAMA_LIKE = "llama", "mistral", "qwen2", "qwen3"
_WELL_KNOWN = (
    *_LLAMA_LIKE,
    *("gemma", "gemma3", "gemma3_text", "lfm2", "mixtral", "olmo3", "phi3", "smollm3"),
    *("qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next"),
)
# Others, such as the first Mamba, lose part of their state when several tokens follow a cached one.
_RESUMABLE = (
    *("bamba", "falcon_h1", "granitemoehybrid", "mamba2", "nemotron_h", "olmo_hybrid"),
    *("lfm2", "lfm2_moe", "lfm3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"),
)
_ATTENDING = {"full_attention", "sliding_attention", "hybrid", "hybrid_sliding"}
_RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_STATELESS = {"mlp", "moe"}


def is_llama_like(network: Any) -> bool:
    """Say whether the layers are Llama's, give or take biases, norms and windows."""
    return network.config.model_type in _LLAMA_LIKE


def is_well_known(network: Any) -> bool:
    return network.config.model_type in _WELL_KNOWN


def has_plain_head(network: Any) -> bool:
    """Say whether the logits are just the last hidden state's product with the head's weight."""
    is_capped = getattr(network.config.get_text_config(), "final_logit_softcapping", None)
    return is_well_known(network) and type(network.lm_head) is nn.Linear and not is_capped


def layer_kinds(network: Any) -> list[str]:
    config = network.config.get_text_config()
    only_kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return list(getattr(config, "layer_types", None) or [only_kind] * getattr(config, "num_hidden_layers", 1))


def windows(network: Any) -> list[int]:
    """Return each layer's sliding window, or 0 if it has none."""
    config = network.config.get_text_config()
    return [config.sliding_window if "sliding" in kind else 0 for kind in layer_kinds(network)]


def attending_layers(network: Any) -> int:
    return sum(kind in _ATTENDING for kind in layer_kinds(network))


def recurrent_layers(network: Any) -> int:
    """Count the layers that carry a state from token to token: linear attention, Mamba, convolutions."""
    return sum(kind in _RECURRENT for kind in layer_kinds(network))


def decoder_layers(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, GradientCheckpointingLayer)]


def plain_path_reason(network: Any, device: torch.device, is_sharded: bool) -> str | None:
    """Say why plans could not serve this network exactly. None leaves that to `check.py`."""
    config = network.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    if device.type == "mps":
        return "it runs on MPS"
    if is_sharded and not is_well_known(network):
        return "the fast one can't be checked on a sharded model"
    if network.config.model_type == "llama" and any(windows(network)):
        return "its config has a sliding window, which its layers ignore"
    if unknown := set(layer_kinds(network)) - _ATTENDING - _RECURRENT - _STATELESS:
        return f"it has layers of the kind {min(unknown)}"
    if recurrent_layers(network) and config.model_type not in _RESUMABLE:
        return "its recurrent layers are not known to go on from a cached state"
    if any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes):
        return "its position encoding depends on the sequence's length"
    if attending_layers(network) and not network._can_set_attn_implementation():
        return "it does not use Transformers' attention interface"
    return None
