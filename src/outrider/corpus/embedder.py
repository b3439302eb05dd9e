"""Text into unit vectors, with all-MiniLM-L6-v2. The one module of the corpus that loads torch."""

import threading
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from outrider.core.errors import OutriderError, explain
from outrider.precision import best_dtype

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_MAX_TOKENS = 256
_BATCH = 16
_loading = threading.Lock()


class Embedder:
    def __init__(self) -> None:
        disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
            self._model = AutoModel.from_pretrained(MODEL, dtype=best_dtype(), use_safetensors=True).eval()
        except (OSError, ValueError) as error:
            raise OutriderError(
                f"can't load {MODEL} ({explain(error)}): connect to the model hub, or use --no-semantic"
            ) from None
        # A tokenizer keeps its padding settings between calls, and one pass already uses every core.
        self._lock = threading.Lock()

    def embed(self, texts: list[str]) -> NDArray[np.float32]:
        with self._lock, torch.inference_mode():
            tokens = self._tokenizer(texts, truncation=True, max_length=_MAX_TOKENS)["input_ids"]
            # Neighbours in length need little padding.
            order = sorted(range(len(texts)), key=lambda at: len(tokens[at]))
            vectors = np.empty((len(texts), self._model.config.hidden_size), np.float32)
            for start in range(0, len(order), _BATCH):
                rows = order[start : start + _BATCH]
                batch = self._tokenizer.pad({"input_ids": [tokens[at] for at in rows]}, return_tensors="pt")
                states = self._model(**batch).last_hidden_state.float()
                # Once normalised, the sum over tokens is their mean.
                sums = (states * batch["attention_mask"].unsqueeze(-1)).sum(dim=1)
                vectors[rows] = torch.nn.functional.normalize(sums, dim=-1).numpy()
            return vectors


def shared_embedder() -> Embedder:
    """Load the model once for the process, however many threads ask at once."""
    with _loading:
        return _load()


_load = cache(Embedder)
