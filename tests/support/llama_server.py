"""A real `llama-server` on loopback, with SmolLM2 converted to GGUF."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import httpx
import safetensors.torch
from filelock import FileLock
from huggingface_hub import cached_assets_path, hf_hub_download
from support.models import REAL_MODEL


def converted_model():
    """Convert once for each revision, into the hub client's folder for derived files."""
    names = "config.json", "tokenizer.json", "model.safetensors"
    config, tokenizer, weights = (Path(hf_hub_download(REAL_MODEL, name)) for name in names)
    path = cached_assets_path("outrider", "tests") / f"smollm2-{weights.parent.name[:12]}-f16.gguf"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = path.with_suffix(".partial")
            _convert(json.loads(config.read_bytes()), json.loads(tokenizer.read_bytes()), weights, partial)
            partial.replace(path)
    return path


def _convert(config, tokenizer, weights, path):
    writer = gguf.GGUFWriter(path, "llama")
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    controls = {token["id"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(
        [kinds.CONTROL if id in controls else kinds.NORMAL for id in range(len(vocabulary))]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in safetensors.torch.load_file(weights).items():
        if count := heads.get(name.split(".")[-2]):
            # Transformers rotates a head's two halves against each other, and llama.cpp its neighbours.
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_server(window):
    """Yield the server's URL."""
    model = converted_model()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--no-warmup"]
    command += ["--ctx-size", 2 * window, "--parallel", 2, "--threads", 1, "--log-disable"]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 300
    with subprocess.Popen(map(str, command), stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_ready(url):
                assert process.poll() is None and time.monotonic() < deadline, "llama-server did not start"
                time.sleep(0.3)
            yield url
        finally:
            process.kill()


def _is_ready(url):
    with suppress(httpx.HTTPError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False
