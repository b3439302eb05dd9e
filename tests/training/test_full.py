"""Full fine-tuning, and windows that YaRN has stretched."""

import json
import os

import pytest
import safetensors.torch
import torch
from support.colours import SETTINGS, Colours
from support.engine_servers import STAND_INS
from support.models import assert_close, stock_logprobs, with_random_adapter
from support.playing import sampled_contexts
from support.updates import make_group, make_learner, momentum
from transformers import AutoModelForCausalLM

from outrider import OutriderError, Reward, evaluate, learn, train
from outrider.envs.search import write_sample
from outrider.inference.scoring import continuation_logprobs
from outrider.models.loading import ModelInfo, Yarn
from outrider.models.model import LanguageModel
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.packing import episode_rows, pack_rows

SMALL = {"rl": {"tasks_per_step": 2, "group_size": 3, "learning_rate": 0.005}, "dev.tasks": 0}


class Varied(Colours):
    def score(self, episode):
        return Reward(value=self.rollout.sample)


@pytest.fixture
def run(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    monkeypatch.setattr("outrider.training.pool_sampler._REPLIES", 2)

    def run(out, steps, **settings):
        base = {"model": str(colour_model), "precision": "fp32", "limits": SETTINGS["limits"]}
        train(
            Varied,
            out=tmp_path / out,
            config=TrainConfig.load(base, SMALL, {"budget.steps": steps}, settings),
        )
        return tmp_path / out

    return run


def demonstrations(model):
    episodes = make_group([1] * 4)
    return episodes, pack_rows(
        [row for each in episodes for row in episode_rows(each, 1.0)], 100, model.shares_prefixes
    )


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "mistral"])
def test_every_weight_gets_its_gradient_also_when_layers_are_recomputed(tiny, architecture):
    learner, _ = make_learner(tiny(architecture), {"full": True})
    learner.model.recompute_above = 0
    episodes, packs = demonstrations(learner.model)
    learner.imitate(packs, len(episodes), 1e-3)
    stock = AutoModelForCausalLM.from_pretrained(tiny(architecture), dtype=torch.float32)
    for episode in episodes:
        parts = [stock_logprobs(stock, ids + span.ids, len(ids)) for ids, span in sampled_contexts(episode)]
        (-torch.cat(parts).mean() / len(episodes)).backward()
    assert_close(10 * momentum(learner), torch.cat([w.grad.flatten() for w in stock.parameters()]), 1e-4)


def test_updates_too_small_for_bf16_add_up_in_the_masters(tiny):
    learner, _ = make_learner(tiny(), {"full": True, "precision": "bf16"})
    gain, (episodes, packs) = learner.model.network.model.norm.weight, demonstrations(learner.model)
    learner.imitate(packs, len(episodes), 1e-3)
    assert gain.dtype == torch.bfloat16
    assert (gain == 1).all()
    for _ in range(4):
        learner.imitate(packs, len(episodes), 1e-3)
    assert (gain != 1).any()


def test_a_loaded_adapter_is_merged_in(tiny, tmp_path):
    adapted = with_random_adapter(tiny())
    adapted.save_adapter(tmp_path)
    merged = make_learner(tmp_path, {"full": True})[0].model
    assert_close(*(continuation_logprobs(model, [1, 2, 3], [4, 5]) for model in (merged, adapted)), 1e-5)


def test_a_full_training_resumes_exactly_and_its_model_loads(run, colour_model):
    settings = {"full": True, "precision": "bf16", "rl.kl": 0.1, "checkpoint_every": 2}
    run("parts", 1, **settings)
    runs = run("whole", 3, **settings), run("parts", 3, **settings)
    whole, parts = (safetensors.torch.load_file(each / "checkpoints/state.safetensors") for each in runs)
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert whole["optimizer/0.master"].dtype == torch.float32
    first, *_, last = Run(runs[0]).metrics()
    assert first["kl"] == 0 < last["kl"]
    for name, weight in LanguageModel(runs[0], "bf16").network.named_parameters():
        assert torch.equal(weight, whole[f"adapter/{name}"])
    assert LanguageModel(runs[0]).fingerprint() != LanguageModel(colour_model).fingerprint()
    assert evaluate(Colours, runs[0], limit=2, limits=SETTINGS["limits"]).errors == 0
    with pytest.raises(OutriderError, match="full: True"):
        run("whole", 4, **settings | {"full": False})


@pytest.mark.parametrize("kind", STAND_INS)
def test_each_version_of_the_whole_model_reaches_the_servers(run, colour_model, kind):
    with STAND_INS[kind](colour_model) as server:
        folder = run("run", 2, full=True, sampler={"kind": kind, "urls": [server.url], "tolerance": 1e-3})
    assert [step["updated"] and step["gap"] < 1e-4 for step in Run(folder).metrics()] == [True, True]


def test_learn_takes_the_gpu_preset_under_the_users_settings_and_tunes_in_full(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "outrider")
    documents, questions = write_sample(tmp_path)
    rows = (questions / "train.jsonl").read_text().splitlines()[:30]
    (tmp_path / "mine.jsonl").write_text("\n".join(rows))
    config = {"model": str(tiny()), "device": "cpu", "full": True, "budget.steps": 0, "dev.tasks": 0}
    config |= {"warm_start": {"demonstrations": 1, "probe_tasks": 1}, "rl.group_size": 2}
    config |= {"limits": {"max_reply_tokens": 1}, "tuning": {"ranker_tokens": 0, "reader_tokens": 0}}
    material = {"questions": tmp_path / "mine.jsonl", "generate": False, "semantic": False}
    report = learn(documents, out=tmp_path / "run", preset="gpu", config=config, **material)
    assert "it needs SFT" in caplog.text
    assert report.training.demonstrations == 1
    manifest = Run(tmp_path / "run").manifest
    assert (manifest["identity"]["options"]["hits"], manifest["config"]["rl"]["learning_rate"]) == (5, 2e-5)
    assert LanguageModel(tmp_path / "run").fingerprint() != LanguageModel(tiny()).fingerprint()


def test_yarn_stretches_the_window_as_transformers_does(tiny):
    model, ids = LanguageModel(tiny("qwen3"), "fp32", yarn=Yarn(4, 2048)), list(range(60))
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}
    stretched = AutoModelForCausalLM.from_pretrained(
        tiny("qwen3"), rope_parameters=rope, max_position_embeddings=8192
    )
    actual = continuation_logprobs(model, ids[:50], ids[50:])
    assert model.window == 8192
    assert_close(actual, stock_logprobs(stretched, ids, 50), 1e-5)
    unstretched = continuation_logprobs(LanguageModel(tiny("qwen3"), "fp32"), ids[:50], ids[50:])
    assert actual != pytest.approx(unstretched, abs=1e-2)
    with pytest.raises(OutriderError, match="no plain rotary positions"):
        LanguageModel(tiny("gpt2"), yarn=Yarn(2))


@pytest.mark.parametrize("full", [False, True])
def test_a_run_keeps_its_yarn_and_its_second_copy_samples_with_it(run, full):
    settings = {"full": full, "rl.max_lag": 1}
    folder = run("run", 1, yarn={"factor": 2}, **settings)
    assert Run(folder).metrics()[0]["gap"] < 1e-4
    model = LanguageModel(folder)
    assert model.window == ModelInfo(str(folder)).window == 8192
    assert model.network.config.rope_parameters["factor"] == 2
    assert json.loads((folder / "run.json").read_text())["config"]["yarn"]["factor"] == 2
    with pytest.raises(OutriderError, match="different model"):
        run("run", 2, **settings)


def test_a_whole_model_is_on_the_disk_before_it_takes_its_name(tiny, tmp_path, monkeypatch):
    model, synced = LanguageModel(tiny(), "fp32"), set()
    model.train_fully()
    monkeypatch.setattr(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino))
    model.save_weights(tmp_path / "model")
    assert (tmp_path / "model/model.safetensors").stat().st_ino in synced
