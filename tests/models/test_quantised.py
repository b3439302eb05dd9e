"""A base in 4 bits, against stock Transformers and PEFT with the same rounded weights."""

import sys

import pytest
import torch
from support.colours import SETTINGS, Colours
from support.models import assert_close, stock_copy, stock_logprobs, with_random_adapter
from support.sampling import assert_exact, branching_prompts, generate
from support.trees import gradient, random_tree

from outrider import OutriderError, export, train
from outrider.inference.engine import Engine
from outrider.models import quantised
from outrider.models.model import LanguageModel
from outrider.training.config import TrainConfig
from outrider.training.tree_pass import target_logprobs


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text"], ids=["fused", "stock layers"])
def test_sampling_and_gradients_are_those_of_the_rounded_weights(tiny, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("outrider.devices.best_dtype", lambda _: torch.float32)
    model = with_random_adapter(tiny(architecture), "4bit")
    stock = stock_copy(model, tmp_path)
    small = {name: each for name, each in model.network.named_modules() if name.endswith("base_layer")}
    assert len(small) == 14
    for name, linear in small.items():
        whole = stock.get_parameter(f"base_model.model.{name}.weight")
        assert linear.weight.nbytes == whole.numel() // 2
        assert_close(quantised.weight_of(linear), whole, 0.12)
        whole.data = quantised.weight_of(linear)

    prompts = branching_prompts(0, 5)
    assert_exact(stock, prompts, generate(Engine(model), prompts))
    assert model.is_fast
    sequences, pack = random_tree(1)
    sum(stock_logprobs(stock, [*ids, n], len(ids)) for n, ids in enumerate(sequences)).backward()
    target_logprobs(model, pack).sum().backward()
    slopes = [stock.get_parameter(f"base_model.model.{name}").grad.flatten() for name in model.trainable()]
    assert_close(gradient(model), torch.cat(slopes))


def test_a_run_in_4_bits_opens_and_exports_on_the_whole_base(colour_model, tmp_path):
    config = TrainConfig.load(SETTINGS, {"precision": "4bit", "budget.steps": 1, "dev.tasks": 0})
    assert train(Colours, colour_model, out=tmp_path / "run", config=config).updates == 1
    assert (
        LanguageModel(tmp_path / "run", "fp32").fingerprint()
        == LanguageModel(tmp_path / "run", "4bit").fingerprint()
    )
    export(tmp_path / "run", tmp_path / "merged", merged=True)
    ids = [1, 2, 3, 4]
    merged, adapted = (LanguageModel(tmp_path / name, "fp32") for name in ("merged", "run"))
    with merged.plainly(), adapted.plainly():
        assert_close(stock_logprobs(merged.network, ids, 1), stock_logprobs(adapted.network, ids, 1), 0.02)


def test_what_4_bits_can_not_do_is_refused(colour_model, tmp_path, monkeypatch):
    with pytest.raises(OutriderError, match="is for LoRA"):
        train(Colours, colour_model, out=tmp_path, config={"precision": "4bit", "full": True})
    monkeypatch.setitem(sys.modules, "bitsandbytes.nn", None)
    with pytest.raises(OutriderError, match="need bitsandbytes"):
        LanguageModel(colour_model, "4bit")
