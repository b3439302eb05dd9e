"""FSDP: each process stores a part of every weight, and a layer is whole only while it computes.

A sharded tensor is cut along its first dimension. Each function that takes one takes a plain tensor too.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from outrider.models.architectures import decoder_layers

if TYPE_CHECKING:
    from outrider.models.model import LanguageModel


def shard(model: "LanguageModel", processes: int) -> None:
    """Cut the weights up, and move this process's part to its device, a layer at a time."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

    mesh, root = init_device_mesh(model.device.type, (processes,)), _WholePass(model.network)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in *decoder_layers(model.network), root:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the whole batch's episodes, so gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    model.run_pass = root


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")


def own_shard(tensor: Any) -> Tensor:
    """Return a view of what this process stores."""
    shard: Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return shard


def gathered(tensor: Any) -> Tensor:
    """Return the whole tensor. Every process must ask for a sharded one, in the same order."""
    whole: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor.detach()
    return whole


def own_rows(whole: Tensor, like: Any) -> Tensor:
    """Cut from a whole tensor the rows that this process stores of `like`."""
    if not is_sharded(like):
        return whole
    rows = -(-len(whole) // like.device_mesh.size())
    return whole[like.device_mesh.get_local_rank() * rows :][:rows]


def as_shard_of(shard: Tensor, like: Any) -> Tensor:
    """Mark a tensor as this process's part of one that is shaped and cut as `like` is."""
    if not is_sharded(like):
        return shard
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


@torch.no_grad()
def overwrite(weight: Tensor, whole: Tensor) -> None:
    own_shard(weight).copy_(own_rows(whole, weight))


class _WholePass(nn.Module):
    """Owns the embeddings and the head. The chunked logits read the head outside the network's `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()
