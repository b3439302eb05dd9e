"""One contract for every token back end. llama.cpp is the real server; vLLM and SGLang are stand-ins."""

import asyncio
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from support.engine_servers import STAND_INS
from support.llama_server import llama_server
from support.models import REAL_MODEL, save_tiny_model, stock_logprobs, with_random_adapter
from support.playing import Chatty, play, sampled_contexts
from support.pools import generate, open_pool, publish
from transformers import AutoModelForCausalLM

from outrider import Message, OutriderError
from outrider.core.errors import ContextFullError
from outrider.inference.policy import Sampling
from outrider.inference.pool.backends import BackendSpec
from outrider.rollouts.event_loop import run_to_end

WINDOW = 256
only_llama = pytest.mark.parametrize("served", ["llama.cpp"], indirect=True)


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """Each kind starts once, whatever the order of the tests."""
    found = {}
    with ExitStack() as stack:

        def start(kind):
            if kind == "llama.cpp":
                if not shutil.which("llama-server"):
                    pytest.skip("llama-server is not installed")
                # It runs in fp16.
                model, tolerance, url = REAL_MODEL, 0.08, stack.enter_context(llama_server(WINDOW))
            else:
                window = WINDOW if kind == "embedded" else 4096
                model = save_tiny_model(
                    tmp_path_factory.mktemp(kind), "llama", max_position_embeddings=window
                )
                tolerance, url = 1e-3, None
            if kind in STAND_INS:
                url = stack.enter_context(STAND_INS[kind](model, window=WINDOW, tempered=True)).url
            pool = stack.enter_context(open_pool(model, {"kind": kind, "url": url}))
            stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
            return SimpleNamespace(kind=kind, pool=pool, stock=stock, tolerance=tolerance, url=url)

        yield lambda kind: found.get(kind) or found.setdefault(kind, start(kind))


@pytest.fixture(params=["embedded", "vllm", "sglang", "llama.cpp"])
def served(request, started):
    return started(request.param)


def asking(served, text="Tell me a story.", start=""):
    format = served.pool.format
    return format.encode(format.render([Message(role="user", content=text)], []) + start)


def assert_exact(served, prompt, completion, temperature=1.0):
    """Only llama.cpp may leave gaps. Return where they are."""
    expected = stock_logprobs(served.stock, prompt + completion.ids, len(prompt), temperature).tolist()
    pairs = list(zip(completion.logprobs, expected, strict=True))
    known = [pair for pair in pairs if pair[0] is not None]
    assert len(known) == len(pairs) or (served.kind == "llama.cpp" and known)
    assert [given for given, _ in known] == pytest.approx([due for _, due in known], abs=served.tolerance)
    return [index for index, (given, _) in enumerate(pairs) if given is None]


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_fault_09_log_probabilities_are_the_trainers_at_the_sampling_temperature(served, temperature):
    prompt = asking(served)
    completion = generate(served.pool, prompt, temperature, 8)
    assert assert_exact(served, prompt, completion, temperature) == []
    other = stock_logprobs(served.stock, prompt + completion.ids, len(prompt), 1.5 - temperature)
    assert completion.logprobs != pytest.approx(other.tolist(), abs=served.tolerance)


def test_fault_10_no_default_truncates_the_distribution(served):
    prompt = asking(served)
    order = served.stock(torch.tensor([prompt])).logits[0, -1].argsort(descending=True).tolist()
    drawn = [generate(served.pool, prompt, 2.0, 1, seed=seed).ids[0] for seed in range(10)]
    assert max(map(order.index, drawn)) >= 40


def test_temperature_zero_is_greedy_and_reports_as_one(served):
    prompt = asking(served)
    completion = generate(served.pool, prompt, 0.0, 4)
    logits = served.stock(torch.tensor([prompt + completion.ids])).logits[0, len(prompt) - 1 : -1]
    assert completion.ids == logits.argmax(-1).tolist()
    assert_exact(served, prompt, completion)


def test_a_seed_repeats_a_reply_and_the_limit_is_ours(served):
    replies = [generate(served.pool, asking(served), 1.0, 17, seed=seed) for seed in (1, 1, 2, 3, 4)]
    assert replies[0].ids == replies[1].ids != replies[2].ids
    # Which seeds end a reply early depends on the processor.
    longest = max(replies, key=lambda reply: len(reply.ids))
    assert (len(longest.ids), longest.finish, longest.version) == (17, "length", 0)


def test_the_end_token_is_kept_and_nothing_follows_it(served, monkeypatch):
    prompt = asking(served)
    free = generate(served.pool, prompt, max_tokens=5)
    monkeypatch.setattr(served.pool.format, "end_ids", frozenset({free.ids[2]}))
    if served.kind == "embedded":
        [member] = served.pool._router.members.values()
        monkeypatch.setattr(member.backend.engine.format, "end_ids", frozenset({free.ids[2]}))
    ended = generate(served.pool, prompt, max_tokens=5)
    assert (ended.ids, ended.finish) == (free.ids[: free.ids.index(free.ids[2]) + 1], "end")
    assert assert_exact(served, prompt, ended) == []


def test_a_stop_string_ends_a_reply_and_stays_in_its_ids(served):
    prompt, decode = asking(served), served.pool.format.decode
    free = generate(served.pool, prompt, max_tokens=12).ids
    place, stop = next(
        (place, text)
        for place in range(2, len(free))
        if (text := decode([free[place]])).strip().isalnum() and text not in decode(free[:place])
    )
    stopped = generate(served.pool, prompt, max_tokens=12, stop=(stop,))
    assert (stopped.ids, stopped.finish) == (free[: place + 1], "stop")
    assert_exact(served, prompt, stopped)


def test_a_reply_is_cut_at_the_window_and_a_longer_prompt_is_named(served):
    assert served.pool.window == WINDOW
    prompt = (asking(served) * WINDOW)[: WINDOW - 7]
    completion = generate(served.pool, prompt, 2.0, 100)
    assert (completion.finish, len(completion.ids)) == ("length", 7)
    with pytest.raises(ContextFullError):
        generate(served.pool, prompt + [5] * 7)


def test_calls_at_once_each_get_their_own_reply(served):
    prompts = [asking(served, text) for text in ("Hi.", "Name a river.", "Count to ten.")]

    async def ask(prompt):
        with served.pool.lease() as policy:
            return await policy.generate(prompt, Sampling(1.0, 4))

    async def together():
        return await asyncio.gather(*map(ask, prompts))

    for prompt, completion in zip(prompts, run_to_end(together()), strict=True):
        assert_exact(served, prompt, completion)


def test_an_episode_records_each_token_in_the_context_that_sampled_it(served):
    with served.pool.lease() as policy:
        [episode] = play(Chatty, policy, max_reply_tokens=4, max_context_tokens=WINDOW)
    contexts = sampled_contexts(episode)
    assert (episode.error, len(contexts)) == (None, 2)
    for prompt, span in contexts:
        assert_exact(served, prompt, span)


@only_llama
def test_llama_cpp_ends_a_reply_with_its_end_token(served):
    prompt = asking(served, "What is the capital of France?", "The capital of France is")
    completion = generate(served.pool, prompt, 0.0, 30)
    assert (completion.finish, completion.ids[-1]) == ("end", served.pool.format.end_id)
    assert assert_exact(served, prompt, completion) == []


@only_llama
@pytest.mark.parametrize(("temperature", "length"), [(0.0, 9), (0.0, 7), (0.3, 9)])
def test_llama_cpp_leaves_gaps_inside_characters_and_they_are_masked(served, temperature, length):
    prompt = served.pool.format.encode("🦊" * 6)
    completion = generate(served.pool, prompt, temperature, length)
    decode = served.pool.format.decode
    inside = [end for end in range(length) if decode(completion.ids[: end + 1]).endswith("\ufffd")]
    assert assert_exact(served, prompt, completion, temperature or 1.0) == inside != []


@only_llama
def test_llama_cpp_refuses_new_weights_with_the_cause(served, tmp_path):
    with_random_adapter(REAL_MODEL).save_adapter(tmp_path)
    for adapter in tmp_path, None:
        with pytest.raises(OutriderError, match=r"llama\.cpp at .* can't take an adapter or new weights"):
            publish(served.pool, 1, adapter)
    assert (served.pool.paused, generate(served.pool, asking(served), max_tokens=1).version) == (False, 0)


@only_llama
def test_llama_cpp_with_another_model_is_refused(served, tiny):
    with open_pool(tiny()) as pool, pytest.raises(OutriderError, match="another vocabulary"):
        run_to_end(pool.add(BackendSpec(kind="llama.cpp", url=served.url)))
