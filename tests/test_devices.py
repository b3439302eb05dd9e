import pytest
import torch

from outrider import OutriderError
from outrider.devices import best_dtype, is_out_of_memory, mapped_zeros, open_device
from outrider.training.config import TrainConfig


def test_a_device_that_is_not_there_is_refused(monkeypatch):
    with pytest.raises(OutriderError, match="finds no device 'cuda:99'"):
        open_device("cuda:99")
    monkeypatch.setenv("OUTRIDER_DEVICE", "gpu")
    with pytest.raises(OutriderError, match="OUTRIDER_DEVICE is 'gpu'"):
        open_device()
    with pytest.raises(OutriderError, match="device = 'gpu' is wrong"):
        TrainConfig.load({"device": "gpu"})


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
        ({"avx512_f": True}, torch.float32),
    ],
)
def test_the_number_format_follows_the_processor(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert best_dtype() == dtype


def test_pages_that_the_system_refuses_count_as_a_lack_of_memory():
    with pytest.raises(MemoryError) as caught:
        mapped_zeros((1 << 58,), torch.zeros(1))
    assert is_out_of_memory(caught.value)
