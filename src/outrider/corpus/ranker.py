"""The ranker: a cross-encoder, which reads a query and a passage together and scores their fit."""

from pathlib import Path

from tokenizers import Encoding
from transformers import AutoModelForSequenceClassification

from outrider.core.errors import OutriderError
from outrider.corpus.encoder import Encoder, remembering

_PAIR_TOKENS, _QUERY_TOKENS = 320, 96


class Ranker:
    def __init__(self, name: str | Path, *, tunable: bool = False) -> None:
        self.encoder = Encoder(AutoModelForSequenceClassification, name, tunable=tunable)
        if self.encoder.has_new_head or self.encoder.model.config.num_labels != 1:
            raise OutriderError(f"{name} is not a ranker: name a cross-encoder that gives one score")
        self.score = remembering(self._score)

    def encode(self, query: str, text: str) -> Encoding:
        return self.encoder.encode(query, text, tokens=_PAIR_TOKENS, first_tokens=_QUERY_TOKENS)

    def _score(self, query: str, texts: list[str]) -> list[float]:
        """Return logits. Once the ranker is tuned, 0 is even odds that a text holds the evidence."""
        encodings = [self.encode(query, text) for text in texts]
        return [float(row) for row in self.encoder.run(encodings, lambda output: output.logits[:, 0])]
