"""Random models in the shapes of well-known ones, for timing with no download."""

import sys
from pathlib import Path

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
SHAPES = {
    "tiny": ("llama", 32, 48, 2, 4, 2, 8, 512),
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "llama3.2-1b": ("llama", 2048, 8192, 16, 32, 8, 64, 128256),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 128, 151936),
    "gemma3-1b": ("gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144),
    "qwen3.5-0.8b": ("qwen3_5_text", 1024, 3584, 24, 8, 2, 256, 248320),
}
_MORE = {
    "qwen3-8b": {"tie_word_embeddings": False},
    "gemma3-1b": {"sliding_window": 512, "query_pre_attn_scalar": 256, "layer_types": None},
    "qwen3.5-0.8b": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": None}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


def save_random_model(name: str, folder: Path, device: str = "cpu") -> Path:
    """Its tokenizer has one token for each byte, and the rest of the vocabulary reads as nothing."""
    sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
    import torch
    from support.models import PLAIN, byte_tokenizer, save_tiny_model

    architecture, *sizes = SHAPES[name]
    shape = dict(zip(_FIELDS, sizes, strict=True)) | {"tie_word_embeddings": True, "initializer_range": 0.02}
    shape |= {"max_position_embeddings": 32768, "dtype": torch.bfloat16} | _MORE.get(name, {})
    with torch.device(device):
        return save_tiny_model(folder, architecture, byte_tokenizer(PLAIN), **shape)


if __name__ == "__main__":
    save_random_model(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
