"""One process's share of a batch's passes, cut to fit its memory."""

import logging
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from typing import TypeVar

import torch
from torch import Tensor

from outrider.core.errors import OutriderError
from outrider.devices import is_out_of_memory
from outrider.models.model import LanguageModel
from outrider.training.optimizer import Optimizer
from outrider.training.packing import Pack, Row, Target, count_tokens, pack_rows, packing_order, split_packs
from outrider.training.tree_pass import target_logprobs

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
_RECOMPUTING = 1.4
[_IDLE_PASS] = pack_rows([Row([0, 0], [Target(1, 0, 0.0, 0.0, 0.0)])], 2)


class Passes:
    """Every process makes one from the same packs, and calls the same methods."""

    def __init__(self, model: LanguageModel, optimizer: Optimizer, packs: Sequence[Pack]) -> None:
        self._model, self._optimizer, processes = model, optimizer, optimizer.processes
        # Balancing comes first, and is the same everywhere. A process's own limit may differ from others'.
        own = balance(packs, processes.size)[processes.rank]
        # The plain path takes one row at a time, since a model's positions may depend on its padded length.
        if longest := model.longest_pass if model.is_fast else 1:
            own = split_packs(own, longest)
        self._packs = [part for pack in own for part in _cheaper(pack, model.recompute_above)]
        # A sharded pass needs every process's weights, so one with less work runs empty passes.
        self._idle = processes.most(len(self._packs)) - len(self._packs) if model.is_sharded else 0

    def run(self, work: Callable[[Sequence[Pack]], Result]) -> Result:
        """Do the work on this process's packs. Out of memory, drop its gradient and do it on smaller ones."""
        while True:
            try:
                result = work(self._packs)
                self._run_idle_passes()
                return result
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Out here, the traceback has let go of the failed pass's tensors.
            self._optimizer.drop_gradient()
            self._shrink()

    def for_each_pack(self, pieces: Sequence[Tensor]) -> Sequence[Tensor]:
        """Take a value for each target, as cut for earlier packs, and cut them for the present ones."""
        return torch.cat(list(pieces)).split([len(pack.targets) for pack in self._packs]) if pieces else ()

    def means(self, *figures: float) -> Sequence[float]:
        """Turn means over this process's sampled tokens into means over the whole batch's."""
        if self._optimizer.processes.size == 1:
            return figures
        targets = sum(each.sampled_logprob is not None for pack in self._packs for each in pack.targets)
        total, *sums = self._optimizer.processes.totals(targets, *(targets * figure for figure in figures))
        return [each / max(1, total) for each in sums]

    def _run_idle_passes(self) -> None:
        for _ in range(self._idle):
            if (logprobs := target_logprobs(self._model, _IDLE_PASS)).requires_grad:
                (0 * logprobs).sum().backward()

    def _shrink(self) -> None:
        model, longest = self._model, max((len(pack.ids) for pack in self._packs), default=0)
        if model.is_sharded:  # The other processes are waiting in the middle of this pass.
            raise OutriderError(
                f"{model.device} ran out of memory at {longest:,} tokens a pass: lower memory_gib or "
                "limits.max_context_tokens, or add processes. The last checkpoint is whole"
            )
        smaller = split_packs(self._packs, longest // 2)
        if len(smaller) == len(self._packs):
            if model.recompute_above <= longest // 2 or not longest:
                raise OutriderError(
                    f"one episode of {longest:,} tokens does not fit in the memory of {model.device}: lower "
                    "limits.max_context_tokens, or use a larger device. The last checkpoint is whole"
                )
            model.recompute_above = longest // 2
        logger.warning("Out of memory at %d tokens a pass. Going on with smaller ones.", longest)
        self._packs, model.longest_pass = smaller, max(1, longest // 2)


def read_targets(
    model: LanguageModel, rows: Sequence[Row], max_tokens: int, read: Callable[[Pack], Iterable[Result]]
) -> list[list[Result]]:
    """Return for each row what `read` finds of its targets, in passes that train nothing."""
    share, longest = model.shares_prefixes, min(max_tokens, model.longest_pass or max_tokens)
    found = chain.from_iterable(map(read, pack_rows(rows, longest if model.is_fast else 1, share)))
    order = sorted(range(len(rows)), key=lambda at: packing_order(rows[at], share))
    own = {at: list(islice(found, len(rows[at].targets))) for at in order}
    return [own[at] for at in range(len(rows))]


def _cheaper(pack: Pack, recompute_above: int) -> list[Pack]:
    """Split a pack that would be recomputed, unless repeating its shared tokens costs more than that."""

    def cost(packs: list[Pack]) -> float:
        return sum(len(each.ids) * (_RECOMPUTING if len(each.ids) > recompute_above else 1) for each in packs)

    return min([pack], split_packs([pack], recompute_above), key=cost)


def balance(packs: Sequence[Pack], processes: int) -> list[list[Pack]]:
    """Give each process about as many tokens. Finer cuts balance better, and repeat more shared tokens."""
    if processes == 1:
        return [list(packs)]
    even = count_tokens(packs) // processes
    ways = [_longest_first(split_packs(packs, even // cuts), processes) for cuts in (1, 2, 4)]
    return min(ways, key=lambda shares: max(map(count_tokens, shares)))


def _longest_first(packs: Sequence[Pack], processes: int) -> list[list[Pack]]:
    shares: list[list[Pack]] = [[] for _ in range(processes)]
    loads = [0] * processes
    for pack in sorted(packs, key=lambda pack: -len(pack.ids)):
        lightest = loads.index(min(loads))
        shares[lightest].append(pack)
        loads[lightest] += len(pack.ids)
    return shares
