"""A task: what the agent is told, and what only its environment knows."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from outrider.core.messages import Message, Text


class Task(BaseModel):
    """One problem. The policy sees `prompt` and nothing else.

    Results are broken down by `topic`. Tasks that share a `cluster`, such as questions about one
    document, are related, so intervals resample them together.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    id: str = Field(min_length=1)
    prompt: Text | list[Message]
    hidden: dict[str, Any] = Field(default_factory=dict, repr=False)
    topic: str | None = None
    cluster: str | None = None


def prompt_text(task: Task) -> str:
    return task.prompt if isinstance(task.prompt, str) else "\n".join(m.content for m in task.prompt)
