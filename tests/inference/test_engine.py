import asyncio
import math
import random
from collections import Counter

import pytest
import torch
from support.models import (
    REAL_MODEL,
    assert_close,
    randomise_adapter,
    stock_copy,
    stock_logprobs,
    with_random_adapter,
)
from support.playing import Chatty, play, sampled_contexts
from support.sampling import assert_exact, branching_prompts, generate

from outrider.core.errors import PolicyError
from outrider.devices import Sizes
from outrider.inference import decoding
from outrider.inference.decoding import DraftingDecoder, FastDecoder, Stream
from outrider.inference.drafting import Drafter, Guess
from outrider.inference.engine import Engine
from outrider.inference.policy import Sampling
from outrider.inference.sampling import Draw, sample


@pytest.mark.parametrize(
    "architecture",
    ["llama", "qwen2", "qwen3", "gpt2", "mistral", "gemma2", "gemma3_text", "qwen3_5_text", "lfm2"],
)
@pytest.mark.parametrize(
    "room", [{}, {"max_batch": 3}, {"cache_bytes": 400_000}], ids=["ample", "few", "tight"]
)
def test_log_probabilities_equal_a_plain_pass_as_requests_come_and_go(
    tiny, tmp_path, monkeypatch, architecture, room
):
    monkeypatch.setattr(decoding, "sizes", lambda _: Sizes(64, 200, 0, 0))
    model = with_random_adapter(tiny(architecture))
    engine, stock, prompts = Engine(model, **room), stock_copy(model, tmp_path), branching_prompts(1)
    assert model.is_fast
    for turn in range(3):
        completions = generate(engine, prompts, [1 + (7 * n + turn) % 20 for n in range(len(prompts))], 0.7)
        assert_exact(stock, prompts, completions, 0.7)
        prompts = [
            [*p, *c.ids, *[9] * (11 * n)] for n, (p, c) in enumerate(zip(prompts, completions, strict=True))
        ]


def test_log_probabilities_equal_a_plain_pass_on_the_real_model(tmp_path):
    model = with_random_adapter(REAL_MODEL, size=0.02)
    options = {"prompts": ["Name a colour.", "Name a country in Africa."]}
    episodes = play(Chatty, Engine(model), options, samples=2, max_reply_tokens=8)
    contexts = [context for episode in episodes for context in sampled_contexts(episode)]
    assert len(contexts) >= 6
    assert_exact(stock_copy(model, tmp_path), *zip(*contexts, strict=True))


def test_bf16_stays_near_fp32(tiny, tmp_path):
    model, prompts = with_random_adapter(tiny(), "bf16"), branching_prompts(2)
    stock = stock_copy(model, tmp_path)
    for prompt, completion in zip(prompts, generate(Engine(model), prompts), strict=True):
        assert_close(completion.logprobs, stock_logprobs(stock, prompt + completion.ids, len(prompt)), 0.03)


@pytest.mark.parametrize(("architecture", "reason"), [("gpt_oss", "sinks"), ("bloom", "attention interface")])
def test_a_model_that_the_fast_path_cannot_serve_says_so_and_is_exact(
    tiny, tmp_path, caplog, architecture, reason
):
    model, prompts = with_random_adapter(tiny(architecture)), [list(range(40)), [3, 4]]
    assert_exact(stock_copy(model, tmp_path), prompts, generate(Engine(model), prompts))
    assert reason in caplog.text


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_group_shares_its_prompt_and_a_later_turn_finds_its_history(tiny, architecture):
    engine, prompt = Engine(with_random_adapter(tiny(architecture)), drafts=False), list(range(100))
    first = generate(engine, [prompt] * 8)
    decoded = {tuple(each.ids[:end]) for each in first for end in range(1, len(each.ids))}
    assert engine.computed_tokens == 100 + len(decoded)
    before = engine.computed_tokens
    generate(engine, [prompt + completion.ids + [1, 2, 3] for completion in first], [1] * 8)
    assert engine.computed_tokens - before <= 8 * 4


@pytest.mark.parametrize("room", [{}, {"max_batch": 5}], ids=["ample", "few"])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_replies_share_their_work_until_they_part(tiny, tmp_path, architecture, room):
    model, prompts = with_random_adapter(tiny(architecture)), [[1, 2, 3]] * 8 + [[4, 5]] * 4
    engine, stock = Engine(model, **room), stock_copy(model, tmp_path)
    for _ in range(3):
        completions = generate(engine, prompts, [4 + n % 5 for n in range(12)], temperature=0.2)
        assert_exact(stock, prompts, completions, 0.2)
        prompts = [[*prompt, *each.ids, 7] for prompt, each in zip(prompts, completions, strict=True)]
    assert len({tuple(prompt) for prompt in prompts}) > 2
    assert len({tuple(prompt[:4]) for prompt in prompts}) < 8


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_drafts_change_no_token_and_leave_each_history_in_its_slot(tiny, tmp_path, monkeypatch, architecture):
    model, passes = with_random_adapter(tiny(architecture)), Counter()
    stock, logits = stock_copy(model, tmp_path), model.logits
    prompts, limits = [[1, 2, 3]] * 8 + [[4, 5]] * 4, [30 + n for n in range(12)]

    def play_turn(engine, prompts):
        monkeypatch.setattr(model, "logits", lambda *given: passes.update([engine]) or logits(*given))
        # So cold that a random model repeats itself, though not always, and replies part within a draft.
        return generate(engine, prompts, limits, temperature=0.03)

    drafting, plain = Engine(model), Engine(model, drafts=False)
    for _ in range(2):
        found, expected = play_turn(drafting, prompts), play_turn(plain, prompts)
        assert [each.ids for each in found] == [each.ids for each in expected]
        assert_exact(stock, prompts, found, 0.03)
        prompts = [[*prompt, *each.ids, 7] for prompt, each in zip(prompts, found, strict=True)]
    assert passes[drafting] < passes[plain]
    assert len({tuple(prompt[:30]) for prompt in prompts}) > 2
    before = drafting.computed_tokens
    generate(drafting, prompts, [1] * 12)
    assert drafting.computed_tokens - before <= 2 * 12


def test_a_draft_copies_from_the_longest_match_until_guesses_keep_failing():
    drafter = Drafter({0})
    guess = drafter.guess([1, 2, 3, 4, 5, 0, 6, 9, 3, 8, 1, 2, 3])
    assert (guess, drafter.guess([1, 2, 3]).tokens) == (Guess([4, 5], matched=3), [])
    assert (drafter.draft(guess, replies=1), drafter.draft(guess, replies=64)) == ([4, 5], [4])
    for _ in range(30):
        drafter.observe(guess, [7])
    assert drafter.draft(guess, replies=1) == []


def test_a_short_reply_leaves_and_a_new_one_joins_while_a_long_one_runs(tiny):
    engine, finished = Engine(with_random_adapter(tiny())), []
    engine.format.end_ids = frozenset()

    async def ask(name, *lengths):
        for length in lengths:
            await engine.generate([1, 2], Sampling(max_tokens=length))
            finished.append(name)

    async def both():
        await asyncio.gather(ask("long", 60), ask("short", 2, 2))

    asyncio.run(both())
    assert finished == ["short", "short", "long"]


def test_results_do_not_depend_on_when_tools_return(tiny):
    class Jittery(Chatty):
        async def user_reply(self, message):
            await asyncio.sleep(random.SystemRandom().random() / 50)
            return "More." * (1 + self.rollout.sample)

    engine = Engine(with_random_adapter(tiny(), "bf16"), patience=60)
    first, second = (play(Jittery, engine, samples=12, max_turns=3, max_reply_tokens=40) for _ in range(2))
    assert [episode.spans for episode in first] == [episode.spans for episode in second]
    assert len({tuple(episode.spans[1].ids) for episode in first}) == 12


def test_a_stop_string_ends_a_reply_and_stays_in_its_ids(tiny):
    engine = Engine(with_random_adapter(tiny()))
    [free] = generate(engine, [[1, 2, 3]], [30])
    position, stop = next(
        (n, text) for n, id in enumerate(free.ids) if (text := engine.format.decode([id])).isalnum()
    )
    stopped = asyncio.run(engine.generate([1, 2, 3], Sampling(max_tokens=30, stop=(stop,))))
    assert (stopped.finish, stopped.ids) == ("stop", free.ids[: position + 1])


def test_fault_09_temperature_is_in_the_log_probability():
    assert sample(torch.tensor([[2.0, 1.0, 0.0]]), [Draw(0, 0.5, 0.9)]) == [
        (0, pytest.approx(-0.143, abs=5e-4))
    ]


@pytest.mark.parametrize(("vocabulary", "rare", "common"), [(5, 1, 3), (640, 127, 128), (700, 3, 699)])
def test_tokens_are_drawn_in_proportion_and_never_at_zero_probability(vocabulary, rare, common):
    logits = torch.full((1, vocabulary), -math.inf)
    logits[:, rare], logits[:, common] = math.log(1), math.log(3)
    drawn = Counter(token for token, _ in sample(logits, [Draw(0, 1.0, n / 1000) for n in range(1001)]))
    assert drawn == pytest.approx({rare: 250, common: 750}, abs=2)


def test_a_draw_picks_what_one_running_sum_would_beside_greedy_rows():
    dice = torch.Generator().manual_seed(0)
    logits, draws = 3 * torch.randn(200, 1000, generator=dice), torch.rand(200, generator=dice)
    expected = torch.searchsorted((logits.double() / 0.8).softmax(-1).cumsum(-1), 1 - draws[:, None])[:, 0]
    expected[::2] = logits[::2].argmax(-1)
    found = sample(logits, [Draw(n, 0.8 * (n % 2), draw) for n, draw in enumerate(draws.tolist())])
    assert [token for token, _ in found] == expected.tolist()
    with pytest.raises(PolicyError, match="not finite"):
        sample(logits[:1] * math.nan, [Draw(0, 1.0, 0.5)])


def test_fault_12_no_cache_outlives_its_weights(tiny):
    model, prompt = with_random_adapter(tiny(), seed=1), list(range(200))
    engine = Engine(model)
    [under_a] = generate(engine, [prompt])
    randomise_adapter(model, seed=2)
    [warm] = generate(engine, [prompt])
    [cold] = generate(Engine(with_random_adapter(tiny(), seed=2)), [prompt])
    assert warm == cold
    assert warm.logprobs != under_a.logprobs


def test_the_engine_goes_on_in_smaller_batches_or_names_the_setting(tiny, monkeypatch):
    model, most = with_random_adapter(tiny()), 8

    async def replies():
        engine = Engine(model)
        calls = [engine.generate([1, 2, n], Sampling(1.0, 5, seed=n)) for n in range(8)]
        return [reply.ids for reply in await asyncio.gather(*calls)]

    def decode(decoder, running, decode=DraftingDecoder.decode):
        if len(running) > most:
            raise torch.OutOfMemoryError
        return decode(decoder, running)

    monkeypatch.setattr(DraftingDecoder, "decode", decode)
    expected, most = asyncio.run(replies()), 2
    assert asyncio.run(replies()) == expected
    most = 0
    with pytest.raises(PolicyError, match="lower max_context_tokens"):
        asyncio.run(replies())


@torch.no_grad()
def test_a_long_prompt_waits_while_streams_that_share_a_slot_may_need_one_each(tiny):
    model = with_random_adapter(tiny())
    decoder, running = FastDecoder(model, 1 << 30), [Stream([1, 2, 3], 64) for _ in range(4)]
    decoder._cache._budget = 4 * 64 * decoder._cache._token_bytes
    assert decoder.room(running, [], 4) == 4
    decoder.prefill(running, [])
    assert {stream.slot for stream in running} == {0}
    assert decoder.room([Stream([5] * 100, 128)], running, 5) == 0
    for token, stream in enumerate(running):
        stream.tokens.append(token)
    assert len(decoder.decode(running).table.unique(dim=0)) == 4
