"""The check of the fast path at the start of a run."""

import pytest
import torch
from support.models import PLAIN, REAL_MODEL, assert_close, byte_tokenizer, stock_copy, with_random_adapter
from support.sampling import assert_exact, generate
from support.updates import make_group, make_learner, momentum, update
from transformers import AutoModelForCausalLM, Gemma3Config

from outrider.policies.cache import SlotCache
from outrider.policies.engine import Engine
from outrider.policies.plans import DecodePlan
from outrider.training.tree_attention import TreePlan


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
    monkeypatch.setattr(TreePlan, "attend_backward", lambda *given: [2 * each for each in right(*given)])
    is_fast, found = updated()
    assert (was_fast, is_fast) == (True, False)
    assert "gradients" in caplog.text
    assert_close(found, expected)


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
