"""Tiny random models of real architectures, with a real tokenizer and chat templates of our own."""

import torch
from peft import PeftModel
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from outrider.models.chat.template import ChatFormat
from outrider.models.model import LanguageModel

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

PLAIN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
JSON_CALL = "<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
TAG_CALL = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
BARE_CALL = '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
_SLIDING = {"head_dim": 16, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_SHAPES = {
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 16, "head_dim": 16},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 16},
    "gpt_oss": _SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "qwen3_moe": {"head_dim": 16, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
}


def qwen_style(call=JSON_CALL, opening=""):
    """Like Qwen's, it has tools, and keeps only the reasoning that follows the last user message."""
    return (
        "{% set last = namespace(user=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}"
        "{% endfor %}"
        "{% if tools %}<|im_start|>system\nFunctions: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}"
        "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response>"
        "{% else %}<|im_start|>{{ m.role }}\n"
        "{% if m.reasoning_content and loop.index > last.user %}"
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}"
        "{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"
    )


_SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TAGS = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]


def byte_tokenizer(template, specials=_SPECIALS, tags=_TAGS, **named):
    """One token a byte. As in Qwen's, the tags are added tokens that are not marked special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(specials)
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    named = named or {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def chat_format(template=PLAIN):
    return ChatFormat(byte_tokenizer(template))


def write_reply(format, messages, reply, tools):
    """The ids that would say a reply, with any that skip the reasoning."""
    skip, ids = format.write(format.render(messages, tools), reply, tools)
    return skip + ids


def save_tiny_model(folder, architecture, tokenizer=None, norm_spread=0, **overrides):
    tokenizer = tokenizer or byte_tokenizer(qwen_style() if "qwen" in architecture else PLAIN)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    shape |= {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 4096}
    shape |= _SHAPES.get(architecture, {})
    end = tokenizer.eos_token_id
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": end, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **shape | ids | overrides))
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
        elif norm_spread and name.endswith("norm.weight"):
            torch.nn.init.normal_(weight, mean=1, std=norm_spread)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def with_random_adapter(source, precision="fp32", seed=0, size=0.05, device="auto"):
    model = LanguageModel(source, precision, device)
    model.add_adapter(rank=4, alpha=8, seed=0)
    randomise_adapter(model, seed, size)
    return model


def randomise_adapter(model, seed, size=0.05):
    dice = torch.Generator().manual_seed(seed)
    state = model.adapter_state()
    model.set_adapter_state({name: size * torch.randn(w.shape, generator=dice) for name, w in state.items()})


def stock_copy(model, folder):
    """The same weights in stock Transformers and PEFT, with none of our code in the path."""
    model.save_adapter(folder)
    base = AutoModelForCausalLM.from_pretrained(model.base, dtype=torch.float32, attn_implementation="eager")
    return PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


def stock_logprobs(stock, ids, start, temperature=1.0):
    """The log-probabilities of `ids[start:]`, from one plain, unpadded pass."""
    logits = stock(input_ids=torch.tensor([ids])).logits[0, start - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(-1, torch.tensor(ids[start:])[:, None])[:, 0]


def assert_close(actual, expected, relative=1e-3):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected).detach()
    assert expected.norm() > 0
    assert (actual - expected).norm() <= relative * expected.norm()
