"""Prompt-lookup drafting: guess that a reply goes on as an earlier stretch of its own context did.

A pass computes the guessed tokens too, and each is kept only if sampling gives that very token. So drafts
change what is sampled by rounding alone. They pay on a CPU, where a pass of few rows waits for its weights.
"""

from collections.abc import Sequence, Set
from itertools import takewhile
from typing import NamedTuple

_LONGEST_MATCH, _LONGEST_DRAFT, _LOOKED_BACK = 6, 10, 2048
_PRIOR_TRIES = 4
_MOST_ROWS = 256
# In rows of a pass: what the pass costs for its weights, and what each reply costs for reading its keys.
_PASS_COST, _REPLY_COST = 8, 0.7


class Guess(NamedTuple):
    """The tokens that followed an earlier place where the last `matched` tokens stood."""

    tokens: Sequence[int] = ()
    matched: int = 0


class Drafter:
    """Learns how often a match of each length goes on, so a model that doesn't copy gets no drafts."""

    def __init__(self, end_ids: Set[int]) -> None:
        self._end_ids = end_ids
        self._hits = [_PRIOR_TRIES * matched / (matched + 2) for matched in range(_LONGEST_MATCH + 1)]
        self._tries = [_PRIOR_TRIES] * (_LONGEST_MATCH + 1)

    def guess(self, context: Sequence[int]) -> Guess:
        recent, matched, start = context[-_LOOKED_BACK:], 0, len(context)
        text = "".join(map(chr, recent))
        while matched < _LONGEST_MATCH and (at := text.rfind(text[-matched - 1 :], 0, -1)) >= 0:
            matched, start = matched + 1, at + matched + 1
        following = recent[start : start + _LONGEST_DRAFT]
        return Guess(list(takewhile(lambda token: token not in self._end_ids, following)), matched)

    def draft(self, guess: Guess, replies: int) -> Sequence[int]:
        """Keep as much of the guess as should save more than it wastes, in a pass of so many replies."""
        chance, needed = 1.0, 1 / (1 + _REPLY_COST + _PASS_COST / replies)
        tokens = guess.tokens[: max(0, _MOST_ROWS // replies - 1)]
        for place in range(len(tokens)):
            matched = min(guess.matched + place, _LONGEST_MATCH)
            if (chance := chance * self._hits[matched] / self._tries[matched]) < needed:
                return tokens[:place]
        return tokens

    def observe(self, guess: Guess, sampled: Sequence[int]) -> None:
        """Hear what followed a guess, whether or not it was drafted."""
        for place, (guessed, token) in enumerate(zip(guess.tokens, sampled, strict=False)):
            matched = min(guess.matched + place, _LONGEST_MATCH)
            self._tries[matched] += 1
            self._hits[matched] += guessed == token
