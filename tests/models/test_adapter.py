import asyncio
import json
import socket

import pytest
from support.models import assert_close, randomise_adapter, save_tiny_model, stock_copy, stock_logprobs

from outrider import OutriderError
from outrider.inference.backend import Weights
from outrider.inference.engine import EmbeddedBackend
from outrider.inference.servers.vllm import Vllm
from outrider.models.adapter import read_adapter
from outrider.models.loading import ModelInfo
from outrider.models.model import LanguageModel

IDS = list(range(40, 52))


@pytest.fixture(scope="module", params=["qwen3_moe", "qwen2_moe"])
def base(request, tmp_path_factory):
    sizes = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    sizes |= {"shared_expert_intermediate_size": 16} if request.param == "qwen2_moe" else {}
    return str(save_tiny_model(tmp_path_factory.mktemp("moe"), request.param, **sizes))


def train(base, folder, **settings):
    """Save a random adapter, and return what stock PEFT computes with it."""
    model = LanguageModel(base, "fp32", "cpu")
    model.add_adapter(rank=4, alpha=8, seed=0, **settings)
    randomise_adapter(model, seed=0, size=0.2)
    return stock_logprobs(stock_copy(model, folder), IDS, 4)


@pytest.mark.parametrize("for_servers", [False, True])
def test_our_own_adapter_for_a_mixture_of_experts_is_published(base, tmp_path, for_servers):
    expected = train(base, tmp_path, for_servers=for_servers)
    adapter = read_adapter(tmp_path, ModelInfo(base))
    assert (adapter.experts is None) == for_servers
    backend = EmbeddedBackend(LanguageModel(base, "fp32", "cpu"), capacity=1)

    async def served():
        await backend.load(Weights(1, adapter))
        try:
            return await backend.engine.logprobs(IDS[:4], IDS[4:])
        finally:
            await backend.disconnect()

    assert_close(asyncio.run(served()), expected)


def test_what_would_be_applied_wrongly_is_refused(base, tmp_path):
    train(base, tmp_path)
    blueprint, path = ModelInfo(base), tmp_path / "adapter_config.json"
    with socket.create_server(("127.0.0.1", 0)) as own, pytest.raises(OutriderError, match="fused experts"):
        server = Vllm(f"http://127.0.0.1:{own.getsockname()[1]}", None, None, blueprint)
        server.vet(Weights(1, read_adapter(tmp_path, blueprint)))
    config = json.loads(path.read_text())
    for change, reason in [
        ({"alpha_pattern": {r".*\.q_proj": 64}}, "alpha_pattern"),
        ({"rank_pattern": {"(a+)+$": 8}}, "plain LoRA"),
        ({"target_parameters": ["absent"], "rank_pattern": {}, "alpha_pattern": {}}, "does not fit"),
        ({"r": 10**12}, "does not fit"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(OutriderError, match=reason):
            read_adapter(tmp_path, blueprint)
