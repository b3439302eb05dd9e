from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import Episode, Reward
from outrider.evaluation.compare import pair
from outrider.evaluation.intervals import difference_interval, pass_at, rate_interval, wilson
from outrider.evaluation.summary import summarise


def episode(task, success, **fields):
    if success is None:
        return Episode(task_id=str(task), stop="score_error", error="crashed", **fields)
    return Episode(task_id=str(task), reward=Reward(value=float(success), success=success), **fields)


def test_fault_21_errors_are_counted_apart_from_wrong_answers():
    summary = summarise(
        episode(n, success) for n, success in enumerate([True] * 6 + [False] * 2 + [None] * 2)
    )
    assert (summary.episodes, summary.errors) == (10, 2)
    assert (summary.success_rate, summary.mean_reward, summary.overall_success_rate) == (6 / 8, 6 / 8, 6 / 10)
    assert summary.by_stop["score_error"].success_rate is None


def test_results_break_down_by_topic_and_give_pass_at_k():
    outcomes = {"a": [True, False, False, False], "b": [False] * 4}
    summary = summarise(episode(task, s, topic=task) for task, samples in outcomes.items() for s in samples)
    assert {topic: part.success_rate for topic, part in summary.by_topic.items()} == {"a": 0.25, "b": 0}
    assert summary.pass_at_k == {1: 0.125, 2: 0.25, 4: 0.5}


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(samples, k):
    k = min(k, len(samples))
    assert pass_at(k, len(samples), sum(samples)) == pytest.approx(
        np.mean(list(map(any, combinations(samples, k))))
    )


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 5)), min_size=1, max_size=40))
def test_an_interval_holds_its_rate_and_is_never_a_point(rows):
    outcomes, clusters = zip(*rows, strict=True)
    low, high = rate_interval(outcomes, clusters, len(rows))
    assert 0 <= low <= np.mean(outcomes) <= high <= 1
    assert low < high


def test_wilson_matches_a_published_value():
    assert wilson(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_intervals_cover_the_truth_when_questions_on_a_document_are_related():
    dice, documents = np.random.default_rng(0), np.repeat(np.arange(50), 8)
    covered = {"by document": 0, "by question": 0}
    for _ in range(200):
        outcomes = dice.random(400) < dice.beta(0.5, 0.5, 50)[documents]
        for name, clusters in ("by document", documents), ("by question", range(400)):
            low, high = rate_interval(outcomes.tolist(), list(clusters), 400)
            covered[name] += low <= 0.5 <= high
    assert covered["by document"] >= 182
    assert covered["by question"] < 160


def test_pairing_sees_a_small_gain_and_skips_errors():
    first = [episode(n, n < 50) for n in range(100)] + [episode("x", None)]
    second = [episode(n, n < 58) for n in range(100)] + [episode("x", True)]
    result = pair(first, second)
    assert (result.difference, result.gained, result.lost, result.unpaired) == (0.08, 8, 0, 1)
    assert 0 < result.interval[0] < 0.08 < result.interval[1] < 0.16


@pytest.mark.parametrize(("wins", "ties"), [(2, 0), (4, 46), (0, 5)])
def test_a_few_wins_or_none_prove_nothing(wins, ties):
    low, high = difference_interval([1.0] * wins + [0.0] * ties, range(wins + ties))
    assert low < 0 < high
