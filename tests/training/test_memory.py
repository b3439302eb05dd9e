"""Passes that are cut to fit memory, and the estimate that they are cut by."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.colours import SETTINGS, Colours
from support.models import assert_close, save_tiny_model, with_random_adapter
from support.updates import make_group, make_learner, momentum, update

from outrider import OutriderError, train
from outrider.training import constrained
from outrider.training.config import TrainConfig
from outrider.training.memory import GIB, estimate_memory, limit_passes
from outrider.training.packing import Row, Target, count_tokens, pack_rows, split_packs
from outrider.training.passes import balance
from outrider.training.tree_pass import target_logprobs

GROUPS = [make_group([1, 0, 0.5, 0, 1, 0.2], seed) for seed in range(2)]
TWO_EPOCHS = {"rl": {"kl": 0.1, "epochs": 2}}


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    for seed in 0, 1:
        with_random_adapter(tiny("qwen3"), seed=seed).save_adapter(folder / str(seed))
    return folder


def watch_passes(monkeypatch, too_long=lambda tokens: False):
    """Return the passes' lengths. One that is too long fails at the very end of its backward pass."""
    lengths = []

    def watched(model, pack, temperature=1.0):
        logprobs = target_logprobs(model, pack, temperature)
        lengths.extend([len(pack.ids)] * logprobs.requires_grad)
        if logprobs.requires_grad and too_long(len(pack.ids)):
            logprobs.sum().backward()
            raise torch.OutOfMemoryError
        return logprobs

    monkeypatch.setattr(constrained, "target_logprobs", watched)
    return lengths


def updated(adapter, *settings):
    learner, config = make_learner(adapter / "0", TWO_EPOCHS, *settings)
    learner.set_reference(adapter / "1")
    return update(learner, config, GROUPS), momentum(learner), learner.model


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=10), st.integers(0, 20)
)
def test_splitting_keeps_every_target_in_order_with_its_context(sequences, longest):
    def contexts(packs):
        for pack in packs:
            for target in pack.targets:
                [path] = [path for start, end, path in pack.chains if start <= target.source < end]
                path = path[: path.index(target.source) + 1]
                yield target.token, [(pack.ids[row], pack.positions[row]) for row in path]

    rows = [
        Row(ids, [Target(at, n, 0, 0, 0) for at in {len(ids) // 2, len(ids) - 1}])
        for n, ids in enumerate(sequences)
    ]
    packs = pack_rows(rows, 1000)
    parts = split_packs(packs, longest)
    assert list(contexts(parts)) == list(contexts(packs))
    assert all(len(part.ids) <= longest or part.positions == list(range(len(part.ids))) for part in parts)


def test_processes_get_about_as_many_tokens():
    lengths = [900, 500, 400, 300, 300, 200, 100, 100]
    packs = pack_rows(
        [Row([n] * size, [Target(size - 1, 0, 0, 0, 0)]) for n, size in enumerate(lengths)], 9999
    )
    assert sorted(map(count_tokens, balance(packs, 3))) == [900, 900, 1000]


def test_a_memory_budget_splits_a_group_without_changing_the_gradient(adapter, monkeypatch):
    lengths = watch_passes(monkeypatch)
    metrics, expected, model = updated(adapter)
    assert len(lengths) == 2
    kept = estimate_memory(model.skeleton(), TrainConfig(), model.device, model.dtype, 1).kept
    for tokens in 130, 10:
        lengths.clear()
        split_metrics, actual, model = updated(adapter, {"memory_gib": tokens * kept / GIB})
        assert len(lengths) > 2 * len(GROUPS)
        assert max(lengths) <= 130
        assert model.recompute_above <= tokens
        assert_close(actual, expected, 1e-4)
        assert split_metrics == pytest.approx(metrics, rel=1e-4)


@pytest.mark.parametrize("failing_epoch", [0, 1])
def test_running_out_of_memory_splits_the_pass_and_gives_the_same_gradient(
    adapter, monkeypatch, failing_epoch
):
    metrics, expected, _ = updated(adapter)
    lengths = watch_passes(monkeypatch, lambda tokens: tokens > 130 and len(lengths) > failing_epoch)
    split_metrics, actual, model = updated(adapter)
    assert lengths[failing_epoch] > 130 >= max(lengths[-1], model.longest_pass)
    assert_close(actual, expected, 1e-4)
    assert split_metrics == pytest.approx(metrics, rel=1e-4)


def test_an_episode_that_never_fits_stops_with_the_setting_and_the_run_resumes(
    colour_model, tmp_path, monkeypatch
):
    def run(steps):
        config = TrainConfig.load(SETTINGS, {"budget.steps": steps, "dev.tasks": 0, "rl.tasks_per_step": 1})
        return train(Colours, colour_model, out=tmp_path, config=config)

    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    run(1)
    before = (tmp_path / "checkpoints/state.safetensors").read_bytes()
    with (
        monkeypatch.context() as patch,
        pytest.raises(OutriderError, match=r"lower limits\.max_context_tokens"),
    ):
        watch_passes(patch, lambda tokens: torch.is_grad_enabled())
        run(2)
    assert (tmp_path / "checkpoints/state.safetensors").read_bytes() == before
    assert run(2).updates == 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("architecture", "full"),
    [("qwen3", False), ("qwen3", True), ("gemma3_text", False), ("qwen3_5_text", False)],
)
def test_the_estimate_is_near_what_autograd_keeps_and_recomputing_keeps_less(
    tmp_path, monkeypatch, precision, architecture, full
):
    monkeypatch.setattr("outrider.models.model.can_fuse", lambda _: False)
    monkeypatch.setattr("outrider.models.architectures.is_llama_like", lambda _: False)
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 8}
    if architecture == "qwen3_5_text":
        shape["layer_types"] = 2 * [*3 * ["linear_attention"], "full_attention"]
    elif architecture == "gemma3_text":
        shape["layer_types"] = None
    source = save_tiny_model(tmp_path, architecture, **shape)
    learner, config = make_learner(
        source, {"precision": precision, "full": full}, {} if full else {"lora.rank": 1}
    )
    model, tokens = learner.model, 256
    estimate = estimate_memory(model.skeleton(), config, model.device, model.dtype, 1)
    [pack] = pack_rows([Row([7] * tokens, [Target(tokens - 1, 0, 0, 0, 0)])], tokens)

    def kept_bytes():
        storages, weights = {}, {weight.untyped_storage().data_ptr() for weight in model.network.parameters()}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            target_logprobs(model, pack)
        return sum(storage.nbytes() for place, storage in storages.items() if place not in weights) / tokens

    kept, model.recompute_above = kept_bytes(), 0
    assert kept <= estimate.kept <= 1.4 * kept
    assert kept_bytes() <= estimate.recomputed < kept / 2


def test_on_a_card_passes_leave_room_for_the_cache_of_a_second_copy(tiny, monkeypatch):
    monkeypatch.setattr("outrider.training.memory.total_memory", lambda _: 80 * GIB)
    monkeypatch.setattr("outrider.devices.total_memory", lambda _: 80 * GIB)
    card = {"skeleton": with_random_adapter(tiny()).skeleton, "device": torch.device("cuda")}

    def longest_pass(settings, processes=1):
        model = SimpleNamespace(**card, dtype=torch.bfloat16, recompute_above=4096)
        limit_passes(model, TrainConfig.load(settings), processes)
        return model.longest_pass

    servers, sharded = {"sampler.urls": ["http://localhost:8000"], "rl.max_lag": 1}, {"parallel": "fsdp"}
    shares = (
        longest_pass({"rl.max_lag": 1}) / longest_pass({}),
        longest_pass(sharded, 2) / longest_pass(sharded | servers, 2),
        longest_pass(servers) / longest_pass({}),
    )
    assert shares == pytest.approx([0.4, 0.4, 1], abs=0.01)
