"""GGUF files of tiny models, read by the real llama.cpp."""

from itertools import product

import httpx
import jinja2
import pytest
import torch
from support.llama_server import llama_server
from support.marks import needs_llama_cpp
from support.models import PLAIN, byte_tokenizer, qwen_style, save_tiny_model
from tokenizers import Regex, pre_tokenizers, trainers
from transformers import AutoConfig, Qwen2Tokenizer

from outrider import Message, OutriderError, Tool
from outrider.models.chat.fixed import FixedTemplate
from outrider.models.chat.template import ChatFormat
from outrider.models.gguf import check_gguf, write_gguf
from outrider.models.loading import ModelInfo

TEXT = "It'S 12345 o'clock,  naïve 漢字!\n\n\t\"{{ x }}\" \\ 2024<think>"
TOOLS = [Tool("find", 'Find """it""" {% now %}.', {"type": "object", "properties": {"é": {}}}, str)]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}


def tokenizer(splitter, template):
    """It learns merges from the text, so that another way of splitting would give other ids."""
    plain = byte_tokenizer(template)
    backend, words = plain.backend_tokenizer, Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend = type(backend)(type(backend.model)())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), plain.decoder
    backend.train_from_iterator([TEXT[:-7], "12345", "2024", "'S"], trainer)
    backend.pre_tokenizer = plain.backend_tokenizer.pre_tokenizer
    if splitter == "qwen":
        backend.pre_tokenizer = words
    if splitter == "llama3":
        pattern = (
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
            r"|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(pattern), "isolated"), words[1]]
        )
        backend.model.ignore_merges = True
    backend.add_tokens(list(plain.added_tokens_decoder.values()))
    return type(plain)(tokenizer_object=backend, chat_template=template, eos_token="<|im_end|>")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("architecture", "splitter", "shape"),
    [
        ("llama", "gpt2", {"head_dim": 16, "rope_parameters": YARN}),
        ("llama", "llama3", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("qwen2", "qwen", {"vocab_size": 400}),
        ("qwen3", "qwen", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    ],
)
def test_llama_cpp_gives_the_same_prompts_ids_and_probabilities(architecture, splitter, shape, tmp_path):
    template = qwen_style() if "qwen" in architecture else PLAIN
    source = ModelInfo(
        str(save_tiny_model(tmp_path, architecture, tokenizer(splitter, template), 0.3, **shape))
    )
    format, network = source.format, source.load(torch.float32)
    check_gguf(source.config, format)
    write_gguf(network, format, FixedTemplate(format, "Obey.", TOOLS).jinja(), tmp_path / "model.gguf")
    roles = "user", "assistant", "tool", "tool", "assistant", "user"
    turns = [{"role": role, "content": f"Text {at}"} for at, role in enumerate(roles)]
    trained = format.render([Message(role="system", content="Obey."), *(Message(**t) for t in turns)], TOOLS)
    ids = format.encode(TEXT + trained)
    with llama_server(
        2048, tmp_path / "model.gguf", "--cache-type-k", "f32", "--cache-type-v", "f32", "-fa", "off"
    ) as url:

        def post(route, **body):
            return httpx.post(f"{url}/{route}", json=body, trust_env=False, verify=False, timeout=120).json()

        assert post("apply-template", messages=turns)["prompt"] == trained
        assert post("tokenize", content=TEXT + trained, add_special=True)["tokens"] == ids
        # It reports nothing for a token that is half a character. The bias comes after the probabilities.
        whole = {"logit_bias": [[format.encode("a")[0], 100]], "temperature": 0}
        [step] = post("completion", prompt=ids, n_predict=1, n_probs=20, **whole)["completion_probabilities"]
    expected = network(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    assert len(step["top_logprobs"]) == 20
    for each in step["top_logprobs"]:
        assert each["logprob"] == pytest.approx(expected[each["id"]].item(), abs=2e-3)


@pytest.mark.parametrize(
    ("architecture", "shape", "cause"),
    [
        ("gemma2", {}, "its architecture is gemma2"),
        ("llama", {"hidden_act": "gelu"}, "another activation"),
        ("qwen3", {"attention_bias": True}, "biases"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "sliding windows"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "scales positions"),
        ("llama", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "scales positions"),
    ],
)
def test_what_would_come_out_wrong_is_refused(architecture, shape, cause):
    with pytest.raises(OutriderError, match=f"{cause}.*convert_hf_to_gguf"):
        check_gguf(AutoConfig.for_model(architecture, **shape), ChatFormat(byte_tokenizer(PLAIN)))


def test_a_tokenizer_that_splits_in_another_way_is_refused():
    format = ChatFormat(byte_tokenizer(PLAIN))
    format.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    with pytest.raises(OutriderError, match="its tokenizer"):
        check_gguf(AutoConfig.for_model("llama"), format)


def test_two_messages_in_any_order_are_kept_apart(tmp_path):
    format = ModelInfo(str(save_tiny_model(tmp_path, "llama", tokenizer("gpt2", PLAIN)))).format
    template = jinja2.Template(FixedTemplate(format, "Obey.", TOOLS).jinja())
    for first, second in product(("system", "user", "assistant", "tool"), repeat=2):
        messages = [{"role": first, "content": "ONE"}, {"role": second, "content": "TWO"}]
        assert "ONETWO" not in template.render(messages=messages)
