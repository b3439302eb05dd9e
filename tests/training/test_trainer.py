import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import colours
from support.colours import SETTINGS, Colours
from support.command import COMMAND
from support.playing import Echo, call

from outrider import OutriderError, Reward, evaluate, read_episodes, train
from outrider.inference.decoding import FastDecoder
from outrider.models.model import LanguageModel
from outrider.runs.store import Run
from outrider.training.config import TrainConfig

KILLABLE = f"""
import os, sys
from pathlib import Path
sys.path.append({str(Path(colours.__file__).parents[1])!r})
from support.colours import Colours
from outrider import Reward, ToolCall
from outrider.training.optimizer import Optimizer

def die_on_cue(step):
    def stepped(self, rate):
        norm = step(self, rate)
        cue = Path(os.environ["CUES"], str(self._model.version))
        if cue.exists():
            cue.unlink()
            os.kill(os.getpid(), 9)
        return norm
    return stepped

Optimizer.step = die_on_cue(Optimizer.step)

class Shown(Colours):
    def demonstrate(self):
        yield (yield ToolCall(name="peek"))

    def score(self, episode):
        varied = sum(episode.spans[1].ids) % 3
        return Reward(value=varied, success=episode.answer == self.task.hidden["colour"] + ";")
"""


class Shown(Echo):
    prompts: list[str] = [f"Task {number}." for number in range(12)]  # noqa: RUF012

    def demonstrate(self):
        yield (yield call(text="7"))


def colour_config(**settings):
    return TrainConfig.load(SETTINGS, settings)


def test_rl_alone_takes_a_random_model_from_chance_to_mastery(colour_model, tmp_path):
    def success(model):
        return evaluate(Colours, model, samples=8, limits=SETTINGS["limits"], precision="fp32").success_rate

    assert success(colour_model) < 0.3
    state = train(Colours, colour_model, out=tmp_path, config=colour_config(budget={"steps": 80}))
    assert state.warm_start_tokens == 0
    assert success(tmp_path) > 0.9
    first = Run(tmp_path).metrics()[0]
    assert first.keys() >= {"reward", "success", "entropy", "signal", "gap"}


def test_fault_14_a_training_killed_twice_ends_as_one_left_alone(colour_model, tmp_path):
    (tmp_path / "killable.py").write_text(KILLABLE)
    (tmp_path / "train.toml").write_text(
        "warm_start = {batch_size = 2, demonstrations = 24}\n"
        'rl = {tasks_per_step = 3, group_size = 8, kl = 0.01}\nlimits.stop = [";"]\ndev.every = 2\n'
    )

    def run(out):
        arguments = ["killable.py:Shown", "--model", colour_model, "--config", "train.toml", "--steps", "6"]
        environment = {**os.environ, "CUES": str(tmp_path)}
        return subprocess.run(
            [COMMAND, "train", *arguments, "--out", out], cwd=tmp_path, env=environment
        ).returncode

    assert run("alone") == 0
    # Once in the warm start's 12 updates, and once in the fourth RL step.
    for update in "10", "16":
        (tmp_path / update).touch()
    assert [run("killed") for _ in range(3)] == [-signal.SIGKILL, -signal.SIGKILL, 0]

    for file in "adapter/adapter_model", "checkpoints/last/adapter_model", "checkpoints/state":
        alone, killed = (
            safetensors.torch.load_file(tmp_path / out / f"{file}.safetensors") for out in ("alone", "killed")
        )
        torch.testing.assert_close(killed, alone, rtol=0, atol=0)
    assert any(name.startswith("optimizer/") for name in alone)
    alone, killed = (
        [(e.task_id, e.spans) for e in read_episodes(tmp_path / out)] for out in ("alone", "killed")
    )
    assert killed == alone
    assert len(alone) == 6 * 3 * 8


def test_a_moved_run_goes_on_under_a_larger_budget_and_refuses_other_settings(colour_model, tmp_path):
    def run(out, steps, **settings):
        return train(
            Colours,
            colour_model,
            out=tmp_path / out,
            config=colour_config(budget={"steps": steps}, **settings),
        )

    run("whole", 4)
    run("first", 2)
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert run("moved", 4).steps == 4
    whole, moved = (
        LanguageModel(tmp_path / out / "checkpoints/last").fingerprint() for out in ("whole", "moved")
    )
    assert whole == moved
    with pytest.raises(OutriderError, match=r"another run .*seed: 0, then 1"):
        run("moved", 5, seed=1)
    manifest = json.loads((tmp_path / "moved/run.json").read_text())
    assert manifest["format_version"] == 1
    assert manifest["packages"]["torch"] == torch.__version__


def test_a_run_that_chooses_and_refills_its_tasks_resumes_exactly(colour_model, tmp_path):
    def run(out, **budget):
        rl = {"task_sampler": "leeps", "refill": 2, "group_size": 2, "rest": 0}
        config = colour_config(budget=budget, rl=rl, dev={"tasks": 0})
        return train(Colours, colour_model, out=tmp_path / out, config=config)

    whole = run("whole", steps=6)
    # This budget stops it after a step has been sampled, and that step must leave no mark.
    assert run("parts", tokens=whole.trained_tokens // 2).next_step_tokens > 0
    assert run("parts", steps=6).task_memory == whole.task_memory
    assert LanguageModel(tmp_path / "parts").fingerprint() == LanguageModel(tmp_path / "whole").fingerprint()
    steps = Run(tmp_path / "whole").metrics()
    assert max(step["rounds"] for step in steps) > 1
    assert all(step["episodes"] == 2 * step["groups"] and step["signal"] < 1 for step in steps[:1])
    assert steps[-1]["tried"] == len(whole.task_memory.visits) / 40


def test_the_best_checkpoint_on_dev_is_kept_beside_the_last(colour_model, tmp_path):
    class PeaksEarly(Colours):
        def open_resources(self):
            self.steps_seen = {0}

        def score(self, episode):
            if self.rollout.step:
                self.steps_seen.add(self.rollout.step)
                return super().score(episode)
            return Reward(value=0, success=max(self.steps_seen) == 2)

    state = train(
        PeaksEarly, colour_model, out=tmp_path, config=colour_config(budget={"steps": 5}, dev={"every": 2})
    )
    assert [(check.step, check.success_rate) for check in state.dev_checks] == [
        (0, 0),
        (2, 1),
        (4, 0),
        (5, 0),
    ]
    assert state.kept_step == LanguageModel(tmp_path).version == 2
    assert LanguageModel(tmp_path / "checkpoints/last").version == 5


def test_a_token_budget_is_never_passed_and_a_time_budget_ends(colour_model, tmp_path):
    state = train(
        Colours,
        colour_model,
        out=tmp_path / "tokens",
        config=colour_config(budget={"tokens": 400}, rl={"schedule": "linear"}),
    )
    first, second, *_ = Run(tmp_path / "tokens").metrics()
    assert second["learning_rate"] == pytest.approx(0.005 * 2 / 3 * (1 - first["trained_tokens"] / 400))
    assert state.stop == "tokens"
    assert 0 < state.trained_tokens <= 400 < state.trained_tokens + max(1, state.next_step_tokens)
    state = train(
        Colours, colour_model, out=tmp_path / "time", config=colour_config(budget={"minutes": 1e-6})
    )
    assert (state.stop, state.steps) == ("minutes", 0)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"], ids=["compact", "native"])
def test_a_warm_start_teaches_tool_calling(tiny, tmp_path, architecture):
    config = {"warm_start": {"epochs": 70, "learning_rate": 0.01}, "budget.steps": 0, "precision": "fp32"}
    train(Shown, tiny(architecture), out=tmp_path / "run", config=config)
    summary = evaluate(Shown, tmp_path / "run", tmp_path / "eval", precision="fp32")
    assert (summary.success_rate, summary.mean_tool_calls, summary.mean_bad_calls) == (1, 1, 0)
    episode = next(read_episodes(tmp_path / "eval"))
    called = LanguageModel(tiny(architecture)).format.decode(episode.spans[1].ids)
    assert called.startswith("<tool_call>" if architecture == "qwen3" else "call echo(")


def test_a_warm_start_keeps_to_its_share_of_the_tokens(tiny, tmp_path):
    config = {"warm_start.epochs": 50, "budget": {"tokens": 2000, "steps": 0}, "dev.tasks": 0}
    assert 600 < train(Shown, tiny(), out=tmp_path, config=config).warm_start_tokens <= 1200


def test_a_demonstration_that_never_succeeds_is_an_error(tiny, tmp_path):
    class Wrong(Echo):
        def demonstrate(self):
            yield "8"

    with pytest.raises(OutriderError, match="no demonstration succeeded"):
        train(Wrong, tiny(), out=tmp_path)
    mended = {"warm_start.demonstrations": 0, "budget.steps": 0, "dev.tasks": 0}
    assert train(Wrong, tiny(), out=tmp_path, config=mended).demonstrations == 0


def test_failures_on_dev_are_never_silent_and_never_choose_the_checkpoint(colour_model, tmp_path, caplog):
    class Flaky(Colours):
        always: bool = False

        def open_resources(self):
            self.steps_seen = set()

        def score(self, episode):
            if self.rollout.step:
                self.steps_seen.add(self.rollout.step)
            elif self.always or (self.steps_seen and self.task.hidden["colour"] != "red"):
                raise OSError("the grader is down")
            return Reward(value=self.rollout.sample, success=bool(self.steps_seen))

    config = colour_config(budget={"steps": 1})
    with pytest.raises(OutriderError, match=r"check on dev failed.*grader is down"):
        train(Flaky, colour_model, out=tmp_path, options={"always": True}, config=config)
    state = train(Flaky, colour_model, out=tmp_path, config=config)
    assert ([check.success_rate for check in state.dev_checks], state.kept_step) == ([0, 1], 0)
    assert "on dev failed" in caplog.text


def test_fault_18_a_constant_reward_stops_with_its_cause(colour_model, tmp_path, caplog):
    class Constant(Colours):
        def score(self, episode):
            return Reward(value=0.7)

    config = colour_config(budget={"tokens": 10**9}, rl={"patience": 3, "refill": 1})
    state = train(Constant, colour_model, out=tmp_path, config=config)
    assert (state.stop, state.steps, state.updates) == ("no_signal", 3, 0)
    assert "rewards were equal" in caplog.text
    assert all(metrics["gap"] < 1e-4 for metrics in Run(tmp_path).metrics())


def test_fault_18_a_dead_sampler_is_an_error_and_the_run_resumes(colour_model, tmp_path, monkeypatch):
    def die(*arguments):
        raise MemoryError

    config = colour_config(budget={"steps": 2})
    with monkeypatch.context() as patch, pytest.raises(OutriderError, match="does not fit in the memory"):
        patch.setattr(FastDecoder, "prefill", die)
        train(Colours, colour_model, out=tmp_path, config=config)
    assert train(Colours, colour_model, out=tmp_path, config=config).updates == 2
    assert not any(episode.error for episode in read_episodes(tmp_path))
