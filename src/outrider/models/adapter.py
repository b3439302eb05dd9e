"""An uploaded LoRA adapter, checked before any back end sees it.

Its config is untrusted. PEFT's loader would follow it to other models, files and modules, so it never gets
there: a few plain values are read, and the adapted layers are those that the weights name.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import safetensors
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from pydantic import BaseModel, ConfigDict, Field

from outrider.core.errors import OutriderError, explain
from outrider.models.loading import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelInfo

MAX_CONFIG_BYTES = 1 << 20
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Notes, and settings of training. Neither we nor the servers load anything that these name.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
    *("ensure_weight_tying", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
}


# PEFT takes a pattern's key as a regular expression. Only the form that it writes for experts is let in.
_Pattern = Annotated[str, Field(pattern=r"^\.\*\\\.[a-z0-9_]{1,64}$")]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.]{1,256}$")]
_Rank = Annotated[int, Field(ge=1, le=1 << 16)]
_Alpha = Annotated[float, Field(gt=0, le=1e6)]


class _Config(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: int = Field(ge=1)
    lora_alpha: _Alpha
    target_modules: list[str] | str
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    # The other ways to start, such as PiSSA, alter the base weights.
    init_lora_weights: Literal[True, False, "gaussian", "orthogonal"] = True
    target_parameters: list[_Name] | None = Field(default=None, max_length=1024)
    rank_pattern: dict[_Pattern, _Rank] | None = Field(default=None, max_length=16)
    alpha_pattern: dict[_Pattern, _Alpha] | None = Field(default=None, max_length=16)


class Experts(NamedTuple):
    """The adapted weights that are no linear layers, and the rank and scale of those that are fused."""

    names: tuple[str, ...]
    ranks: tuple[tuple[str, int], ...]
    alphas: tuple[tuple[str, float], ...]


@dataclass(frozen=True)
class Adapter:
    """A folder that holds plain LoRA, with finite weights that each fit a layer of the model."""

    folder: Path
    name: str
    """Follows the content, so no server can confuse two adapters."""
    rank: int
    alpha: float
    rank_stabilised: bool
    layers: tuple[str, ...]
    base_fingerprint: str | None
    experts: Experts | None = None

    def peft_config(self) -> LoraConfig:
        return _peft_config(self.rank, self.alpha, self.rank_stabilised, self.layers, self.experts)


def read_adapter(folder: Path, model: ModelInfo) -> Adapter:
    """Check the folder against the model. A server would skip weights that fit no layer, and say nothing."""
    config = _read_config(folder / ADAPTER_CONFIG)
    shapes, base_fingerprint = _read_shapes(folder / ADAPTER_WEIGHTS)
    named = {found[1] for name in shapes if (found := _FACTOR.fullmatch(name))}
    layers = sorted(named & model.linear_layers.keys())
    experts = _experts(config)
    expected = dict(_expert_shapes(model, config.r, experts)) if experts else {}
    for layer in layers:
        width_in, width_out = model.linear_layers[layer]
        expected[f"base_model.model.{layer}.lora_A.weight"] = config.r, width_in
        expected[f"base_model.model.{layer}.lora_B.weight"] = width_out, config.r
    if misfits := expected.items() ^ shapes.items():
        weight = min(misfits)[0][:200]
        raise OutriderError(
            f"the adapter does not fit {model.base} at rank {config.r}: see its weight {weight!r}"
        )
    if isinstance(config.target_modules, list):
        endings = tuple(f".{target}" for target in config.target_modules)
        if stray := [layer for layer in layers if not f".{layer}".endswith(endings)]:
            raise OutriderError(f"the adapter has weights for {stray[0]}: add it to target_modules")
    return Adapter(
        folder.resolve(),
        name_by_content(folder),
        config.r,
        config.lora_alpha,
        config.use_rslora,
        tuple(layers),
        base_fingerprint,
        experts,
    )


def name_by_content(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in ADAPTER_CONFIG, ADAPTER_WEIGHTS:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"outrider-{digest.hexdigest()[:24]}"


def _peft_config(
    rank: int, alpha: float, stabilised: bool, layers: tuple[str, ...], experts: Experts | None
) -> LoraConfig:
    settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "task_type": "CAUSAL_LM"}
    if experts:
        settings["target_parameters"] = list(experts.names)
        settings |= {"rank_pattern": dict(experts.ranks), "alpha_pattern": dict(experts.alphas)}
    exactly = "|".join(map(re.escape, layers))
    return LoraConfig(target_modules=exactly or [], use_rslora=stabilised, **settings)


def _experts(config: _Config) -> Experts | None:
    names, ranks, alphas = (
        config.target_parameters or [],
        config.rank_pattern or {},
        config.alpha_pattern or {},
    )
    # A server would give a linear layer the common rank and scale, whatever its own.
    if (ranks.keys() | alphas.keys()) - {rf".*\.{name.rpartition('.')[2]}" for name in names}:
        raise OutriderError(
            f"{ADAPTER_CONFIG} sets a layer's rank_pattern or alpha_pattern: only plain LoRA can be published"
        )
    return Experts(tuple(sorted(names)), tuple(ranks.items()), tuple(alphas.items())) if names else None


@lru_cache(maxsize=4)
def _expert_shapes(model: ModelInfo, rank: int, experts: Experts) -> dict[str, tuple[int, ...]]:
    """Let PEFT lay them out, on a network with no storage."""
    try:
        with torch.device("meta"):
            adapted = get_peft_model(model.skeleton(), _peft_config(rank, 1, False, (), experts))
    except (ValueError, RuntimeError, TypeError) as error:
        raise OutriderError(f"the adapter does not fit {model.base}: {explain(error)[:200]}") from None
    state = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    return {name: tuple(weight.shape) for name, weight in state.items()}


def _read_config(path: Path) -> _Config:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise OutriderError(
                f"{path.name} is over {MAX_CONFIG_BYTES:,} bytes: send the one that PEFT wrote"
            )
        settings = json.loads(path.read_bytes())
        config = _Config.model_validate(settings)
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else explain(error)[:300]
        raise OutriderError(f"{path.name} does not describe a plain LoRA adapter: {cause}") from None
    for name, value in settings.items():
        if value and name not in _INERT and name not in _Config.model_fields:
            raise OutriderError(f"{path.name} sets {name[:80]!r}: only plain LoRA can be published")
    return config


def _read_shapes(path: Path) -> tuple[dict[str, tuple[int, ...]], str | None]:
    shapes = {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                weight = file.get_tensor(name)
                if not (weight.is_floating_point() and weight.float().isfinite().all()):
                    raise OutriderError(f"the adapter's weight {name[:200]!r} is not all finite real numbers")
                shapes[name] = tuple(weight.shape)
            base_fingerprint = (file.metadata() or {}).get("base_fingerprint")
    except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
        raise OutriderError(f"{path.name} can't be read as safetensors: {explain(error)[:200]}") from None
    if not shapes:
        raise OutriderError("the adapter has no weights: save it with PEFT's save_pretrained")
    return shapes, base_fingerprint
