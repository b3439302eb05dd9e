"""Writes a chat request. What a provider refuses, it names, and the request is written another way."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.inference.policy import Sampling
from outrider.inference.providers.responses import as_responses_request
from outrider.inference.providers.schemas import plain_name, plain_parameters

Body = dict[str, Any]
ROOMY_LIMIT = 16_384
# Gemini's documented stand-in for the signature of a call that it did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class Quirk(Flag):
    """A way to depart from the usual request."""

    RESPONSES_API = auto()
    NO_THINKING = auto()
    COMPLETION_LIMIT = auto()
    ROOMY = auto()
    SIGN_ALL_CALLS = auto()
    REASON_IN_ALL_TURNS = auto()
    NO_HAND_BACK = auto()
    PLAIN_TOOLS = auto()
    NO_EMPTY_PARAMETERS = auto()
    NO_TOOL_CHOICE = auto()
    NO_EMPTY_TEXT = auto()
    NO_SYSTEM = auto()
    NO_STOP = auto()
    NO_TEMPERATURE = auto()


_REFUSED = r"(?=.*(unsupported|deprecated|unknown|unrecognized|not (support|permitted|allowed|be included)))"
_ABOUT_TOOLS = (
    r"schema|function_?declarations|tools?\W+\d|function\.(name|parameters)|tool_use\.name|\]\.name"
)
# In order: a complaint about a tool may name an argument that is called `stop` or `temperature`.
_SIGNS = {
    quirk: re.compile(pattern, re.I | re.S)
    for quirk, pattern in {
        Quirk.RESPONSES_API: r"v1/responses|responses api",
        Quirk.COMPLETION_LIMIT: rf"\A{_REFUSED}.*max_tokens|use .?max_completion_tokens",
        Quirk.SIGN_ALL_CALLS: r"missing a .?thought.?signature",
        Quirk.REASON_IN_ALL_TURNS: r"reasoning_content.{0,60}(passed back|missing)|missing .?reasoning_c",
        Quirk.NO_HAND_BACK: rf"\A{_REFUSED}.*(reasoning(_content|_details|\b)|thinking_b|extra_content)",
        Quirk.NO_TOOL_CHOICE: r"tool_choice",
        Quirk.PLAIN_TOOLS: _ABOUT_TOOLS,
        Quirk.NO_EMPTY_PARAMETERS: _ABOUT_TOOLS,
        Quirk.NO_EMPTY_TEXT: r"empty|non-whitespace|at least 1 character|must have a text",
        Quirk.NO_SYSTEM: r"not support .system|system (role|message|prompt)|developer instruction",
        Quirk.NO_STOP: r"\bstop(\b|_?sequence)",
        Quirk.NO_TEMPERATURE: r"temperature",
    }.items()
}


@dataclass(frozen=True)
class Request:
    """`fields` are the user's own, which are sent whatever the provider says of them."""

    model: str
    fields: Mapping[str, Any]
    messages: Sequence[Message]
    tools: Sequence[Tool]
    sampling: Sampling
    must_answer: bool

    def body(self, quirks: Quirk) -> Body:
        messages = _without_system(self.messages) if Quirk.NO_SYSTEM in quirks else self.messages
        body: Body = {"model": self.model, "messages": [_message(each, quirks) for each in messages]}
        if Quirk.NO_TEMPERATURE not in quirks:
            body["temperature"] = self.sampling.temperature
        limit = self.sampling.max_tokens or (ROOMY_LIMIT if Quirk.ROOMY in quirks else None)
        if limit and not self.fields.keys() & {"max_tokens", "max_completion_tokens"}:
            body["max_completion_tokens" if Quirk.COMPLETION_LIMIT in quirks else "max_tokens"] = limit
        if self.sampling.stop and Quirk.NO_STOP not in quirks:
            body["stop"] = list(self.sampling.stop)
        if self.tools and not (self.must_answer and Quirk.NO_TOOL_CHOICE in quirks):
            body["tools"] = [_tool(tool, quirks) for tool in self.tools]
            if self.must_answer:
                body["tool_choice"] = "none"
        if Quirk.NO_THINKING in quirks:
            body["reasoning_effort"] = "none"
        body = {key: value for key, value in (body | dict(self.fields)).items() if value is not None}
        return as_responses_request(body) if Quirk.RESPONSES_API in quirks else body

    def mend(self, quirks: Quirk, complaint: str) -> Quirk | None:
        """Return the quirk that answers a complaint, if one would change the request."""
        if Quirk.NO_THINKING in quirks and _SIGNS[Quirk.RESPONSES_API].search(complaint):
            return None
        refused = self.body(quirks)
        for quirk, sign in _SIGNS.items():
            if sign.search(complaint) and self.body(quirks | quirk) != refused:
                # A temperature that is only too high is the user's to mend.
                is_too_high = self.sampling.temperature > 1 and not re.match(_REFUSED, complaint, re.I | re.S)
                return None if quirk is Quirk.NO_TEMPERATURE and is_too_high else quirk
        return None


def _tool(tool: Tool, quirks: Quirk) -> Body:
    schema = tool.schema()
    if Quirk.PLAIN_TOOLS in quirks:
        schema["function"] |= {"name": plain_name(tool.name), "parameters": plain_parameters(tool.parameters)}
    if Quirk.NO_EMPTY_PARAMETERS in quirks and not schema["function"]["parameters"].get("properties"):
        del schema["function"]["parameters"]
    return schema


def _message(message: Message, quirks: Quirk) -> Body:
    wire: Body = {"role": message.role, "content": message.content}
    if Quirk.NO_EMPTY_TEXT in quirks and not message.content.strip():
        wire["content"] = None if message.tool_calls else "(empty)"
    if message.tool_call_id:
        wire["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        wire["tool_calls"] = calls = [_call(call, quirks) for call in message.tool_calls]
        if Quirk.SIGN_ALL_CALLS in quirks:
            calls[0].setdefault("extra_content", _UNSIGNED)
    if Quirk.REASON_IN_ALL_TURNS in quirks and message.role == "assistant":
        wire["reasoning_content"] = message.reasoning
    return wire | _handed_back(message, quirks)


def _call(call: ToolCall, quirks: Quirk) -> Body:
    name = plain_name(call.name) if Quirk.PLAIN_TOOLS in quirks else call.name
    function = {"name": name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function} | _handed_back(call, quirks)


def _handed_back(said: Message | ToolCall, quirks: Quirk) -> Body:
    return json.loads(said.hand_back) if said.hand_back and Quirk.NO_HAND_BACK not in quirks else {}


def _without_system(messages: Sequence[Message]) -> list[Message]:
    """Give instructions as the user's words, in one message with those that follow."""
    joined: list[Message] = []
    for message in messages:
        if message.role in ("system", "user"):
            before = [joined.pop().content] if joined and joined[-1].role == "user" else []
            message = Message(role="user", content="\n\n".join([*before, message.content]))
        joined.append(message)
    return joined
