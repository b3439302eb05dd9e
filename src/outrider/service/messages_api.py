"""Anthropic's Messages API, as the recording proxy reads and answers it."""

from collections.abc import Iterator
from itertools import groupby
from json import dumps
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from outrider.core.messages import Message, Text
from outrider.models.chat.calls import call_from_json
from outrider.service import wire
from outrider.service.schema import RequestError
from outrider.service.wire import Content, ModelAnswer, ModelCall, named_event, text_of


class _Thinking(BaseModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class _Text(wire.TextPart):
    type: Literal["text"]


class _ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: dict[str, Any]


class _ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Content = []
    is_error: bool | None = None

    def message(self) -> Message:
        text = text_of(self.content)
        # A chat template has no place for the flag.
        mark = "Error: " if self.is_error and not text.lower().startswith("error") else ""
        return Message(role="tool", content=mark + text, tool_call_id=self.tool_use_id)


_Block = Annotated[
    _Text | _Thinking | _ToolUse | _ToolResult,
    Field(discriminator="type"),
    wire.only("text", "thinking", "redacted_thinking", "tool_use", "tool_result", because=wire.NOT_TEXT),
]


class _Turn(BaseModel):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], BeforeValidator(wire.as_parts)]


class _Tool(wire.Function):
    parameters: wire.Schema = Field(default=None, alias="input_schema")


class _Choice(BaseModel):
    type: str


class _OutputConfig(BaseModel):
    format: Annotated[_Choice | None, wire.FREE_TEXT] = None


class MessagesRequest(wire.Body):
    messages: list[_Turn] = Field(min_length=1, max_length=wire.MAX_MESSAGES)
    system: Content = Field(default=[])
    tools: list[Annotated[_Tool, wire.only("custom", because=wire.NOT_A_FUNCTION)]] | None = Field(
        default=None, max_length=wire.MAX_TOOLS
    )
    tool_choice: Annotated[_Choice | None, wire.UNFORCED] = None
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[wire.StopString] | None = Field(default=None, max_length=wire.MAX_STOPS)
    stream: bool | None = None
    thinking: _Choice | None = None
    output_config: _OutputConfig | None = None
    output_format: Annotated[_Choice | None, wire.FREE_TEXT] = None
    mcp_servers: list[Any] | None = None

    def call(self) -> ModelCall:
        if self.mcp_servers:
            raise RequestError(400, wire.NOT_A_FUNCTION.format("'mcp_servers'"))
        messages = [Message(role="system", content=system)] if (system := text_of(self.system)) else []
        # Neighbours with one role are one turn.
        for role, turns in groupby(self.messages, lambda turn: turn.role):
            messages += _messages(role, [block for turn in turns for block in turn.content])
        return ModelCall(
            messages,
            [tool.tool() for tool in self.tools or ()],
            may_call=not self.tool_choice or self.tool_choice.type != "none",
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
        )

    def refuse_prefill(self) -> None:
        if self.messages[-1].role == "assistant":
            raise RequestError(400, "a reply can't be prefilled: end the messages with the user's")


def _messages(role: Literal["system", "user", "assistant"], blocks: list[_Block]) -> list[Message]:
    results = [block.message() for block in blocks if isinstance(block, _ToolResult)]
    texts = [block for block in blocks if isinstance(block, _Text)]
    uses = (block for block in blocks if isinstance(block, _ToolUse))
    said = Message(
        role=role,
        content=text_of(texts),
        reasoning="\n".join(block.thinking for block in blocks if isinstance(block, _Thinking)).strip(),
        tool_calls=tuple(call_from_json(use.name, use.input, use.id) for use in uses),
    )
    return results if results and not texts else [*results, said]


def message(answer: ModelAnswer, request: MessagesRequest, model: str) -> dict[str, Any]:
    reply, said = answer.reply, answer.reply.message
    blocks: list[dict[str, Any]] = []
    # An agent that did not ask for thinking may take the first block for the text.
    if said.reasoning and request.thinking and request.thinking.type != "disabled":
        blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": answer.id})
    if said.content or not said.tool_calls:
        blocks.append({"type": "text", "text": said.content})
    blocks += (
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        for call in said.tool_calls
    )
    ending = "tool_use" if said.tool_calls else "stop_sequence" if answer.stop_string else "end_turn"
    return {
        "id": f"msg_{answer.id}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": blocks,
        "stop_reason": "max_tokens" if reply.cut_off else ending,
        "stop_sequence": answer.stop_string if ending == "stop_sequence" else None,
        "usage": {"input_tokens": reply.prompt_tokens, "output_tokens": reply.completion_tokens},
    }


def as_stream(whole: dict[str, Any]) -> Iterator[str]:
    """Send a finished message as server-sent events."""
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    begun = {"content": [], "usage": whole["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
    yield named_event("message_start", message=whole | begun)
    for index, block in enumerate(whole["content"]):
        empty: dict[str, Any]
        if block["type"] == "tool_use":
            empty, deltas = (
                {"input": {}},
                [{"type": "input_json_delta", "partial_json": dumps(block["input"])}],
            )
        else:
            empty = {name: "" for name in block if name != "type"}
            deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
        yield named_event("content_block_start", index=index, content_block=block | empty)
        yield from (named_event("content_block_delta", index=index, delta=delta) for delta in deltas)
        yield named_event("content_block_stop", index=index)
    yield named_event("message_delta", delta=ending, usage=whole["usage"])
    yield named_event("message_stop")
