"""All that a training needs to go on, in one file that is replaced atomically.

No random state is kept: every seed and the task order are functions of the run's seed and the state.
Tensors are stored whole, so a training may go on with another number of processes.
"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import torch
from pydantic_core import to_json
from torch import Tensor

from outrider.core.errors import OutriderError, explain
from outrider.models.model import LanguageModel
from outrider.models.sharding import gathered
from outrider.storage import PARTIAL, claims
from outrider.training.optimizer import Optimizer
from outrider.training.state import TrainState

BEST = Path("adapter")
WARM_START, LAST = Path("checkpoints/warm-start"), Path("checkpoints/last")
_STATE = Path("checkpoints/state.safetensors")


def save_checkpoint(run: Path, model: LanguageModel, optimizer: Optimizer, state: TrainState) -> None:
    parts = {"adapter": model.trained_weights(), "optimizer": optimizer.state()}
    tensors = {f"{part}/{name}": value for part, named in parts.items() for name, value in named.items()}
    if not optimizer.processes.is_leader:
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


_FORMATS = {torch.float32: "F32", torch.bfloat16: "BF16"}


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """Leave the old file or the whole new one. If they are sharded, the other processes `help_gather`."""
    header: dict[str, object] = {"__metadata__": dict(metadata)}
    end = 0
    for name, tensor in _in_order(tensors):
        start, end = end, end + tensor.numel() * tensor.dtype.itemsize
        header[name] = {
            "dtype": _FORMATS[tensor.dtype],
            "shape": [*tensor.shape],
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.parent.mkdir(parents=True, exist_ok=True)
    claims.check_claims(path)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, tensor in _in_order(tensors):
                file.write(gathered(tensor).cpu().reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def help_gather(tensors: Mapping[str, Tensor]) -> None:
    for _, tensor in _in_order(tensors):
        gathered(tensor)


def _in_order(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Wider numbers go first, which keeps each aligned."""
    return iter(sorted(tensors.items(), key=lambda named: (-named[1].dtype.itemsize, named[0])))
