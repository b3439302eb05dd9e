import asyncio
import shutil

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from support.models import randomise_adapter, save_tiny_model, with_random_adapter

from outrider import OutriderError
from outrider.inference.engine import Engine
from outrider.inference.policy import Sampling
from outrider.models.fused.projections import Merged
from outrider.models.loading import ADAPTER_WEIGHTS
from outrider.models.model import LanguageModel


@pytest.mark.parametrize(
    "rename", [lambda name: f"wrong.{name}", lambda name: name.replace("layers.1", "layers.7")]
)
def test_fault_13_an_adapter_that_matches_no_module_is_an_error(tiny, tmp_path, rename):
    model = with_random_adapter(tiny())
    model.save_adapter(tmp_path)
    renamed = {rename(name): weight for name, weight in model.adapter_state().items()}
    safetensors.torch.save_file(renamed, tmp_path / ADAPTER_WEIGHTS)
    with pytest.raises(OutriderError, match="adapter does not fit"):
        LanguageModel(tmp_path)


def test_an_adapter_refuses_a_base_that_has_changed(tmp_path):
    with_random_adapter(save_tiny_model(tmp_path / "base", "llama")).save_adapter(tmp_path / "adapter")
    save_tiny_model(tmp_path / "base", "llama", initializer_range=0.3)
    with pytest.raises(OutriderError, match="trained on other weights"):
        LanguageModel(tmp_path / "adapter")


def test_a_fingerprint_follows_the_weights_and_not_their_place_or_format(tiny, tmp_path):
    copy = shutil.copytree(tiny(), tmp_path / "copy")
    assert LanguageModel(tiny(), "fp32").fingerprint() == LanguageModel(copy, "bf16").fingerprint()
    assert (
        with_random_adapter(tiny(), seed=1).fingerprint() != with_random_adapter(tiny(), seed=2).fingerprint()
    )


def test_merging_in_bf16_never_touches_the_base_or_the_fp32_adapter(tiny):
    model = with_random_adapter(tiny(), "bf16")
    frozen = {name: w.clone() for name, w in model.network.named_parameters() if not w.requires_grad}
    replies = []
    for seed in 0, 1, 2, 0:
        randomise_adapter(model, seed)
        replies.append(asyncio.run(Engine(model).generate([1, 2, 3], Sampling(max_tokens=4))).logprobs)
    assert replies[0] == replies[3] != replies[1]
    assert all(torch.equal(model.network.get_parameter(name), weight) for name, weight in frozen.items())
    assert {weight.dtype for weight in model.trainable().values()} == {torch.float32}


def test_merging_in_bf16_keeps_an_update_that_is_smaller_than_a_rounding_step():
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(1024, 512, bias=False, dtype=torch.bfloat16))
    [layer] = get_peft_model(layers, LoraConfig(r=16, lora_alpha=32, target_modules=["0"])).base_model.model
    projection = Merged([layer])
    with torch.no_grad():
        projection.refresh()
        assert torch.equal(projection.matrix.weight, layer.weight)
        layer.lora_B["default"].weight.normal_(std=1e-5)
        projection.refresh()
        change, update = (projection.matrix.weight - layer.weight).float(), layer.get_delta_weight("default")
    assert ((change * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.1)
