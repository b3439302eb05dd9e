"""Telling whether a server still has the weights that it had: it must give the same reply to one prompt."""

from collections.abc import Sequence
from statistics import fmean

from outrider.inference.backend import TokenBackend, Weights
from outrider.inference.policy import Sampling

Witness = Sequence[tuple[int, float | None]]
"""A greedy reply's tokens, each with its log-probability."""
# What follows is uncertain, and so depends on the weights.
PROMPT = "Some unrelated words, picked at random:"
TOLERANCE = 0.1
"""Well above what rounding in 16 bits does to the mean."""
_TOKENS = 6


async def take_witness(backend: TokenBackend, prompt: Sequence[int]) -> Witness:
    """Ask the base weights, with no adapter, and under a new salt so that no cache answers."""
    reply = await backend.generate(prompt, Sampling(0.0, _TOKENS), Weights(replaced=True))
    return list(zip(reply.ids, reply.logprobs or (), strict=False))


def distance(first: Witness, second: Witness) -> float:
    """Rounding may swap two tokens that are nearly tied, so a parting of ways proves nothing by itself."""
    gaps = []
    for (one, ones), (other, others) in zip(first, second, strict=False):
        if ones is not None and others is not None:
            gaps.append(abs(ones - others))
        if one != other:
            break
    return fmean(gaps or [0])
