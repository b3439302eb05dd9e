import itertools
import math
import random

import pytest
from support.command import outrider, outrider_json, refusal
from support.playing import Echo

from outrider import Episode, OutriderError, Reward, ScriptedPolicy, ToolCall, evaluate
from outrider.core.episode import Span
from outrider.evaluation.support import Sample, Shift, collect, measure_support
from outrider.final_answer import marked_answer


def run(*tasks):
    """Each task is a string, with a 1 for each sample that succeeds."""
    return {str(n): [Sample(mark == "1", mark, None) for mark in marks] for n, marks in enumerate(tasks)}


def counts(shift):
    return shift.kept, shift.gained, shift.lost, shift.unsolved


def rates(shift):
    return shift.retention_rate, shift.discovery_rate, shift.dynamic_score, shift.net_change_rate


def scored(**fields):
    return Episode(task_id="a", reward=Reward(value=0), **fields)


@pytest.mark.parametrize(
    ("table", "printed"),
    [
        ((2400, 36, 163, 805), ".94 .0148 .03 -.05"),
        ((503, 49, 25, 98), ".953 .089 .162 .042"),
        ((467, 25, 61, 122), ".884 .051 .096 -.065"),
        ((15, 4, 4, 7), ".789 .211 .332 .000"),
    ],
)
def test_the_papers_table_is_reproduced(table, printed):
    kept, gained, lost, unsolved = table
    first = run(*["01"] * kept, *["00"] * gained, *["10"] * lost, *["00"] * unsolved)
    second = run(*["11"] * kept, *["01"] * gained, *["00"] * lost, *["00"] * unsolved)
    support = measure_support(first, second)
    assert counts(support) == table
    for rate, figure in zip(rates(support), printed.split(), strict=True):
        assert round(rate, len(figure.partition(".")[2])) == float(figure)


@pytest.mark.parametrize(("k", "epsilon"), [(8192, 3.66e-4), (256, 0.0117), (32, 0.094), (8, 0.37), (1, 1)])
def test_epsilon_is_the_papers_and_never_above_one(k, epsilon):
    assert Shift.from_counts(k, 1, 1, 1, 1).epsilon == pytest.approx(epsilon, rel=0.013)


def test_an_empty_denominator_is_undefined_and_the_score_is_a_harmonic_mean():
    assert rates(Shift.from_counts(4, 0, 0, 0, 9)) == (None, None, None, None)
    assert rates(Shift.from_counts(4, 5, 0, 0, 9)) == (1, 0, 0, 0)
    assert rates(Shift.from_counts(4, 0, 3, 0, 9)) == (None, 1, None, 1)
    for table in itertools.product(range(1, 5), repeat=3):
        retention, discovery, score, _ = rates(Shift.from_counts(4, *table, 0))
        assert score == pytest.approx(2 / (1 / retention + 1 / discovery))


def test_the_floor_sets_disjoint_halves_against_each_other():
    first, second = run("10000", "00100", "00001", "10100"), run("00110", "11000", "00000", "00110")
    floor = measure_support(first, second).noise_floor
    assert (floor.first.k, floor.second.k, floor.between.k) == (2, 2, 2)
    assert [counts(floor.first), counts(floor.second)] == [(1, 1, 1, 1), (0, 2, 1, 1)]
    assert counts(floor.between) == (2, 0, 0, 2)
    assert measure_support(first, second, k=1).noise_floor.first.k == 1
    assert measure_support(run("1"), run("11")).noise_floor is None


def test_two_runs_with_the_same_luck_differ_by_halves_as_chance_predicts():
    dice = random.Random(0)
    same = run(*("".join(dice.choices("10", [1, 9], k=8)) for _ in range(2000)))
    support, solved = measure_support(same, same), 1 - 0.9**4
    assert (support.gained, support.lost) == (0, 0)
    assert support.noise_floor.between == support.noise_floor.first
    assert support.noise_floor.first.lost / 2000 == pytest.approx(solved * (1 - solved), abs=0.03)


def test_an_error_costs_its_task_and_not_everyones_k():
    first, second = run(*["0001"] * 19, "1"), run(*["00001111"] * 20)
    support = measure_support(first, second)
    assert (support.k, support.left_out, counts(support)) == (4, 1, (0, 0, 19, 0))
    assert counts(measure_support(first, second, k=1)) == (0, 0, 1, 19)
    for k in 0, 5:
        with pytest.raises(OutriderError, match="not from 1 to 4"):
            measure_support(first, second, k)


def test_answer_entropy_counts_final_answers_and_takes_the_unfinished_as_one():
    episodes = [
        scored(answer="So \\boxed{Ten}."),
        scored(answer="ten."),
        scored(answer=None, stop="turn_limit"),
        scored(answer="ten", stop="reply_limit"),
        Episode(task_id="a", stop="score_error", error="crashed", answer="other"),
    ]
    handed = [scored(stop="finished", calls=[ToolCall(name="submit", arguments={"n": n})]) for n in range(4)]
    entropy = measure_support(collect(episodes, marked_answer), collect(handed, marked_answer)).answer_entropy
    assert (entropy.first, entropy.second) == pytest.approx((math.log(2), math.log(4)))
    silent = collect(episodes[2:], marked_answer)
    assert measure_support(silent, silent).answer_entropy.first is None


def test_token_entropy_is_a_mean_of_means_and_greedy_runs_have_none():
    def said(*logprobs):
        span = Span(parent=0, ids=[5] * len(logprobs), sampled=True, logprobs=list(logprobs))
        return scored(spans=[Span(parent=None, ids=[1], logprobs=[-9]), span])

    episodes = [said(-1, -3, None, -2), said(-0.5), scored()]
    drawn, greedy = (collect(episodes, marked_answer, is_greedy) for is_greedy in (False, True))
    assert dict(measure_support(drawn, greedy).token_entropy) == {"first": 1.25, "second": None}


def test_the_command_reports_support_as_text_and_json(tmp_path):
    calls, options = itertools.count(), {"prompts": list("0123")}
    wavering = ScriptedPolicy(lambda said: "7" if next(calls) % 4 == 3 and said[0].content < "2" else "no")
    sure = ScriptedPolicy(lambda said: "7" if said[0].content > "0" else "no")
    for name, policy in ("a", wavering), ("b", sure):
        evaluate(Echo, policy, tmp_path / name, options=options, samples=4, concurrency=1)
    command = "compare", tmp_path / "a", tmp_path / "b"
    support = outrider_json(*command)["support"]
    assert [support[key] for key in ("k", "kept", "gained", "lost", "unsolved")] == [4, 1, 2, 1, 0]
    assert support["answer_entropy"] == {"first": pytest.approx(0.5623 / 2, abs=1e-4), "second": 0}
    assert support["noise_floor"]["second"]["retention_rate"] == 1
    lines = [" ".join(line.split()) for line in outrider(*command).stdout.splitlines()]
    assert "First to second 4 0.749 1 2 1 0 0.500 0.667 0.571 0.250" in lines
    assert "Noise: second to itself 2 1 3 0 0 1 1.000 0.000 0.000 0.000" in lines
    assert "more --samples" in refusal(*command, "-k", 5)
