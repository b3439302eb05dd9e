import pytest
from support.models import (
    assert_close,
    chat_format,
    randomise_adapter,
    stock_copy,
    stock_logprobs,
    with_random_adapter,
)
from support.playing import Dictated, Echo, play

from outrider import Message, OutriderError, Reward, ScriptedPolicy
from outrider.inference.engine import Engine
from outrider.inference.scoring import BLOCK_TOKENS, continuation_logprobs
from outrider.inference.scripted import Demonstrator


class Curious(Echo):
    """Asks how likely its own answer was."""

    needs_logprobs = True
    padding: int = 0

    async def score(self, episode):
        if self.logprobs is None:
            return Reward(value=0)
        filler = [Message(role="assistant", content="a"), Message(role="tool", content="b" * 100)]
        messages = [episode.messages[0], *filler * self.padding]
        return Reward(value=sum(await self.logprobs(messages, "<|im_end|>" if self.padding else "yes")))

    def demonstrate(self):
        yield "7"


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_5_text", "bloom"])
def test_it_agrees_with_stock_transformers(tiny, tmp_path, architecture):
    model = with_random_adapter(tiny(architecture))
    stock = stock_copy(model, tmp_path)
    ids = [(7 * place * place) % 250 for place in range(200)]
    for length in 1, BLOCK_TOKENS, BLOCK_TOKENS + 1, 2 * BLOCK_TOKENS - 1, 190:
        whole = ids[: length + 5]
        assert_close(
            continuation_logprobs(model, whole[:length], whole[length:]), stock_logprobs(stock, whole, length)
        )


def test_what_is_cached_changes_no_bit_and_goes_with_the_weights(tiny):
    model, prompt = with_random_adapter(tiny("llama")), list(range(150))
    cold = continuation_logprobs(model, prompt, [1, 2])
    model.weights_changed()
    continuation_logprobs(model, prompt[:100] + [9] * 50, [3])
    assert continuation_logprobs(model, prompt, [1, 2]) == cold
    randomise_adapter(model, seed=1)
    fresh = with_random_adapter(tiny("llama"), seed=1)
    assert (
        continuation_logprobs(model, prompt, [1, 2]) == continuation_logprobs(fresh, prompt, [1, 2]) != cold
    )


def test_a_score_asks_about_the_prompt_that_the_policy_saw(tiny):
    model = with_random_adapter(tiny("llama"))
    [episode] = play(Curious, Engine(model), max_reply_tokens=2)
    expected = continuation_logprobs(model, episode.spans[0].ids, model.format.encode("yes"))
    assert episode.reward.value == sum(expected) < 0


def test_long_messages_are_fitted_to_the_window_and_text_stays_text():
    class Counting(Dictated):
        async def logprobs(self, prompt, continuation):
            self.asked = prompt, continuation
            return [-1.0] * len(continuation)

    policy = Counting(chat_format(), "7", window=400)
    [episode] = play(Curious, policy, {"padding": 20})
    assert episode.reward.value == -len("<|im_end|>")
    assert 200 < sum(map(len, policy.asked)) <= 400


def test_a_policy_that_gives_none_is_refused_but_a_demonstration_is_not():
    for policy in ScriptedPolicy(["7"]), Dictated(chat_format(), "7"):
        with pytest.raises(
            OutriderError, match=f"Curious needs the model's log-prob.* {policy.name} has none"
        ):
            play(Curious, policy)
    assert play(Curious, Demonstrator())[0].reward.value == 0
