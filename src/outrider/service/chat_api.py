"""OpenAI's chat completions, as the recording proxy reads and answers them."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from outrider.core.messages import Message, Text, ToolCall
from outrider.inference.policy import Reply
from outrider.models.chat.calls import call_from_json
from outrider.service import wire


class _Invocation(BaseModel):
    name: Text
    arguments: Text = "{}"


class _Call(BaseModel):
    id: Text = ""
    function: _Invocation

    def call(self) -> ToolCall:
        return call_from_json(self.function.name, self.function.arguments, self.id)


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: wire.Content = []
    reasoning_content: Text | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: Text | None = None

    def message(self) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role,
            content=wire.text_of(self.content),
            reasoning=self.reasoning_content or "",
            tool_calls=tuple(call.call() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id or "",
        )


class _Tool(BaseModel):
    function: wire.Function


class _StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(wire.Body):
    messages: list[_Message] = Field(min_length=1, max_length=wire.MAX_MESSAGES)
    tools: list[Annotated[_Tool, wire.only("function", because=wire.NOT_A_FUNCTION)]] | None = Field(
        default=None, max_length=wire.MAX_TOOLS
    )
    tool_choice: Annotated[Literal["auto", "none"] | None, wire.UNFORCED] = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: wire.StopString | Annotated[list[wire.StopString], Field(max_length=wire.MAX_STOPS)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: Literal[1] | None = None
    response_format: Annotated[dict[str, Any] | None, wire.FREE_TEXT] = None

    def call(self) -> wire.ModelCall:
        return wire.ModelCall(
            [message.message() for message in self.messages],
            [tool.function.tool() for tool in self.tools or ()],
            may_call=self.tool_choice != "none",
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
        )


def completion(reply: Reply, model: str) -> dict[str, Any]:
    message = reply.message
    said: dict[str, Any] = {"role": "assistant", "content": message.content}
    if message.reasoning:
        said["reasoning_content"] = message.reasoning
    if message.tool_calls:
        said["content"] = message.content or None
        said["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": wire.arguments_text(call)},
            }
            for call in message.tool_calls
        ]
    finish = "length" if reply.cut_off else "tool_calls" if message.tool_calls else "stop"
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": said, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens,
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def as_stream(
    whole: dict[str, Any], request: ChatRequest, extra: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """Send a finished completion as server-sent events. The chunk that ends it also holds `extra`."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}], **(extra or {})},
    ]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
