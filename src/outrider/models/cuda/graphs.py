"""CUDA graphs. A decoding step is hundreds of small kernels, and launching them takes longer than they do."""

import logging
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outrider.core.errors import explain

logger = logging.getLogger(__name__)
Step = Callable[[Tensor], Tensor]


class Graphs:
    """Runs a step on a table of integers. The first call of a shape is recorded, and later ones replayed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._latest: torch.cuda.CUDAGraph | None = None
        """It keeps the graphs' memory for the next ones, which would otherwise each take more."""
        self._can_record: bool | None = None

    def forget(self) -> None:
        """Call this when a tensor that the step reads has moved, or another step is to be run."""
        self._recorded.clear()

    def run(self, step: Step, table: Tensor) -> Tensor:
        """`table` is on the host. The result lasts until the next call."""
        with torch.cuda.device(self._device):
            if table.shape in self._recorded:
                graph, given, result = self._recorded[table.shape]
                given.copy_(table, non_blocking=True)
                graph.replay()
                return result
            given = table.to(self._device, non_blocking=True)
            return step(given) if self._can_record is False else self._run_and_record(step, given)

    def _run_and_record(self, step: Step, given: Tensor) -> Tensor:
        """Kernels are compiled and libraries set up in a real run, on the stream that then records."""
        self._stream.wait_stream(main := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                with _WaitWatcher() if self._can_record is None else nullcontext() as watcher:
                    result = step(given)
                self._can_record = True
                if refusal := (watcher and watcher.waited_in) or self._record(step, given):
                    logger.info("Decoding without CUDA graphs, which is slower, because of %s.", refusal)
                    self._can_record = False
        finally:
            main.wait_stream(self._stream)
        return result

    def _record(self, step: Step, given: Tensor, is_last_try: bool = False) -> str | None:
        """Return what kept the step from being recorded, if anything did."""
        graph = torch.cuda.CUDAGraph()
        try:
            # The trainer's thread may be using the card meanwhile.
            graph.capture_begin(
                self._latest.pool() if self._latest else None, capture_error_mode="thread_local"
            )
            try:
                result = step(given)
            finally:
                graph.capture_end()
        except RuntimeError as error:
            if is_last_try or not isinstance(error, torch.OutOfMemoryError):
                return explain(error)
        else:
            self._latest, self._recorded[given.shape] = graph, (graph, given, result)
            return None
        # While it records, the allocator can't give back what it has cached.
        torch.cuda.empty_cache()
        return self._record(step, given, is_last_try=True)


def graphs_for(device: torch.device) -> Graphs | None:
    return Graphs(device) if device.type == "cuda" else None


class _WaitWatcher(TorchDispatchMode):
    """Notes an operator that makes the host wait for the card's numbers, which no graph can hold."""

    waited_in: str | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        if any(tensor.is_cuda for tensor in tensors):
            is_sized_by_data = torch.Tag.dynamic_output_shape in operator.tags
            if operator is torch.ops.aten.index.Tensor:
                is_sized_by_data = any(tensor.dtype == torch.bool for tensor in tensors[1:-1])
            crosses = any(tensor.is_cpu and tensor.dim() for tensor in tensors)
            if is_sized_by_data or crosses or torch.Tag.data_dependent_output in operator.tags:
                self.waited_in = str(operator)
        return result
