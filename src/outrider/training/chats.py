"""A file of chats, as OpenAI's fine-tuning and Transformers write them, and each chat's tokens."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, ValidationInfo, field_validator

from outrider.core.episode import Episode, Stop
from outrider.core.errors import ContextFullError, OutriderError, explain
from outrider.core.messages import Encodable, Message, Text, with_call_ids
from outrider.core.tools import Tool
from outrider.corpus.json_rows import describe, read_rows
from outrider.inference.policy import Completion
from outrider.models.chat.calls import call_from_json
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.recorder import Recorder


class Chat(NamedTuple):
    """`trained` has the indexes of the replies that carry loss."""

    place: str
    messages: list[Message]
    tools: list[dict[str, Any]]
    trained: list[int]


_PART_TYPES = "text", "image", "image_url", "input_image", "audio", "input_audio", "file", "document"


def _listed(value: Any) -> Any:
    """Tables of data keep a list as JSON text, and an absent one as null."""
    return (json.loads(value or "[]") if isinstance(value, str) else value) or []


def _unwrapped(value: Any) -> Any:
    """A call or a tool has its fields under `function`, or beside its `id`."""
    is_wrapped = isinstance(value, dict) and isinstance(value.get("function"), dict)
    return value | value["function"] if is_wrapped else value


def _joined(content: Any, *, is_result: bool = False) -> Any:
    if content != content:  # Data frames write NaN for an empty cell.
        return None
    if not isinstance(content, list):
        # A tool's result is often left as the object or number that it returned.
        return content if isinstance(content, str | None) else json.dumps(content, ensure_ascii=False)
    kinds = {str(part["type"]) if isinstance(part, dict) and "type" in part else None for part in content}
    # A result may be a list of records, or of none, which are not the parts of a message.
    if kinds == {None} or (is_result and kinds.isdisjoint(_PART_TYPES)):
        return json.dumps(content, ensure_ascii=False)
    if other := kinds - {"text"}:
        raise ValueError(f"only text can be trained on, and it has a part of type {other.pop()!r}")
    return "\n".join(str(part.get("text", "")) for part in content)


class _Call(BaseModel):
    id: Text | None = None
    name: Text
    arguments: Any = None


class _Tool(BaseModel):
    name: Text
    description: Text | None = None
    parameters: Annotated[dict[str, Any] | None, Encodable] = Field(
        None, validation_alias=AliasChoices("parameters", "input_schema")
    )


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    reasoning: Text | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: Annotated[list[Annotated[_Call, BeforeValidator(_unwrapped)]], BeforeValidator(_listed)] = []
    tool_call_id: Text | None = None
    function_call: Any = None
    weight: Literal[0, 1] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_text(cls, content: Any, info: ValidationInfo) -> Any:
        return _joined(content, is_result=info.data.get("role") == "tool")


class _Row(BaseModel):
    system: Annotated[Text | None, BeforeValidator(_joined)] = None
    """Anthropic's format has it beside the messages."""
    messages: Annotated[list[_Message], BeforeValidator(_listed)]
    tools: Annotated[list[Annotated[_Tool, BeforeValidator(_unwrapped)]], BeforeValidator(_listed)] = []


def read_chats(path: Path) -> list[Chat]:
    """Read every row, or name the first that is wrong."""
    chats = []
    for place, row in read_rows(path):
        if "messages" not in row:
            raise OutriderError(f'{place}: no `messages`: give a list of {{"role": ..., "content": ...}}')
        try:
            chats.append(_chat(place, _Row.model_validate(row)))
        except (ValueError, RecursionError) as error:
            cause = describe(error) if isinstance(error, ValueError) else "it is nested too deeply"
            raise OutriderError(f"{place}: {cause}") from None
    return chats


def _chat(place: str, row: _Row) -> Chat:
    messages: list[Message] = []
    unanswered: list[str] = []
    for at, given in enumerate(row.messages):
        calls = tuple(call_from_json(it.name, it.arguments or {}, it.id or "") for it in given.tool_calls)
        if given.function_call:
            raise ValueError(f"message {at + 1} has the older `function_call`: write it as `tool_calls`")
        is_null_result = given.role == "tool" and "content" in given.model_fields_set
        if given.content is None and not (calls or given.reasoning or is_null_result):
            raise ValueError(f"message {at + 1} has no `content`: give its text under that name")
        if error := next((call.error for call in calls if call.error), None):
            raise ValueError(f"in a call of message {at + 1}, {error}")
        message = Message(
            role="system" if given.role == "developer" else given.role,
            content=given.content or "",
            reasoning=given.reasoning or "",
            tool_calls=calls,
            # A result that names no call answers the earliest that is open.
            tool_call_id=(given.tool_call_id or next(iter(unanswered), "")) if given.role == "tool" else "",
        )
        messages.append(message := with_call_ids(message, at))
        if message.role == "assistant":
            unanswered = [call.id for call in message.tool_calls]
        elif message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)
    trained = [at for at, it in enumerate(row.messages) if at and it.role == "assistant" and it.weight != 0]
    if not trained:
        raise ValueError("there is no reply to train on: a chat needs an `assistant` message after its first")
    if not row.tools and any(message.tool_calls for message in messages):
        raise ValueError("it has calls and no `tools`: list the tools, since the model is shown them in use")
    if row.system and messages[0].role != "system":
        messages, trained = (
            [Message(role="system", content=row.system), *messages],
            [at + 1 for at in trained],
        )
    return Chat(place, messages, [tool.model_dump() for tool in row.tools], trained)


def as_episode(chat: Chat, id: str, format: ChatFormat, window: int) -> Episode:
    """Record the replies as the agent loop would. It stops at the first that does not fit the window."""
    tools = [Tool(it["name"], it["description"] or "", it["parameters"] or {}, str) for it in chat.tools]
    messages = [_with_marks_read(message, format, tools) for message in chat.messages]
    episode = Episode(task_id=id, messages=messages)
    recorder = Recorder(format, tools, window, episode.spans)
    try:
        for at in chat.trained:
            recorder.prompt(messages[:at])
            recorder.record(Completion(recorder.write_reply(messages[at]), None, "end"), messages[at])
    except ContextFullError:
        episode.stop = Stop.CONTEXT_LIMIT
    except Exception as error:  # A template is a program, and may raise anything.
        raise OutriderError(f"{chat.place}: the model's chat template refuses it: {explain(error)}") from None
    episode.turns = sum(message.role == "assistant" for message in messages)
    episode.calls = [call for message in messages for call in message.tool_calls]
    return episode


def _with_marks_read(message: Message, format: ChatFormat, tools: Sequence[Tool]) -> Message:
    """A reply that was saved as it was sampled has its reasoning and its calls in the model's own marks."""
    if message.role != "assistant" or format.escape(message.content) == message.content:
        return message
    read = format.parse("", message.content, () if message.tool_calls else tools)
    if any(call.error for call in read.tool_calls):
        return message
    own = {
        "reasoning": message.reasoning or read.reasoning,
        "tool_calls": message.tool_calls or read.tool_calls,
    }
    return with_call_ids(read.model_copy(update=own), 0)
