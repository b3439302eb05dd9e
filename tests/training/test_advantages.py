import math
from statistics import pstdev

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Episode, Reward
from outrider.core.episode import Span
from outrider.training.advantages import episode_advantages, group_advantages
from outrider.training.config import Rl
from outrider.training.task_samplers import batch_at


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("rewards", [[0.1] * 3, [0.7] * 7, [0.7], [0.1 + 0.2, 0.3]])
def test_fault_07_equal_rewards_give_exactly_zero(rewards, scale):
    assert group_advantages(rewards, scale) == [0.0] * len(rewards)


def test_fault_07_one_outlier_stays_bounded():
    assert group_advantages([0.35] * 7 + [0.95], scale=True)[-1] == pytest.approx(math.sqrt(7))


def test_fault_08_a_missing_reward_stays_out_of_the_baseline():
    assert group_advantages([1, 0, None, 1], scale=False) == pytest.approx([1 / 3, -2 / 3, None, 1 / 3])
    assert group_advantages([1, None, None], scale=True) == [0, None, None]


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=16))
def test_scaled_advantages_are_centred_and_bounded(rewards):
    advantages = group_advantages(rewards, scale=True)
    assert abs(sum(advantages)) < 1e-4
    assert max(map(abs, advantages)) <= math.sqrt(len(rewards))


def explored(outcomes, **rl):
    """Take each episode's reward and the surprise of its one token."""
    group = [
        Episode(
            task_id="t",
            spans=[Span(parent=None, ids=[0], sampled=True, logprobs=[-surprise])],
            reward=None if reward is None else Reward(value=reward),
        )
        for reward, surprise in outcomes
    ]
    return episode_advantages(group, Rl(**rl))


def test_of_two_episodes_with_one_reward_the_less_likely_is_favoured():
    outcomes = [(1, 0.5), (1, 0.5), (0, 0.1), (0, 0.9), (None, 9.0)]
    assert explored(outcomes) == pytest.approx([0.5, 0.5, -0.6, -0.4, None])
    assert explored(outcomes, exploration=0) == [0.5, 0.5, -0.5, -0.5, None]
    assert explored([(0, 0.1), (0, 5.0)]) == [0, 0]


@given(
    st.lists(st.tuples(st.integers(-9, 9), st.floats(0, 50)), min_size=2, max_size=16), st.floats(0.01, 99)
)
def test_the_bonus_is_centred_and_bounded_and_follows_the_scale_of_the_rewards(outcomes, scale):
    plain, found = explored(outcomes, exploration=0), explored(outcomes)
    assert abs(sum(found)) < 1e-6
    assert all(abs(one - other) <= pstdev(plain) for one, other in zip(plain, found, strict=True))
    scaled = explored([(scale * reward, surprise) for reward, surprise in outcomes])
    assert scaled == pytest.approx([scale * each for each in found], abs=1e-6)


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 3))
def test_every_epoch_covers_every_task_and_no_batch_repeats_one(count, size, epoch):
    per_epoch = math.ceil(count / size)
    batches = [batch_at(range(count), size, epoch * per_epoch + n, "seed") for n in range(per_epoch)]
    assert {task for batch in batches for task in batch} == set(range(count))
    assert all(len(set(batch)) == min(size, count) for batch in batches)


def abstaining_group(outcomes):
    """A letter for each episode: right, wrong, or abstained, which the environment pays more than wrong."""
    values = {"r": 1, "w": 0, "a": 0.5}
    rewards = (Reward(value=values[o], success=o == "r", metrics={"abstained": o == "a"}) for o in outcomes)
    return [Episode(task_id="t", reward=reward) for reward in rewards]


def test_beside_a_success_abstaining_earns_what_failing_does():
    right, wrong, abstained = episode_advantages(abstaining_group("rwa"), Rl(abstention=0.5))
    assert right > wrong == abstained


@pytest.mark.parametrize("size", [3, 4, 8])
def test_where_nothing_succeeds_abstention_settles_at_three_quarters(size):
    def pull(rate):
        """The expected advantage of abstaining, for a policy that abstains at this rate."""
        total = 0
        for count in range(1, size):
            [advantage, *_] = episode_advantages(abstaining_group("a" * count + "w" * (size - count)), rl)
            total += math.comb(size, count) * rate**count * (1 - rate) ** (size - count) * count * advantage
        return total

    rl = Rl(abstention=0.5)
    assert pull(0.01) > 0 > pull(0.99)
    assert pull(0.75) == pytest.approx(0, abs=1e-12)
