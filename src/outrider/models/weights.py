"""A network's weights, and the part of them that is trained: a LoRA adapter, or all of them."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor

from outrider.core.errors import OutriderError, explain
from outrider.models import sharding
from outrider.models.fused.projections import use_fused_linear
from outrider.models.loading import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MODEL_CONFIG,
    ModelSource,
    adapter_metadata,
    linear_layers,
    loading,
)
from outrider.storage import PARTIAL, claims, write_atomically


class TunableModel:
    """Holds, saves and replaces weights. `LanguageModel` adds the passes over them."""

    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        self.dtype, self.window, self.yarn = dtype, source.window, source.yarn
        self.base = str(Path(source.base).resolve()) if Path(source.base).exists() else source.base
        self.version = 0
        """The policy version that sampled spans record: the number of updates so far."""
        self.revision = 0
        """Counts every change of weights in this process. No cache may outlive it."""
        self.is_fully_trained = False
        self.network: Any = source.load(dtype)
        self.skeleton = source.skeleton
        self._peft: PeftModel | None = None
        self.format = source.chat_format(self.network.generation_config.eos_token_id)
        template = str(self.format.tokenizer.chat_template)
        self.base_fingerprint = _fingerprint(self.network.parameters(), template)

    def fingerprint(self) -> str:
        """Identify the weights, wherever they are stored and whichever number format runs them."""
        salt = self.base_fingerprint + (f"{self.yarn.factor:g} {self.window}" if self.yarn else "")
        salt += json.dumps(self.format.options, sort_keys=True) if self.format.options else ""
        return _fingerprint(self.trainable().values(), salt, whole=not self.is_fully_trained)

    def add_adapter(self, rank: int, alpha: float, seed: int, for_servers: bool = False) -> None:
        """Put a new adapter on every linear layer but the head. One that was loaded is kept instead.

        PEFT counts fused experts among them, in a form that servers don't read. An adapter `for_servers`
        leaves a model that has them with only its attention adapted.
        """
        if self._peft is not None:
            return
        targets: Any = "all-linear"
        weights = self.network.named_parameters()
        if for_servers and any(".experts." in name and weight.dim() == 3 for name, weight in weights):
            targets = [name for name in linear_layers(self.network) if "attn" in name]
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, task_type="CAUSAL_LM")  # type: ignore[arg-type]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            try:
                self._attach(config)
            except ValueError as error:
                raise OutriderError(f"LoRA can't be put on {self.base}: {explain(error)}") from None

    def train_fully(self) -> None:
        """Make every weight trainable. An adapter that was loaded is merged in first."""
        if self._peft is not None:
            self._peft.merge_and_unload()
        self._peft, self.is_fully_trained = None, True
        self.network.requires_grad_(True)
        self._layout_changed()

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def trained_weights(self) -> dict[str, Tensor]:
        """Return what is trained, not copied and perhaps sharded, under the names that it is saved by."""
        if self._peft is None:
            return {name: weight.detach() for name, weight in self.trainable().items()}
        return dict(get_peft_model_state_dict(self._peft, save_embedding_layers=False))

    def adapter_state(self) -> dict[str, Tensor]:
        """Return a whole copy of what is trained, on the CPU."""
        return {name: sharding.gathered(w).to("cpu", copy=True) for name, w in self.trained_weights().items()}

    def set_adapter_state(self, state: Mapping[str, Tensor]) -> None:
        """Replace what is trained. PEFT alone would skip weights that fit no layer, and say little."""
        weights = self.trained_weights()
        expected, given = ({name: w.shape for name, w in each.items()} for each in (weights, state))
        if misfits := expected.items() ^ given.items():
            raise OutriderError(f"the adapter does not fit {self.base}: see its weight {min(misfits)[0]}")
        if self._peft is None or any(map(sharding.is_sharded, weights.values())):
            for name, weight in weights.items():
                sharding.overwrite(weight, state[name])
        else:
            set_peft_model_state_dict(self._peft, dict(state))
        self.weights_changed()

    def replace_adapter(self, config: LoraConfig, state: Mapping[str, Tensor]) -> None:
        """Take an adapter whose rank, scale and modules may differ from the present one's."""
        if self._peft is not None:
            self._peft.unload()
        self._attach(config)
        self.set_adapter_state(state)

    @contextmanager
    def using_weights(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        current = [sharding.own_shard(weight).to("cpu", copy=True) for weight in self.trainable().values()]
        self.set_adapter_state(state)
        try:
            yield
        finally:
            for weight, kept in zip(self.trainable().values(), current, strict=True):
                sharding.own_shard(weight).copy_(kept)
            self.weights_changed()

    def weights_changed(self) -> None:
        """Call this after changing weights in place."""
        self.revision += 1

    @staticmethod
    def read_adapter(folder: Path) -> dict[str, Tensor]:
        return safetensors.torch.load((folder / ADAPTER_WEIGHTS).read_bytes())

    def load_adapter(self, folder: Path) -> None:
        metadata = adapter_metadata(folder)
        if metadata.get("base_fingerprint", self.base_fingerprint) != self.base_fingerprint:
            raise OutriderError(f"{folder} was trained on other weights than {self.base} now has")
        self.set_adapter_state(self.read_adapter(folder))
        self.version = int(metadata.get("version", 0))

    def save_adapter(self, folder: Path) -> None:
        """Write the adapter as PEFT would, but atomically."""
        assert self._peft is not None
        config = self._peft.peft_config["default"].to_dict() | {"base_model_name_or_path": self.base}
        metadata = {"format": "pt", "version": str(self.version), "base_fingerprint": self.base_fingerprint}
        metadata |= {"yarn": json.dumps(self.yarn._asdict())} if self.yarn else {}
        metadata |= {"template": json.dumps(self.format.options)} if self.format.options else {}
        write_atomically(folder / ADAPTER_WEIGHTS, safetensors.torch.save(self.adapter_state(), metadata))
        write_atomically(folder / ADAPTER_CONFIG, json.dumps(config, indent=2, default=sorted))

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """Read what `save_weights` wrote."""
        if not self.is_fully_trained:
            return self.read_adapter(folder)
        with loading(folder):
            return dict(ModelSource(folder).load(self.dtype).named_parameters())

    def load_weights(self, folder: Path) -> None:
        if self.is_fully_trained:
            self.set_adapter_state(self.read_weights(folder))
        else:
            self.load_adapter(folder)

    def save_weights(self, folder: Path) -> None:
        """Write what is trained: an adapter, or a standard model folder whose weights are one atomic file."""
        if not self.is_fully_trained:
            return self.save_adapter(folder)
        buffers = dict(self.network.named_buffers())
        state = {name: buffers[name].cpu() for name in self.network.state_dict() if name in buffers}
        partial = folder.with_name(folder.name + PARTIAL)
        try:
            self.network.save_pretrained(
                partial, state_dict=state | self.adapter_state(), max_shard_size="9TB"
            )
            self.format.tokenizer.save_pretrained(partial)
            claims.check_claims(folder)
            folder.mkdir(exist_ok=True)
            # The config goes last, since it is what marks a folder as a model.
            for file in sorted(partial.iterdir(), key=lambda file: file.name == MODEL_CONFIG):
                with file.open("r+b") as written:  # The checkpoint that counts on it is synced too.
                    os.fsync(written.fileno())
                file.replace(folder / file.name)
        except safetensors.SafetensorError as error:
            raise OSError(f"can't write {folder}: {error}") from None
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return None

    def _attach(self, config: LoraConfig) -> None:
        config.inference_mode = False
        use_fused_linear(config)
        self._peft = get_peft_model(self.network, config)
        self.network.eval()
        self._layout_changed()

    def _layout_changed(self) -> None:
        self.revision += 1


def _fingerprint(weights: Iterable[Tensor], salt: str, whole: bool = False) -> str:
    """Hash weights. Of a base model a sample is enough, rounded to bf16 as some processors load it."""
    digest = hashlib.sha256(salt.encode())
    for weight in weights:
        flat = weight.detach().flatten()
        sample = flat if whole else flat[:: max(1, len(flat) // 1024)].bfloat16()
        digest.update(sample.float().contiguous().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
