"""OpenAI's Responses API, as the recording proxy reads and answers it."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from outrider.core.messages import Message, Text
from outrider.models.chat.calls import call_from_json
from outrider.service import wire
from outrider.service.schema import RequestError
from outrider.service.wire import Content, ModelAnswer, ModelCall, text_of

Recall = Callable[[str], Sequence[Message] | None]
"""Gives the conversation that ended with an answer, by that answer's id."""
_Event = tuple[str, dict[str, Any]]


class _Message(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Reasoning(BaseModel):
    type: Literal["reasoning"]
    content: Content = []


class _Call(BaseModel):
    type: Literal["function_call"]
    call_id: Text
    name: Text
    arguments: Text = "{}"


class _Result(BaseModel):
    type: Literal["function_call_output"]
    call_id: Text
    output: Content


class _Reference(BaseModel):
    type: Literal["item_reference"]
    id: Text


def _typed(item: Any) -> Any:
    """A message and a reference may leave out their type."""
    if isinstance(item, dict) and not item.get("type"):
        return item | {"type": "message" if "role" in item else "item_reference"}
    return item


_KINDS = "message", "reasoning", "function_call", "function_call_output", "item_reference"
_Item = Annotated[
    _Message | _Reasoning | _Call | _Result | _Reference,
    Field(discriminator="type"),
    wire.only(*_KINDS, because="the input may hold only text and function calls, and holds a {}"),
    BeforeValidator(_typed),
]
_ITEM: TypeAdapter[_Item] = TypeAdapter(_Item)


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input or []


class _TextSettings(BaseModel):
    format: Annotated[dict[str, Any] | None, wire.FREE_TEXT] = None


_Tool = Annotated[wire.Function, wire.only("function", because=wire.NOT_A_FUNCTION)]


class ResponsesRequest(wire.Body):
    input: Annotated[list[_Item], Field(max_length=wire.MAX_MESSAGES), BeforeValidator(_as_items)] = Field(
        default=[]
    )
    instructions: Text | None = None
    previous_response_id: Text | None = None
    store: bool | None = None
    tools: list[_Tool] | None = Field(default=None, max_length=wire.MAX_TOOLS)
    tool_choice: Annotated[Literal["auto", "none"] | None, wire.UNFORCED] = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    stream: bool | None = None
    reasoning: dict[str, Any] | None = None
    text: _TextSettings | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None

    def call(self, recall: Recall) -> ModelCall:
        for name in "background", "conversation", "prompt":
            if getattr(self, name):
                mend = "send `instructions` and `input`, with any previous_response_id, and await the reply"
                raise RequestError(400, f"`{name}` is not supported: {mend}")
        earlier = _recalled(recall, self.previous_response_id) if self.previous_response_id else ()
        items = (
            _referred_to(recall, each.id) if isinstance(each, _Reference) else each for each in self.input
        )
        if not (conversation := [*earlier, *_messages(items)]):
            raise RequestError(400, "the request has no `input`")
        if len(conversation) > wire.MAX_MESSAGES:
            raise RequestError(400, wire.CONTEXT_FULL)
        # Instructions hold for one call, and are not carried over to the next.
        opening = [Message(role="system", content=self.instructions)] if self.instructions else []
        return ModelCall(
            opening + conversation,
            [tool.tool() for tool in self.tools or ()],
            may_call=self.tool_choice != "none",
            max_tokens=self.max_output_tokens,
            to_remember=None if self.store is False else conversation,
        )


def _recalled(recall: Recall, id: str) -> Sequence[Message]:
    """The id of a response, or of an item in it, ends with that of its answer."""
    if (conversation := recall(id.rpartition("_")[2])) is None:
        raise RequestError(400, f"{id[:80]!r} is not found: it is not of this recording, or had store=false")
    return conversation


def _referred_to(recall: Recall, id: str) -> _Item:
    items = _output(_recalled(recall, id)[-1], id.rpartition("_")[2], "completed", with_reasoning=True)
    if found := [item for item in items if item["id"] == id]:
        return _ITEM.validate_python(found[0])
    raise RequestError(400, f"the item {id[:80]!r} is not found")


def _messages(items: Iterable[_Item]) -> Iterator[Message]:
    """One reply is several items: its reasoning, its text and each call."""

    def is_models(item: _Item) -> bool:
        return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _Result)

    for is_reply, run in groupby(items, is_models):
        if is_reply:
            yield _reply(list(run))
            continue
        for item in run:
            if isinstance(item, _Result):
                yield Message(role="tool", content=text_of(item.output), tool_call_id=item.call_id)
            elif isinstance(item, _Message):
                yield Message(role="user" if item.role == "user" else "system", content=text_of(item.content))


def _reply(items: list[_Item]) -> Message:
    calls = (item for item in items if isinstance(item, _Call))
    return Message(
        role="assistant",
        content=text_of([part for item in items if isinstance(item, _Message) for part in item.content]),
        reasoning=text_of([part for item in items if isinstance(item, _Reasoning) for part in item.content]),
        tool_calls=tuple(call_from_json(call.name, call.arguments, call.call_id) for call in calls),
    )


def _output(said: Message, id: str, status: str, *, with_reasoning: bool) -> Iterator[dict[str, Any]]:
    if said.reasoning and with_reasoning:
        thought = {"type": "reasoning_text", "text": said.reasoning}
        yield {"type": "reasoning", "id": f"rs_{id}", "summary": [], "content": [thought]}
    if said.content or not said.tool_calls:
        text = {"type": "output_text", "text": said.content, "annotations": []}
        yield {"type": "message", "id": f"msg_{id}", "status": status, "role": "assistant", "content": [text]}
    for position, call in enumerate(said.tool_calls):
        named = {"call_id": call.id, "name": call.name, "arguments": wire.arguments_text(call)}
        yield {"type": "function_call", "id": f"fc_{position}_{id}", "status": "completed", **named}


def response(answer: ModelAnswer, request: ResponsesRequest, model: str) -> dict[str, Any]:
    reply = answer.reply
    status = "incomplete" if reply.cut_off else "completed"
    return {
        "id": f"resp_{answer.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if reply.cut_off else None,
        # An agent that did not ask for reasoning may take the first item for the text.
        "output": [*_output(reply.message, answer.id, status, with_reasoning=request.reasoning is not None)],
        "instructions": request.instructions,
        "previous_response_id": request.previous_response_id,
        "tools": [{"type": "function", "strict": False, **dict(tool)} for tool in request.tools or ()],
        "tool_choice": request.tool_choice or "auto",
        "parallel_tool_calls": True,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        },
    }


def as_stream(whole: dict[str, Any]) -> Iterator[str]:
    """Send a finished response as server-sent events."""
    begun = dict(whole, status="in_progress", output=(), usage=None, incomplete_details=None)
    events: list[_Event] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += ((kind, {"output_index": index, **fields}) for kind, fields in _item_events(item))
    events.append((whole["status"], {"response": whole}))
    for number, (kind, fields) in enumerate(events):
        yield wire.named_event(f"response.{kind}", sequence_number=number, **fields)


def _item_events(item: dict[str, Any]) -> Iterator[_Event]:
    is_call, place = item["type"] == "function_call", {"item_id": item["id"]}
    empty: dict[str, Any] = {"arguments": ""} if is_call else {"content": []}
    yield "output_item.added", {"item": item | empty | {"status": "in_progress"}}
    if is_call:
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {name: item[name] for name in ("name", "arguments")}
    for index, part in enumerate(item.get("content", ())):
        place = place | {"content_index": index}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
