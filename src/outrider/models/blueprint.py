"""What is known of a model without its weights: its tokenizer, its window and its layers' shapes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D

from outrider.models.origin import Origin, Yarn, loading


class ModelInfo:
    """Takes the sources that `LanguageModel` takes. `adapter` is the source's own, if it has one."""

    def __init__(
        self, source: str, yarn: Yarn | None = None, template: Mapping[str, Any] | None = None
    ) -> None:
        origin = Origin(source, yarn, template)
        self.skeleton = origin.skeleton
        self.adapter, self.base, self.window = origin.adapter, origin.base, origin.window
        with loading(source):
            try:
                generation = GenerationConfig.from_pretrained(self.base)
            except OSError:
                generation = GenerationConfig.from_model_config(origin.config)
            self.format = origin.chat_format(generation.eos_token_id)
            self.vocabulary_size: int = origin.config.get_text_config().vocab_size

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
