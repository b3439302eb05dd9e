"""An uploaded LoRA adapter, checked before any back end sees it.

Its config is untrusted. PEFT's loader would follow it to other models, files and modules, so it never gets
there: three plain values are read, and the adapted layers are those that the weights name.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import safetensors
from peft import LoraConfig
from pydantic import BaseModel, ConfigDict, Field

from outrider.core.errors import OutriderError, explain
from outrider.policies.blueprint import Blueprint
from outrider.policies.model import ADAPTER_CONFIG, ADAPTER_WEIGHTS

MAX_CONFIG_BYTES = 1 << 20
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Notes, and settings of training. Neither we nor the servers load anything that these name.
_INERT = {
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    *("exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
    *("ensure_weight_tying", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
}


class _Config(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    peft_type: Literal["LORA"]
    r: int = Field(ge=1)
    lora_alpha: float = Field(gt=0, le=1e6)
    target_modules: list[str] | str
    use_rslora: bool = False
    bias: Literal["none"] = "none"
    # The other ways to start, such as PiSSA, alter the base weights.
    init_lora_weights: Literal[True, False, "gaussian", "orthogonal"] = True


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

    def peft_config(self) -> LoraConfig:
        settings: dict[str, Any] = {"r": self.rank, "lora_alpha": self.alpha, "task_type": "CAUSAL_LM"}
        exactly = "|".join(map(re.escape, self.layers))
        return LoraConfig(target_modules=exactly, use_rslora=self.rank_stabilised, **settings)


def read_adapter(folder: Path, model: Blueprint) -> Adapter:
    """Check the folder against the model. A server would skip weights that fit no layer, and say nothing."""
    config = _read_config(folder / ADAPTER_CONFIG)
    shapes, base_fingerprint = _read_shapes(folder / ADAPTER_WEIGHTS)
    named = {found[1] for name in shapes if (found := _FACTOR.fullmatch(name))}
    layers = sorted(named & model.linear_layers.keys())
    expected = {}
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
    )


def name_by_content(folder: Path) -> str:
    digest = hashlib.sha256()
    for name in ADAPTER_CONFIG, ADAPTER_WEIGHTS:
        with (folder / name).open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return f"outrider-{digest.hexdigest()[:24]}"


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
