"""A training's settings. A TOML file has the same tables and keys."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, field_serializer, field_validator

from outrider.core.digest import digest
from outrider.core.errors import OutriderError
from outrider.core.settings import Settings, TemplateOptions, explain_setting, merge
from outrider.inference.kinds import SamplerKind
from outrider.rollouts.cluster import Cluster
from outrider.rollouts.limits import Limits
from outrider.runs.store import Run
from outrider.training.trackers import TrackerName

if TYPE_CHECKING:
    import torch

    from outrider.models.origin import Yarn

DEFAULT_STEPS = 60
DEFAULT_CANDIDATES = 4


def _split_commas(value: Any) -> Any:
    """Take a list as `--set` gives it."""
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


class Lora(Settings):
    rank: int = Field(default=16, ge=1)
    alpha: float = Field(default=32, gt=0)


class LongContext(Settings):
    """YaRN. The window becomes `factor` times `original_window`, which by default is the model's own."""

    factor: float = Field(default=1.0, ge=1, le=1024)
    original_window: int | None = Field(default=None, ge=2, le=1 << 24)


class WarmStart(Settings):
    """Imitation of the environment's demonstrations. `demonstrations = 0` skips it."""

    demonstrations: int = Field(default=160, ge=0)
    epochs: int = Field(default=1, ge=1)
    batch_size: int = Field(default=2, ge=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    budget_share: float = Field(default=0.6, gt=0, le=1)
    episodes: Path | None = None
    probe_tasks: int = Field(default=0, ge=0)
    probe_share: float = Field(default=0.25, gt=0, le=1)


class Rl(Settings):
    tasks_per_step: int = Field(default=16, ge=1)
    group_size: int = Field(default=4, ge=1)
    guided: bool | None = None
    process_rewards: bool = False
    task_sampler: Literal["uniform", "leeps"] = "uniform"
    rest: int = Field(default=2, ge=0)
    refill: int = Field(default=0, ge=0)
    min_spread: float = Field(default=0.0, ge=0)
    learning_rate: float = Field(default=3e-4, gt=0)
    schedule: Literal["constant", "linear"] = "linear"
    temperature: float = Field(default=1.0, gt=0)
    scale_advantages: bool = False
    clip_low: float = Field(default=0.2, gt=0, le=1)
    clip_high: float = Field(default=0.28, gt=0)
    importance_cap: float = Field(default=2.0, ge=1)
    max_lag: int = Field(default=0, ge=0, le=64)
    kl: float = Field(default=0.0, ge=0)
    drop_equal_groups: bool = True
    epochs: int = Field(default=1, ge=1)
    patience: int = Field(default=20, ge=1)


class SamplerConfig(Settings):
    """What samples the episodes. Servers read each version from `folder`, by default in the run."""

    kind: SamplerKind = "embedded"
    urls: Annotated[tuple[Annotated[str, Field(max_length=2048)], ...], BeforeValidator(_split_commas)] = ()
    model: str | None = Field(default=None, min_length=1, max_length=1024)
    folder: Path | None = None
    key_env: str | None = None
    tolerance: float = Field(default=0.15, gt=0)

    @field_serializer("urls", when_used="json")
    def _without_credentials(self, urls: tuple[str, ...]) -> list[str]:
        return [re.sub(r"[^/]*@|\?.*", "", url) for url in urls]


class Budget(Settings):
    """Training ends at whichever comes first. With none set, it takes 60 RL steps."""

    steps: int | None = Field(default=None, ge=0)
    tokens: int | None = Field(default=None, ge=1)
    minutes: float | None = Field(default=None, gt=0)

    @property
    def step_limit(self) -> int | None:
        return DEFAULT_STEPS if self == Budget() else self.steps


class Dev(Settings):
    """Greedy checks on the dev split. `tasks = 0` turns them off, and the last checkpoint is kept."""

    every: int = Field(default=20, ge=1)
    tasks: int = Field(default=128, ge=0)


class TrainConfig(Settings):
    model: str | None = Field(default=None, min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = Field(default="auto", pattern=r"^(auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?)$")
    parallel: Literal["ddp", "fsdp"] | None = None
    precision: Literal["auto", "fp32", "bf16", "4bit"] = "auto"
    concurrency: int = Field(default=64, ge=1)
    pass_tokens: int = Field(default=2048, ge=1)
    memory_gib: float | None = Field(default=None, gt=0, le=1e6)
    checkpoint_every: int = Field(default=1, ge=1)
    max_grad_norm: float = Field(default=1.0, gt=0)
    full: bool = False
    lora: Lora = Lora()
    yarn: LongContext = LongContext()
    template: TemplateOptions = Field(default={})
    warm_start: WarmStart = WarmStart()
    rl: Rl = Rl()
    budget: Budget = Budget()
    dev: Dev = Dev()
    limits: Limits = Limits()
    sampler: SamplerConfig = SamplerConfig()
    ray: Cluster | None = None
    trackers: Annotated[tuple[TrackerName, ...], BeforeValidator(_split_commas)] = ()

    @field_validator("ray", mode="before")
    @classmethod
    def _from_address(cls, value: Any) -> Any:
        return {"address": value} if isinstance(value, str) else value

    @classmethod
    def load(cls, *layers: "ConfigSource") -> Self:
        """Merge TOML files, mappings and configs; later ones win. Keys may be dotted, as in `rl.kl`."""
        merged: dict[str, Any] = {}
        for layer in layers:
            if isinstance(layer, TrainConfig):
                layer = layer.model_dump(exclude_unset=True)
            where = f"{layer}: " if isinstance(layer, str | Path) else ""
            merge(merged, _read_toml(Path(layer)) if isinstance(layer, str | Path) else layer or {})
            try:
                cls.model_validate(merged)
            except ValidationError as error:
                raise OutriderError(where + explain_setting(cls, error)) from None
        return cls.model_validate(merged)

    def sized_for(self, device: "torch.device") -> Self:
        """Let the device choose the sizes that the user has not set."""
        from outrider.models.devices import sizes

        chosen = {"concurrency": sizes(device).replies, "pass_tokens": sizes(device).pass_tokens}
        return self.model_copy(update={k: v for k, v in chosen.items() if k not in self.model_fields_set})

    def limits_at(self, step: int | None) -> Limits:
        """Return the limits of an RL step, or with None those of a measurement, which no oracle helps."""
        if step is None or not self.rl.process_rewards:
            return self.limits.unaided()
        if "candidates" in self.limits.model_fields_set:
            return self.limits
        return self.limits.model_copy(update={"candidates": DEFAULT_CANDIDATES})

    def yarn_setting(self) -> "Yarn | None":
        from outrider.models.origin import Yarn

        return Yarn(self.yarn.factor, self.yarn.original_window) if self.yarn.factor > 1 else None

    def identity(self) -> dict[str, Any]:
        """Return what a resumed run may not change: all but its budget, timeouts and use of the machine."""
        free = {"budget", "precision", "concurrency", "pass_tokens", "limits", "sampler", "ray", "trackers"}
        free |= {"device", "parallel", "memory_gib", "checkpoint_every"}
        # The model's fingerprint covers its name and its window.
        free |= {"model", "yarn", "lora" if self.full else "full"}
        settings = self.model_dump(mode="json", exclude=free)
        del settings["rl"]["patience"], settings["rl"]["max_lag"]
        if self.warm_start.episodes:
            settings["warm_start"]["episodes"] = digest(Run(self.warm_start.episodes).manifest["identity"])
        return settings | {"limits": self.limits_at(1).identity()}


ConfigSource = TrainConfig | Mapping[str, Any] | Path | str | None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise OutriderError(f"can't read the config file {path}: {error.strerror}") from None
    except ValueError as error:
        raise OutriderError(f"{path} is not TOML in UTF-8: {error}") from None
