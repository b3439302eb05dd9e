"""What is known of a model without its weights: its tokenizer, its window and its layers' shapes."""

import json
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.pytorch_utils import Conv1D

from outrider.policies.model import ADAPTER_CONFIG, find_adapter, loading
from outrider.policies.template import ChatFormat


class Blueprint:
    """Takes the sources that `LanguageModel` takes. `adapter` is the source's own, if it has one."""

    def __init__(self, source: str) -> None:
        self.adapter = find_adapter(Path(source))
        with loading(source):
            self.base = source
            if self.adapter:
                self.base = json.loads((self.adapter / ADAPTER_CONFIG).read_bytes())[
                    "base_model_name_or_path"
                ]
            self._config = AutoConfig.from_pretrained(self.base, trust_remote_code=False)
            try:
                generation = GenerationConfig.from_pretrained(self.base)
            except OSError:
                generation = GenerationConfig.from_model_config(self._config)
            end_ids = generation.eos_token_id or []
            tokenizer = AutoTokenizer.from_pretrained(self.base, trust_remote_code=False)
            self.format = ChatFormat(tokenizer, [end_ids] if isinstance(end_ids, int) else end_ids)
            text = self._config.get_text_config()
            self.window: int | None = getattr(text, "max_position_embeddings", None)
            self.vocabulary_size: int = text.vocab_size

    @cached_property
    def linear_layers(self) -> dict[str, tuple[int, int]]:
        """Return the widths in and out of each layer that LoRA can adapt, from a network with no storage."""
        with loading(self.base), torch.device("meta"):
            network = AutoModelForCausalLM.from_config(self._config, trust_remote_code=False)
        layers = {}
        for name, module in network.named_modules():
            if isinstance(module, torch.nn.Linear):
                layers[name] = module.in_features, module.out_features
            elif isinstance(module, Conv1D):
                layers[name] = module.nx, module.nf
        return layers
