"""All that a training needs to go on, in one file that is replaced atomically.

No random state is kept: every seed and the task order are functions of the run's seed and the state.
Tensors are stored whole, so a training may go on with another number of processes.
"""

from pathlib import Path

import safetensors
from pydantic_core import to_json
from torch import Tensor

from outrider.core.errors import OutriderError, explain
from outrider.policies.model import LanguageModel
from outrider.training.optimizer import Optimizer
from outrider.training.state import TrainState
from outrider.training.tensor_file import help_gather, write_tensors

BEST = Path("adapter")
WARM_START, LAST = Path("checkpoints/warm-start"), Path("checkpoints/last")
_STATE = Path("checkpoints/state.safetensors")


def save_checkpoint(run: Path, model: LanguageModel, optimizer: Optimizer, state: TrainState) -> None:
    parts = {"adapter": model.trained_weights(), "optimizer": optimizer.state()}
    tensors = {f"{part}/{name}": value for part, named in parts.items() for name, value in named.items()}
    if not optimizer.team.is_leader:
        help_gather(tensors)
        return
    # As a dict, since a dump would leave out the fields that only a resume needs.
    metadata = {"state": to_json(dict(state)).decode(), "version": str(model.version)}
    write_tensors(run / _STATE, tensors, metadata)


def restore_checkpoint(run: Path, model: LanguageModel, optimizer: Optimizer) -> TrainState:
    """Restore the model and optimizer if there is a checkpoint, and return how far the training had come."""
    if not (run / _STATE).exists():
        return TrainState()
    parts: dict[str, dict[str, Tensor]] = {"adapter": {}, "optimizer": {}}
    try:
        with safetensors.safe_open(run / _STATE, "pt") as file:
            metadata = file.metadata()
            for key in file.offset_keys():
                part, name = key.split("/")
                # It is mapped, and each process reads only the rows that it copies.
                parts[part][name] = file.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise OutriderError(f"{run / _STATE} is damaged: copy it again ({explain(error)})") from None
    model.set_adapter_state(parts["adapter"])
    model.version = int(metadata["version"])
    optimizer.set_state(parts["optimizer"])
    return TrainState.model_validate_json(metadata["state"])
