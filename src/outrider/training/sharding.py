"""FSDP: each process stores a part of every weight, and a layer is whole only while it computes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from outrider.models.architectures import decoder_layers
from outrider.models.model import LanguageModel


class _WholePass(nn.Module):
    """Owns the embeddings and the head. The chunked logits read the head outside the network's `forward`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


def shard(model: LanguageModel, processes: int) -> None:
    """Cut the weights up, and move this process's part to its device, a layer at a time."""
    mesh, root = init_device_mesh(model.device.type, (processes,)), _WholePass(model.network)
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    for module in *decoder_layers(model.network), root:
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the whole batch's episodes, so gradients are summed.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    model.run_pass = root
