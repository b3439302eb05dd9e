"""The check of the fast path at the start of a run."""

import pytest
import torch
from support.models import (
    PLAIN,
    REAL_MODEL,
    assert_close,
    byte_tokenizer,
    save_tiny_model,
    stock_copy,
    stock_logprobs,
    with_random_adapter,
)
from support.sampling import assert_exact, generate
from support.updates import make_group, make_learner, momentum, update
from transformers import AutoModelForCausalLM, Gemma3Config

from outrider.inference.cache import DecodePlan, SlotCache
from outrider.inference.engine import Engine
from outrider.models.model import LanguageModel
from outrider.training.packing import Row, Target, pack_rows
from outrider.training.tree_pass import TreePlan


@pytest.mark.parametrize(
    ("architecture", "owner", "method", "fault"),
    [
        ("gemma3_text", DecodePlan, "attend", lambda *given: given[-1].zero_()),
        ("gemma3_text", DecodePlan, "attend", lambda *given: given[-1].fill_(torch.nan)),
        (
            "qwen3_5_text",
            SlotCache,
            "clear_states",
            lambda cache, _: [each.zero_() for each in cache._states],
        ),
    ],
    ids=["wrong", "not a number", "lost history"],
)
def test_a_sampler_that_is_wrong_gives_way_to_the_plain_one(
    tiny, tmp_path, monkeypatch, caplog, architecture, owner, method, fault
):
    monkeypatch.setattr(owner, method, fault)
    model, prompts = with_random_adapter(tiny(architecture)), [list(range(40)), [3, 4]]
    assert_exact(stock_copy(model, tmp_path), prompts, generate(Engine(model), prompts))
    assert "from Transformers' own" in caplog.text


def test_a_wrong_gradient_gives_way_to_the_plain_one(tiny, monkeypatch, caplog):
    def updated():
        learner, config = make_learner(tiny("qwen3"))
        update(learner, config, [make_group([1, 0, 0.5, 0])])
        return learner.model.is_fast, momentum(learner)

    was_fast, expected = updated()
    right = TreePlan.attend_backward
    monkeypatch.setattr(
        TreePlan,
        "attend_backward",
        lambda *given: [each * kept for each, kept in zip(right(*given), (1, 0, 1), strict=True)],
    )
    is_fast, found = updated()
    assert (was_fast, is_fast) == (True, False)
    assert "gradients" in caplog.text
    assert_close(found, expected)


@pytest.mark.parametrize(
    "architecture", ["llama", "mistral", "gpt2", "gemma2", "qwen3_5_text", "lfm2", "qwen3_moe"]
)
@pytest.mark.parametrize("full", [False, True])
def test_a_fast_path_that_is_right_passes(tiny, caplog, architecture, full):
    assert make_learner(tiny(architecture), {"full": full})[0].model.is_fast, caplog.text


def test_a_sharded_model_is_fast_only_if_it_needs_no_check(tiny):
    kinds = "qwen3", "stablelm", "gpt_oss"
    assert [LanguageModel(tiny(kind), sharded=True).is_fast for kind in kinds] == [True, False, False]


@pytest.mark.parametrize(
    "odd",
    [
        {"sliding_window": 40},
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e4,
                "original_max_position_embeddings": 45,
            }
            | {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "factor": 1.0}
        },
    ],
    ids=["an unused window", "positions that depend on the length"],
)
def test_each_row_of_a_plain_pass_is_trained_as_if_alone(tmp_path, odd):
    learner, _ = make_learner(save_tiny_model(tmp_path / "model", "llama", **odd))
    sequences, stock = [list(range(44)), list(range(50))], stock_copy(learner.model, tmp_path)
    packs = pack_rows(
        [Row(ids[:-1], [Target(len(ids) - 2, ids[-1], None, 1, 1)]) for ids in sequences], 999, False
    )
    expected = -sum(stock_logprobs(stock, ids, len(ids) - 1) for ids in sequences).item()
    assert learner.imitate(packs, 1, 0.0) == pytest.approx(expected, rel=1e-4)


def test_rounding_alone_keeps_the_real_model_on_the_fast_path():
    assert make_learner(REAL_MODEL, {"precision": "bf16"})[0].model.is_fast


def test_a_model_with_a_vision_tower_is_batched_too(tiny, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = AutoModelForCausalLM.from_pretrained(tiny("gemma3_text")).config.to_dict()
    config = Gemma3Config(text_config=text, vision_config=sizes, initializer_range=0.2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    byte_tokenizer(PLAIN).save_pretrained(tmp_path / "model")
    model, prompts = make_learner(tmp_path / "model")[0].model, [list(range(40)), [3, 4]]
    assert model.shares_prefixes
    assert_exact(stock_copy(model, tmp_path), prompts, generate(Engine(model), prompts))
