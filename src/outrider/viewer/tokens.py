"""An episode's tokens, branch by branch, as the trainer sees them."""

import json
import math
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from outrider.core.episode import Span
from outrider.viewer.background import Background, BackgroundResult
from outrider.viewer.runs import ShownRun

MOST_SINGLE_TOKENS = 6000
"""Past this many, sampled spans are shown whole, without a chance for each token."""
_SHADES = 0.1, 0.5, 0.9
_ADAPTER_CONFIG = "adapter/adapter_config.json"


class Token(NamedTuple):
    """`shade` runs from 0, for a chance under a tenth, to 3. It is None where the back end gave no chance."""

    text: str
    label: str
    shade: int | None


@dataclass(frozen=True)
class ShownSpan:
    """A span, at index `at`. One that was `passed_over` is a candidate that the episode did not play."""

    at: int
    span: Span
    passed_over: bool
    text: str
    tokens: list[Token]


@dataclass
class TokenBranch:
    """It goes on from the first `shared` tokens of branch number `source`, or from nothing."""

    source: int | None
    shared: int
    stretches: list[ShownSpan] = field(default_factory=list)


def branches(spans: Sequence[Span], tokenizer: Tokenizer | None) -> list[TokenBranch]:
    """Show each span once. With no tokenizer, ids stand for the text."""
    found: list[TokenBranch] = []
    places: list[tuple[int, int]] = []
    room = MOST_SINGLE_TOKENS
    for at, span in enumerate(spans):
        source, shared = (None, 0) if span.parent is None else places[span.parent]
        if span.parent is None or (span.parent != at - 1 and not _are_rivals(spans[at - 1], span)):
            found.append(TokenBranch(source, shared))
        places.append((len(found), shared + len(span.ids)))
        room -= span.sampled * len(span.ids)
        known = tokenizer if all(0 <= id < 2**32 for id in span.ids) else None
        tokens = _tokens(span, known) if span.sampled and room >= 0 else []
        text = "" if tokens else known.decode(span.ids, False) if known else " ".join(map(str, span.ids))
        passed_over = at + 1 < len(spans) and _are_rivals(span, spans[at + 1])
        found[-1].stretches.append(ShownSpan(at, span, passed_over, text, tokens))
    return found


def tokenizer_of(run: ShownRun, background: Background) -> BackgroundResult[Tokenizer | None]:
    model = _base_model(run.parent or run)
    return background.recall(("tokenizer", model), None, lambda: _load(model))


def _tokens(span: Span, tokenizer: Tokenizer | None) -> list[Token]:
    tokens, stream = [], DecodeStream(skip_special_tokens=False)
    logprobs = [*(span.logprobs or ()), *[None] * len(span.ids)]
    for id, logprob in zip(span.ids, logprobs, strict=False):
        text = stream.step(tokenizer, id) or "" if tokenizer else f"{id} "
        if logprob is None:
            tokens.append(Token(text, f"id {id}", None))
        else:
            chance = math.exp(min(0, logprob))
            tokens.append(Token(text, f"id {id}, chance {chance:.3g}", bisect(_SHADES, chance)))
    return tokens


def _are_rivals(first: Span, second: Span) -> bool:
    return first.sampled and second.sampled and first.parent == second.parent


def _base_model(run: ShownRun) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        if run.holds(_ADAPTER_CONFIG):
            return str(json.loads((run.folder / _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"])
    return run.manifest.model


@lru_cache(maxsize=2)
def _load(model: str) -> Tokenizer | None:
    """Read the model's `tokenizer.json` from its folder or the hub's cache. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError, LookupError, TypeError):
        # An evaluation of a run names that run.
        model = json.loads(Path(model, _ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
    with suppress(OSError, ValueError):
        local = Path(model, "tokenizer.json")
        file = str(local) if local.is_file() else try_to_load_from_cache(model, "tokenizer.json")
        return Tokenizer.from_file(file) if isinstance(file, str) else None
    return None
