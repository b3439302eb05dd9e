"""AdamW in fp32. A weight that is bf16 or sharded has a master copy, where its gradient adds up too."""

import logging
import math
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from outrider.models import sharding
from outrider.models.model import LanguageModel
from outrider.training.distributed import ProcessGroup

logger = logging.getLogger(__name__)
_MASTER = "master"


class Optimizer:
    def __init__(
        self, model: LanguageModel, max_grad_norm: float, processes: ProcessGroup | None = None
    ) -> None:
        self._model, self._max_grad_norm, self.processes = model, max_grad_norm, processes or ProcessGroup()
        self._weights = list(model.trainable().values())
        self._masters = [_master_of(weight) for weight in self._weights]
        self._adam = torch.optim.AdamW(self._masters, betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def step(self, learning_rate: float) -> float | None:
        """Apply the gradient and return its norm, or drop one that is not finite and return None."""
        norm = self._clip()
        if finite := math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = learning_rate
            self._adam.step()
            self._model.version += 1
            self._copy_masters()
        elif self.processes.is_leader:
            logger.warning("The gradient was not finite, so this update was skipped.")
        self.drop_gradient()
        return norm if finite else None

    def drop_gradient(self) -> None:
        self._adam.zero_grad()

    def reset(self) -> None:
        """Forget the moments, as when the objective changes."""
        self._adam.state.clear()

    def state(self) -> dict[str, Tensor]:
        """Return the moments, and the masters that hold more than their weights. They may be sharded."""
        moments, state = self._adam.state_dict()["state"], {}
        for index, (weight, master) in enumerate(zip(self._weights, self._masters, strict=True)):
            named = moments.get(index, {}) | ({_MASTER: master} if master.dtype != weight.dtype else {})
            for name, value in named.items():
                state[f"{index}.{name}"] = sharding.as_shard_of(value, weight) if value.dim() else value
        return state

    def set_state(self, state: Mapping[str, Tensor]) -> None:
        """Take a whole state, after the model has taken its weights."""
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            index, name = key.split(".")
            own = sharding.own_rows(value, self._weights[int(index)]) if value.dim() else value
            moments.setdefault(int(index), {})[name] = own
        for number, (weight, master) in enumerate(zip(self._weights, self._masters, strict=True)):
            master.detach().copy_(moments.get(number, {}).pop(_MASTER, sharding.own_shard(weight)))
        copies = {
            n: {name: own.clone() for name, own in named.items()} for n, named in moments.items() if named
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": copies})
        self._copy_masters()

    def _clip(self) -> float:
        """Add up the processes' gradients, unless FSDP has, and clip the sum. Return its norm."""
        if self.processes.size > 1 and not self._model.is_sharded:
            for master in self._masters:
                master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            self.processes.add_up(self._gradients())
        norm = torch.nn.utils.get_total_norm(self._gradients())
        if self._model.is_sharded:
            norm = norm.new_tensor(self.processes.totals(norm.item() ** 2)[0] ** 0.5)
        torch.nn.utils.clip_grads_with_norm_(self._masters, self._max_grad_norm, norm)
        return norm.item()

    def _gradients(self) -> list[Tensor]:
        return [master.grad for master in self._masters if master.grad is not None]

    def _copy_masters(self) -> None:
        for weight, master in zip(self._weights, self._masters, strict=True):
            if master is not weight:
                sharding.own_shard(weight).copy_(master)
        self._model.weights_changed()


def _master_of(weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32 and not sharding.is_sharded(weight):
        return weight
    master = sharding.own_shard(weight).to(torch.float32, copy=True)
    weight.register_post_accumulate_grad_hook(partial(_move_gradient, master))
    return master


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    gradient, weight.grad = sharding.own_shard(weight.grad), None
    master.grad = gradient.to(torch.float32, copy=True) if master.grad is None else master.grad.add_(gradient)
