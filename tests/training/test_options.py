"""The loop's options: process rewards, a stronger model's episodes, the probe, trackers, and refusals."""

import json
from functools import partial
from statistics import fmean

import pytest
from support.colours import SETTINGS, Colours
from support.playing import call
from typer.testing import CliRunner

from outrider import Episode, OutriderError, Reward, ScriptedPolicy, Task, evaluate, read_episodes, train
from outrider.core.episode import Span
from outrider.envs.search import Search
from outrider.evaluation.diagnoses import diagnose
from outrider.models.model import LanguageModel
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.grpo import make_batch
from outrider.training.requirements import check_requirements

QUICK = {"dev.tasks": 0, "budget.steps": 0}


@pytest.fixture
def run(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)

    def run(environment, settings, out="run"):
        config = TrainConfig.load(SETTINGS, QUICK, settings)
        return train(environment, colour_model, out=tmp_path / out, config=config)

    return run


class Copy(Colours):
    """Say the colour shown, twice over. The outcome reward is always 0, so only the oracle teaches."""

    max_reply_tokens = 1
    right = 0

    def list_tools(self):
        return []

    def describe_state(self):
        return "red;"

    def user_reply(self, message):
        self.right += message == "red"
        return "?"

    def save_state(self):
        return self.right

    def restore_state(self, state):
        self.right = state

    def score_move(self, episode, before):
        return self.right - before

    def score(self, episode):
        return Reward(value=0, success=self.right == 2)


def test_each_reply_is_trained_with_the_advantage_of_its_own_move():
    spans = []
    for state, rewards in enumerate([[2, 0, 0, -2], [2, 2, 2, 0], [1, 1, 1, 1]]):
        parent = len(spans)
        spans.append(Span(parent=None, ids=[100 + state]))
        spans += (
            Span(parent=parent, ids=[10 * state + n], sampled=True, logprobs=[-1], reward=reward)
            for n, reward in enumerate(rewards)
        )
    episodes = [Episode(task_id="t", spans=spans, reward=Reward(value=0))]
    episodes.append(Episode(task_id="t", spans=spans, error="broken"))
    batch = make_batch([episodes], TrainConfig.load({"rl.process_rewards": True}), share=True)
    trained = {target.token: target.advantage for pack in batch.packs for target in pack.targets}
    expected = {0: 1.706, 1: 0, 2: 0, 3: -1.706, 10: 0.426, 11: 0.426, 12: 0.426, 13: -1.279}
    assert trained == pytest.approx(expected, abs=1e-3)
    assert (batch.episodes, batch.signal, batch.tokens) == (8, 2 / 3, 2)
    assert {target.weight for pack in batch.packs for target in pack.targets} == {1}


def test_process_rewards_teach_what_the_outcome_does_not_and_dev_gets_no_help(run, tmp_path):
    rl = {"process_rewards": True, "group_size": 1, "learning_rate": 0.01}
    state = run(Copy, {"rl": rl, "budget.steps": 6, "dev.tasks": 1})
    steps = Run(tmp_path / "run").metrics()
    assert steps[0]["move_reward"] < 0.4 < fmean(step["move_reward"] for step in steps[-2:])
    assert state.dev_checks[-1].success_rate == 1
    for phase, replies in ("rl", 8), ("dev", 2):
        episodes = read_episodes(tmp_path / "run", phase)
        assert {sum(span.sampled for span in episode.spans) for episode in episodes} == {replies}


class Seeded(Colours):
    """The colour depends on the episode's seed, so a replay must meet the same world."""

    def tasks(self, split):
        return [Task(id=str(number), prompt="?", hidden={"split": split}) for number in range(8)]

    def setup(self):
        self.task.hidden["colour"] = ["red", "green", "blue", "gold"][self.rollout.seed % 4]


def teacher(messages):
    """Right about every colour but blue."""
    seen = messages[-1]
    return seen.content.removesuffix(";").replace("blue", "red") if seen.role == "tool" else call("peek")


def test_a_stronger_models_successes_are_the_warm_start(run, tmp_path, colour_model):
    for split in "train", "test":
        evaluate(Seeded, ScriptedPolicy(teacher), tmp_path / split, split=split, seed=5, samples=2)
    won = {each.task_id: each.answer for each in read_episodes(tmp_path / "train") if each.reward.success}
    assert not any(episode.spans for episode in read_episodes(tmp_path / "train"))
    with pytest.raises(OutriderError, match="played none of the train tasks"):
        run(Seeded, {"warm_start.episodes": tmp_path / "test"})
    state = run(Seeded, {"warm_start.episodes": tmp_path / "train"})
    assert 0 < state.demonstrations == len(won) < 8
    shown = list(read_episodes(tmp_path / "run", "warm_start"))
    assert {episode.task_id: episode.answer for episode in shown} == won
    assert all(sum(span.sampled for span in episode.spans) == 2 for episode in shown)
    assert LanguageModel(tmp_path / "run").version == state.warm_start_batches > 0
    with pytest.raises(OutriderError, match=r"another run .*warm_start.episodes"):
        run(Seeded, {"warm_start.episodes": tmp_path / "test"})


@pytest.mark.parametrize("capable", [True, False])
def test_a_probe_skips_the_warm_start_of_a_model_that_succeeds(run, capable):
    class Shown(Colours):
        def demonstrate(self):
            yield "shown"

        def score(self, episode):
            lucky = capable and self.rollout.sample == 1
            return Reward(value=self.rollout.sample, success=lucky or episode.answer == "shown")

    state = run(Shown, {"warm_start": {"probe_tasks": 2, "demonstrations": 4}, "rl.group_size": 2})
    assert state.demonstrations == (0 if capable else 4)


def test_the_command_feeds_the_trackers_and_ends_with_its_diagnoses(colour_model, tmp_path):
    pytest.importorskip("tensorboard")
    from outrider.cli.main import app

    (tmp_path / "flat.py").write_text(
        "from outrider import Environment, Reward, Task\n"
        "class Flat(Environment):\n"
        "    max_turns = max_reply_tokens = 1\n"
        "    def tasks(self, split): return [Task(id=split, prompt=split)]\n"
        "    def score(self, episode): return Reward(value=0)\n"
    )
    arguments = f"train {tmp_path}/flat.py:Flat --model {colour_model} --out {tmp_path}/run --steps 10 --json"
    result = CliRunner().invoke(app, [*arguments.split(), "--set", "trackers=tensorboard"])
    assert "learned nothing" in str(result.exception), result.output
    [diagnosis, *_] = diagnose(tmp_path / "run")
    assert diagnosis.title in " ".join(result.stderr.split())
    sent = json.loads((tmp_path / "run/trackers/tensorboard.json").read_text())["sent"]
    assert sent == {"rl": 10, "dev": 10}


@pytest.mark.parametrize(
    ("settings", "environment", "message"),
    [
        ({"rl.process_rewards": True}, Colours, "need an oracle, and Colours has no score_move"),
        ({"rl.process_rewards": True, "limits.candidates": 1}, Copy, "limits.candidates to 2"),
        ({"limits.candidates": 4}, Copy, "rl.process_rewards = true"),
        ({"rl.process_rewards": True, "rl.guided": True}, Copy, "rl.guided is for outcome rewards"),
        ({"rl.max_lag": 1}, partial(Search, proof_of_use=True), "rl.max_lag and fsdp"),
        ({"sampler.kind": "vllm"}, partial(Search, proof_of_use=True), r"leave out \[sampler\]"),
        ({"rl.group_size": 1}, Colours, "nothing to be compared with"),
        ({"rl.process_rewards": True}, None, "leave out --service"),
        ({"warm_start.episodes": "run"}, None, "leave out --service"),
        ({"ray": "local"}, None, "give the servers and --ray to `outrider serve`"),
        ({"sampler.kind": "sglang"}, Colours, "needs servers"),
        ({"sampler.kind": "vllm"}, None, "give the servers and --ray to `outrider serve`"),
        ({"sampler.kind": "vllm", "rl.max_lag": 1}, Colours, "can't sample ahead"),
        ({"sampler.kind": "vllm", "parallel": "ddp"}, Colours, "the card of a single process"),
        ({"sampler": {"kind": "vllm", "model": "mine"}}, Colours, "needs no name or key"),
        ({"sampler.urls": "http://localhost:8000"}, Colours, "set sampler.kind"),
        ({"sampler": {"kind": "vllm", "urls": "localhost"}}, Colours, "should look like"),
        ({"sampler.key_env": "OUTRIDER_UNSET"}, Colours, "a variable that is set"),
    ],
)
def test_settings_that_can_not_be_served_are_refused_with_the_cause(settings, environment, message):
    with pytest.raises(OutriderError, match=message):
        check_requirements(TrainConfig.load(settings), environment and environment())
