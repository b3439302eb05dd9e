"""Sampling and training on a card, against Transformers and the CPU. They need no download.

Without a card, most run the same kernels in Triton's interpreter. `meta` is then the default device, where a
tensor that is made without naming its device fails as it would beside a card.
"""

import asyncio
import random

import pytest
import torch
from safetensors.torch import load_file
from support.card import Unrecorded, card_engine, formats, needs_cuda, needs_interpreter
from support.colours import SETTINGS, Colours
from support.models import assert_close, save_tiny_model, stock_copy, stock_logprobs, with_random_adapter
from support.sampling import generate
from support.trees import attend_both_ways, random_tree
from support.updates import make_group, make_learner, momentum, update
from torch.utils._python_dispatch import TorchDispatchMode

from outrider import evaluate, train
from outrider.devices import best_dtype, cache_budget, open_device
from outrider.evaluation.evaluate import EvalSettings
from outrider.inference.decoding import Stream, make_decoder
from outrider.inference.engine import Engine
from outrider.models import cuda
from outrider.models.attention import Layer
from outrider.training.config import TrainConfig
from outrider.training.loss import imitate
from outrider.training.packing import Row, Target, pack_rows

ARCHITECTURES = "qwen3", "llama", "gemma2", "qwen3_5_text"


@pytest.fixture(params=[pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    monkeypatch.setattr(cuda, "DEVICE_TYPES", (request.param,))
    assert cuda.has_kernels(torch.device(request.param))
    return request.param


@pytest.fixture
def unchecked(monkeypatch):
    """The interpreter is slow, and a failed check would put the plain path in place of the one on trial."""
    for module in "inference.check", "training.tree_pass":
        monkeypatch.setattr(f"outrider.{module}.check_fast_path", lambda *_: None)


@pytest.mark.parametrize(
    ("group", "width", "layer"),
    [(2, 128, Layer(0)), (3, 24, Layer(0, window=20)), (1, 256, Layer(0, window=70, softcap=5.0))],
)
def test_tree_attention_equals_its_twin_and_repeats_bit_for_bit(device, monkeypatch, group, width, layer):
    _, pack = random_tree(width, rows=12 if device == "cuda" else 3)
    torch.manual_seed(0)
    query, grad = (torch.randn(2, len(pack.ids), 2, group, width) / width**0.25).transpose(1, 2)
    given = query, *torch.randn(2, 2, len(pack.ids), width), grad
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "DEVICE_TYPES", ())
        patch.setenv("OUTRIDER_NATIVE", "0")
        expected = attend_both_ways(pack, layer, *given)
    for precision in formats(device):
        dtype, tolerance = (torch.float32, 1e-5) if precision == "fp32" else (torch.bfloat16, 0.03)
        tensors = [each.to(device, dtype) for each in given]
        found = attend_both_ways(pack, layer, *tensors)
        for actual, wanted in zip(found, expected, strict=True):
            assert_close(actual.float().cpu(), wanted, tolerance)
        assert device == "cpu" or all(map(torch.equal, found, attend_both_ways(pack, layer, *tensors)))


def test_the_loss_kernel_goes_through_a_vocabulary_of_many_blocks(device):
    torch.manual_seed(0)
    logits, tokens = 5 * torch.randn(3, 20_001), torch.tensor([0, 8192, 20_000])
    expected = (logits / 0.7).log_softmax(-1)
    chosen = cuda.elementwise.cross_entropy(excess := logits.to(device, copy=True), tokens.to(device), 0.7)
    assert_close(chosen.cpu(), expected[range(3), tokens], 1e-6)
    assert_close(excess.cpu(), expected.exp() - torch.nn.functional.one_hot(tokens), 1e-5)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "qwen3_moe"])
def test_the_engine_agrees_with_transformers_over_turns(tiny, tmp_path, device, unchecked, architecture):
    for precision, tolerance in formats(device).items():
        model = with_random_adapter(tiny(architecture), precision, device=device)
        engine, stock = card_engine(model), stock_copy(model, tmp_path)
        if not model.is_recurrent:  # Transformers' own caches make some tensors on the default device.
            engine._thread.submit(torch.set_default_device, "meta").result()
        prompts = [[*range(35), *range(n)] for n in (0, 3, 3, 8)]
        for turn in range(2):
            replies = generate(engine, prompts, [3, 4, 4, 2])
            for prompt, reply in zip(prompts, replies, strict=True):
                expected = stock_logprobs(stock, prompt + reply.ids, len(prompt))
                assert_close(reply.logprobs, expected, min(tolerance, 0.15))
            prompts = [[*prompt, *reply.ids, turn, 5] for prompt, reply in zip(prompts, replies, strict=True)]
        scored = asyncio.run(engine.logprobs(prompts[0][:9], [5, 6]))
        assert_close(scored, stock_logprobs(stock, [*prompts[0][:9], 5, 6], 9), tolerance)
        assert device == "cpu" or architecture == "qwen3_moe" or engine._graphs._recorded


@pytest.mark.parametrize(
    ("architecture", "full", "merged"),
    [*((each, False, True) for each in ARCHITECTURES), ("qwen3", False, False), ("qwen3", True, True)],
)
def test_a_recomputed_update_agrees_with_the_cpu(
    tmp_path, monkeypatch, device, unchecked, architecture, full, merged
):
    source = save_tiny_model(tmp_path / "model", architecture, norm_spread=0.2)
    with_random_adapter(source).save_adapter(tmp_path)
    groups, settings = [make_group([1, 0])], {"full": full, "rl.importance_cap": 1, "rl.temperature": 0.9}
    with monkeypatch.context() as patch:
        patch.setattr(cuda, "DEVICE_TYPES", ())
        expected, config = make_learner(tmp_path, settings, {"device": "cpu"})
        update(expected, config, groups)
    monkeypatch.setattr("outrider.models.model.can_hold_twice", lambda *_: merged)
    for precision, tolerance in formats(device).items():
        learner, config = make_learner(tmp_path, settings, {"device": device, "precision": precision})
        learner.model.recompute_above = 0
        with torch.device("meta"):
            assert update(learner, config, groups)["updated"]
        assert {weight.device.type for weight in learner.model.network.parameters()} == {device}
        assert_close(momentum(learner), momentum(expected), tolerance)


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "qwen3_5_text"])
def test_the_count_of_operators_grows_with_neither_episodes_nor_branches(
    tiny, monkeypatch, device, architecture
):
    model, dice = with_random_adapter(tiny(architecture), device=device), random.Random(0)
    for module in cuda.attention, cuda.elementwise:
        monkeypatch.setattr(module, "launch", lambda *_, **__: torch.empty(0))

    monkeypatch.setattr("outrider.models.matmul._FEW_ROWS", 0)  # Only a CPU packs its weights.

    def count(work, *arguments):
        with Operators() as operators:
            work(*arguments)
        return operators.count

    def counts(episodes):
        prompts = [[1, 2, 3, number // 2, *dice.choices(range(250), k=8)] for number in range(episodes)]
        decoder = make_decoder(model, 1 << 30, Unrecorded(model.device))
        streams = [Stream(list(prompt), 20) for prompt in prompts for _ in range(2)]
        with torch.no_grad():
            decoder.room(streams, [], len(streams))
            found = [count(decoder.prefill, streams, [])]
            for _ in range(2):  # In the first step, the streams that share a prompt part.
                for number, stream in enumerate(streams):
                    stream.tokens.append(number)
                found.append(count(decoder.decode, streams))
        rows = [Row(prompt, [Target(11, 7, None, 1, 1)]) for prompt in prompts]
        model.network.zero_grad()
        return [*found, count(imitate, model, pack_rows(rows, 4096, model.shares_prefixes), episodes)]

    counts(4)
    assert counts(4) == counts(40)


@needs_cuda
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "gemma3_text", "lfm2", "qwen3_moe"])
def test_a_card_passes_the_checks_at_the_start_of_a_run(tiny, caplog, architecture):
    learner, _ = make_learner(tiny(architecture), {"device": "cuda", "precision": "bf16"})
    assert learner.model.is_fast, caplog.text


@needs_cuda
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5_text"])
def test_graphs_follow_new_weights_and_a_cache_that_grows(tiny, tmp_path, architecture):
    engine = Engine(model := with_random_adapter(tiny(architecture), device="cuda"))
    for seed, length in (1, 5), (1, 700), (2, 700), (3, 5):
        model.set_adapter_state(with_random_adapter(tiny(architecture), seed=seed).adapter_state())
        prompts, stock = [[n] * (length + n) for n in range(40)], stock_copy(model, tmp_path)
        replies = generate(engine, prompts, range(1, 41))
        for prompt, reply in list(zip(prompts, replies, strict=True))[::6]:
            assert_close(reply.logprobs, stock_logprobs(stock, prompt + reply.ids, len(prompt)))


@needs_cuda
@pytest.mark.parametrize(
    "way", [{}, {"full": True, "rl.learning_rate": 0.001}, {"precision": "4bit"}, {"rl.max_lag": 1}], ids=str
)
def test_a_card_learns_and_resumes_and_the_cpu_runs_the_result(colour_model, tmp_path, caplog, way):
    settings = {key: value for key, value in SETTINGS.items() if key != "lora" or "full" not in way}
    tuning = {"device": "cuda", "precision": "bf16", "rl.learning_rate": 0.005} | way
    for steps in 2, 80:
        train(
            Colours,
            colour_model,
            out=tmp_path,
            config=TrainConfig.load(settings, tuning, {"budget.steps": steps}),
        )
    assert "plain path" not in caplog.text
    assert evaluate(Colours, tmp_path, limits=SETTINGS["limits"]).success_rate > 0.5


@needs_cuda
def test_a_resumed_run_on_a_card_ends_with_the_same_bits(colour_model, tmp_path):
    tuning = {"device": "cuda", "precision": "bf16", "rl.schedule": "constant"}
    for name, budgets in ("whole", [6]), ("resumed", [3, 6]):
        for steps in budgets:
            config = TrainConfig.load(SETTINGS, tuning, {"budget.steps": steps})
            assert train(Colours, colour_model, out=tmp_path / name, config=config).updates
    whole, resumed = (load_file(file) for file in tmp_path.glob("*/checkpoints/last/*.safetensors"))
    assert all(torch.equal(weight, resumed[name]) for name, weight in whole.items())


@needs_cuda
def test_a_card_is_the_default_and_sets_the_format_and_the_sizes(monkeypatch):
    monkeypatch.delenv("OUTRIDER_DEVICE", raising=False)
    card = open_device()
    assert (best_dtype(card) == torch.bfloat16) == torch.cuda.is_bf16_supported(including_emulation=False)
    assert 0 < cache_budget(card) < torch.cuda.get_device_properties(card).total_memory
    assert EvalSettings.read().sized_for("model").concurrency == 256


def test_a_card_chooses_only_the_sizes_that_the_user_left_open():
    sized = TrainConfig.load({"concurrency": 64}).sized_for(torch.device("cuda"))
    assert (sized.concurrency, sized.pass_tokens) == (64, 32768)
    assert TrainConfig().sized_for(torch.device("cpu")).model_dump() == TrainConfig().model_dump()
