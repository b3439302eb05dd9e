"""Guided RL: the demonstration joins a group that never succeeded."""

import pytest
import torch
from support.colours import SETTINGS, Colours
from support.models import assert_close, with_random_adapter
from support.updates import make_group

from outrider import Episode, OutriderError, Reward, Task, read_episodes, train
from outrider.runs.store import Run
from outrider.training.config import Rl, TrainConfig
from outrider.training.grpo import make_batch
from outrider.training.guides import Guide, find_guides, is_guided, may_backtrack
from outrider.training.loss import imitate, reinforce
from outrider.training.state import TrainState


def scored(value, task="t"):
    return Episode(task_id=task, reward=None if value is None else Reward(value=value, success=value >= 1))


def unsampled(episode):
    spans = [span.model_copy(update={"logprobs": None}) for span in episode.spans]
    return episode.model_copy(update={"spans": spans})


def test_only_a_group_that_was_scored_and_never_succeeded_gets_a_guide_that_did():
    rewards = {"failed": [0, 0.5, None, -0.5], "mixed": [0, 1], "broken": [None], "hopeless": [0, 0]}
    asked = []

    def demonstrate(tasks):
        asked.extend(task.id for task in tasks)
        return [scored(2 if task.id == "failed" else 0.5, task.id) for task in tasks]

    tasks = [Task(id=id, prompt="?") for id in rewards]
    groups = {task: list(map(scored, each)) for task, each in rewards.items()}
    [guide] = find_guides(demonstrate, tasks, groups, Rl())
    assert asked == ["failed", "hopeless"]
    assert (guide.episode.task_id, guide.advantage) == ("failed", 1.5)
    # In rejection sampling every success counts alike, whatever it is paid.
    [guide] = find_guides(demonstrate, tasks[:1], groups, Rl(method="rejection"))
    assert guide.advantage == 1


def test_of_several_successes_the_first_with_the_best_reward_guides():
    played = [scored(value) for value in (0.5, 1, None, 2, 2)]
    [guide] = find_guides(lambda _: played, [Task(id="t", prompt="?")], {"t": [scored(0)]}, Rl())
    assert guide.episode is played[3]


@pytest.mark.parametrize("source", [unsampled, lambda backtracked: backtracked])
def test_a_guide_has_the_gradient_of_imitation_and_stays_out_of_the_gap(tiny, source):
    model = with_random_adapter(tiny())
    guide = Guide(source(make_group([1])[0]), 1.0)
    batch = make_batch([make_group([0, 0])], TrainConfig(), True, [guide])
    assert (batch.episodes, batch.signal) == (1, 0)

    def gradient(add):
        model.network.zero_grad()
        result = add()
        return result, torch.cat([weight.grad.flatten() for weight in model.trainable().values()])

    drift, guided = gradient(lambda: reinforce(model, batch.packs, 1, Rl()))
    _, imitated = gradient(lambda: imitate(model, batch.packs, 1))
    assert imitated.norm() > 0
    assert_close(guided, imitated)
    assert (drift.gap, drift.truncated) == (0, 0)
    # A reference that is sure of the guide's tokens would give each a weight of hundreds.
    sure = [torch.zeros(len(pack.targets)) for pack in batch.packs]
    assert_close(gradient(lambda: reinforce(model, batch.packs, 1, Rl(kl=1), sure))[1], imitated)


@pytest.mark.parametrize(
    ("settings", "demonstrations", "expected"),
    [
        ({}, 8, True),
        ({}, 0, False),
        ({"rl.guided": False}, 8, False),
        ({"rl.guided": True}, 0, True),
        ({"rl.process_rewards": True}, 8, False),
        ({"warm_start.episodes": "run"}, 8, False),
    ],
)
def test_by_default_guides_follow_a_warm_start_on_the_demonstration(settings, demonstrations, expected):
    assert is_guided(TrainConfig.load(settings), TrainState(demonstrations=demonstrations)) is expected


@pytest.mark.parametrize(
    ("settings", "best", "expected"),
    [
        ({}, 1, 2),
        ({}, 0.5, 0),
        ({"mixture": {"a": 1, "b": 1}}, 1, 1),
        ({"rl.guided": True}, 1, 0),
        ({"rl.guided": True, "rl.backtracks": 2}, 0, 2),
        ({"rl.backtracks": 0}, 1, 0),
        ({"rl.process_rewards": True}, 1, 0),
    ],
)
def test_by_default_only_an_unguided_environment_with_a_success_backtracks(settings, best, expected):
    tasks = [Task(id=id, prompt="?") for id in ("a/1", "b/1")]
    episodes = [scored(best, "a/1"), scored(None, "a/1"), scored(0, "b/1")]
    assert may_backtrack(TrainConfig.load(settings), TrainState(), tasks, episodes) == tasks[:expected]


class Needle(Colours):
    """Only saying red five times over succeeds, which a random model all but never does."""

    max_turns = 5
    said = 0

    def list_tools(self):
        return []

    def user_reply(self, message):
        self.said += message.removesuffix(";") == "red"
        return "?"

    def demonstrate(self):
        for _ in range(5):
            yield "red;"

    def score(self, episode):
        return Reward(value=self.said == 5, success=self.said == 5)


@pytest.fixture
def run(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)

    def run(environment, out, settings):
        common = {"warm_start.demonstrations": 0, "rl.group_size": 2, "budget.steps": 10}
        config = TrainConfig.load(SETTINGS, common, settings)
        return train(environment, colour_model, out=tmp_path / out, config=config)

    return run


def test_guides_teach_a_task_whose_groups_have_no_signal(run, tmp_path):
    plain, guided = run(Needle, "plain", {}), run(Needle, "guided", {"rl.guided": True})
    assert plain.dev_checks[-1].success_rate == 0
    assert guided.dev_checks[-1].success_rate == 1
    first = Run(tmp_path / "guided").metrics()[0]
    assert (first["signal"], first["guided"], first["success"], first["updated"]) == (0, 1, 0, True)
    shown = list(read_episodes(tmp_path / "guided", "guide", step=1))
    assert [episode.reward.success for episode in shown] == [True] * 4


def test_guides_need_a_demonstration(run):
    with pytest.raises(OutriderError, match="needs an environment with a demonstration"):
        run(Colours, "run", {"rl.guided": True})
