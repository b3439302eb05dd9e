"""`rl.turn_reward`: the rise in the gold answer's log-probability, and privileged context."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.manual import QUICK
from support.models import PLAIN, byte_tokenizer, chat_format, stock_copy, stock_logprobs, with_random_adapter
from support.playing import Dictated, Echo, play, sampled_contexts
from support.updates import make_learner

from outrider import Message, OutriderError, Reward, read_episodes, train
from outrider.envs.ads import Ads
from outrider.envs.search import Search
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.loading import Hint, OpenEnvironment
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.training.grpo import make_batch
from outrider.training.packing import Bonus
from outrider.training.turn_rewards import (
    TurnRewards,
    against_all_calls,
    against_same_turn,
    gains_to_go,
    with_context,
)


class Told(Echo):
    instructions = "Echo."
    max_turns = 3
    answer_prefix = "Answer:"


def episodes(format, *scripts):
    return [play(Told, Dictated(format, *turns))[0] for turns in scripts]


@pytest.fixture(scope="module")
def models(tiny, tmp_path_factory):
    """A learner, and the same weights in stock Transformers."""
    folder = tmp_path_factory.mktemp("adapter")
    stock = stock_copy(with_random_adapter(tiny()), folder)
    return make_learner(folder, {"pass_tokens": 300})[0], stock


def scorer(learner, kind, window=None):
    return TurnRewards(kind, 0.2, learner.model.format, window, learner.logprobs)


def test_the_gain_is_the_stock_models_from_each_prompt_to_the_last(models):
    learner, stock = models
    format = learner.model.format
    # The second runs out of turns, so its last prompt has the prefix already.
    group = episodes(
        format, ['call echo("77")', "7"], ['call echo("a")', "call nothing()", 'call echo("a")', "b"]
    )
    prefix, answer = format.encode("Answer:"), format.encode(" 77")

    def gains(episode):
        prompts = [
            ids if ids[-len(prefix) :] == prefix else ids + prefix for ids, _ in sampled_contexts(episode)
        ]
        logprobs = [stock_logprobs(stock, ids + answer, len(ids)).sum().item() for ids in prompts]
        return [logprobs[-1] - each for each in logprobs]

    expected = against_same_turn([*map(gains, group)])
    [bonuses, none], mean = scorer(learner, "answer_gain").score(
        [group, group], [Hint("77", "Answer:"), None]
    )
    assert mean == pytest.approx(sum(gains(each)[0] for each in group) / 2, abs=1e-3)
    assert [bonuses[0][1].value, bonuses[1][1].value] == pytest.approx(
        [0.2 * expected[0][0], 0.2 * expected[1][0]], abs=1e-3
    )
    # An answer has no bonus, and a malformed or repeated call has none above 0.
    assert (bonuses[0].keys(), none) == ({1}, [{}, {}])
    assert all(bonus.value < 0 for span, bonus in bonuses[1].items() if span > 1)
    assert scorer(learner, "answer_gain", window=9).score([group], [Hint("77", "")]) == ([[{}, {}]], None)


def test_a_calls_shift_leaves_out_what_only_the_context_holds(models):
    learner, stock = models
    format = learner.model.format
    [episode] = episodes(format, ['call echo("QZ")', "7"])
    (prompt, span), _ = sampled_contexts(episode)
    told = format.encode(format.decode(prompt).replace("<|im_end|>", "\n\nIt is Q.<|im_end|>", 1))
    shifts = stock_logprobs(stock, told + span.ids, len(told)) - stock_logprobs(
        stock, prompt + span.ids, len(prompt)
    )
    scored = torch.tensor([format.decode([id]) not in ("Q", "<|im_end|>") for id in span.ids])
    _, mean = scorer(learner, "privileged").score([[episode]], [Hint("It is Q.", "")])
    assert mean == pytest.approx(shifts[scored].mean().item(), abs=1e-4)
    assert abs(mean) > 1e-3


def test_reasoning_keeps_the_episodes_advantage(tiny):
    learner, config = make_learner(tiny("qwen3"))
    format, thought = learner.model.format, "<think>\nHm.\n</think>\n\n"
    call = '<tool_call>\n{"name": "echo", "arguments": {"text": "%s"}}\n</tool_call>'
    group = episodes(format, [thought + call % "a", "6"], [thought + call % "bb", "6"])
    shifts = iter([[1.0], [0.0], [0.0], [0.0]])
    rewards = TurnRewards("privileged", 0.2, format, None, lambda rows: [next(shifts) for _ in rows])
    bonuses, _ = rewards.score([group], [Hint("Q", "")])
    start = len(format.encode("<think>\nHm."))
    assert [[*each.values()] for each in bonuses[0]] == [[Bonus(0.2, start)], [Bonus(-0.2, start)]]
    # Their outcomes are equal, and they are trained on all the same.
    batch = make_batch([group], config, True, bonuses=bonuses)
    paid = format.decode([each.token for pack in batch.packs for each in pack.targets if each.advantage > 0])
    assert (paid, batch.signal) == (f"\n</think>\n\n{call % 'a'}<|im_end|>", 1)
    assert not make_batch([group], config, True).packs


def test_shifts_are_clipped_and_standardised_over_the_groups_calls():
    found = against_all_calls([[3, 0, None], [0, 0]])
    assert [1 + 0.2 * found[0][0], 1 + 0.2 * found[0][1], -1 + 0.2 * found[1][0]] == pytest.approx(
        [1.346, 0.885, -1.115], abs=1e-3
    )
    assert against_all_calls([[1.5], [None]]) == [[0], [None]]


@given(st.lists(st.lists(st.floats(-50, 0), min_size=1, max_size=4), min_size=1, max_size=6))
def test_a_turns_gain_is_bounded_and_waiting_earns_nothing(logprobs):
    gains = [*map(gains_to_go, logprobs)]
    assert [gains_to_go([*own, own[-1]]) for own in logprobs] == [[*own, 0] for own in gains]
    for own in against_same_turn(gains):
        assert own[-1] is None
        assert all(abs(each) <= len(logprobs) ** 0.5 for each in own[:-1])


INST = "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"  # noqa: E501


def test_the_context_ends_the_opening_and_stays_text():
    said = [Message(role=role, content=role) for role in ("user", "assistant", "user")]
    mistral = ChatFormat(byte_tokenizer(INST, ["[INST]", "[/INST]", "</s>"], [], eos_token="</s>"))
    for format, end in (chat_format(PLAIN), "<|im_end|>"), (mistral, "[/INST]"):
        prompt = format.encode(text := format.render(said, ()))
        told = with_context(prompt, end, format)
        assert format.decode(told) == text.replace(end, f"\n\n{end}{end}", 1)
        assert told.count(format.controls[end]) == prompt.count(format.controls[end])


def test_search_and_ads_know_their_answers():
    with OpenEnvironment(Search) as search:
        tasks = {bool(task.hidden["answer"]): task for task in search.tasks("train")}
        assert search.hint(tasks[True], "gold_answer") == (tasks[True].hidden["answer"], "Answer:")
        assert tasks[True].hidden["evidence"][0] in search.hint(tasks[True], "privileged_context").text
        assert search.hint(tasks[False], "gold_answer") is None
    with OpenEnvironment(Ads) as ads:
        assert all(t.hidden["cause"] in ads.hint(t, "privileged_context").text for t in ads.tasks("train", 4))


class Hinted(Echo):
    max_turns = 2

    def user_reply(self, message):
        return "Again."

    def gold_answer(self):
        return self.prompts[0] == "Go." and "the secret"

    def score(self, episode):
        return Reward(value=0)


def test_a_training_learns_from_equal_outcomes_and_stores_no_hint(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)
    config = TrainConfig.load(QUICK, {"rl": {"turn_reward": "answer_gain", "group_size": 4}, "dev.tasks": 0})
    assert train(Hinted, tiny(), out=tmp_path / "run", config=config).updates == 1
    assert Run(tmp_path / "run").metrics()[0]["turn_reward"] != 0
    assert "secret" not in str(list(read_episodes(tmp_path / "run")))
    with pytest.raises(OutriderError, match=r"Hinted\.gold_answer gave a bool"):
        train(Hinted, tiny(), out=tmp_path / "bad", options={"prompts": ["?"]}, config=config)
