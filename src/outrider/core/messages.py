"""A conversation, apart from any model's tokens or any API's wire format."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema


def encodable(value: Any) -> Any:
    """Replace lone surrogates, which neither a tokenizer nor a JSON store accepts."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {encodable(key): encodable(item) for key, item in value.items()}
    return [encodable(item) for item in value] if isinstance(value, list) else value


json_text = json.JSONEncoder(ensure_ascii=False).encode
"""Write JSON as a model reads it. `json.dumps` would make an encoder for each call."""
Encodable = BeforeValidator(encodable)
Text = Annotated[str, Encodable]
# What a provider sent and must be sent again, such as a thought's signature, as JSON. It is never stored.
HandBack = Annotated[SkipJsonSchema[str], Field(exclude=True, repr=False)]


class ToolCall(BaseModel):
    """One call by the agent. `error` says why it could not be run, if so."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Text
    arguments: Annotated[dict[str, Any], Encodable] = {}
    id: Text = ""
    error: Text | None = None
    hand_back: HandBack = ""


class Message(BaseModel):
    """One message. A tool's result names the call that it answers."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    role: Literal["system", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: Text = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: Text = ""
    hand_back: HandBack = ""


def with_call_ids(message: Message, turn: int) -> Message:
    """Name each call that has no id, so that its result can point at it."""
    if all(call.id for call in message.tool_calls):
        return message
    calls = (
        call.model_copy(update={"id": call.id or f"call_{turn}_{position}"})
        for position, call in enumerate(message.tool_calls)
    )
    return message.model_copy(update={"tool_calls": tuple(calls)})
