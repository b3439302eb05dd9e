"""Backtracking: where a whole group has failed, go back to one token and choose what was not tried there.

A model that is sure of a wrong choice samples it every time, so more rollouts only repeat the failure.
"""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from outrider.core.episode import Episode, Span
from outrider.inference.policy import Completion, Detour, Sampling, TokenPolicy

_LEAST_UNTRIED = 1e-3
"""A smaller probability of another token is mostly rounding."""

Route = Mapping[int, Detour]
"""By the hash of each prompt: the replies to repeat, and then the one to leave."""


@dataclass(slots=True)
class _Choice:
    """A place where some of a group's episodes sampled a token, and the first `replies` that came there."""

    replies: Sequence[tuple[int, Span]]
    offset: int
    reach: float
    """The probability of the choices that lead here."""
    tried: dict[int, float] = field(default_factory=dict)
    after: dict[int, "_Choice"] = field(default_factory=dict)

    @property
    def untried(self) -> float:
        return 1 - sum(self.tried.values())

    def route(self) -> Route:
        *earlier, (prompt, span) = self.replies
        repeated = {before: _start_of(reply, len(reply.ids)) for before, reply in earlier}
        return repeated | {prompt: _start_of(span, self.offset)._replace(barred=tuple(self.tried))}


def untried_routes(group: Sequence[Episode], count: int) -> list[Route]:
    """Lead to the places that hold the most probability which the group has left unexplored, in order."""
    choices = (each for each in _choices(group) if each.untried >= _LEAST_UNTRIED)
    return [each.route() for each in heapq.nlargest(count, choices, lambda each: each.reach * each.untried)]


def _choices(group: Sequence[Episode]) -> list[_Choice]:
    openings: dict[int, _Choice] = {}
    choices = []
    for episode in group:
        reach, replies = 1.0, list[tuple[int, Span]]()
        for prompt, span in _replies(episode):
            known, key, replies = openings, prompt, [*replies, (prompt, span)]
            for offset, (token, logprob) in enumerate(zip(span.ids, span.logprobs or (), strict=True)):
                if key not in known:
                    known[key] = _Choice(replies, offset, reach)
                    choices.append(known[key])
                chance = known[key].tried[token] = math.exp(logprob or 0.0)
                reach, known, key = reach * chance, known[key].after, token
    return choices


def _replies(episode: Episode) -> Iterator[tuple[int, Span]]:
    """Yield each sampled span, with the hash of its prompt."""
    paths: list[tuple[int, ...]] = []
    for span in episode.spans:
        prompt = () if span.parent is None else paths[span.parent]
        paths.append((*prompt, *span.ids))
        if span.sampled:
            yield hash(prompt), span


def _start_of(span: Span, length: int) -> Detour:
    return Detour(tuple(span.ids[:length]), tuple((span.logprobs or ())[:length]))


class Backtracker(TokenPolicy):
    """Follows a route. Past its end, or once the environment answers otherwise, the model samples freely."""

    def __init__(self, engine: TokenPolicy, route: Route) -> None:
        self._engine, self._route = engine, route
        self.format, self.window, self.number_format = engine.format, engine.window, engine.number_format

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        detour = self._route.get(hash(tuple(prompt)))
        return await self._engine.generate(prompt, replace(sampling, detour=detour))

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        return await self._engine.logprobs(prompt, continuation)
