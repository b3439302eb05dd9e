"""The log-probabilities of given tokens under the embedded model.

The episodes of a group ask about nearly the same prompts, so keys and values are kept. Prompts are always
cut into the same blocks, which makes a result the same to the bit whatever was asked before it.
"""

from collections import OrderedDict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from outrider.models.attention import Layer, attend_causally
from outrider.models.model import LanguageModel

BLOCK_TOKENS, _CARD_BLOCK_TOKENS = 64, 512
_CACHE_BYTES = 128 << 20

_Block = dict[int, tuple[Tensor, Tensor]]
"""One block's keys and values, by layer."""
_Blocks = OrderedDict[tuple[int, ...], _Block]
"""By all the tokens up to each block's end, with the longest unused first."""
_caches: WeakKeyDictionary[LanguageModel, tuple[int, _Blocks]] = WeakKeyDictionary()


@torch.no_grad()
def continuation_logprobs(
    model: LanguageModel, prompt: Sequence[int], continuation: Sequence[int]
) -> list[float]:
    """Return each token's log-probability at temperature 1. Call it on the thread that runs the model."""
    ids, first = [*prompt, *continuation[:-1]], len(prompt) - 1
    size = _CARD_BLOCK_TOKENS if model.device.type == "cuda" else BLOCK_TOKENS
    past = _whole_blocks(model, ids[:first], size) if model.shares_prefixes else []
    start = len(past) * size
    keep = range(first - start, len(ids) - start)
    logits = model.logits(ids[start:], range(start, len(ids)), keep, _After(past))
    return (
        logits.float()
        .log_softmax(-1)
        .gather(-1, torch.tensor(continuation, device=model.device)[:, None])[:, 0]
        .tolist()
    )


def _whole_blocks(model: LanguageModel, ids: Sequence[int], size: int) -> list[_Block]:
    if model not in _caches or _caches[model][0] != model.revision:
        _caches[model] = model.revision, OrderedDict()
    cache, past = _caches[model][1], list[_Block]()
    for end in range(size, len(ids) + 1, size):
        if (key := tuple(ids[:end])) not in cache:
            plan, start = _After(past), end - size
            model.logits(ids[start:end], range(start, end), [0], plan)
            cache[key] = plan.block
        cache.move_to_end(key)
        past.append(cache[key])
    block_bytes = sum(keys.nbytes + values.nbytes for keys, values in past[0].values()) if past else 0
    while len(cache) * block_bytes > _CACHE_BYTES * size // BLOCK_TOKENS:
        cache.popitem(last=False)
    return past


class _After:
    """Attends to earlier blocks and then causally, and keeps this block's keys and values."""

    def __init__(self, past: Sequence[_Block]) -> None:
        self._past = past
        self.block: _Block = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> None:
        self.block[layer.number] = key.clone(), value.clone()
        pairs = [block[layer.number] for block in (*self._past, self.block)]
        keys, values = (torch.cat(parts, dim=1) for parts in zip(*pairs, strict=True))
        attend_causally(layer, query.contiguous(), keys, values, output)
