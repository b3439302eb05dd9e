"""Which path each of Transformers' causal architectures takes, and whether the fast one is right on it.

    python benchmarks/architectures.py [MODEL_TYPE ...]

Each is a tiny random model. It samples two turns of three prompts, which are longer than its window and than
the check at the start of a run, and every log-probability is held against one plain pass.
"""

import logging
import sys
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import library_defaults  # noqa: F401
import torch
from support.models import PLAIN, byte_tokenizer, stock_logprobs
from support.sampling import generate
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from outrider.inference.engine import Engine
from outrider.models.model import LanguageModel

_SIZES = {
    1: "n_group topk_group n_groups first_k_dense_replace",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads linear_num_value_heads",
    4: "num_hidden_layers num_attention_heads num_experts num_local_experts n_routed_experts "
    "mamba_n_heads mamba_num_heads num_heads",
    8: "head_dim hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim mamba_d_state "
    "ssm_state_size",
    16: "moe_intermediate_size shared_expert_intermediate_size global_head_dim mamba_d_head mamba_head_dim "
    "mamba_chunk_size chunk_size kv_lora_rank q_lora_rank",
    32: "hidden_size n_embd d_model",
    48: "intermediate_size",
    64: "mamba_d_ssm",
    300: "vocab_size vocab_size_per_layer_input",
}
_MORE = {
    "gemma3n_text": {"num_hidden_layers": 10, "num_kv_shared_layers": 5},
    "gemma4_text": {"num_hidden_layers": 12, "num_kv_shared_layers": 6},
    "lfm2": {"layer_types": 2 * ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": 2 * ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": 2 * ["linear_attention", "full_attention"]},
    "bamba": {"attn_layer_indices": [1, 3]},
    "mamba2": {"head_dim": 16, "state_size": 8},
}


def shrunk(kind, folder):
    """Save a tiny model and return it, or return None if these sizes don't suit the architecture."""
    try:
        usual = AutoConfig.for_model(kind)
        known = usual.to_dict().keys() | usual.attribute_map.keys()
        sizes = {name: size for size, names in _SIZES.items() for name in names.split() if name in known}
        sizes |= {"sliding_window": 50} if getattr(usual, "sliding_window", None) else {}
        if "kv_lora_rank" in sizes:
            sizes = {name: size for name, size in sizes.items() if name != "head_dim"} | {
                "num_key_value_heads": 4
            }
        config = AutoConfig.for_model(
            kind, **sizes | _MORE.get(kind, {}), initializer_range=0.2, pad_token_id=0
        )
        with torch.device("meta"):
            if AutoModelForCausalLM.from_config(config).num_parameters() > 20e6:
                return None
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        byte_tokenizer(PLAIN).save_pretrained(folder)
        stock = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        stock(input_ids=torch.tensor([[1, 2, 3]]))
    except Exception:
        return None
    return stock


@torch.no_grad()
def verdict(kind):
    with TemporaryDirectory() as folder:
        if (stock := shrunk(kind, folder)) is None:
            return "not built"
        engine = Engine(model := LanguageModel(folder, "fp32", "cpu"))
    if not model.is_fast:
        return "plain"
    prompts = [list(range(3, 140)), [*range(3, 100), *[7] * 9], [5, 6]]
    for _ in range(2):
        turn = list(zip(prompts, generate(engine, prompts, [5, 4, 6]), strict=True))
        for prompt, reply in turn:
            expected = stock_logprobs(stock, prompt + reply.ids, len(prompt))
            if not torch.allclose(torch.tensor(reply.logprobs), expected, atol=2e-3):
                return "WRONG"
        prompts = [[*prompt, *reply.ids, *[9] * 7] for prompt, reply in turn]
    return "batched, recurrent" if model.is_recurrent else "batched"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    verdicts = Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdicts[found := verdict(kind)] += 1
        print(f"{kind}: {found}", flush=True)
    print(dict(verdicts))
    sys.exit(verdicts["WRONG"] > 0)
