"""Text into unit vectors."""

import threading
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from transformers import AutoModel

from outrider.corpus.encoder import Encoder
from outrider.corpus.language import models_for

_MAX_TOKENS = 254
_loading = threading.Lock()


class Embedder:
    def __init__(self, name: str) -> None:
        self.encoder = Encoder(AutoModel, name)
        self.embed_query = lru_cache(maxsize=16_384)(lambda query: self.embed([query])[0])

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        encodings = [self.encoder.encode(text, tokens=_MAX_TOKENS) for text in texts]
        states = self.encoder.run(encodings, lambda output: output.last_hidden_state)
        # Once normalised, the sum over tokens is their mean.
        sums = np.stack(
            [row[: len(each)].numpy().sum(0) for row, each in zip(states, encodings, strict=True)]
        )
        vectors: NDArray[np.float32] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return vectors


def shared_embedder(language: str) -> Embedder:
    """Load a language's model once for the process, however many threads ask at once."""
    with _loading:
        return _load(models_for(language).embedder)


_load = cache(Embedder)
