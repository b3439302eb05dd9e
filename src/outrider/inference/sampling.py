"""From logits to tokens. A row that several replies share is turned into probabilities once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.core.errors import PolicyError
from outrider.devices import to_device

_STRETCH = 128


class Draw(NamedTuple):
    """`chance` is uniform between 0 and 1. Temperature 0 is greedy, and reports as 1."""

    row: int
    temperature: float
    chance: float


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """Pick a token for each draw, and give its log-probability. All reach the host in one transfer."""
    device, kinds = logits.device, {draw.temperature for draw in draws}
    places = [draw.row for draw in draws]
    if kinds - {0, 1}:
        distinct: dict[tuple[int, float], int] = {}
        places = [distinct.setdefault((row, heat or 1), len(distinct)) for row, heat, _ in draws]
        sources, temperatures = to_device(list(distinct), device, torch.float32).T
        logits = logits[sources.long()] / temperatures[:, None]
    rows, logprobs = to_device(places, device), logits.log_softmax(-1, dtype=torch.float32)
    _, temperatures, chances = to_device(draws, device, torch.float32).T
    tokens = logprobs.argmax(-1)[rows] if kinds == {0} else _draw(logprobs.exp(), rows, 1 - chances[:, None])
    if 0 in kinds and len(kinds) > 1:
        tokens = torch.where(temperatures == 0, logprobs.argmax(-1)[rows], tokens)
    found = torch.stack([tokens.float(), logprobs[rows, tokens]], 1).tolist()
    if not all(math.isfinite(logprob) for _, logprob in found):
        raise PolicyError("the model's output is not finite")
    return [(int(token), logprob) for token, logprob in found]


def sample_except(
    logits: Tensor, draws: Sequence[Draw], barred: Sequence[Sequence[int]]
) -> list[tuple[int, float]]:
    """Pick from each row a token that is not barred, if it has one. Log-probabilities are among them all."""
    _, temperatures, chances = to_device(draws, logits.device, torch.float32).T
    logprobs = (logits / temperatures[:, None]).log_softmax(-1, dtype=torch.float32)
    rows, tokens = to_device([(at, each) for at, own in enumerate(barred) for each in own], logits.device).T
    # Finite, so that a row whose grammar allows nothing else still has a token.
    others = logprobs.index_put((rows, tokens), logprobs.new_tensor(-1e4)).softmax(-1)
    every = torch.arange(len(draws), device=logits.device)
    picked = _draw(others, every, 1 - chances[:, None])
    return list(zip(picked.tolist(), logprobs[every, picked].tolist(), strict=True))


def _draw(probabilities: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """Find where each row's running sum reaches its share: first the stretch, since long sums are slow."""
    vocabulary = probabilities.shape[1]
    if vocabulary % _STRETCH:
        probabilities = torch.nn.functional.pad(probabilities, (0, -vocabulary % _STRETCH))
    stretches = probabilities.view(len(probabilities), -1, _STRETCH)
    stretch, shares = _reach(stretches.sum(-1)[rows], shares)
    place, _ = _reach(stretches[rows, stretch[:, 0]], shares)
    return (stretch * _STRETCH + place)[:, 0].clamp(max=vocabulary - 1)


def _reach(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first weight at which each row has that share of its total, and the share of that weight."""
    sums = weights.cumsum(-1)
    goal = shares.clamp(1e-9, 1) * sums[:, -1:]
    # A card adds in parallel, so its sums may rise by a rounding where a weight is 0.
    index = ((sums >= goal) & (weights > 0)).byte().argmax(-1, keepdim=True)
    return index, 1 - (sums.gather(1, index) - goal) / weights.gather(1, index)
