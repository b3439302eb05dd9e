"""Checking a training before it costs anything: its settings, its environment, and its memory."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from outrider.devices import choose_dtype, is_present, named_device, open_device, total_memory
from outrider.inference.endpoint import Endpoint
from outrider.inference.judge import EndpointJudge
from outrider.models import DEFAULT_MODEL
from outrider.models.loading import ModelInfo, ModelSource
from outrider.runs.store import RUN, check_same_run, has_work
from outrider.training.config import ConfigSource, TrainConfig, kept_settings
from outrider.training.memory import GIB, estimate_memory
from outrider.training.mixture import Environments, open_environments
from outrider.training.plan import check_for_service, plan_here
from outrider.training.requirements import check_endpoint_teacher, warn_of_idle_settings
from outrider.training.teacher import check_teacher
from outrider.training.vllm import check_vllm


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
    environment: Environments | None,
    model: str | Path | None = None,
    *,
    out: Path | None = None,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    judge: Endpoint | None = None,
    teacher: Endpoint | str | None = None,
    processes: int = 1,
    card_gib: float | None = None,
) -> DryRun:
    """Read no weights, and write nothing. With no `environment`, a service would play."""
    settings = settle(config, out, teacher)
    model, identity = choose_model(model, settings), None
    if out:
        RUN.check_writable(out)
    warn_of_idle_settings(settings, has_service=environment is None)
    if environment is None:
        check_for_service(settings, options, judge)
    else:
        grader = EndpointJudge(judge) if judge else None
        with open_environments(environment, options, grader, out, model) as given:
            plan = plan_here(given.prepared, settings, out)
        plan = replace(plan, teacher=teacher if isinstance(teacher, Endpoint) else None)
        settings = plan.config
        # A model is known by its weights, which are not read. So it is taken to be the run's own.
        identity = plan.identity(
            RUN.read(out)["identity"]["fingerprints"]["model"] if out and has_work(out) else ""
        )
    if isinstance(teacher, Endpoint):
        check_endpoint_teacher(settings, has_service=environment is None)
    if out:
        check_same_run(out, "train", identity, TrainConfig().identity())
    # A folder with only a config is enough to weigh.
    if not Path(model).is_dir() or any(Path(model).glob("tokenizer*")):
        student = ModelInfo(str(model), settings.yarn_setting(), settings.template)
        if settings.rl.teacher:
            check_teacher(settings.rl.teacher, student, settings)
    device = torch.device("cuda") if card_gib else named_device(settings.device)
    if not card_gib and is_present(device):
        check_vllm(settings)
    return _weigh(model, settings, device, processes, card_gib)


def settle(config: ConfigSource, out: Path | None, teacher: Endpoint | str | Path | None) -> TrainConfig:
    """Read the settings, with those that an older run or a teacher brings."""
    if isinstance(teacher, Endpoint):
        # A model that imitates a teacher is not drawn back to the environment's demonstration.
        return TrainConfig.load(kept_settings(out), {"rl.guided": False}, config)
    return TrainConfig.load(kept_settings(out), config, {"rl.teacher": str(teacher)} if teacher else None)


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
    origin, dtype = ModelSource(model, config.yarn_setting()), choose_dtype(precision, device)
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
