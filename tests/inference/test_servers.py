"""The servers' traps, which a reply must not get past."""

import itertools
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engine_servers import STAND_INS, SglangServer, VllmServer
from support.models import with_random_adapter
from support.pools import generate, open_pool, publish

from outrider import OutriderError
from outrider.core.errors import ContextFullError, PolicyError
from outrider.inference.connection import TransientError
from outrider.inference.pool.backends import BackendSpec
from outrider.inference.servers.llama_cpp import align
from outrider.rollouts.event_loop import run_to_end

PROMPT = list(range(20))


@pytest.fixture(params=STAND_INS)
def served(request, tiny, monkeypatch):
    monkeypatch.setattr(TransientError, "pause", lambda error, attempt: 0)
    kind = request.param
    with (
        STAND_INS[kind](tiny()) as server,
        open_pool(tiny(), {"kind": kind, "url": f"{server.url}/v1/"}) as pool,
    ):
        yield server, pool


def test_fault_09_raw_log_probabilities_are_not_passed_off_as_tempered(served, caplog):
    server, pool = served
    server.tempered = False
    assert None not in generate(pool, PROMPT, 1.0).logprobs
    assert [generate(pool, PROMPT, 0.7).logprobs for _ in range(2)] == [[None] * 6] * 2
    assert (caplog.text.count("ignores the temperature"), len(server.bodies)) == (1, 5)


def test_partial_output_of_an_abort_is_thrown_away(served):
    server, pool = served
    whole = generate(pool, PROMPT)

    def abort_once(reply):
        server.alter = lambda reply: None
        if isinstance(server, VllmServer):
            reply["choices"][0].update(finish_reason="abort", token_ids=whole.ids[:2])
        else:
            reply["meta_info"]["finish_reason"] = {"type": "abort", "message": "paused"}

    server.alter = abort_once
    assert generate(pool, PROMPT) == whole
    assert [(status.requests, status.failures, status.tokens) for status in pool.statuses()] == [(3, 1, 12)]


@pytest.mark.parametrize("reason", ["error", "content_filter", None])
def test_a_reply_that_neither_stopped_nor_ran_out_is_a_failure(served, reason):
    server, pool = served

    def alter(reply):
        if isinstance(server, VllmServer):
            reply["choices"][0]["finish_reason"] = reason
        else:
            reply["meta_info"]["finish_reason"] = reason and {"type": reason}

    server.alter = alter
    with pytest.raises(TransientError, match=rf"gave up in the middle of a reply \({reason}\)"):
        generate(pool, PROMPT, max_tokens=1)


def with_first(token=None, logprob=None):
    def alter(reply):
        if "choices" in reply:
            ids, logprobs = (
                reply["choices"][0]["token_ids"],
                reply["choices"][0]["logprobs"]["token_logprobs"],
            )
            ids[0], logprobs[0] = token or ids[0], logprob or logprobs[0]
        else:
            entry = reply["meta_info"]["output_token_logprobs"][0]
            entry[:2] = logprob or entry[0], token or entry[1]
            reply["output_ids"][0] = entry[1]

    return alter


def test_a_reply_that_cannot_be_right_is_an_error(served):
    server, pool = served
    for server.alter, cause in [
        (with_first(token=10**6), "outside the vocabulary"),
        (with_first(token="7"), "outside the vocabulary"),
        (with_first(logprob=3.5), "logits"),
        (with_first(logprob=math.nan), "NaN"),
        (lambda reply: (reply.get("usage") or reply["meta_info"]).update(prompt_tokens=5), "truncation"),
        (lambda reply: (200, "<html>"), "does not answer as"),
        (lambda reply: (200, []), "does not answer as"),
        (lambda reply: (200, {"error": {"message": "engine died"}}), "gave up.*engine died"),
        (lambda reply: (400, {"error": "bad field"}), "answered 400.*bad field"),
    ]:
        with pytest.raises(PolicyError, match=cause):
            generate(pool, PROMPT)
    server.alter = with_first(logprob=-9999.0)
    assert [value is None for value in generate(pool, PROMPT).logprobs] == [True] + [False] * 5


def test_the_servers_own_word_on_length_is_a_full_context(served):
    server, pool = served
    server.window = 10
    with pytest.raises(ContextFullError):
        generate(pool, PROMPT)


def test_a_vllm_without_token_ids_still_gives_ids_and_never_from_text(tiny):
    with VllmServer(tiny()) as server, open_pool(tiny(), {"kind": "vllm", "url": server.url}) as pool:
        whole = generate(pool, PROMPT)
        server.alter = lambda reply: reply["choices"][0].update(token_ids=None)
        assert generate(pool, PROMPT) == whole
        server.alter = lambda reply: reply["choices"][0].update(token_ids=None, logprobs={"tokens": ["7"]})
        with pytest.raises(PolicyError, match="no token ids"):
            generate(pool, PROMPT)


def test_a_server_needs_no_weights_here_and_must_serve_the_named_model(tiny, tmp_path):
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with_random_adapter(tiny()).save_adapter(tmp_path / "adapter")
    with SglangServer(tiny()) as server, open_pool(bare) as pool:
        with pytest.raises(OutriderError, match="give its `model` name"):
            run_to_end(pool.add(BackendSpec(kind="sglang", url=server.url)))
        run_to_end(pool.add(BackendSpec(kind="sglang", url=server.url, model=server.name)))
        with pytest.raises(OutriderError, match="don't mix"):
            run_to_end(pool.add(BackendSpec(kind="chat", url=server.url)))
        publish(pool, 1, tmp_path / "adapter")
        assert (generate(pool, PROMPT).version, pool.fingerprint()) == (1, None)


def test_a_vllm_that_loads_no_adapters_says_how_to_start_it(tiny, tmp_path):
    with_random_adapter(tiny()).save_adapter(tmp_path)
    with VllmServer(tiny()) as server, open_pool(tiny(), {"kind": "vllm", "url": server.url}) as pool:
        server.routes = {route: action for route, action in server.routes.items() if "lora" not in route}
        with pytest.raises(OutriderError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            publish(pool, 1, tmp_path)
        assert generate(pool, PROMPT).version == 0


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=9))
def test_a_score_is_placed_if_and_only_if_its_place_is_certain(tokens):
    ids = [token for token, _ in tokens]
    places = [place for place, (_, is_scored) in enumerate(tokens) if is_scored]
    readings = [
        reading
        for reading in itertools.combinations(range(len(ids)), len(places))
        if [ids[place] for place in reading] == [ids[place] for place in places]
    ]
    certain = {place for n, place in enumerate(places) if all(reading[n] == place for reading in readings)}
    aligned = align(ids, [(ids[place], -place) for place in places])
    assert aligned == [-place if place in certain else None for place in range(len(ids))]
