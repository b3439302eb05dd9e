"""The processes of one training. The first owns the run and the sampling, and the others obey it."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from outrider.core.errors import OutriderError
from outrider.devices import named_device, open_device

logger = logging.getLogger(__name__)
# Followers wait for orders through all the sampling. A process that dies closes its connections at once.
_WAIT_FOR_ORDERS, _WAIT_FOR_WORK = timedelta(days=14), timedelta(hours=2)

Order = tuple[str, tuple[Any, ...], dict[str, Any]]


class ProcessGroup:
    """With no `channel`, which carries orders and figures between CPUs, it is this process alone."""

    def __init__(self, channel: Any = None) -> None:
        self._channel = channel
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if channel else (0, 1)
        self.is_leader = self.rank == 0
        self._is_working = False

    @contextmanager
    def ordering(self, order: Order) -> Iterator[None]:
        """Have the followers do what the leader does in this block."""
        if self.size > 1 and self.is_leader:
            self._is_working = True
            dist.broadcast_object_list([order], 0, self._channel)
        yield
        self._is_working = False

    def next_order(self) -> Order | None:
        heard: list[Order | None] = [None]
        dist.broadcast_object_list(heard, 0, self._channel)
        return heard[0]

    def dismiss(self) -> bool:
        """Send the followers home, unless an order broke off, when they would not be listening."""
        if self.is_leader and not self._is_working:
            dist.broadcast_object_list([None], 0, self._channel)
        return not self._is_working

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor with its sum over the processes."""
        if self.size > 1:
            for pending in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                pending.wait()

    def totals(self, *figures: float) -> list[float]:
        sums = torch.tensor(figures, dtype=torch.float64, device="cpu")
        if self.size > 1:
            dist.all_reduce(sums, group=self._channel)
        return sums.tolist()

    def most(self, count: int) -> int:
        return int(max(self.totals(*(count * (rank == self.rank) for rank in range(self.size)))))


@contextmanager
def join_processes(parallel: str | None, device: str) -> Iterator[ProcessGroup]:
    """Join the processes that torchrun or Accelerate started, each on its own card."""
    if (size := launched_processes()) == 1:
        if parallel:
            logger.warning("`parallel` has no effect on one process: start several with torchrun.")
        yield ProcessGroup()
        return
    if not parallel:
        raise OutriderError(f'{size} processes were started: set parallel = "ddp" or "fsdp"')
    if (wanted := named_device(device)).index is not None or wanted.type == "mps":
        raise OutriderError(f'{size} processes can not share {wanted}: set device = "cuda" or "cpu"')
    if wanted.type == "cuda":
        torch.cuda.set_device(open_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}"))
    if is_ours := not dist.is_initialized():
        try:
            dist.init_process_group(
                "nccl" if wanted.type == "cuda" else "gloo",
                init_method=os.environ.get("OUTRIDER_RENDEZVOUS"),  # A file:// address opens no port for it.
                rank=int(os.environ.get("RANK", -1)),
                world_size=size,
                timeout=_WAIT_FOR_WORK,
            )
            # NCCL connects at its first use. Later, PyTorch's allocator may have left it no memory.
            dist.all_reduce(torch.zeros(1, device=wanted))
        except (ValueError, RuntimeError) as error:
            raise OutriderError(
                f"the {size} processes did not meet ({error}): start them with torchrun"
            ) from None
    processes = ProcessGroup(dist.new_group(backend="gloo", timeout=_WAIT_FOR_ORDERS))
    try:
        yield processes
    except BaseException:
        if processes.is_leader:
            processes.dismiss()
        raise
    if processes.dismiss() and is_ours:
        dist.destroy_process_group()


def launched_processes() -> int:
    size = os.environ.get("WORLD_SIZE", "")
    return max(1, int(size)) if size.isdecimal() else 1
