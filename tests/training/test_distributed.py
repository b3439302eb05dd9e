"""Two CPU processes against one. They talk over loopback, and one launch serves every test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import team_cases
from support.models import assert_close, save_tiny_model, with_random_adapter

from outrider import OutriderError
from outrider.models.model import LanguageModel
from outrider.runs.store import Run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback")


@pytest.fixture(scope="module")
def folder(tmp_path_factory, colour_model):
    folder = tmp_path_factory.mktemp("team")
    base = save_tiny_model(folder / "base", "qwen3", tie_word_embeddings=True)
    for seed, name in enumerate(["adapter", "reference"]):
        with_random_adapter(base, seed=seed).save_adapter(folder / name)
    path = os.pathsep.join([str(Path(team_cases.__file__).parents[1]), *sys.path])
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", team_cases.__name__, folder, colour_model]
    subprocess.run(command, env=variables, check=True, timeout=900)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [torch.load(folder / f"found-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("batch", team_cases.BATCHES)
@pytest.mark.parametrize("tuning", team_cases.UPDATES)
def test_two_processes_give_the_gradient_of_one(folder, found, tuning, batch):
    alone = team_cases.updated(folder, tuning, batch)
    for process in found:
        for parallel in "ddp", "fsdp":
            together = process[parallel, tuning, batch]
            assert_close(together["momentum"], alone["momentum"], 1e-4)
            assert together["metrics"] == pytest.approx(alone["metrics"], rel=1e-4)
            assert together["sharded"] == (parallel == "fsdp")
            assert together["stored"] == pytest.approx(0.5 if parallel == "fsdp" else 1, abs=0.01)


@pytest.mark.parametrize("full", [False, True])
def test_a_team_checkpoints_and_resumes_and_one_process_can_take_over(
    folder, colour_model, monkeypatch, full
):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)

    def moments(run):
        state = safetensors.torch.load_file(run / "checkpoints/state.safetensors")
        return torch.cat([state[name].flatten() for name in sorted(state) if name.endswith(".exp_avg")])

    alone, runs = folder / f"alone-{full}", sorted(folder.glob(f"*dp-{full}"))
    assert len(runs) == 2 - full
    team_cases.trained(colour_model, alone, 2, full=full)
    for run in runs:
        assert [step["updated"] and step["gap"] < 1e-4 for step in Run(run).metrics()] == [True, True]
        assert_close(moments(run), moments(alone), 1e-3)
        last = [LanguageModel(each / "checkpoints/last", "fp32").network for each in (run, alone)]
        assert_close(
            *(torch.nn.utils.parameters_to_vector(each.parameters()).detach() for each in last), 1e-4
        )
    assert team_cases.trained(colour_model, runs[-1], 3, full=full).updates == 3


def test_only_the_first_process_reports_a_refusal(found):
    assert "holds another run" in found[0]["refusal"]
    assert "refusal" not in found[1]


def test_several_processes_need_the_setting(colour_model, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(OutriderError, match='2 processes were started: set parallel = "ddp"'):
        team_cases.trained(colour_model, tmp_path, 1)


def test_processes_that_can_not_exchange_tensors_stop_before_any_work(colour_model, tmp_path, monkeypatch):
    def fail(_):
        raise RuntimeError("no network interface")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("torch.distributed.init_process_group", lambda *_, **__: None)
    monkeypatch.setattr("torch.distributed.all_reduce", fail)
    with pytest.raises(OutriderError, match=r"did not meet \(no network interface"):
        team_cases.trained(colour_model, tmp_path, 1, parallel="ddp", device="cpu")
