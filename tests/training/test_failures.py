"""A training says when it failed or learned nothing, and resuming leaves no trace of lost work."""

import asyncio
import json
from pathlib import Path

import pytest
from support.chat_server import chat_server, completion
from support.colours import SETTINGS, Colours
from support.playing import Echo, call
from support.serving import serving
from typer.testing import CliRunner

from outrider import (
    Endpoint,
    Message,
    OutriderError,
    Reward,
    ScriptedPolicy,
    Task,
    evaluate,
    read_episodes,
    train,
)
from outrider.cli.main import app
from outrider.inference.judge import EndpointJudge
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.context import Training
from outrider.training.dry_run import dry_run
from outrider.training.requirements import warn_of_idle_settings

SMALL = {"rl.tasks_per_step": 2, "rl.group_size": 4, "dev.tasks": 0, "budget.steps": 1}
ENVIRONMENTS = """
from support.colours import Colours
from outrider import Reward

class Constant(Colours):
    def score(self, episode):
        return Reward(value=1)

class Flaky(Colours):
    def score(self, episode):
        return Reward(value=1 / (self.rollout.sample % 2 * self.rollout.sample))
"""


@pytest.fixture(autouse=True)
def _unaudited(monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)


def config(**settings):
    return TrainConfig.load(SETTINGS, SMALL, settings)


@pytest.fixture
def command(colour_model, tmp_path):
    (tmp_path / "own.py").write_text(ENVIRONMENTS)
    settings = [f"--set={key}={value}" for key, value in (SMALL | {"precision": "fp32"}).items()]

    def command(name, *more):
        given = f"{tmp_path}/own.py:{name}", "--model", colour_model, "--out", tmp_path / "run", *settings
        return CliRunner().invoke(app, ["train", *map(str, given), *more])

    return command


def test_a_training_with_no_update_fails(command):
    result = command("Constant")
    assert (result.exit_code, type(result.exception)) == (1, OutriderError)
    assert result.stdout.startswith("Failed: the model learned nothing")
    assert "Use it" not in result.stdout


def test_a_training_that_lost_half_of_its_episodes_says_so_first(command):
    result = command("Flaky")
    assert result.exit_code == 3
    assert result.stdout.startswith("Incomplete: 4 of the training's 8 episodes failed")
    assert json.loads(command("Flaky", "--json").stdout)["errors"] == 4
    assert command("Flaky", "--dry-run").exit_code == 0
    assert "seed: 0, then 1" in str(command("Flaky", "--dry-run", "--seed=1").exception)


def test_a_dry_run_refuses_what_the_run_does(colour_model, tmp_path):
    class Empty(Colours):
        def tasks(self, split):
            return []

    evaluate(Colours, ScriptedPolicy(["red"]), tmp_path / "test", limit=1)
    for environment, settings, out, words in [
        (Colours, {"warm_start.episodes": tmp_path / "missing"}, "run", "does not exist"),
        (Colours, {"warm_start.episodes": tmp_path / "test"}, "run", "played none of the train tasks"),
        (Colours, {"rl.guided": True}, "run", "needs an environment with a demonstration"),
        (Empty, {}, "run", "no train tasks"),
        (Colours, {}, "test", "holds a run of `eval`"),
    ]:
        for start in dry_run, train:
            with pytest.raises(OutriderError, match=words):
                start(environment, colour_model, out=tmp_path / out, config=settings)
    assert not (tmp_path / "run").exists()


def test_a_dry_run_has_the_judge_and_does_not_call_it(colour_model):
    class Judged(Colours):
        def open_resources(self):
            assert self.judge

    with chat_server(lambda body: completion("yes")) as server:
        assert dry_run(Judged, colour_model, judge=Endpoint("judge", server.url)).parameters
    assert not server.bodies


def test_a_teachers_replies_must_fit_the_limit_and_follow_the_prompts_own(tiny, tmp_path):
    class FewShot(Echo):
        def tasks(self, split):
            shots = [Message(role="user", content="?"), Message(role="assistant", content="8")]
            return [Task(id=str(n), prompt=[*shots, Message(role="user", content="x" * n)]) for n in (1, 50)]

    teacher = ScriptedPolicy(lambda said: call(text=said[2].content) if len(said) == 3 else "7")
    evaluate(FewShot, teacher, tmp_path / "large", split="train")
    settings = {"warm_start.episodes": tmp_path / "large", "limits.max_reply_tokens": 24, "budget.steps": 0}
    train(FewShot, tiny(), out=tmp_path / "run", config=SMALL | settings)
    [kept] = read_episodes(tmp_path / "run", "warm_start")
    assert (kept.task_id, kept.turns, len(kept.calls)) == ("1", 2, 1)


def test_a_repeated_step_keeps_nothing_of_the_killed_attempt(colour_model, tmp_path, monkeypatch):
    class Moody(Colours):
        def score(self, episode):
            return Reward(value=self.rollout.sample * (has_signal or self.rollout.step == 1))

    def die_at_third(training, save=Training.save):
        if training.state.steps == 3:
            raise KeyboardInterrupt
        if training.state.steps < 2:
            save(training)

    def run(steps):
        train(Moody, colour_model, out=tmp_path, config=config(rl={"refill": 2}, budget={"steps": steps}))

    has_signal = False
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Training, "save", die_at_third)
        run(3)
    assert Run(tmp_path).count("rl") == (8 + 24 + 24, 0)
    has_signal = True
    run(2)
    assert [(step["step"], step["episodes"]) for step in Run(tmp_path).metrics()] == [(1, 8), (2, 8)]
    assert Run(tmp_path).count("rl") == (16, 0)


def test_the_failures_of_the_last_check_on_dev_are_played_again(colour_model, tmp_path):
    played = []

    class Outage(Colours):
        def score(self, episode):
            if self.rollout.step:
                played.append("rl")
                return Reward(value=self.rollout.sample)
            if is_down and "rl" in played and self.task.hidden["colour"] != "red":
                raise OSError("the grader is down")
            played.append(self.task.id)
            return Reward(value=0, success="rl" in played)

    settings, is_down = config(dev={"tasks": 40}), True
    state = train(Outage, colour_model, out=tmp_path, config=settings)
    assert (state.kept_step, state.errors, len(played)) == (0, 30, 40 + 8 + 10)
    is_down = False
    state = train(Outage, colour_model, out=tmp_path, config=settings)
    assert (state.kept_step, state.errors, len(played)) == (1, 0, 40 + 8 + 40)
    assert [(check.step, check.errors) for check in state.dev_checks] == [(0, 0), (1, 0)]


def test_guides_leave_the_judge_connected_for_the_steps_ahead(colour_model, tmp_path, monkeypatch):
    events, waiting = [], []

    class Judged(Colours):
        def demonstrate(self):
            yield "red;"

        async def score(self, episode):
            events.append("asking")
            await asyncio.sleep(0 if self.rollout.step is None else 0.2)  # So a guide ends first.
            await self.judge.chat([Message(role="user", content="?")])
            events.append("asked")
            return Reward(value=self.rollout.step is None, success=self.rollout.step is None)

    def disconnect(judge, real=EndpointJudge.disconnect):
        return waiting.append(events.count("asking") - events.count("asked")) or real(judge)

    monkeypatch.setattr(EndpointJudge, "disconnect", disconnect)
    settings = config(
        rl={"max_lag": 1, "guided": True}, warm_start={"demonstrations": 0}, budget={"steps": 2}
    )
    with chat_server(lambda body: completion("yes")) as server:
        state = train(Judged, colour_model, out=tmp_path, config=settings, judge=Endpoint("j", server.url))
    assert (state.errors, events.count("asked"), set(waiting)) == (0, 2 * (8 + 2), {0})


def test_a_limit_at_its_default_value_reaches_the_service(colour_model, tmp_path):
    seen = set()

    class Timed(Colours):
        def score(self, episode):
            seen.add(self.time_limits.call)
            return Reward(value=self.rollout.sample)

    limits = {"limits": {"tool_timeout": 600}}
    with serving(tmp_path / "state", Timed, model=colour_model, settings=limits) as service:
        settings = config(limits={"tool_timeout": 120})
        train("Timed", colour_model, out=tmp_path / "run", config=settings, service=service.client)
    assert seen == {120}


def test_settings_with_nothing_to_do_are_named_and_no_recipe_has_one(caplog):
    for recipe in (Path(__file__).parents[2] / "recipes").glob("*.toml"):
        warn_of_idle_settings(TrainConfig.load(recipe), has_service=False)
    warn_of_idle_settings(TrainConfig.load({"rl.rest": 5, "yarn.original_window": 64}), has_service=False)
    assert [message.split()[0] for message in caplog.messages] == ["rl.rest", "yarn.original_window"]
