"""Backtracking: where a whole group has failed, go back to one token and choose what was not tried there.

A model that is sure of a wrong choice samples it every time, so more rollouts only repeat the failure.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from outrider.core.episode import Episode, Span
from outrider.inference.engine import Engine
from outrider.inference.policy import Completion, Detour, Sampling, TokenPolicy

_LEAST_UNTRIED = 1e-3
"""A smaller probability of another token is mostly rounding."""
_LEAST_REACH = 1e-9
"""The places before this hold more, so the rest of a long reply is not read."""

Route = Sequence[tuple[int, Detour]]
"""The replies to repeat and then the one to leave, each with the hash of its prompt."""


@dataclass(slots=True)
class _Choice:
    """A place where some of a group's episodes sampled a token, and the first `replies` that came there."""

    replies: Sequence[tuple[int, Span]]
    offset: int
    reach: float
    """The probability of the choices that lead here."""
    tried: dict[int, float] = field(default_factory=dict)

    @property
    def untried(self) -> float:
        return 1 - sum(self.tried.values())

    def route(self) -> Route:
        *earlier, (prompt, span) = self.replies
        repeated = [(before, _start_of(reply, len(reply.ids))) for before, reply in earlier]
        return [*repeated, (prompt, _start_of(span, self.offset)._replace(barred=tuple(self.tried)))]


def untried_routes(group: Sequence[Episode], count: int) -> list[Route]:
    """Lead to the places that hold the most probability which the group has left unexplored, in order."""
    choices = (each for each in _choices(group) if each.untried >= _LEAST_UNTRIED)
    return [each.route() for each in heapq.nlargest(count, choices, lambda each: each.reach * each.untried)]


def _choices(group: Sequence[Episode]) -> Iterable[_Choice]:
    """A place is known by its whole history, since an environment may show the same prompt twice."""
    choices: dict[int, _Choice] = {}
    for episode in group:
        reach, history, replies = 1.0, 0, list[tuple[int, Span]]()
        for prompt, span in _replies(episode):
            history, replies = hash((history, prompt)), [*replies, (prompt, span)]
            for offset, (token, logprob) in enumerate(zip(span.ids, span.logprobs or (), strict=True)):
                if reach < _LEAST_REACH:
                    break
                choice = choices.setdefault(history, _Choice(replies, offset, reach))
                choice.tried[token] = math.exp(logprob or 0.0)
                reach, history = reach * choice.tried[token], hash((history, token))
    return choices.values()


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

    def __init__(self, engine: Engine, route: Route) -> None:
        self._engine, self._route, self.model = engine, deque(route), engine.model
        self.format, self.window, self.number_format = engine.format, engine.window, engine.number_format

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        if self._route and self._route[0][0] == hash(tuple(prompt)):
            sampling = replace(sampling, detour=self._route.popleft()[1])
        else:
            self._route.clear()
        return await self._engine.generate(prompt, sampling)

    async def logprobs(self, prompt: Sequence[int], continuation: Sequence[int]) -> list[float]:
        return await self._engine.logprobs(prompt, continuation)
