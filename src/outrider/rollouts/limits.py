"""The limits on one episode, and how its replies are sampled. Every limit is finite."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from outrider.core.settings import Settings


class Limits(Settings):
    """`max_turns` and `max_reply_tokens` default to the environment's own.

    When the context is nearly full, `context` stops, drops old results, or has the policy write a summary.
    With `candidates` above 1, that many replies are sampled at each state, and an oracle picks among them.
    """

    max_turns: int | None = Field(default=None, ge=1)
    max_reply_tokens: int | None = Field(default=None, ge=1)
    max_context_tokens: int = Field(default=8192, ge=2)
    context: Literal["stop", "drop", "summary"] = "stop"
    max_calls_per_turn: int = Field(default=16, ge=1)
    max_result_chars: int = Field(default=100_000, ge=1)
    tool_timeout: float = Field(default=120.0, gt=0)
    episode_timeout: float = Field(default=3600.0, gt=0)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    candidates: int = Field(default=1, ge=1, le=256)

    @field_validator("stop", mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        """Take one string, or a JSON list as `--set` gives it."""
        if not isinstance(value, str):
            return value
        return json.loads(value) if value.startswith('["') else [value]

    def identity(self) -> dict[str, Any]:
        """Leave out the timeouts: they decide which episodes fail, and not what any episode earns."""
        return self.model_dump(mode="json", exclude={"tool_timeout", "episode_timeout"})

    def unaided(self) -> Self:
        """Return these limits with no oracle to pick moves, as measuring or using a model needs."""
        return self.model_copy(update={"candidates": 1})
