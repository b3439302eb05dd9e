import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import (
    assert_close,
    chat_format,
    save_tiny_model,
    stock_copy,
    stock_logprobs,
    with_random_adapter,
)
from support.playing import Dictated, Echo, play, sampled_contexts

from outrider import Episode, Task
from outrider.core.episode import Span
from outrider.training.config import Rl
from outrider.training.loss import imitate, reinforce
from outrider.training.packing import Row, Target, count_tokens, episode_rows, pack_rows
from outrider.training.tree_pass import target_logprobs


def make_episode(*pieces):
    """Pieces alternate between given and sampled ids."""
    spans = [
        Span(
            parent=n - 1 if n else None, ids=ids, sampled=n % 2, logprobs=[-5.5] * len(ids) if n % 2 else None
        )
        for n, ids in enumerate(pieces)
    ]
    return Episode(task_id="t", spans=spans)


def branching_group(seed=0):
    """Rollouts that part in the first reply, in the second, and not at all."""
    dice = random.Random(seed)

    def ids(count):
        return [dice.randrange(250) for _ in range(count)]

    prompt, call, result, answer = ids(140), ids(6), ids(150), ids(5)
    return [
        make_episode(prompt, call, result, answer),
        make_episode(prompt, call, result, answer),
        make_episode(prompt, call, result, answer[:2] + ids(4)),
        make_episode(prompt, call[:3] + ids(2), ids(20), ids(3)),
        make_episode(prompt, call),
        make_episode(prompt[:30] + ids(9), ids(1)),
    ]


def packs_of(episodes, advantages, max_tokens=10_000, share=True):
    rows = [
        row
        for each, advantage in zip(episodes, advantages, strict=True)
        for row in episode_rows(each, advantage)
    ]
    return pack_rows(rows, max_tokens, share)


def take_gradient(model):
    gradient = {name: weight.grad.clone() for name, weight in model.trainable().items()}
    model.network.zero_grad()
    return gradient


@pytest.mark.parametrize(
    "architecture",
    ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2", "gemma3_text", "qwen3_5_text", "bloom"],
)
def test_gradients_equal_those_of_plain_unpadded_passes(tiny, tmp_path, architecture):
    model, episodes = with_random_adapter(tiny(architecture)), branching_group()
    advantages, rl = [1.0, -0.5, 0.25, -1.5, 0.7, 0.4], Rl(temperature=0.8, kl=0.1)
    packs = packs_of(episodes, advantages, share=model.shares_prefixes)
    reference, start = ([torch.full([len(p.targets)], value) for p in packs] for value in (-6.0, -5.5))
    drift = reinforce(model, packs, len(episodes), rl, reference, start)
    assert 0 < drift.clipped < 1

    stock = stock_copy(model, tmp_path)
    for episode, advantage in zip(episodes, advantages, strict=True):
        logprobs = torch.cat(
            [stock_logprobs(stock, ids + span.ids, len(ids), 0.8) for ids, span in sampled_contexts(episode)]
        )
        ratio, log_ratio = (logprobs + 5.5).exp(), -6.0 - logprobs
        objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage)
        ((0.1 * (log_ratio.exp() - log_ratio - 1) - objective).mean() / len(episodes)).backward()
    gradient = take_gradient(model)
    assert len(gradient) >= 16
    for name, actual in gradient.items():
        assert_close(actual, stock.get_parameter(f"base_model.model.{name}").grad)


def test_bf16_gradients_point_the_same_way(tiny):
    gradients = []
    for precision in "fp32", "bf16":
        model = with_random_adapter(tiny(), precision)
        imitate(model, packs_of(branching_group(), [1] * 6), 6)
        gradients.append(torch.cat([grad.flatten() for grad in take_gradient(model).values()]))
    assert_close(gradients[1], gradients[0], relative=0.1)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10), st.integers(1, 40)
)
def test_packing_keeps_every_context_and_holds_each_prefix_once(sequences, max_tokens):
    rows = [Row(ids, [Target(len(ids) - 1, number, 0, 0, 0)]) for number, ids in enumerate(sequences)]
    prefixes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert count_tokens(pack_rows(rows, 1000)) == len(prefixes)
    contexts = {}
    for pack in pack_rows(rows, max_tokens):
        assert len(pack.ids) <= max(max_tokens, *map(len, sequences))
        for target in pack.targets:
            [path] = [path for start, end, path in pack.chains if start <= target.source < end]
            path = path[: path.index(target.source) + 1]
            assert [pack.positions[index] for index in path] == list(range(len(path)))
            contexts[target.token] = [pack.ids[index] for index in path]
    assert contexts == dict(enumerate(sequences))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=20))
def test_a_batch_of_unshared_rows_is_at_most_a_quarter_padding(lengths):
    packs = pack_rows([Row([1] * length, [Target(0, 0, 0, 0, 0)]) for length in lengths], 200, share=False)
    assert count_tokens(packs) == sum(lengths)
    for pack in packs:
        assert len(pack.chains) * (max(pack.positions) + 1) <= 1.25 * len(pack.ids) <= 250


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"], ids=["tree", "batch"])
@pytest.mark.parametrize("objective", [imitate, lambda *arguments: reinforce(*arguments, Rl(clip_high=1e9))])
def test_fault_05_only_the_eight_sampled_tokens_carry_loss(tiny, architecture, objective):
    class FewShot(Echo):
        def tasks(self, split):
            turns = ("user", "Example?"), ("assistant", "An example answer."), ("user", "Go.")
            yield Task(id="1", prompt=[{"role": role, "content": content} for role, content in turns])

        def user_reply(self, message):
            return "x" * 100 if message == "1234" else None

    [episode] = play(FewShot, Dictated(chat_format(), "1234", "56"))
    model, output_gradients = with_random_adapter(tiny(architecture)), []
    model.network.model.norm.register_forward_hook(
        lambda _, __, hidden: hidden.register_hook(output_gradients.append) and None
    )
    objective(model, packs_of([episode], [1.0], share=model.shares_prefixes), 1)
    [gradient] = output_gradients
    assert (gradient.abs().sum(-1) > 0).sum() == 8


def test_fault_05_a_tool_result_carries_no_loss():
    [row] = episode_rows(make_episode([1] * 20, [2] * 5, [3] * 100, [4] * 3), 1.0)
    assert [target.token for target in row.targets] == [2] * 5 + [4] * 3


def test_fault_06_an_end_token_that_is_also_padding_is_trained_and_tool_text_is_seen(tiny):
    model = with_random_adapter(tiny())
    end = model.format.end_id
    assert model.format.tokenizer.pad_token_id == end

    def logprobs(result):
        [pack] = packs_of([make_episode([1, 2], [3, end], result, [4, end])], [1.0])
        assert [target.token for target in pack.targets] == [3, end, 4, end]
        return target_logprobs(model, pack).detach()

    original, edited = logprobs([7, 8, end]), logprobs([7, 9, end])
    torch.testing.assert_close(original[:2], edited[:2])
    assert (original[2:] - edited[2:]).abs().min() > 1e-4


@pytest.mark.parametrize("objective", [imitate, lambda *arguments: reinforce(*arguments, Rl())])
def test_fault_11_the_gradient_does_not_depend_on_how_passes_are_cut(tiny, objective):
    model, dice = with_random_adapter(tiny()), random.Random(0)
    episodes = [
        make_episode([1, 2, 3, n, *[9] * (200 - count)], [dice.randrange(250) for _ in range(count)])
        for n, count in enumerate([2, 10, 50, 200])
    ]
    gradients = []
    for max_tokens, share, passes in (
        (1000, True, 1),
        (410, True, 2),
        (210, True, 4),
        (1000, False, 1),
        (410, False, 2),
    ):
        packs = packs_of(episodes, [1, -1, 0.5, -0.5], max_tokens, share)
        assert len(packs) == passes
        objective(model, packs, 4)
        gradients.append(torch.cat([grad.flatten() for grad in take_gradient(model).values()]))
    for gradient in gradients[1:]:
        assert_close(gradient, gradients[0], relative=1e-4)


@pytest.mark.parametrize("architecture", ["opt", "gemma3_text"])
def test_recomputing_changes_no_bit_and_leaves_dropout_off(tmp_path, architecture):
    """OPT's layers read their own training flag for their dropout."""
    odd = {"dropout": 0.5, "ffn_dim": 48, "word_embed_proj_dim": 32} if architecture == "opt" else {}
    model, gradients = with_random_adapter(save_tiny_model(tmp_path, architecture, **odd)), []
    for model.recompute_above in 10_000, 0:
        imitate(model, packs_of(branching_group(), [1] * 6, share=model.shares_prefixes), 6)
        gradients.append(torch.cat([grad.flatten() for grad in take_gradient(model).values()]))
    assert torch.equal(*gradients)
    assert not any(module.training or "forward" in vars(module) for module in model.network.modules())
