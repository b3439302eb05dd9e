import pytest
from support.models import chat_format, qwen_style
from support.playing import Chatty, Dictated, Echo, call, play, sampled_contexts
from transformers import AutoTokenizer

from outrider import Message
from outrider.inference.policy import Completion
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.template import ChatFormat
from outrider.training.packing import episode_rows

CALL = '<tool_call>{"name":"echo",   "arguments":{"text":"hi"}}</tool_call>'


def assert_trained_as_sampled(episode, policy):
    assert [context for context, _ in sampled_contexts(episode)] == policy.prompts
    trained = [(row.ids[: t.source + 1], t.token) for row in episode_rows(episode, 1.0) for t in row.targets]
    sampled = [
        (context + span.ids[:offset], token)
        for context, span in sampled_contexts(episode)
        for offset, token in enumerate(span.ids)
    ]
    assert trained == sampled


def test_fault_01_sampled_ids_are_never_encoded_again():
    format = ChatFormat(AutoTokenizer.from_pretrained("openai-community/gpt2"))
    assert format.encode(format.decode([258, 18798])) == [31373]
    policy = Dictated(format, Completion([258, 18798, 50256], [-1.0] * 3, "end"), "7")
    [episode] = play(Chatty, policy)
    first, second = policy.prompts
    assert second[: len(first) + 3] == [*first, 258, 18798, 50256]
    [row] = episode_rows(episode, 1.0)
    assert row.ids[: len(second)] == second


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize(("environment", "action", "branches"), [(Echo, CALL, 1), (Chatty, "hello", 2)])
def test_fault_02_dropped_reasoning_starts_a_branch_and_kept_reasoning_does_not(
    environment, action, branches, opening
):
    format = chat_format(qwen_style(opening=opening))
    think = "<think>\n".removeprefix(opening)
    policy = Dictated(format, f"{think}plan\n</think>\n\n{action}", f"{think}done\n</think>\n\n7")
    [episode] = play(environment, policy)
    assert episode.answer == "7"
    assert len(list(episode.branches())) == branches
    assert ("plan" in format.decode(policy.prompts[1])) == (branches == 1)
    assert_trained_as_sampled(episode, policy)


@pytest.mark.parametrize(("finish", "text"), [("end", "hi<|im_end|>"), ("stop", "hi STOP"), ("length", "hi")])
def test_fault_04_a_turn_ends_with_one_end_token_and_one_separator(finish, text):
    format = chat_format()
    ids = format.encode(text)
    policy = Dictated(format, Completion(ids, [-1.0] * len(ids), finish), "7")
    [episode] = play(Chatty, policy, stop=[" STOP"])
    first, second = map(format.decode, policy.prompts)
    rest = "<|im_end|>\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n"
    assert second == first + text.removesuffix("<|im_end|>") + rest
    assert episode.messages[-3].content == "hi"
    assert [span.ids for span in episode.spans if span.sampled] == [ids, format.encode("7<|im_end|>")]


def test_a_call_keeps_the_spacing_that_was_sampled():
    policy = Dictated(chat_format(qwen_style()), CALL, "7")
    [episode] = play(Echo, policy)
    assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\nhi\n" in policy.format.decode(
        policy.prompts[1]
    )
    assert_trained_as_sampled(episode, policy)


def test_a_rewritten_history_starts_a_branch():
    class Forgetful(Echo):
        def rewrite_history(self, messages):
            return messages if len(messages) < 5 else [Message(role="user", content="Summary: hi twice.")]

    policy = Dictated(chat_format(qwen_style()), CALL, CALL, "7")
    [episode] = play(Forgetful, policy)
    assert list(episode.branches()) == [[0, 1, 2, 3], [4, 5]]
    assert_trained_as_sampled(episode, policy)
    assert sum(t.weight for row in episode_rows(episode, 1.0) for t in row.targets) == pytest.approx(1)


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_forced_prefix_carries_no_loss_and_allows_no_call(opening):
    class Forced(Echo):
        answer_prefix = "Answer:"

    format = chat_format(qwen_style(opening=opening))
    policy = Dictated(format, ("</think>" if opening else "") + CALL, f" 7{CALL}")
    [episode] = play(Forced, policy, max_turns=1)
    assert format.decode(policy.prompts[1]).endswith(
        "</think>\n\nAnswer:" if opening else "assistant\nAnswer:"
    )
    assert (episode.stop, episode.answer, len(episode.calls)) == ("turn_limit", "Answer: 7", 1)
    assert_trained_as_sampled(episode, policy)


def test_a_demonstration_has_the_tokens_of_a_model_that_said_the_same():
    class Shown(Echo):
        def demonstrate(self):
            result = yield call(text="7")
            yield result

    format = chat_format()
    [shown] = play(Shown, Demonstrator(format))
    [sampled] = play(Shown, Dictated(format, 'call echo("7")', "7"))
    assert shown.reward.success
    assert [(s.ids, s.sampled) for s in shown.spans] == [(s.ids, s.sampled) for s in sampled.spans]
