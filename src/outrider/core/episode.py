"""The record of one rollout: its messages, its tokens, why it stopped and what it earned."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from outrider.core.messages import Message, Text, ToolCall


class Reward(BaseModel):
    """An episode's score. Training follows `value`; reports count `success`.

    `parts` names the terms of the value. `metrics` holds other measurements. Reports give the mean of
    each over the episodes that have it. `reasons` says in words why a part is as it is.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    value: float
    success: bool = False
    parts: dict[str, float] = Field(default_factory=dict)
    metrics: dict[str, float] = Field(default_factory=dict)
    # Left out when empty, since a client of the last release refuses a field that it doesn't know.
    reasons: dict[str, Text] = Field(default_factory=dict, exclude_if=lambda reasons: not reasons)

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, [self.value, *self.parts.values(), *self.metrics.values()]))


class Stop(StrEnum):
    """Why an episode ended."""

    # The agent's doing: scored.
    ANSWERED = "answered"
    FINISHED = "finished"
    TURN_LIMIT = "turn_limit"
    REPLY_LIMIT = "reply_limit"
    CONTEXT_LIMIT = "context_limit"
    # Failures: never scored.
    TIME_LIMIT = "time_limit"
    TOOL_TIMEOUT = "tool_timeout"
    ENVIRONMENT_ERROR = "environment_error"
    POLICY_ERROR = "policy_error"
    SCORE_ERROR = "score_error"


class Span(BaseModel):
    """Tokens that follow those of the span at index `parent`. Only a sampled span carries loss.

    A log-probability is None where the back end gave none, and that token carries no loss. Sampled
    spans with one parent are a state group: each has the oracle's `reward`, and the last was played.
    """

    model_config = ConfigDict(frozen=True)

    parent: int | None
    ids: list[int]
    sampled: bool = False
    logprobs: list[float | None] | None = None
    version: int | None = None
    reward: float | None = None
    grammar: str | None = None
    """With `rl.constrained`, the span's grammar. Its log-probabilities are among the tokens allowed."""


class Sampled(NamedTuple):
    """A token that carries loss: its place in a branch's ids, and the index of its span."""

    position: int
    logprob: float
    span: int


EventKind = Literal["setup", "model", "tool", "user", "score"]


@dataclass(slots=True)
class Event:
    """A timed part of an episode. `start` counts from the episode's, and `changes` are to its state."""

    kind: EventKind
    name: str
    start: float
    seconds: float
    changes: list[dict[str, Any]]
    queued: float = 0.0
    """The episode's waits in a service's queues so far, which `start` and `seconds` leave out."""
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Episode(BaseModel):
    """One rollout. A failed one has an `error` and no `reward`."""

    task_id: str
    sample: int = 0
    topic: str | None = None
    cluster: str | None = None
    messages: list[Message] = Field(default_factory=list)
    calls: list[ToolCall] = Field(default_factory=list)
    spans: list[Span] = Field(default_factory=list)
    trace: list[Event] = Field(default_factory=list)
    answer: Text | None = None
    stop: Stop = Stop.ANSWERED
    error: Text | None = None
    reward: Reward | None = None
    turns: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    @property
    def last_reply(self) -> Message:
        """The agent's latest message, or an empty one if it has not spoken."""
        replies = (message for message in reversed(self.messages) if message.role == "assistant")
        return next(replies, Message(role="assistant"))

    @property
    def replies(self) -> list[Message]:
        """The agent's messages. A prompt may hold assistant messages of its own, before these."""
        spoken = [message for message in self.messages if message.role == "assistant"]
        return spoken[len(spoken) - self.turns :]

    @property
    def bad_calls(self) -> int:
        """Count the calls that could not be run, and those whose timeout was the model's mistake."""
        return sum(call.error is not None for call in self.calls)

    def trained_branches(self) -> Iterator[tuple[list[int], list[Sampled]]]:
        """Yield each branch's ids, with the tokens in it that carry loss and are in no earlier branch.

        A branch with no such tokens is left out. A demonstration's tokens have a log-probability of 0.
        """
        trained: set[int] = set()
        for branch in self.branches():
            ids: list[int] = []
            tokens: list[Sampled] = []
            for index in branch:
                span = self.spans[index]
                if span.sampled and index not in trained:
                    trained.add(index)
                    pairs = zip(span.ids, span.logprobs or [0.0] * len(span.ids), strict=True)
                    tokens += (
                        Sampled(position, logprob, index)
                        for position, (_, logprob) in enumerate(pairs, len(ids))
                        if logprob is not None
                    )
                ids += span.ids
            if tokens:
                yield ids, tokens

    def branches(self) -> Iterator[list[int]]:
        """Yield the span indexes of each path from a root to a leaf."""
        parents = {span.parent for span in self.spans}
        for leaf in range(len(self.spans)):
            if leaf not in parents:
                path = [leaf]
                while (parent := self.spans[path[-1]].parent) is not None:
                    path.append(parent)
                yield path[::-1]
