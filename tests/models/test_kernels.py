"""The fused layers and the C kernels, against stock Transformers and against their PyTorch twins."""

import random

import pytest
import torch
from support.models import (
    assert_close,
    save_tiny_model,
    stock_copy,
    stock_logprobs,
    with_random_adapter,
)
from support.trees import attend_both_ways, gradient, random_tree

from outrider.models import native
from outrider.models.attention import Layer
from outrider.models.fused.elementwise import gate
from outrider.models.native import NativeAttention, kernels_for
from outrider.training.tree_pass import target_logprobs

needs_compiler = pytest.mark.skipif(not kernels_for(torch.zeros(1)), reason="there is no C compiler")


@needs_compiler
@pytest.mark.parametrize("seed", range(12))
def test_attention_in_c_equals_attention_in_pytorch(monkeypatch, seed):
    dice, (_, pack) = random.Random(seed), random_tree(seed)
    heads, group, width = dice.randint(1, 3), dice.choice([1, 2, 3, 7]), dice.choice([16, 48, 64, 80, 128])
    dtype, tolerance = (torch.bfloat16, 6e-3) if seed % 3 == 0 else (torch.float32, 1e-5)
    torch.manual_seed(seed)
    query, grad = torch.randn(2, len(pack.ids), heads, group, width).to(dtype).transpose(1, 2)
    key, value = torch.randn(2, heads, len(pack.ids), width).to(dtype)
    layer = Layer(0, window=[0, 2, 20, 100][seed % 4])

    def both_ways(*tensors):
        return attend_both_ways(pack, layer, *tensors)

    assert NativeAttention.can_serve(layer, query, value)
    in_c = both_ways(query, key, value, grad)
    assert all(map(torch.equal, in_c, both_ways(query, key, value, grad)))
    monkeypatch.setenv("OUTRIDER_NATIVE", "0")
    plain = both_ways(*(each.float() for each in (query, key, value, grad)))
    for actual, expected in zip(in_c, plain, strict=True):
        assert_close(actual.float(), expected, tolerance)


@needs_compiler
def test_the_gate_is_right_at_extremes_and_keeps_what_is_not_a_number():
    closed = torch.cat([torch.linspace(-120, 120, 4001), torch.tensor([-1e30, 1e30, torch.nan])])[None]
    opened = gate(torch.cat([closed, torch.ones_like(closed)], 1), torch.empty_like(closed))
    expected = torch.nn.functional.silu(closed.double()).float()
    torch.testing.assert_close(opened, expected, rtol=1e-6, atol=1e-8, equal_nan=True)


@pytest.mark.parametrize(("in_c", "merged"), [("1", True), ("0", True), ("1", False)])
@pytest.mark.parametrize(
    ("architecture", "shape"),
    [("qwen3", {}), ("llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True})],
)
def test_fused_layers_equal_stock_ones_with_and_without_recomputing(
    tmp_path, monkeypatch, architecture, shape, in_c, merged
):
    monkeypatch.setenv("OUTRIDER_NATIVE", in_c)
    monkeypatch.setattr("outrider.models.model.can_hold_twice", lambda *_: merged)
    model = with_random_adapter(save_tiny_model(tmp_path / "model", architecture, norm_spread=0.2, **shape))
    sequences, pack = random_tree(1)
    stock = stock_copy(model, tmp_path)
    expected = torch.cat([stock_logprobs(stock, [*ids, n], len(ids)) for n, ids in enumerate(sequences)])
    expected.sum().backward()
    slopes = [stock.get_parameter(f"base_model.model.{name}").grad.flatten() for name in model.trainable()]
    for model.recompute_above in 10_000, 0:
        logprobs = target_logprobs(model, pack)
        assert_close(logprobs.detach(), expected[[target.token for target in pack.targets]], 1e-5)
        logprobs.sum().backward()
        assert_close(gradient(model), torch.cat(slopes), 1e-4)


def test_a_second_pass_does_not_spoil_one_that_awaits_its_backward_pass(tiny):
    model, packs = with_random_adapter(tiny("qwen3")), [random_tree(seed)[1] for seed in (2, 3)]
    for pack in packs:
        target_logprobs(model, pack).sum().backward()
    one_by_one = gradient(model)
    sum(target_logprobs(model, pack).sum() for pack in packs).backward()
    assert_close(gradient(model), one_by_one, 1e-6)


def test_without_a_compiler_it_says_so_and_goes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with caplog.at_level("INFO", logger="outrider"):
        assert native._load.__wrapped__(torch.float32) is None
    assert "C compiler" in caplog.text


def test_a_library_is_kept_only_where_no_one_else_can_replace_it(tmp_path, monkeypatch):
    monkeypatch.setattr(native, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(native, "_compile", lambda _, path: path.write_text("built"))
    monkeypatch.setattr(native, "Kernels", lambda path: path.read_text())
    assert native._load.__wrapped__(torch.float32) == "built"
    [kept] = tmp_path.glob("kernels/*.so")
    kept.write_text("found")
    assert native._load.__wrapped__(torch.float32) == "found"
    kept.parent.chmod(0o777)
    assert native._load.__wrapped__(torch.float32) == "built"
    kept.parent.chmod(0o700)
    monkeypatch.setattr("os.geteuid", lambda: kept.stat().st_uid + 1)
    assert native._load.__wrapped__(torch.float32) == "built"
