import asyncio
import math

import pytest
import torch
from support.models import assert_close, stock_copy, stock_logprobs, with_random_adapter
from support.playing import Chatty, play, sampled_contexts

from outrider import OutriderError, Reward
from outrider.inference.engine import Engine
from outrider.inference.policy import Sampling
from outrider.models.model import LanguageModel
from outrider.training import grpo
from outrider.training.config import Rl, TrainConfig
from outrider.training.loss import reinforce
from outrider.training.optimizer import Optimizer
from outrider.training.packing import Row, Target, pack_rows


def scored_group(model, rewards, temperature=1.0):
    episodes = play(Chatty, Engine(model), samples=len(rewards), temperature=temperature, max_reply_tokens=6)
    for episode, reward in zip(episodes, rewards, strict=True):
        episode.reward = None if reward is None else Reward(value=reward)
    return episodes


def step(model, groups, reference=None, **rl):
    config = TrainConfig.load({"rl": rl})
    batch = grpo.make_batch(groups, config, model.shares_prefixes)
    return grpo.update(model, Optimizer(model, 1.0), batch, config, reference or {}, config.rl.learning_rate)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "mistral"])
def test_fault_09_before_any_update_the_ratio_to_the_sampler_is_one(tiny, architecture):
    model = with_random_adapter(tiny(architecture))
    batch = grpo.make_batch([scored_group(model, [1, 0, 0], temperature=0.5)], TrainConfig(), True)
    sampled = torch.tensor([target.sampled_logprob for pack in batch.packs for target in pack.targets])

    def ratios(temperature):
        drift = reinforce(model, batch.packs, batch.episodes, Rl(temperature=temperature))
        return (torch.cat(drift.logprobs) - sampled).exp(), drift.gap

    # The clip's own ratio starts from the trainer, so it is 1 whatever the sampler did. This one is not.
    (right, gap), (wrong, wrong_gap) = ratios(0.5), ratios(1.0)
    assert len(right) >= 3
    assert right.tolist() == pytest.approx([1] * len(right), abs=1e-3)
    assert wrong.tolist() != pytest.approx([1] * len(wrong), abs=0.1)
    assert gap < 1e-4 < 0.1 < wrong_gap


@pytest.mark.parametrize("setting", ["top_k", "top_p"])
def test_fault_10_truncated_sampling_is_refused(setting):
    with pytest.raises(OutriderError, match=f"no setting 'rl.{setting}'"):
        TrainConfig.load({"rl": {setting: 2}})


def test_fault_21_failed_episodes_stay_out_of_the_loss_and_the_baseline(tiny):
    group = scored_group(with_random_adapter(tiny()), [1, 0, None, 1])
    with_failure = grpo.make_batch([group], TrainConfig(), share=True)
    assert with_failure == grpo.make_batch(
        [[each for each in group if each.reward]], TrainConfig(), share=True
    )
    assert with_failure.episodes == 3


def test_fault_08_a_lone_reward_gives_no_update(tiny):
    batch = grpo.make_batch([scored_group(with_random_adapter(tiny()), [1, None, None])], TrainConfig(), True)
    assert (batch.packs, batch.signal) == ([], 0)


def test_fault_08_a_gradient_that_is_not_finite_never_reaches_the_weights(tiny):
    model = with_random_adapter(tiny())
    before, group = model.fingerprint(), scored_group(model, [1, 0])
    next(iter(model.trainable().values())).register_hook(lambda grad: grad * math.nan)
    assert step(model, [group])["updated"] is False
    assert (model.fingerprint(), model.version) == (before, 0)
    assert all(weight.grad is None for weight in model.trainable().values())


def test_groups_with_equal_rewards_cost_nothing_unless_they_are_kept_for_kl(tiny):
    model = with_random_adapter(tiny())
    equal, unequal = scored_group(model, [1, 1, 1, 1]), scored_group(model, [1, 0])

    def batch(**rl):
        return grpo.make_batch([equal, unequal], TrainConfig.load({"rl": rl}), share=True)

    dropped, kept, kept_for_kl = (
        batch(),
        batch(drop_equal_groups=False),
        batch(drop_equal_groups=False, kl=0.1),
    )
    assert (dropped.episodes, kept.episodes, dropped.signal) == (2, 6, 0.5)
    assert dropped.tokens == kept.tokens < kept_for_kl.tokens


def test_an_update_favours_the_better_episode_and_later_epochs_are_clipped(tiny, tmp_path):
    model = with_random_adapter(tiny())
    group = scored_group(model, [1, 0])
    assert step(model, [group], learning_rate=0.01, epochs=3)["clipped"] > 0
    stock = stock_copy(model, tmp_path)
    better, worse = (
        sum(
            stock_logprobs(stock, ids + s.ids, len(ids)).sum() - sum(s.logprobs)
            for ids, s in sampled_contexts(each)
        )
        for each in group
    )
    assert better > 0 > worse


@pytest.mark.parametrize("cap", [1000, 2])
def test_importance_weights_give_the_trainers_own_policy_gradient_up_to_their_cap(
    colour_model, tmp_path, cap
):
    """Every one-token reply is weighted by its chance under another sampler, for the exact expectation."""
    model, prompt = with_random_adapter(colour_model), [6, 0, 7, 6]
    sampler, advantages = torch.linspace(2, -2, 8).softmax(0), torch.linspace(-1, 1, 8) ** 3
    targets = [
        Target(3, token, math.log(chance), advantage, chance)
        for token, (chance, advantage) in enumerate(zip(sampler.tolist(), advantages.tolist(), strict=True))
    ]
    drift = reinforce(model, pack_rows([Row(prompt, targets)], 100), 1, Rl(importance_cap=cap))

    stock = stock_copy(model, tmp_path)
    own = stock(input_ids=torch.tensor([prompt])).logits[0, -1].softmax(0)
    kept = (cap * sampler / own.detach()).clamp(max=1)
    (-(kept * own * advantages).sum()).backward()
    assert drift.truncated == pytest.approx((kept < 1).float().mean())
    assert (drift.truncated > 0, drift.clipped) == (cap == 2, 0)
    for name, weight in model.trainable().items():
        assert_close(weight.grad.cpu(), stock.get_parameter(f"base_model.model.{name}").grad)


def test_kl_is_measured_from_the_reference(tiny):
    model = with_random_adapter(tiny())
    reference = model.adapter_state()
    at_start = step(model, [scored_group(model, [1, 0])], reference, kl=0.1, learning_rate=0.01)
    later = step(model, [scored_group(model, [1, 0])], reference, kl=0.1)
    assert at_start["kl"] == pytest.approx(0, abs=1e-6)
    assert later["kl"] > 1e-3
    assert later["gap"] < 1e-4


def test_fault_13_an_update_reaches_the_sampler_and_the_saved_adapter(tiny, tmp_path):
    model, probe = with_random_adapter(tiny()), list(range(30))
    engine = Engine(model)

    def sample(engine):
        return asyncio.run(engine.generate(probe, Sampling(max_tokens=5)))

    before = sample(engine)
    step(model, [scored_group(model, [1, 0])], learning_rate=0.01)
    after = sample(engine)
    assert (before.version, after.version) == (0, 1)
    assert not torch.allclose(torch.tensor(before.logprobs[0]), torch.tensor(after.logprobs[0]), atol=1e-3)
    assert_close(after.logprobs, stock_logprobs(stock_copy(model, tmp_path), probe + after.ids, len(probe)))
    assert sample(Engine(LanguageModel(tmp_path, "fp32"))) == after
