"""AdamW on the adapter, in fp32."""

import logging
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from outrider.policies.model import LanguageModel

logger = logging.getLogger(__name__)


class Optimizer:
    def __init__(self, model: LanguageModel, max_grad_norm: float) -> None:
        self._model, self._max_grad_norm = model, max_grad_norm
        self._weights = list(model.trainable().values())
        self._adam = torch.optim.AdamW(self._weights, betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def step(self, learning_rate: float) -> float | None:
        """Apply the gradient and return its norm, or drop one that is not finite and return None."""
        norm = torch.nn.utils.clip_grad_norm_(self._weights, self._max_grad_norm).item()
        if finite := math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            self._model.version += 1
            self._model.weights_changed()
        else:
            logger.warning("The gradient was not finite, so this update was skipped.")
        self._adam.zero_grad()
        return norm if finite else None

    def reset(self) -> None:
        """Forget the moments, as when the objective changes."""
        self._adam.state.clear()

    def state(self) -> dict[str, Tensor]:
        moments = self._adam.state_dict()["state"]
        return {f"{index}.{name}": value for index, named in moments.items() for name, value in named.items()}

    def set_state(self, state: Mapping[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = value
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})
