"""The limits on one episode, and how its replies are sampled. Every limit is finite."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """Settings that refuse an unknown key and a number that is not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Limits(Settings):
    """`max_turns` and `max_reply_tokens` default to the environment's own."""

    max_turns: int | None = Field(default=None, ge=1)
    max_reply_tokens: int | None = Field(default=None, ge=1)
    max_context_tokens: int = Field(default=8192, ge=2)
    max_calls_per_turn: int = Field(default=16, ge=1)
    max_result_chars: int = Field(default=100_000, ge=1)
    tool_timeout: float = Field(default=120.0, gt=0)
    episode_timeout: float = Field(default=3600.0, gt=0)
    stop: tuple[str, ...] = ()

    def identity(self) -> dict[str, Any]:
        """Leave out the timeouts: they decide which episodes fail, and not what any episode earns."""
        return self.model_dump(mode="json", exclude={"tool_timeout", "episode_timeout"})
