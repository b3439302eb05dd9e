"""The tokens that a grammar allows next. The sampler and the trainer both ask here, so they agree."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from outrider.core.errors import OutriderError, PolicyError
from outrider.devices import to_device
from outrider.models.chat.template import ChatFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Matcher:
    """Follows one reply through a grammar. Where only one text can follow, it allows its usual tokens."""

    def __init__(self, format: ChatFormat, grammar: str) -> None:
        self._matcher = _compiled(format, grammar).deep_copy()

    def allowed(self) -> bytes:
        """Return a bit for each token of the vocabulary."""
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise PolicyError(f"the reply can't be constrained: {_cause(self._matcher)}")
        return bits

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)


def restrict(logits: Tensor, allowed: Sequence[bytes | None]) -> Tensor:
    """Rule out the tokens that each row may not have. A row with None is free."""
    distinct = {bits: at for at, bits in enumerate(dict.fromkeys(allowed))}
    is_barred = np.zeros((len(distinct), logits.shape[1]), dtype=bool)
    for bits, at in distinct.items():
        if bits is not None:
            # A head may have more rows than the tokenizer has tokens. Those are padded with zeros.
            is_barred[at] = np.unpackbits(np.frombuffer(bits, np.uint8), None, logits.shape[1], "little") == 0
    rows = to_device([distinct[bits] for bits in allowed], logits.device)
    return logits.masked_fill(torch.from_numpy(is_barred).to(logits.device)[rows], -torch.inf)


@lru_cache(maxsize=256)
def _compiled(format: ChatFormat, grammar: str) -> "LLMatcher":
    from llguidance import LLMatcher

    matcher = LLMatcher(_vocabulary(format), grammar, log_level=0)
    if matcher.is_error():
        raise OutriderError(f"the tools and the answer can't be made a grammar: {_cause(matcher)}")
    return matcher


@lru_cache(maxsize=4)
def _vocabulary(format: ChatFormat) -> "LLTokenizer":
    from llguidance import LLTokenizer

    described = json.loads(format.tokenizer.backend_tokenizer.to_str())
    for token in described["added_tokens"]:
        token["special"] |= token["content"] in format.controls
    try:
        return LLTokenizer(
            json.dumps(described | {"padding": None, "truncation": None}), eos_token=format.end_id
        )
    except ValueError as error:
        raise OutriderError(f"this model's tokenizer can't be constrained: {error}") from None


def _cause(matcher: "LLMatcher") -> str:
    return " ".join(matcher.get_error().split())[:300]
