import random
from statistics import fmean, pstdev

import pytest

from outrider import Episode
from outrider.core.episode import Span
from outrider.training.advantages import span_advantages


def episode(*groups, error=None):
    spans = []
    for rewards in groups:
        parent = len(spans)
        spans.append(Span(parent=None, ids=[1]))
        spans += [Span(parent=parent, ids=[2], sampled=True, reward=reward) for reward in rewards]
    return Episode(task_id="task", spans=spans, error=error)


def test_the_table_of_three_groups():
    first, second = span_advantages([episode([2, 0, 0, -2]), episode([1, 1, 1, 1], [2, 2, 2, 0])])
    assert first == pytest.approx({1: 1.706, 2: 0, 3: 0, 4: -1.706}, abs=5e-4)
    assert second == pytest.approx({6: 0.426, 7: 0.426, 8: 0.426, 9: -1.279}, abs=5e-4)


def test_unscored_moves_lone_moves_and_failed_episodes_are_left_out():
    batch = [episode([2, None, 0], [5, None], [None, None]), episode([9, 0], error="broke"), episode()]
    assert span_advantages(batch) == [pytest.approx({1: 1, 3: -1}), {}, {}]
    assert span_advantages([episode([1, 1])]) == [{}]


def test_a_batch_is_standardised():
    dice = random.Random(0)
    for _ in range(20):
        batch = [episode(*(dice.choices([-2, 0, 0.5, 2], k=4) for _ in range(3))) for _ in range(3)]
        values = [value for each in span_advantages(batch) for value in each.values()]
        assert (fmean(values), pstdev(values)) == pytest.approx((0, 1), abs=1e-6)
