"""The card's code, on a card if there is one, and else on the CPU in Triton's interpreter."""

import os
from importlib.util import find_spec

import pytest
import torch

from outrider.inference.engine import Engine

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
needs_interpreter = pytest.mark.skipif(
    not (os.environ.get("TRITON_INTERPRET") and find_spec("triton")), reason="needs Triton's interpreter"
)


def formats(device):
    """Return each precision with its tolerance. The interpreter can't multiply in bf16."""
    return {"fp32": 1e-3} | ({"bf16": 0.25} if device == "cuda" else {})


class Unrecorded:
    """Stands in for CUDA graphs, so that a CPU takes the same padded steps."""

    def __init__(self, device):
        self._device = device

    def forget(self):
        pass

    def run(self, step, table):
        return step(table.to(self._device))


def card_engine(model, **room):
    engine = Engine(model, **room)
    engine._graphs = engine._graphs or Unrecorded(model.device)
    return engine
