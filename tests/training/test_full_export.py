from pathlib import Path

import pytest
from support.colours import SETTINGS, Colours
from support.models import assert_close, stock_logprobs
from transformers import AutoModelForCausalLM

from outrider import train
from outrider.inference.scoring import continuation_logprobs
from outrider.models.model import LanguageModel
from outrider.training.config import TrainConfig
from outrider.training.export import export


@pytest.mark.parametrize("full", [False, True])
def test_an_exported_model_has_the_runs_weights_and_window(colour_model, tmp_path, monkeypatch, full):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    settings = {key: value for key, value in SETTINGS.items() if key != "lora"}
    small = {"full": full, "yarn.factor": 2, "budget.steps": 1, "dev.tasks": 0, "rl.tasks_per_step": 1}
    monkeypatch.chdir(Path(colour_model).parent)
    train(Colours, Path(colour_model).name, out=tmp_path / "run", config=TrainConfig.load(settings, small))
    assert export(tmp_path / "run", tmp_path / "out", merged=not full).merged
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ours = continuation_logprobs(LanguageModel(tmp_path / "run", "fp32"), [1, 2, 3], [4, 5])
    assert_close(ours, stock_logprobs(stock, [1, 2, 3, 4, 5], 3), 1e-5)
    assert stock.config.max_position_embeddings == 8192
    card = (tmp_path / "out/README.md").read_text()
    # A relative path is no name on the hub.
    assert ("A full fine-tune" in card, "base_model:" in card) == (full, False)
