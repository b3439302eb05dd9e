"""Playing a stored episode's replies through the loop again: to score them anew, or to give them tokens."""

import inspect
from collections.abc import Sequence
from itertools import takewhile, zip_longest
from operator import eq
from typing import TYPE_CHECKING, Any

from outrider.core.environment import Environment
from outrider.core.episode import Episode, Stop
from outrider.core.errors import ContextFullError, PolicyError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import ChatPolicy, Reply, Sampling
from outrider.rollouts.limits import Limits
from outrider.rollouts.loop import run_episode

if TYPE_CHECKING:
    from outrider.models.chat.template import ChatFormat

_GOES_ON = "it ended after message {}, and now goes on"
_LENGTH_LIMITS = Stop.REPLY_LIMIT, Stop.CONTEXT_LIMIT
_SHOWN_BEFORE, _SHOWN = 20, 80


class StoredReplies(ChatPolicy):
    # Otherwise a long episode would be asked for a summary, and give its next reply as one.
    needs_whole_history = True

    def __init__(
        self, stored: Episode, format: "ChatFormat | None" = None, window: int | None = None
    ) -> None:
        self._stored, self._replies, self.format, self.window = stored, stored.replies, format, window

    async def chat(
        self, messages: Sequence[Message], tools: Sequence[Tool], sampling: Sampling, *, must_answer: bool
    ) -> Reply:
        stored = self._stored
        if sampling.turn >= len(self._replies):
            raise ContextFullError if stored.stop is Stop.CONTEXT_LIMIT else PolicyError("no more replies")
        reply = self._replies[sampling.turn]
        went_unanswered = reply is stored.messages[-1]
        return Reply(reply, went_unanswered and (bool(reply.tool_calls) or stored.stop in _LENGTH_LIMITS))


async def score_again(
    environment: Environment, stored: Episode, limits: Limits
) -> tuple[Episode, str | None]:
    """Return the episode as it is scored now, and where it first departs from the stored one, if it does."""
    _show_record_to_score(environment, stored)
    episode = await run_episode(environment, StoredReplies(stored), limits.unaided(), 0.0)
    _restore_record(episode, stored)
    episode.seconds = stored.seconds
    if episode.error and episode.stop not in (Stop.POLICY_ERROR, Stop.SCORE_ERROR):
        return episode, None
    ran_out = _GOES_ON.format(len(stored.messages)) if episode.stop is Stop.POLICY_ERROR else None
    return episode, _divergence(stored.messages, episode.messages) or ran_out


def _show_record_to_score(environment: Environment, stored: Episode) -> None:
    """A reward may count tokens, and a replay samples none."""
    score: Any = environment.score

    def blocking(episode: Episode) -> Any:
        return score(_restore_record(episode, stored))

    async def awaiting(episode: Episode) -> Any:
        return await blocking(episode)

    vars(environment)["score"] = awaiting if inspect.iscoroutinefunction(score) else blocking


def _restore_record(episode: Episode, stored: Episode) -> Episode:
    episode.spans = stored.spans
    episode.prompt_tokens, episode.completion_tokens = stored.prompt_tokens, stored.completion_tokens
    if episode.stop in _LENGTH_LIMITS and stored.stop in _LENGTH_LIMITS:
        episode.stop = stored.stop
    return episode


def _divergence(stored: Sequence[Message], replayed: Sequence[Message]) -> str | None:
    for number, (was, now) in enumerate(zip_longest(stored, replayed), 1):
        if now is None:
            return f"it had {len(stored)} messages, and now ends after {len(replayed)}"
        if was is None:
            return _GOES_ON.format(len(stored))
        if (was.role, was.content) != (now.role, now.content):
            start = max(0, sum(takewhile(bool, map(eq, was.content, now.content))) - _SHOWN_BEFORE)
            old, new = (("…" if start else "") + each.content[start : start + _SHOWN] for each in (was, now))
            return f"message {number} ({was.role}) was {old!r}, and is now {new!r}"
    return None
