"""The model in training with its optimizer. Each process has one, and repeats the calls to the leader's."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.inference.check import check_sampling
from outrider.models import sharding
from outrider.models.model import LanguageModel
from outrider.training import checkpoint, grpo
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup
from outrider.training.loss import imitate
from outrider.training.memory import limit_passes
from outrider.training.optimizer import Optimizer
from outrider.training.packing import Pack, Row
from outrider.training.passes import Passes, read_targets
from outrider.training.state import TrainState
from outrider.training.tree_pass import check_training, target_logprobs

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@contextmanager
def _explaining_memory() -> Iterator[None]:
    """A pass that runs out of memory is split. This is for all else, which can't be."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise OutriderError(
            "the weights and the optimizer do not fit in the card's free memory: set full = false, choose a "
            'smaller model, or set parallel = "fsdp" on more cards. The last checkpoint is whole'
        ) from None


def _together(
    method: Callable[Concatenate["Learner", Arguments], Result],
) -> Callable[Concatenate["Learner", Arguments], Result]:
    @wraps(method)
    def ordered(self: "Learner", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with self.processes.ordering((method.__name__, args, kwargs)), _explaining_memory():
            return method(self, *args, **kwargs)

    return ordered


class Learner:
    @_explaining_memory()
    def __init__(self, model: LanguageModel, config: TrainConfig, processes: ProcessGroup) -> None:
        self.model, self.processes, self._config = model, processes, config
        if model.trainable() and config.lora.model_fields_set and processes.is_leader:
            logger.warning("The model already has an adapter, so the lora settings have no effect.")
        limit_passes(model, config, processes.size)
        if config.full:
            model.train_fully()
        else:
            for_servers = config.sampler.kind != "embedded"
            model.add_adapter(config.lora.rank, config.lora.alpha, config.seed, for_servers=for_servers)
        if model.is_sharded:
            from outrider.models.sharding import shard

            shard(model, processes.size)
        else:
            check_sampling(model)
            check_training(model)
        self.optimizer = Optimizer(model, config.max_grad_norm, processes)
        self._reference: Mapping[str, Tensor] = {}

    @_together
    def restore(self, run: Path) -> TrainState:
        return checkpoint.restore_checkpoint(run, self.model, self.optimizer)

    @_together
    def save(self, run: Path, state: TrainState) -> None:
        checkpoint.save_checkpoint(run, self.model, self.optimizer, state)

    @_together
    def save_weights(self, folder: Path) -> None:
        if self.processes.is_leader:
            self.model.save_weights(folder)
        else:
            for weight in self.model.trained_weights().values():
                sharding.gathered(weight)

    @_together
    def imitate(self, packs: Sequence[Pack], episodes: int, learning_rate: float) -> float:
        """Update on demonstrations, and return the loss."""
        loss = Passes(self.model, self.optimizer, packs).run(lambda own: imitate(self.model, own, episodes))
        self.optimizer.step(learning_rate)
        return self.processes.totals(loss)[0]

    @_together
    def mean_loss(self, packs: Sequence[Pack]) -> float:
        """Return the mean negative log-probability of the packs' targets, with no update."""
        with torch.no_grad():
            passes = Passes(self.model, self.optimizer, packs)
            total = passes.run(
                lambda own: sum(target_logprobs(self.model, pack).sum().item() for pack in own)
            )
        return -self.processes.totals(total)[0] / sum(len(pack.targets) for pack in packs)

    @_together
    def forget_moments(self) -> None:
        self.optimizer.reset()

    @_together
    def set_reference(self, folder: Path) -> None:
        """Read the weights that the KL term pulls towards."""
        self._reference = self.model.read_weights(folder)

    @_together
    def reinforce(self, batch: grpo.Batch, learning_rate: float) -> dict[str, Any]:
        return grpo.update(self.model, self.optimizer, batch, self._config, self._reference, learning_rate)

    @_together
    def probe_gap(self, episodes: Sequence[Episode]) -> float | None:
        return grpo.probe_gap(self.model, episodes, self._config)

    @_together
    def logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> list[list[float]]:
        """Return the log-probabilities of each row's targets, with no update."""

        def read(pack: Pack) -> list[float]:
            return target_logprobs(self.model, pack, temperature).tolist()

        with torch.no_grad():
            return read_targets(self.model, rows, self._config.pass_tokens, read)


def load_model(name: str | Path, config: TrainConfig, processes: ProcessGroup) -> LanguageModel:
    """Load the model in every process. Followers wait for this, so that bad input is refused only once."""
    with processes.ordering(("load_model", (name, config), {})):
        is_sharded = config.parallel == "fsdp" and processes.size > 1
        return LanguageModel(
            name, config.precision, config.device, config.yarn_setting(), is_sharded, config.template
        )


def follow(processes: ProcessGroup) -> None:
    """Be any process but the first, until it says that the training is over."""
    if (order := processes.next_order()) is None:
        return
    name, config = order[1]
    learner = Learner(load_model(name, config, processes), config, processes)
    while order := processes.next_order():
        method, args, kwargs = order
        getattr(learner, method)(*args, **kwargs)
