import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.training.advantages import group_advantages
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


@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 3))
def test_every_epoch_covers_every_task_and_no_batch_repeats_one(count, size, epoch):
    per_epoch = math.ceil(count / size)
    batches = [batch_at(range(count), size, epoch * per_epoch + n, "seed") for n in range(per_epoch)]
    assert {task for batch in batches for task in batch} == set(range(count))
    assert all(len(set(batch)) == min(size, count) for batch in batches)
