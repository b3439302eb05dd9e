"""Checking a training before it costs anything: its settings, its environment, and its memory."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from outrider.policies.devices import is_present, open_device, total_memory
from outrider.policies.origin import Origin
from outrider.precision import choose_dtype, named_device
from outrider.rollouts.loading import EnvironmentSource, OpenEnvironment
from outrider.training.config import ConfigSource, TrainConfig
from outrider.training.memory import GIB, estimate_memory
from outrider.training.requirements import check_requirements
from outrider.workflows import DEFAULT_MODEL


class DryRun(BaseModel):
    """Memory is the first process's. `device_gib` is None if there is no device to weigh against."""

    model: str
    parameters: int
    window: int | None
    device: str
    dtype: str
    processes: int
    memory_gib: dict[str, float]
    needed_gib: float
    device_gib: float | None


def dry_run(
    environment: EnvironmentSource | None,
    model: str | Path | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    processes: int = 1,
    card_gib: float | None = None,
) -> DryRun:
    """Read only the model's config, and write nothing. With no `environment`, a service would play."""
    settings = TrainConfig.load(config)
    if environment is None:
        check_requirements(settings, None)
    else:
        with OpenEnvironment(environment, options) as opened:
            check_requirements(settings, opened.prototype)
    device = torch.device("cuda") if card_gib else named_device(settings.device)
    return _weigh(choose_model(model, settings), settings, device, processes, card_gib)


def choose_model(given: str | Path | None, config: TrainConfig) -> str | Path:
    return given or config.model or DEFAULT_MODEL


def require_memory(model: str | Path, config: TrainConfig, processes: int) -> None:
    """Refuse a training that can't fit this machine's device, before its weights are fetched."""
    _weigh(model, config, open_device(config.device), processes, None)


def _weigh(
    model: str | Path, config: TrainConfig, device: torch.device, processes: int, card_gib: float | None
) -> DryRun:
    is_here = not card_gib and is_present(device)
    # A card that is described is taken to have bf16.
    precision = "bf16" if config.precision != "fp32" and not is_here else config.precision
    origin, dtype = Origin(model, config.yarn_setting()), choose_dtype(precision, device)
    memory = total_memory(device) if is_here else int((card_gib or 0) * GIB)
    estimate = estimate_memory(origin.skeleton(), config, device, dtype, processes, memory or sys.maxsize)
    if memory:
        estimate.require(memory, config)
    return DryRun(
        model=str(model),
        parameters=estimate.parameters,
        window=origin.window,
        device=str(device),
        dtype=str(dtype).removeprefix("torch."),
        processes=processes,
        memory_gib={part: size / GIB for part, size in estimate.parts().items()},
        needed_gib=estimate.needed / GIB,
        device_gib=memory / GIB or None,
    )
