"""Sick runs: played through the real loop by scripts, or trained for real with a tiny model."""

import random
import re
import time
from pathlib import Path

import pytest
from support.colours import SETTINGS, Colours
from support.playing import Echo, call

from outrider import Reward, ScriptedPolicy, evaluate
from outrider.evaluation import diagnoses
from outrider.evaluation.diagnoses import diagnose
from outrider.runs.store import Run
from outrider.training.config import TrainConfig

OPTIONS = {"prompts": [str(number) for number in range(40)]}


class Flaky(Echo):
    def score(self, episode):
        return Reward(value=1 / (int(self.task.id) % 4), success=True)


class Slow(Echo):
    def setup(self):
        time.sleep(1)


class Unanswerable(Echo):
    def score(self, episode):
        return Reward(value=1, success=int(self.task.id) < 30, metrics={"abstained": 1})


def mostly(reply):
    """A quarter of the tasks get the right answer."""
    return ScriptedPolicy(lambda messages: "7" if int(messages[0].content) % 4 == 0 else reply)


def names(run):
    found = diagnose(run)
    for diagnosis in found:
        assert diagnosis.settings
    return [diagnosis.name for diagnosis in found]


@pytest.mark.parametrize(
    ("environment", "policy", "expected", "words"),
    [
        (Echo, ScriptedPolicy(["8"]), "no_success", "0 of 40"),
        (Echo, mostly("I don't know."), "abstention", "30 of 40"),
        (Echo, mostly(call(text="again")), "cut_off", r"30 of 40 .* turn_limit\. Raise --max-turns"),
        (Flaky, ScriptedPolicy(["7"]), "errors", "10 of 40 .* ZeroDivisionError"),
    ],
)
def test_a_scripted_sickness_is_named_alone(environment, policy, expected, words, tmp_path):
    evaluate(environment, policy, tmp_path, options=OPTIONS, limits={"max_turns": 2})
    [found] = diagnose(tmp_path)
    assert found.name == expected
    assert re.search(words, str(found))


def test_timeouts_name_their_setting(tmp_path):
    evaluate(Slow, mostly("8"), tmp_path, options=OPTIONS, limit=4, limits={"tool_timeout": 0.01})
    [found] = diagnose(tmp_path)
    assert found.settings[0] == "limits.tool_timeout"


@pytest.mark.parametrize("environment", [Echo, Unanswerable])
def test_plain_mistakes_and_rightful_abstention_are_healthy(environment, tmp_path):
    evaluate(environment, mostly("8"), tmp_path, options=OPTIONS)
    assert diagnose(tmp_path) == []


class Indifferent(Colours):
    def score(self, episode):
        return Reward(value=1, success=self.task.hidden["colour"] == "red")


class PaysForRed(Colours):
    """The reward has a hole: it pays for one answer, whatever is hidden."""

    def score(self, episode):
        success = self.task.hidden["colour"] == "gold"
        return Reward(value=float(episode.answer == "red"), success=success)


def trained(environment, model, folder, steps, **rl):
    from outrider import train

    small = {"rl": {"group_size": 8, **rl}, "limits.max_reply_tokens": 1, "dev.every": 9}
    config = TrainConfig.load(SETTINGS, small, {"budget.steps": steps})
    train(environment, model, out=folder, config=config)
    return Run(folder)


def test_a_reward_that_never_varies_leaves_all_groups_equal(colour_model, tmp_path):
    assert names(trained(Indifferent, colour_model, tmp_path, 3)) == ["equal_groups"]


def test_a_hole_in_the_reward_raises_it_without_success(colour_model, tmp_path):
    assert "reward_without_success" in names(trained(PaysForRed, colour_model, tmp_path, 18))


def test_a_high_learning_rate_collapses_entropy_on_a_wrong_answer(colour_model, tmp_path):
    run = trained(PaysForRed, colour_model, tmp_path, 10, learning_rate=0.02, temperature=0.6)
    assert "entropy_collapse" in names(run)


def test_a_run_that_learns_its_task_is_healthy(colour_model, tmp_path):
    class WantsRed(Colours):
        def score(self, episode):
            return Reward(value=float(episode.answer == "red"), success=episode.answer == "red")

    run = trained(WantsRed, colour_model, tmp_path, 12)
    assert run.metrics()[-1]["success"] > 0.8
    assert names(run) == []


def test_a_sampler_that_misses_the_updates_drifts_from_the_trainer(colour_model, tmp_path, monkeypatch):
    from outrider.inference.engine import Engine
    from outrider.models.model import LanguageModel

    stale, start = LanguageModel(colour_model, "fp32"), Engine.__init__
    monkeypatch.setattr(Engine, "__init__", lambda self, _, **rest: start(self, stale, **rest))
    assert names(trained(PaysForRed, colour_model, tmp_path, 6)) == ["sampler_gap"]


def test_a_warm_started_run_is_healthy_at_every_step_though_its_entropy_and_signal_are_low(tmp_path):
    dice = random.Random(0)
    with Run.writing(tmp_path, "train", {"environment": "search"}, {}) as run:
        assert diagnose(run) == []
        run.add("dev", 0, [], {"success_rate": 0.6})
        for step in range(1, 61):
            success = sum(dice.random() < 0.6 + step / 400 for _ in range(6)) / 6
            signal = sum(dice.random() < 0.25 for _ in range(6)) / 6
            metrics = {"reward": 2 * success - 0.9, "success": success, "signal": signal}
            noisy = {"entropy": dice.uniform(0.02, 0.08), "gap": dice.uniform(0.005, 0.02)}
            run.add("rl", step, [], metrics | noisy)
            if step % 10 == 0:
                run.add("dev", step, [], {"success_rate": 0.6 + step / 400})
            assert diagnose(run) == []


def test_a_training_is_judged_by_its_latest_steps_and_a_large_evaluation_by_all_its_parts(tmp_path):
    from outrider import Episode

    def episodes(count, wins):
        rewards = (Reward(value=0, success=wins(number)) for number in range(count))
        return [Episode(task_id=f"{number:05}", reward=reward) for number, reward in enumerate(rewards)]

    with Run.writing(tmp_path / "training", "train", {"environment": "any"}, {}) as run:
        for step in range(1, 11):
            run.add("rl", step, episodes(16, lambda _, step=step: step <= 5))
            assert names(run) == (["no_success"] if step == 10 else [])
    with Run.writing(tmp_path / "evaluation", "eval", {"environment": "any"}, {}) as run:
        run.add("eval", 0, episodes(2000, lambda number: 900 < number < 1100))
        assert diagnose(run) == []
        assert 256 < len(diagnoses.RunStats.of(run).outcomes) <= diagnoses.MAX_EPISODES


@pytest.mark.parametrize(
    ("is_aided", "on_dev", "is_mastered"), [(0, 0.5, True), (1, 0.5, False), (1, 0.9, True)]
)
def test_success_that_an_oracle_aided_is_not_mastery(is_aided, on_dev, is_mastered, tmp_path):
    config = {"rl": {"process_rewards": is_aided}}
    with Run.writing(tmp_path, "train", {"environment": "any"}, {"config": config}) as run:
        run.add("dev", 0, [], {"success_rate": on_dev})
        for step in 1, 2, 3:
            run.add("rl", step, [], {"success": 0.95, "signal": 0})
    [found] = diagnose(tmp_path)
    assert ("mastered" in found.advice) == is_mastered


def test_every_setting_that_a_diagnosis_or_its_page_names_exists():
    page = Path(__file__).parents[2] / "docs/guides/diagnoses.md"
    text = Path(diagnoses.__file__).read_text() + page.read_text()
    named = set(re.findall(r"\b(rl|limits|dev|warm_start)\.([a-z_]+)", text))
    config = TrainConfig().model_dump()
    assert len(named) > 12
    assert [f"{table}.{key}" for table, key in named if key not in config[table]] == []
    assert {"concurrency", "precision"} <= config.keys()
