"""What a model's name stands for: base weights, a chat format, perhaps an adapter and a stretched window."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import disable_progress_bar

from outrider.core.errors import OutriderError, explain
from outrider.models.chat.template import ChatFormat
from outrider.process import set_library_defaults

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODEL_CONFIG = "config.json"


class Yarn(NamedTuple):
    """Stretches positions by `factor`, from the window of pretraining, which by default is the model's."""

    factor: float
    original_window: int | None = None


class ModelSource:
    """Reads a hub name, a model folder, an adapter's folder or a run.

    What was trained remembers its `yarn` and its `template` options. Those given here win.
    """

    def __init__(
        self, source: str | Path, yarn: Yarn | None = None, template: Mapping[str, Any] | None = None
    ) -> None:
        set_library_defaults()  # Every language model is fetched through here, so telemetry is off for all.
        folder = _trained_folder(Path(source))
        self.adapter = folder if folder and (folder / ADAPTER_CONFIG).is_file() else None
        self.base, self.yarn = str(folder or source), yarn
        with loading(source):
            metadata = adapter_metadata(self.adapter) if self.adapter else {}
            if self.adapter:
                settings = json.loads((self.adapter / ADAPTER_CONFIG).read_bytes())
                self.base = settings["base_model_name_or_path"]
            if not yarn and "yarn" in metadata:
                self.yarn = Yarn(**json.loads(metadata["yarn"]))
            self.config: Any = AutoConfig.from_pretrained(self.base, trust_remote_code=False)
            kept = getattr(self.config, "template_options", {}) | json.loads(metadata.get("template", "{}"))
        self.template: dict[str, Any] = {**kept, **(template or {})}
        if self.template:
            self.config.template_options = self.template  # A whole model is saved with its config.
        if self.yarn:
            self._stretch(self.config.get_text_config(), self.yarn)
        self.window: int | None = getattr(self.config.get_text_config(), "max_position_embeddings", None)

    def load(self, dtype: torch.dtype) -> Any:
        """Return the base network, frozen and on the CPU."""
        disable_progress_bar()
        result: Any = AutoModelForCausalLM.from_pretrained(
            self.base,
            config=self.config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            use_kernels=False,  # On a card it would fetch code from the hub, and fail offline.
        )
        if missing := sorted(result[1]["missing_keys"]):
            raise OutriderError(f"{self.base} is not a whole causal language model: it lacks {missing[0]}")
        return result[0].eval().requires_grad_(False)

    def chat_format(self, end_ids: int | list[int] | None) -> ChatFormat:
        # With mistral-common installed, a `tekken.json` would give a tokenizer that has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(self.base, trust_remote_code=False, mistral_format=False)
        vocabulary = str(tokenizer.init_kwargs.get("vocab_file"))
        if tokenizer.eos_token is None and vocabulary.endswith("tekken.json"):
            # That file is all there is, and only this way to read it names the special tokens.
            tokenizer = convert_tekken_tokenizer(vocabulary)
            if not tokenizer.chat_template:
                raise OutriderError(
                    f"{self.base} has no chat template: install mistral-common, which writes one"
                )
        return ChatFormat(tokenizer, [end_ids] if isinstance(end_ids, int) else end_ids or [], self.template)

    def skeleton(self) -> Any:
        """Return the base network with no storage, which needs only its config."""
        with loading(self.base), torch.device("meta"):
            return AutoModelForCausalLM.from_config(self.config, trust_remote_code=False)

    def _stretch(self, config: Any, yarn: Yarn) -> None:
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") not in ("default", "yarn"):
            raise OutriderError(f"{self.base} has no plain rotary positions to stretch: leave out [yarn]")
        own = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        original = yarn.original_window or own
        config.max_position_embeddings = int(yarn.factor * original)
        stretched = {"rope_type": "yarn", "factor": yarn.factor, "original_max_position_embeddings": original}
        config.rope_parameters = rope | stretched


class ModelInfo(ModelSource):
    """All that is known of a model without its weights, for one that a server runs."""

    def __init__(
        self, source: str, yarn: Yarn | None = None, template: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(source, yarn, template)
        with loading(source):
            try:
                generation = GenerationConfig.from_pretrained(self.base)
            except OSError:
                generation = GenerationConfig.from_model_config(self.config)
            self.format = self.chat_format(generation.eos_token_id)
            self.vocabulary_size: int = self.config.get_text_config().vocab_size

    @cached_property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        return linear_layers(self.skeleton())


def linear_layers(network: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """Return the widths in and out of each layer that LoRA can adapt."""
    layers = {}
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear):
            layers[name] = module.in_features, module.out_features
        elif isinstance(module, Conv1D):
            layers[name] = module.nx, module.nf
    return layers


def adapter_metadata(folder: Path) -> dict[str, str]:
    with safetensors.safe_open(folder / ADAPTER_WEIGHTS, "pt") as file:
        return file.metadata() or {}


@contextmanager
def loading(source: str | Path) -> Iterator[None]:
    """Turn any failure to load a model into one line."""
    try:
        yield
    except OutriderError:
        raise
    except torch.OutOfMemoryError:
        raise OutriderError(
            f"the model {str(source)!r} does not fit in the card's free memory: "
            'choose a smaller one, precision "4bit", or another card with `device` or OUTRIDER_DEVICE'
        ) from None
    except Exception as error:  # Transformers, the hub and safetensors each raise their own kinds.
        raise OutriderError(
            f"can't load the model {str(source)!r}: give a hub name, a model folder or a trained run "
            f"({explain(error)[:200]})"
        ) from None


def _trained_folder(source: Path) -> Path | None:
    """Return the folder of the source's adapter, or of the whole model that a run has kept."""
    for folder in source, source / "adapter":
        if (folder / ADAPTER_CONFIG).is_file():
            return folder
    if not (source / "run.json").is_file():
        return None
    if not (source / "adapter" / MODEL_CONFIG).is_file():
        raise OutriderError(f"the run {source} has no trained model yet: train or resume it first")
    return source / "adapter"
