"""Tensors that FSDP may have cut along their first dimension. Each function takes a plain tensor too."""

from typing import Any

import torch
from torch import Tensor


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
