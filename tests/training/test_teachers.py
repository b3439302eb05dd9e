"""Imitating the model's own successes, an endpoint's episodes, and a local teacher's tokens."""

import json

import pytest
import torch
from support.chat_server import chat_server, completion
from support.colours import SETTINGS, Colours
from support.in_process import invoke
from support.manual import QUICK, set_flags
from support.models import assert_close, stock_copy, with_random_adapter
from support.playing import Echo, sampled_contexts
from support.updates import make_group

from outrider import Endpoint, OutriderError, Reward, evaluate, read_episodes, train
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.dry_run import dry_run
from outrider.training.grpo import make_batch
from outrider.training.imitation import pack_episodes
from outrider.training.loss import imitate, reinforce
from outrider.training.teacher import Teacher


class Shown(Colours):
    max_turns = 1

    def tasks(self, split):
        return (
            task.model_copy(update={"prompt": f"{task.hidden['colour']};"}) for task in super().tasks(split)
        )

    def demonstrate(self):
        yield self.task.prompt

    def score(self, episode):
        right = (episode.answer or "").rstrip(";") == self.task.hidden["colour"]
        return Reward(value=right, success=right)


class Unrewarded(Shown):
    def score(self, episode):
        return Reward(value=0)


@pytest.fixture(autouse=True)
def no_audit(monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)


def written_group(*outcomes):
    """With no log-probabilities, there is no importance weight."""
    group = make_group(outcomes)
    for episode, outcome in zip(group, outcomes, strict=True):
        episode.reward = Reward(value=outcome, success=outcome >= 1)
        episode.spans = [span.model_copy(update={"logprobs": None}) for span in episode.spans]
    return group


def gradient(model, add):
    model.network.zero_grad()
    add()
    return torch.cat([weight.grad.flatten() for weight in model.trainable().values()])


def test_rejection_sampling_has_the_gradient_of_sft_on_the_successes(tiny):
    model, config = with_random_adapter(tiny()), TrainConfig.load({"rl.method": "rejection"})
    groups = [written_group(2, 0.5, 1, 0), written_group(1, 1), written_group(0, 0.5)]
    batch = make_batch(groups, config, True)
    packs = pack_episodes([each for group in groups for each in group if each.reward.success], config, True)
    assert_close(
        gradient(model, lambda: reinforce(model, batch.packs, batch.episodes, config.rl)),
        gradient(model, lambda: imitate(model, packs, 4)),
    )


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_teacher_adds_its_likeliest_tokens_to_failed_rollouts_alone(tiny, tmp_path, architecture):
    config = TrainConfig.load({"precision": "fp32", "rl": {"teacher": "named", "teacher_weight": 0.5}})
    stock = stock_copy(with_random_adapter(tiny(architecture), seed=1), tmp_path)
    teacher = Teacher(str(tmp_path), with_random_adapter(tiny()), config)
    [failed] = written_group(0)
    batch = make_batch([written_group(1, 1), [failed]], config, True, teach=teacher.correct)
    [pack] = batch.packs
    found = {(each.source, each.token): each.weight for each in pack.targets if each.advantage == 0.5}

    expected, replies = {}, sampled_contexts(failed)
    length = sum(len(span.ids) for _, span in replies)
    for before, span in replies:
        chances = stock(input_ids=torch.tensor([before + span.ids])).logits[0].softmax(-1).detach()
        for source in range(len(before) - 1, len(before) + len(span.ids) - 1):
            best = zip(*(each.tolist() for each in chances[source].topk(8)), strict=True)
            expected |= {(source, token): chance / length for chance, token in best if chance >= 0.01}
    assert len(expected) > length
    assert (found, batch.episodes) == (pytest.approx(expected, rel=1e-3), 1)


def test_a_student_learns_from_a_teacher_where_no_reward_differs(colour_model, tiny, tmp_path):
    def run(environment, name, settings, **terms):
        config = TrainConfig.load(SETTINGS, {"dev.tasks": 0, "checkpoint_every": 99}, settings)
        return train(environment, colour_model, out=tmp_path / name, config=config, **terms)

    run(Shown, "teacher", {"budget.steps": 0, "warm_start": {"learning_rate": 0.005, "epochs": 2}})
    lessons = {
        "warm_start.demonstrations": 0,
        "budget.steps": 16,
        "rl": {"tasks_per_step": 8, "group_size": 1},
    }
    run(Unrewarded, "student", lessons, teacher=tmp_path / "teacher")
    terms = {"limits": SETTINGS["limits"], "precision": "fp32", "limit": 4}
    assert evaluate(Shown, tmp_path / "student", **terms).success_rate == 1

    with_random_adapter(colour_model).save_adapter(tmp_path / "teacher/adapter")
    with pytest.raises(OutriderError, match="has changed since this run began"):
        run(Unrewarded, "student", lessons, teacher=tmp_path / "teacher")
    with pytest.raises(OutriderError, match="has other tokens than the model"):
        run(Unrewarded, "other", lessons, teacher=tiny())


def test_one_command_imitates_an_endpoints_successes_and_asks_only_once(tiny, tmp_path):
    def respond(body):
        return completion("8" if body["messages"][-1]["content"] == "Hard." else "7")

    flags = ["-o", 'prompts=["A.", "Hard.", "B."]', "--model", tiny(), "--out", tmp_path, "--json"]
    flags += set_flags(QUICK | {"budget.steps": 0, "dev.tasks": 0})
    with chat_server(respond) as server:
        command = "train", f"{__file__}:Echo", *flags, "--teacher", "large", "--teacher-url", server.url
        assert json.loads(invoke(*command))["demonstrations"] == 2
        asked = len(server.bodies)
        invoke(*command)
        assert len(server.bodies) == asked
    assert {each.answer for each in read_episodes(tmp_path, "warm_start")} == {"7"}
    assert len(list(read_episodes(tmp_path / "teacher"))) == 3
    assert Run(tmp_path).manifest["identity"]["teacher"].startswith("large")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "rejection", "abstention": 1}, "leave out it or rl.abstention"),
        ({"process_rewards": True, "teacher": "large"}, "leave out it or rl.teacher"),
        ({"turn_reward": "privileged"}, "needs the method `privileged_context`"),
        ({"abstention": 1, "group_size": 2}, "3 or more"),
    ],
)
def test_methods_that_cannot_work_are_refused(tmp_path, settings, cause):
    with pytest.raises(OutriderError, match=cause):
        train(Echo, out=tmp_path, config={"rl": settings})


def test_a_dry_run_refuses_a_teacher_that_a_training_would(colour_model, tiny):
    with pytest.raises(OutriderError, match="has other tokens than the model"):
        dry_run(Shown, colour_model, teacher=str(tiny()))
    with chat_server(lambda body: completion("")) as server:
        teacher = Endpoint("large", server.url)
        with pytest.raises(OutriderError, match="plays one environment"):
            dry_run([Shown, Unrewarded], colour_model, teacher=teacher)
        assert dry_run(Shown, colour_model, teacher=teacher).parameters


def test_a_method_with_nothing_to_act_on_is_named(tiny, tmp_path, caplog):
    dry_run(Echo, tiny(), teacher=str(tiny()), config={"budget.steps": 0})
    assert "rl.teacher has no effect with no RL step" in caplog.text
    config = TrainConfig.load(QUICK, {"rl": {"abstention": 0.5, "group_size": 3}, "dev.tasks": 0})
    train(Echo, tiny(), out=tmp_path, config=config)
    assert "no reward of step 1 has the metric `abstained`" in caplog.text
