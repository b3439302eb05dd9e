"""Publishing, on each back end that can take new weights."""

import asyncio
import json
import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from support.engine_servers import STAND_INS
from support.models import assert_close, save_tiny_model, stock_logprobs, with_random_adapter
from support.pools import generate, open_pool, publish, until
from transformers import AutoModelForCausalLM

from outrider import OutriderError
from outrider.inference.policy import Sampling
from outrider.inference.pool import routing
from outrider.inference.pool.backends import BackendSpec
from outrider.models.loading import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from outrider.rollouts.event_loop import run_to_end

PROMPT = list(range(100))
servers = pytest.mark.parametrize("served", list(STAND_INS), indirect=True)
embedded = pytest.mark.parametrize("served", ["embedded"], indirect=True)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Two of ours, and one that stock PEFT saved with another rank and other modules."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    for seed in 0, 1:
        with_random_adapter(tiny(), seed=seed).save_adapter(folders[seed])
    config = LoraConfig(r=8, lora_alpha=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), config).save_pretrained(folders[2])
    return folders


@pytest.fixture(params=["embedded", *STAND_INS])
def served(request, tiny, monkeypatch):
    monkeypatch.setattr(routing, "TICK", 0.02)
    with ExitStack() as stack:
        kind = request.param
        server = stack.enter_context(STAND_INS[kind](tiny())) if kind in STAND_INS else None
        spec = {"kind": kind, "url": server and server.url}
        pool = stack.enter_context(open_pool(tiny(), spec))
        yield SimpleNamespace(pool=pool, server=server, base=tiny(), spec=spec)


def assert_sampled_by(served, adapter, version, completion=None):
    completion = completion or generate(served.pool, PROMPT)
    stock = AutoModelForCausalLM.from_pretrained(served.base)
    stock = PeftModel.from_pretrained(stock, adapter) if adapter else stock
    assert completion.version == version
    assert_close(completion.logprobs, stock_logprobs(stock, PROMPT + completion.ids, len(PROMPT)), 1e-4)


def states(pool):
    return [status.state for status in pool.statuses()]


def test_faults_12_and_13_each_adapter_reaches_the_sampler_and_finds_no_stale_cache(served, adapters):
    assert_sampled_by(served, None, 0)
    # A resumed trainer repeats a number with other weights, or goes back to weights that it had.
    for version, index in (5, 0), (5, 1), (6, 2), (2, 0), (3, 0):
        publish(served.pool, version, adapters[index])
        assert_sampled_by(served, adapters[index], version)
    assert (served.pool.version, served.pool.paused) == (3, False)
    assert served.server is None or len(served.server.adapters) == 1


@servers
def test_fault_12_weights_replaced_under_the_same_name_find_no_stale_cache(served, adapters):
    publish(served.pool, 1, adapters[1])
    for _ in range(2):
        generate(served.pool, PROMPT)
    assert served.server.cache_hits == 1
    publish(served.pool, 1, None)
    assert_sampled_by(served, None, 1)
    run_to_end(served.pool.pause())
    served.server.replace_weights(adapters[0])
    publish(served.pool, 1, None)
    assert (states(served.pool), served.server.adapters) == (["paused"], {})
    run_to_end(served.pool.resume())
    assert_sampled_by(served, adapters[0], 1)


def test_no_reply_straddles_two_versions(served, adapters):
    async def run():
        with served.pool.lease() as policy:
            running = asyncio.create_task(policy.generate(PROMPT, Sampling(1.0, 30)))
            await until(lambda: served.pool.statuses()[0].requests)
            publishing = asyncio.create_task(served.pool.publish(1, adapters[0]))
            await until(lambda: served.pool.paused or publishing.done())
            return await asyncio.gather(running, policy.generate(PROMPT, Sampling(1.0, 4)), publishing)

    before, after, _ = run_to_end(run())
    assert_sampled_by(served, None, 0, before)
    assert_sampled_by(served, adapters[0], 1, after)


def test_a_back_end_that_joins_later_gets_the_adapter_first(served, adapters):
    with open_pool(served.base) as pool:
        publish(pool, 4, adapters[0])
        run_to_end(pool.add(BackendSpec(**served.spec)))
        assert_sampled_by(served, adapters[0], 4, generate(pool, PROMPT))


def test_a_trained_model_is_served_with_its_own_adapter(served, adapters):
    with open_pool(adapters[0], served.spec) as pool:
        assert_sampled_by(served, adapters[0], 0, generate(pool, PROMPT))
        publish(pool, 1, adapters[2])
        assert_sampled_by(served, adapters[2], 1, generate(pool, PROMPT))


def edited(source, folder, config=None, weights=None):
    shutil.copytree(source, folder)
    settings = json.loads((folder / ADAPTER_CONFIG).read_text())
    (folder / ADAPTER_CONFIG).write_text(
        config if isinstance(config, str) else json.dumps(settings | (config or {}))
    )
    if weights:
        changed = weights(safetensors.torch.load_file(source / ADAPTER_WEIGHTS))
        (folder / ADAPTER_WEIGHTS).write_bytes(
            changed if isinstance(changed, bytes) else safetensors.torch.save(changed)
        )
    return folder


BAD_ADAPTERS = [
    (None, lambda state: {f"wrong.{name}": w for name, w in state.items()}, "does not fit"),
    (None, lambda state: {name.replace("s.1", "s.7"): w for name, w in state.items()}, "does not fit"),
    (None, lambda state: {name: w for name, w in state.items() if "lora_A" in name}, "does not fit"),
    (None, lambda state: {name: w.T.contiguous() for name, w in state.items()}, "does not fit"),
    (None, lambda state: {name: w * torch.nan for name, w in state.items()}, "finite"),
    (None, lambda state: {}, "no weights"),
    (None, lambda state: b"cut off", "can't be read"),
    ({"r": 10**12}, None, "does not fit"),
    ({"target_modules": ["q_proj"]}, None, "target_modules"),
    ({"peft_type": "XLORA"}, None, "plain LoRA"),
    ({"lora_alpha": float("inf")}, None, "plain LoRA"),
    ({"init_lora_weights": "pissa"}, None, "plain LoRA"),
    ({"megatron_config": {"a": 1}}, None, "megatron_config"),
    ({"tensorizer_config_dict": {"tensorizer_dir": "elsewhere"}}, None, "tensorizer_config_dict"),
    ({"use_dora": True}, None, "use_dora"),
    ("[]", None, "plain LoRA"),
    ("[" * 100_000, None, "plain LoRA"),
    (" " * 2_000_000, None, "is over"),
]


def test_fault_13_an_adapter_that_does_not_fit_is_refused_and_the_old_one_serves(served, adapters, tmp_path):
    publish(served.pool, 1, adapters[0])
    for number, (config, weights, cause) in enumerate(BAD_ADAPTERS):
        with pytest.raises(OutriderError, match=cause) as caught:
            publish(served.pool, 2, edited(adapters[1], tmp_path / str(number), config, weights))
        assert "\n" not in str(caught.value)
    assert_sampled_by(served, adapters[0], 1)


@embedded
def test_an_uploaded_config_names_nothing_that_gets_loaded(served, adapters, tmp_path):
    other = save_tiny_model(tmp_path / "other", "llama", initializer_range=0.3)
    names = {
        "base_model_name_or_path": str(other),
        "target_modules": "(not a pattern",
        "task_type": "SEQ_CLS",
    }
    names["auto_mapping"] = {"parent_library": "no_such_module", "base_model_class": "Missing"}
    publish(served.pool, 1, edited(adapters[0], tmp_path / "upload", names))
    assert_sampled_by(served, adapters[0], 1)


@embedded
def test_the_embedded_engine_refuses_another_base_and_weights_that_it_cannot_have(served, tmp_path):
    other = with_random_adapter(save_tiny_model(tmp_path / "other", "llama", initializer_range=0.3))
    other.save_adapter(tmp_path / "adapter")
    assert served.pool.fingerprint() == with_random_adapter(served.base).base_fingerprint
    with pytest.raises(OutriderError, match="trained on other weights"):
        publish(served.pool, 1, tmp_path / "adapter")
    with pytest.raises(OutriderError, match="upload an adapter"):
        publish(served.pool, 1, None)
    assert_sampled_by(served, None, 0)


@servers
def test_one_servers_refusal_leaves_every_back_end_on_the_old_version(served, adapters, tiny):
    with STAND_INS[served.spec["kind"]](tiny(), max_rank=4) as narrow:
        for spec in {"kind": "embedded"}, served.spec | {"url": narrow.url}:
            run_to_end(served.pool.add(BackendSpec(**spec)))
        publish(served.pool, 1, adapters[0])
        with pytest.raises(OutriderError, match="max_lora_rank 4"):
            publish(served.pool, 2, adapters[2])
        for _ in range(3):
            assert_sampled_by(served, adapters[0], 1)
    assert [status.requests for status in served.pool.statuses()] == [1, 1, 1]
    assert len(served.server.adapters) == 1


@servers
def test_a_restarted_server_gets_the_adapter_again(served, adapters):
    publish(served.pool, 1, adapters[0])
    restart(served.server)
    assert_sampled_by(served, adapters[0], 1)
    served.server.__exit__()
    publish(served.pool, 2, adapters[1])
    assert states(served.pool) == ["dead"]
    served.server.__enter__()
    assert_sampled_by(served, adapters[1], 2)


@servers
def test_a_server_that_may_have_lost_replaced_weights_waits_to_be_added_again(served, monkeypatch):
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.2)
    publish(served.pool, 1, None)
    generate(served.pool, PROMPT)
    served.server.__exit__()
    for _ in range(2):
        with pytest.raises(OutriderError, match="may have lost the trainer's weights"):
            generate(served.pool, PROMPT)
        served.server.__exit__()
        served.server.__enter__()
    run_to_end(served.pool.add(BackendSpec(**served.spec)))
    assert generate(served.pool, PROMPT).version == 1


def restart(server):
    server.__exit__()
    server.__enter__()


def sharpened(server):
    """Replace its weights as a trainer would. The tiny model finds all tokens about equally likely."""
    server.model.model.norm.weight.data *= 5
    return server.model


@servers
@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_server_that_restarts_while_idle_never_samples_from_its_old_weights(
    served, adapters, monkeypatch, has_adapter
):
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.2)
    run_to_end(served.pool.pause())
    sharpened(served.server)
    publish(served.pool, 1, None)
    run_to_end(served.pool.resume())
    if has_adapter:
        publish(served.pool, 1, adapters[0])
    assert generate(served.pool, PROMPT).version == 1
    # So quick that no ping fails, as behind a load balancer.
    served.server.model, served.server.adapters = AutoModelForCausalLM.from_pretrained(served.base), {}
    with pytest.raises(OutriderError, match=r"replies have changed.*may have lost the trainer's weights"):
        generate(served.pool, PROMPT)


@servers
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_restart_is_noticed_even_if_the_update_was_too_small_to_show(served, monkeypatch, is_paused):
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.2)
    [member] = served.pool._router.members.values()
    publish(served.pool, 1, None)
    if is_paused:
        run_to_end(served.pool.pause())
    served.server.__exit__()
    run_to_end(until(lambda: "did not answer" in member.problem))
    served.server.__enter__()
    run_to_end(served.pool.resume())
    with pytest.raises(OutriderError, match="may have lost the trainer's weights"):
        generate(served.pool, PROMPT)


@servers
def test_a_server_that_restarts_while_idle_reads_a_whole_model_again(served, tmp_path):
    (trained := sharpened(served.server)).save_pretrained(tmp_path)
    publish(served.pool, 1, tmp_path)
    restart(served.server)
    reply = generate(served.pool, PROMPT)
    assert_close(reply.logprobs, stock_logprobs(trained, PROMPT + reply.ids, len(PROMPT)), 1e-4)


@servers
def test_a_new_pool_notices_a_restart_from_the_witnesses_of_the_old(served, monkeypatch):
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.2)
    sharpened(served.server)
    publish(served.pool, 1, None)
    stored = json.loads(json.dumps(served.pool.witnesses()))
    with open_pool(served.base, served.spec) as pool:
        run_to_end(pool.publish(1, None, stored))
        assert generate(pool, PROMPT).version == 1
    restart(served.server)
    with open_pool(served.base, served.spec) as pool, pytest.raises(OutriderError, match="have changed"):
        run_to_end(pool.publish(1, None, stored))
        generate(pool, PROMPT)


@embedded
def test_the_embedded_engine_keeps_each_cache_across_turns_and_waits_for_no_tool(served):
    [member] = served.pool._router.members.values()
    engine = member.backend.engine
    engine._gather = None  # Calling it would be waiting for the other episodes.
    with ExitStack() as stack:
        policies = [stack.enter_context(served.pool.lease()) for _ in range(5)]
        prompts = [[number, *PROMPT] for number in range(5)]
        for turn in range(3):
            before = engine.computed_tokens
            for policy, prompt in zip(policies, prompts, strict=True):
                prompt += [*run_to_end(policy.generate(prompt, Sampling(1.0, 1))).ids, 7, 8]
            assert engine.computed_tokens - before == 5 * (3 if turn else 101)
