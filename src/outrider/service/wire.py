"""What the three APIs of the recording proxy share: a call to the model, text, events and errors."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from outrider.core.messages import Encodable, Message, Text, ToolCall
from outrider.core.tools import Tool
from outrider.inference.policy import Reply
from outrider.service.schema import RequestError

MAX_MESSAGES, MAX_TOOLS, MAX_STOPS = 10_000, 1024, 16
StopString = Annotated[Text, Field(min_length=1, max_length=256)]
CONTEXT_FULL = "prompt is too long: the messages pass this model's maximum context length"
"""Frameworks know a full context by Anthropic's words for it, or by OpenAI's."""
_ANTHROPIC_PATH = re.compile(r"/v1/recordings/[^/]+(/v1)?/messages(/.*)?")
_OPENAI_PATH = re.compile(r"(/v1/recordings/[^/]+)?(/v1)?/(chat/completions|responses|models)(/.*)?")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    424: "api_error",
    429: "rate_limit_error",
}


class ModelCall(NamedTuple):
    """A request for one reply, in no API's words."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    may_call: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    to_remember: Sequence[Message] | None = None
    """The messages that a later call means, with the reply, when it names this one."""


class ModelAnswer(NamedTuple):
    """A recorded reply, the id by which later calls name it, and the stop string that ended it."""

    reply: Reply
    id: str
    stop_string: str | None = None


class Body(BaseModel):
    """Other fields, sampling settings among them, are ignored. What would need forced decoding is refused."""

    @model_validator(mode="wrap")
    @classmethod
    def _is_shallow_enough(cls, body: Any, read: Callable[[Any], Self]) -> Self:
        try:
            return read(body)
        except RecursionError:
            raise RequestError(400, "the request is nested too deeply") from None


def only(*kinds: str, because: str) -> BeforeValidator:
    """Refuse any other choice, given as a word or as an object's `type`. `because` has `{}` for it."""

    def check(value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else value
        if kind is not None and kind not in kinds:
            raise RequestError(400, because.format(repr(kind)[:80]))
        return value

    return BeforeValidator(check)


def as_parts(content: Any) -> Any:
    """Every API takes a string for a list of one part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


class TextPart(BaseModel):
    text: Text


NOT_TEXT = "the model reads only text, and the request holds content of type {}"
NOT_A_FUNCTION = "only functions that the agent runs itself can be tools, and one is of type {}"
UNFORCED = only("auto", "none", because="a call can't be forced, so tool_choice is 'auto' or 'none', not {}")
FREE_TEXT = only("text", because="the model writes free text, and can't be held to the format {}")
_ONLY_TEXT = only("text", "input_text", "output_text", "reasoning_text", because=NOT_TEXT)
Content = Annotated[list[Annotated[TextPart, _ONLY_TEXT]], BeforeValidator(as_parts)]
Schema = Annotated[dict[str, Any] | None, Encodable]


def text_of(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class Function(BaseModel):
    name: Text
    description: Text | None = None
    parameters: Schema = None

    def tool(self) -> Tool:
        """The agent runs it, so here it is a description alone."""
        return Tool(self.name, self.description or "", self.parameters or {}, str)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def named_event(kind: str, **fields: Any) -> str:
    """Write a server-sent event that is named for its data's type."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


def error_body(path: str, status: int, message: str) -> dict[str, Any]:
    """An SDK shows a refusal's cause only if it comes in that API's own shape."""
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    if _ANTHROPIC_PATH.fullmatch(path):
        return {"type": "error", "error": {"type": kind, "message": message}}
    if _OPENAI_PATH.fullmatch(path):
        code = "context_length_exceeded" if message == CONTEXT_FULL else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}
    return {"detail": message}
