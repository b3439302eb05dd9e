import random

import pytest

from outrider import Episode, Reward
from outrider.core.episode import Span
from outrider.training.config import TrainConfig
from outrider.training.grpo import make_batch

PROMPT = [1, 2]


def episode(reward, *parts, logprob=-0.1):
    """The parts are a reply, a tool's result, a reply, and so on."""
    spans = [Span(parent=None, ids=PROMPT)]
    for at, ids in enumerate(parts):
        sampled = {} if at % 2 else {"sampled": True, "logprobs": [logprob] * len(ids), "version": 0}
        spans.append(Span(parent=at, ids=ids, **sampled))
    return Episode(task_id="t", spans=spans, reward=Reward(value=reward, success=reward == 1))


def batch(*group, **rl):
    return make_batch([group], TrainConfig.load({"rl": {"exploration": 0} | rl}), share=True)


def blamed(made):
    return sorted(target.token for pack in made.packs for target in pack.targets if target.advantage < 0)


def test_a_failure_is_trained_up_to_its_wrong_turn_and_costs_no_token():
    right, wrong = episode(1, [10, 11], [50], [12]), episode(0, [10, 21], [51], [22, 23])
    assert blamed(batch(right, wrong)) == [10, 21]
    assert batch(right, wrong).tokens == batch(right, method="rejection").tokens
    assert blamed(batch(right, wrong, credit="episode")) == [10, 21, 22, 23]


def test_the_fork_is_with_the_better_episode_that_it_follows_longest():
    group = episode(1, [30, 31, 32]), episode(1, [10, 11, 12]), episode(0, [10, 11, 22, 23])
    assert blamed(batch(*group)) == [10, 11, 22]


def test_a_failure_stays_whole_if_the_success_needed_luck_after_the_fork():
    lucky, wrong = episode(1, [10, 11, 12, 13], logprob=-1.1), episode(0, [20, 21, 22])
    assert blamed(batch(lucky, wrong)) == [20, 21, 22]


def test_a_failure_stays_whole_if_a_result_differed_first():
    right, wrong = episode(1, [10], [50], [11]), episode(0, [10], [51], [21, 22])
    assert blamed(batch(right, wrong)) == [10, 21, 22]


@pytest.mark.parametrize("seed", range(20))
def test_advantages_cancel_on_a_token_that_the_whole_group_sampled(seed):
    dice = random.Random(seed)
    tails = ([dice.randrange(20, 24) for _ in range(dice.randint(1, 9))] for _ in range(5))
    group = [episode(reward, [10, *tail]) for reward, tail in zip([1, 0, 0.3, 1, 0], tails, strict=True)]
    first = [target for pack in batch(*group).packs for target in pack.targets if target.token == 10]
    assert len(first) == 5
    assert sum(target.advantage * target.weight for target in first) == pytest.approx(0, abs=1e-12)


def test_a_long_tail_that_is_cut_takes_no_weight_from_the_rest():
    short, long = (batch(episode(1, [10, 11]), episode(0, [10, *[21] * tail])) for tail in (3, 500))
    assert short == long


def test_a_success_with_a_rewritten_history_leaves_the_failure_whole():
    rewritten = episode(1, [10, 11, 12])
    rewritten.spans += [Span(parent=None, ids=[3]), Span(parent=2, ids=[4], sampled=True, logprobs=[-0.1])]
    assert blamed(batch(rewritten, episode(1, [30, 31]), episode(0, [10, 11, 22, 23]))) == [10, 11, 22, 23]


def test_a_failure_that_the_bonus_for_exploring_lifts_is_cut_too():
    group = episode(1, [10]), episode(0, [20, 21], logprob=-5), *(episode(0, [20, 22]) for _ in range(8))
    targets = [target for pack in batch(*group, exploration=0.5).packs for target in pack.targets]
    assert {target.token for target in targets} == {10, 20}
