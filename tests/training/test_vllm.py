"""Training with a vLLM that it starts itself. The program is a stand-in, and so is the card."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.colours import SETTINGS, Colours
from support.engine_servers import StartedVllm
from support.pools import until

from outrider import OutriderError, Reward, read_episodes, train
from outrider.inference.backend import Weights
from outrider.inference.connection import TransientError
from outrider.models.model import LanguageModel
from outrider.rollouts.event_loop import run_to_end
from outrider.runs.store import Run
from outrider.training import vllm as own_vllm
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup
from outrider.training.learner import Learner
from outrider.training.memory import GIB
from outrider.training.optimizer import Optimizer
from outrider.training.requirements import check_requirements

TESTS = Path(__file__).parents[1]
SMALL = {"rl": {"tasks_per_step": 2, "group_size": 2}, "dev.tasks": 0, "budget.steps": 2}
OWN = {"sampler.kind": "vllm"}


class Varied(Colours):
    """Every group has signal."""

    def score(self, episode):
        return Reward(value=self.rollout.sample, success=True)


class Demonstrated(Varied):
    def demonstrate(self):
        yield "red;"


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


def assert_gone(engine):
    asyncio.run(until(lambda: all(map(has_ended, engine.processes))))
    assert not Path(engine.flags.uds).parent.exists()


@pytest.fixture
def program(tmp_path, monkeypatch):
    """The program's path, on a machine whose card has 41 of 80 GiB free."""
    (folder := tmp_path / "bin").mkdir()
    (path := folder / "vllm").write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{TESTS}/support/vllm_program.py" "$@"\n'
    )
    path.chmod(0o755)
    (folder / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (folder / "python").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))
    monkeypatch.setattr(own_vllm, "_card_memory", lambda device: (41 * GIB, 80 * GIB))
    return path


@pytest.fixture
def engine(colour_model, program, monkeypatch):
    with StartedVllm(colour_model) as engine:
        monkeypatch.setenv("STAND_IN_PORT", engine.url.rpartition(":")[2])
        yield engine


@pytest.fixture
def run(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    monkeypatch.setattr("outrider.training.pool_sampler._REPLIES", 2)

    def run(settings=None, environment=Varied):
        config = TrainConfig.load(SETTINGS, SMALL, OWN, settings)
        return train(environment, colour_model, out=tmp_path / "run", config=config)

    return run


@pytest.fixture
def at_updates(monkeypatch):
    def watch(action, step=Optimizer.step):
        monkeypatch.setattr(Optimizer, "step", lambda *arguments: (action(), step(*arguments))[1])

    return watch


def test_it_samples_every_version_and_sleeps_through_every_update(
    run, engine, at_updates, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    monkeypatch.setenv("HTTP_PROXY", "socks5://unusable")
    seen, releases = [], []
    monkeypatch.setattr("torch.cuda.empty_cache", lambda: releases.append(engine.is_asleep))
    at_updates(lambda: seen.append((engine.is_asleep, Path(engine.flags.uds).parent.stat().st_mode & 0o777)))
    settings = {"warm_start.demonstrations": 4, "dev": {"tasks": 2, "every": 1}, "lora.rank": 20}
    run(settings | {"rl.temperature": 0.7, "limits.max_context_tokens": 2000}, Demonstrated)

    assert seen == [(True, 0o700)] * 4
    assert (engine.naps, releases, engine.disturbed) == (3, [True] * 3, [])
    assert [step["gap"] < 1e-4 for step in Run(tmp_path / "run").metrics()] == [True, True]
    flags, variables = engine.flags, engine.variables
    assert (flags.max_lora_rank, flags.max_model_len, flags.dtype) == ("32", "2000", "auto")
    assert float(flags.gpu_memory_utilization) == pytest.approx((0.9 * 41 - 1) / 80, abs=1e-3)
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["VLLM_NO_USAGE_STATS"]) == ("5", "1")
    assert variables["VLLM_API_KEY"] not in " ".join(engine.arguments)
    assert "has started" in (tmp_path / "run/vllm.log").read_text()
    assert_gone(engine)


def test_it_stretches_its_window_as_the_trainer_does(run, engine, tmp_path):
    run({"yarn": {"factor": 4, "original_window": 256}, "budget.steps": 1})
    assert engine.window == 1024
    assert Run(tmp_path / "run").metrics()[0]["gap"] < 1e-4


def test_it_takes_whole_weights(engine, colour_model, tmp_path):
    settings = {name: value for name, value in SETTINGS.items() if name != "lora"} | {"full": True}
    train(Varied, colour_model, out=tmp_path / "run", config=TrainConfig.load(settings, SMALL, OWN))
    assert (engine.flags.enable_lora, engine.flags.dtype, engine.disturbed) == (False, "float32", [])
    assert [step["gap"] < 1e-4 for step in Run(tmp_path / "run").metrics()] == [True, True]


def test_a_probe_of_the_pool_loads_nothing_while_it_sleeps(engine, colour_model, tmp_path):
    config = TrainConfig.load(OWN, {"full": True})
    server = own_vllm.ManagedVllm(
        Learner(LanguageModel(colour_model), config, ProcessGroup()), config, tmp_path / "log"
    )
    try:
        run_to_end(server.wake())
        run_to_end(server.sleep())
        with pytest.raises(TransientError, match="is asleep"):
            run_to_end(server.load(Weights(1, replaced=True, folder=colour_model)))
    finally:
        server.stop()
        run_to_end(server.disconnect())
    assert not engine.disturbed


@pytest.mark.parametrize("when", ["asleep", "sampling"])
def test_its_death_is_one_error_and_the_run_resumes(run, engine, at_updates, tmp_path, when):
    def kill():
        os.kill(engine.processes[0], signal.SIGKILL)
        asyncio.run(until(lambda: has_ended(engine.processes[0])))

    class Fatal(Varied):
        def setup(self):
            if when == "sampling" and self.rollout.step == 2:
                kill()

    with pytest.raises(OutriderError, match=r"^vLLM was killed by signal 9: see .*run/vllm\.log"):
        at_updates(kill if when == "asleep" else lambda: None)
        run({"concurrency": 1}, Fatal)
    assert_gone(engine)
    when = "never"
    at_updates(lambda: None)
    assert run({}, Fatal).updates == 2
    assert not any(episode.error for episode in read_episodes(tmp_path / "run"))


@pytest.mark.parametrize(
    ("script", "seconds", "message"),
    [("exit 3", 600, "ended with status 3"), ("trap '' TERM; sleep 600", 0.5, "did not start in 0.5 s")],
)
def test_one_that_never_starts_is_one_error(run, program, tmp_path, monkeypatch, script, seconds, message):
    monkeypatch.setattr(own_vllm, "START_SECONDS", seconds)
    monkeypatch.setattr(own_vllm, "STOP_SECONDS", 0.1)
    program.write_text(f"#!/bin/sh\necho $$ >&2; {script}\n")
    with pytest.raises(OutriderError, match=rf"^vLLM {message}: see .*run/vllm\.log"):
        run()
    assert has_ended(int((tmp_path / "run/vllm.log").read_text()))


def test_it_ends_at_ctrl_c(run, engine, at_updates):
    at_updates(lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert_gone(engine)


def test_it_ends_when_the_trainer_is_killed(engine, program, colour_model, tmp_path):
    script = f"""
import signal, sys
sys.path.append({str(TESTS)!r})
from support.colours import Colours
from outrider import train
from outrider.training import pool_sampler, vllm as own_vllm
sys.executable = {str(tmp_path / "elsewhere/python")!r}
own_vllm._card_memory = lambda device: (1 << 34, 1 << 34)
pool_sampler.PoolSampler.sample = lambda *_: signal.raise_signal(signal.SIGKILL)
train(Colours, {str(colour_model)!r}, out={str(tmp_path / "run")!r}, config={OWN})
"""
    on_path = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    assert subprocess.run([sys.executable, "-c", script], env=on_path).returncode == -signal.SIGKILL
    assert_gone(engine)


def test_what_can_not_run_it_is_refused_with_the_cause(run, program, tmp_path, monkeypatch):
    with pytest.raises(OutriderError, match="up to rank 512"):
        run({"lora.rank": 513})
    monkeypatch.setattr(own_vllm, "_card_memory", lambda device: (GIB, 80 * GIB))
    with pytest.raises(OutriderError, match="for its copy of the weights"):
        run()
    with pytest.raises(OutriderError, match='the same weights as precision = "4bit"'):
        check_requirements(TrainConfig.load(OWN).model_copy(update={"precision": "4bit"}), Colours())


def test_a_machine_without_the_program_or_a_card_is_refused_before_any_work(run, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OutriderError, match="pipx install vllm"):
        run()
    (tmp_path / "vllm").touch(0o755)
    with pytest.raises(OutriderError, match="only on a CUDA card"):
        run()
    assert not (tmp_path / "run").exists()
