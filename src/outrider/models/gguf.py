"""Writing a model as GGUF, for llama.cpp and Ollama. What might come out subtly wrong is refused."""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from outrider.core.errors import OutriderError
from outrider.models.chat.template import ChatFormat

_ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_YARN_KEYS = {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings"}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has each way of splitting text built in, under a name. The last item is BPE's `ignore_merges`.
_SPLITTERS: dict[tuple[object, ...], str] = {
    ("gpt-2's pattern", False): "gpt-2",
    ("each digit", "gpt-2's pattern", False): "smollm",
    (_WORDS % r"\p{N}", False): "qwen2",
    (_WORDS % r"\p{N}{1,3}", True): "llama-bpe",
}


def check_gguf(config: Any, format: ChatFormat) -> None:
    """Refuse a model that `write_gguf` can't write rightly, before its weights are loaded."""
    if not find_spec("gguf"):
        raise OutriderError("GGUF needs the package gguf: run `pip install '.[gguf]'` in a clone")
    if (kind := config.model_type) not in _ARCHITECTURES:
        raise _refusal(f"its architecture is {kind}, and not Llama, Qwen2 or Qwen3")
    rope = config.rope_parameters
    is_plain_yarn = rope["rope_type"] == "yarn" and rope.keys() <= _YARN_KEYS
    if not (is_plain_yarn or rope["rope_type"] in ("default", *["llama3"] * (kind == "llama"))):
        raise _refusal(f"it scales positions with {rope}")
    unusual = {
        "another activation than SiLU": config.hidden_act != "silu",
        "sliding windows": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        "biases": getattr(config, "mlp_bias", False) or getattr(config, "attention_bias", False),
        "heads of an unusual width": kind == "qwen2"
        and _head_width(config) * config.num_attention_heads != config.hidden_size,
        "fewer embeddings than tokens": config.vocab_size < len(format.tokenizer),
    }
    if found := [name for name, has_it in unusual.items() if has_it]:
        raise _refusal(f"it has {found[0]}")
    _splitter(_tokenizer_json(format))


def write_gguf(network: Any, format: ChatFormat, template: str, path: Path) -> None:
    """Write fp32 weights. `template` is the chat template that llama.cpp's server will use."""
    import gguf

    config, partial = network.config, path.with_suffix(".partial")
    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(partial, architecture)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    _add_shape(writer, config)
    _add_tokenizer(writer, format, config.vocab_size)
    writer.add_chat_template(template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    for name, weight in _weights(network):
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight", ".bias"]) or name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)


def _add_shape(writer: Any, config: Any) -> None:
    import gguf

    rope, width = config.rope_parameters, _head_width(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(width)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _weights(network: Any) -> Iterator[tuple[str, torch.Tensor]]:
    config, width = network.config, _head_width(network.config)
    # A head that is tied to the embeddings is listed once, and llama.cpp ties it again.
    for name, weight in network.named_parameters():
        if config.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # Transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            weight = weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        yield name, weight.detach()
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", plain / network.model.rotary_emb.inv_freq


def _add_tokenizer(writer: Any, format: ChatFormat, size: int) -> None:
    from gguf import TokenType

    described = _tokenizer_json(format)
    tokens = {id: (text, TokenType.NORMAL) for text, id in described["model"]["vocab"].items()}
    for added in described["added_tokens"]:
        # llama.cpp leaves control tokens out of a reply's text, so marks such as <tool_call> must not be.
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    texts, kinds = zip(*(tokens.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_splitter(described))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_add_bos_token(False)  # The template writes one if the model has one.
    first = format.tokenizer.bos_token_id
    writer.add_bos_token_id(format.end_id if first is None else first)
    writer.add_eos_token_id(format.end_id)
    others = sorted(format.end_ids - {format.end_id})
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(id)


def _splitter(tokenizer: dict[str, Any]) -> str:
    steps: list[object] = []
    splitting = tokenizer["pre_tokenizer"] or {}
    for step in splitting.get("pretokenizers", [splitting]):
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
                steps += ["gpt-2's pattern"] * splits
            case {"type": "Digits", "individual_digits": True}:
                steps.append("each digit")
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                steps.append(pattern)
            case _:
                steps.append(None)
    name = _SPLITTERS.get((*steps, tokenizer["model"].get("ignore_merges")))
    normalizer = tokenizer["normalizer"] or {"type": "NFC"}
    if name is None or tokenizer["model"]["type"] != "BPE" or normalizer["type"] != "NFC":
        raise _refusal("its tokenizer does not split text as those of SmolLM2, Llama 3, Qwen or GPT-2 do")
    return name


def _tokenizer_json(format: ChatFormat) -> dict[str, Any]:
    if not format.tokenizer.is_fast:
        raise _refusal("it has no tokenizer.json")
    described: dict[str, Any] = json.loads(format.tokenizer.backend_tokenizer.to_str())
    return described


def _head_width(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _refusal(cause: str) -> OutriderError:
    return OutriderError(
        f"outrider can't write this model as GGUF, since {cause}: "
        "export it with --merged, and give that folder to llama.cpp's convert_hf_to_gguf.py"
    )
