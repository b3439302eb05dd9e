"""Several environments in one training."""

import json
from collections import Counter
from typing import ClassVar

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.in_process import invoke
from support.manual import QUICK, set_flags
from support.playing import Echo

from outrider import Agent, OutriderError, Reward, Task, read_episodes, train
from outrider.rollouts.identity import run_options
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.state import TaskMemory
from outrider.training.task_samplers import MixedSampler, environment_of


class Shown(Echo):
    """It has a demonstration, and its rewards are all equal."""

    prompts: list[str] = ["a", "b", "c", "d"]  # noqa: RUF012
    pay: float = 0.0
    added_options: ClassVar = {"pay": 0.0}

    def demonstrate(self):
        yield "7"

    def score(self, episode):
        assert self.task.id.isdigit()
        return Reward(value=self.pay + (episode.answer == "7"), success=episode.answer == "7")


class Unshown(Echo):
    prompts: list[str] = ["e", "f", "g", "h"]  # noqa: RUF012
    pay: float = 0.0

    def score(self, episode):
        return Reward(value=self.pay)


@pytest.fixture(autouse=True)
def no_audit(monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.sampled_from(["uniform", "leeps"]))
def test_draws_follow_the_weights_and_no_step_repeats_a_task(weights, kind):
    mixture = dict(zip("abcd", weights, strict=False))
    tasks = [Task(id=f"{name}/{number}", prompt="?") for name in mixture for number in range(8)]
    sampler = MixedSampler(tasks, TrainConfig.load({"mixture": mixture, "rl.task_sampler": kind}))
    memory = TaskMemory()
    steps = [[task.id for task in sampler.draw(memory, 5, step, ())] for step in range(20)]
    assert {len(set(ids)) for ids in steps} == {5}
    counts = Counter(environment_of(id) for ids in steps for id in ids)
    assert all(abs(counts[name] - 100 * weight / sum(weights)) <= 3 for name, weight in mixture.items())


def test_each_environment_has_its_own_options_groups_and_figures(tiny, tmp_path, caplog):
    run, both = tmp_path / "run", [f"{__file__}:Shown", f"{__file__}:Unshown"]
    flags = set_flags(
        QUICK | {"rl.tasks_per_step": 4, "mixture.Shown": 3, "rl.guided": False, "dev.tasks": 4}
    )
    flags += ["--model", tiny(), "--out", run, "-o", "pay=5", "-o", "Unshown.pay=-2"]
    state = json.loads(invoke("train", *both, *flags, "--set=rl.guided=true", "--json"))
    assert state["dev_checks"][0]["environments"] == {"Shown": 0, "Unshown": 0}
    assert Counter(each.topic for each in read_episodes(run)) == {"Shown": 6, "Unshown": 2}
    # Only one has a demonstration, and the other is not asked for it.
    for phase in "warm_start", "guide":
        assert {each.topic for each in read_episodes(run, phase)} == {"Shown"}
    assert "demonstration" not in " ".join(
        each.message for each in caplog.records if each.levelname != "INFO"
    )
    [step] = Run(run).metrics()
    # One environment pays more than the other, which is no advantage.
    assert (step["reward/Shown"], step["reward/Unshown"], step["signal"]) == (5, -2, 0)

    assert "2 RL steps" in invoke("train", *both, *flags, "--set=rl.guided=true", "--steps", 2)
    assert run_options(Run(run), Shown, ["pay"]) == {"pay": 5}
    with pytest.raises(OutriderError, match=r"another run .*mixture"):
        invoke("train", *both, *flags, "--set=rl.guided=true", "--set=mixture.Shown=1")
    with pytest.raises(OutriderError, match=r"Shown \+ Unshown: name one of them with --env"):
        Agent(run)


@pytest.mark.parametrize(
    ("environments", "terms", "cause"),
    [
        ([], {}, "at least one"),
        ([Shown, Shown], {}, "one name"),
        ([Shown, Unshown], {"options": {"Shown.pai": 1}}, "the option 'Shown.pai'.*Shown.pay"),
        ([Shown, Unshown], {"config": {"mixture.Shwn": 2}}, "weighs no environment.*Shown"),
        ([Shown, Unshown], {"config": {"mixture.Shown": 0}}, "greater than 0"),
        ([Shown, Unshown], {"options": {"Unshown.prompts": []}}, "Unshown has no train tasks"),
        (Shown, {"config": {"mixture.Shown": 2}}, "two environments or more"),
    ],
)
def test_a_bad_mixture_is_refused_before_anything_is_written(tmp_path, environments, terms, cause):
    with pytest.raises(OutriderError, match=cause):
        train(environments, out=tmp_path / "run", **terms)
    assert not (tmp_path / "run").exists()
