"""The limits on one episode, and how its replies are sampled. Every limit is finite."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from outrider.core.settings import Settings


class Limits(Settings):
    """The limits on one episode."""

    max_turns: int | None = Field(default=None, ge=1)
    """The replies that the agent gets. By default it is the environment's own, which is usually 20."""
    max_reply_tokens: int | None = Field(default=None, ge=1)
    """The length of one reply. By default it is the environment's own, usually 512, plus 32 for a template
    with tool calling and 1,024 for one that reasons. A chat endpoint keeps its own default."""
    max_context_tokens: int = Field(default=8192, ge=2)
    """The length of the whole context, or the model's window if that is smaller."""
    context: Literal["stop", "drop", "summary"] = "stop"
    """At a full context: end the episode, drop old tool results, or have the model write a summary."""
    max_calls_per_turn: int = Field(default=16, ge=1)
    """Tool calls in one reply. The model is told if it makes more."""
    max_result_chars: int = Field(default=100_000, ge=1)
    """The length of one tool result. A longer one is cut, and says so."""
    tool_timeout: float = Field(default=120.0, gt=0)
    """Seconds for each tool call, set-up or score."""
    episode_timeout: float = Field(default=3600.0, gt=0)
    """Seconds for the whole episode."""
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Strings at which a reply ends."""
    candidates: int = Field(default=1, ge=1, le=256)
    """The replies that are sampled at each state for `rl.process_rewards`, which makes the default 4."""

    @field_validator("stop", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Take one string, or a JSON list as `--set` gives it."""
        if not isinstance(value, str):
            return value
        return json.loads(value) if value.startswith('["') else [value]

    def identity(self) -> dict[str, Any]:
        """Leave out the timeouts: they decide which episodes fail, and not what any episode earns."""
        return self.model_dump(
            mode="json", include=Limits.model_fields.keys() - {"tool_timeout", "episode_timeout"}
        )

    def unaided(self) -> Self:
        """Return these limits with no oracle to pick moves, as measuring or using a model needs."""
        return self.model_copy(update={"candidates": 1})


class ConstrainedLimits(Limits):
    """The limits of an RL step with `rl.constrained`: each reply is one valid call, or an answer."""

    min_calls: int
    """This many replies must be calls, before one may be an answer."""
