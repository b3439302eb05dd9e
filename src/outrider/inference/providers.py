"""What differs between the providers of "OpenAI-compatible" chat: how to write a request and read a reply.

What a provider refuses, it names, and the request is then written another way. A reply tells what the model
said from what the provider did to it.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from pydantic_core import from_json

from outrider.core.errors import OutriderError
from outrider.core.messages import Message, ToolCall, encodable, json_text
from outrider.core.tools import Tool
from outrider.inference.policy import Sampling
from outrider.inference.schemas import plain_name, plain_parameters
from outrider.models.chat.calls import call_from_json

Body = dict[str, Any]
ROOMY_LIMIT = 16_384
UNREADABLE_CALL = call_from_json(None, {}).model_copy(update={"error": "the call could not be read"})
_BEFORE_FIELD = re.compile(r"\s*,\s*(?=[A-Za-z_][\w.]*\s*=)")
_OURS = ("model", "messages", "input", "tools", "tool_choice", "stream", "n")
# Gemini's documented stand-in for the signature of a call that it did not make.
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}
# A provider needs these again, unchanged, to go on after a tool call.
_HANDED_BACK = (
    "reasoning_content",
    "reasoning_details",
    "reasoning",
    "reasoning_items",
    "phase",
    "thinking_blocks",
    "extra_content",
    "thought_signature",
)
_THOUGHT = re.compile(r"\s*<(think|thought|thinking)>(.*?)(?:</\1>|\Z)", re.S)
# Where the template opens the reasoning, a server with no parser for it sends only the closing mark.
_OPENED_BY_THE_PROMPT = re.compile(r"(?P<text>.*?)^</think>", re.S | re.M)
_FILTERED = re.compile(
    r"content.?filter|safety|recitation|refusal|prohibited|blocklist|spii|sensitive|guardrail"
)
_CUT_OFF = re.compile(r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded|repetition")
_WHOLE = re.compile(
    r"stop(ped|_sequence)?|eos(_token)?|end(_turn)?|tool_(calls?|use)|function_call|completed?|normal|"
)
_RESPONSES_FIELDS = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_RESPONSES_FINISHES = {"completed": "stop", "max_output_tokens": "length"}

Quirk = Literal[
    "responses_api",
    "no_thinking",
    "completion_limit",
    "roomy",
    "sign_all_calls",
    "reason_in_all_turns",
    "no_hand_back",
    "plain_tools",
    "no_empty_parameters",
    "no_tool_choice",
    "no_empty_text",
    "no_system",
    "no_stop",
    "no_temperature",
]
"""A way to depart from the usual request."""
Quirks = frozenset[Quirk]
Finish = Literal["whole", "cut_off", "filtered", "failed"]

_REFUSED = r"(?=.*(unsupported|deprecated|unknown|unrecognized|not (support|permitted|allowed|be included)))"
_ABOUT_TOOLS = (
    r"schema|function_?declarations|tools?\W+\d|function\.(name|parameters)|tool_use\.name|\]\.name"
)
# In order: a complaint about a tool may name an argument that is called `stop` or `temperature`.
_SIGNS: dict[Quirk, str] = {
    "responses_api": r"v1/responses|responses api",
    "completion_limit": rf"\A{_REFUSED}.*max_tokens|use .?max_completion_tokens",
    "sign_all_calls": r"missing a .?thought.?signature",
    "reason_in_all_turns": r"reasoning_content.{0,60}(passed back|missing)|missing .?reasoning_c",
    "no_hand_back": rf"\A{_REFUSED}.*(reasoning(_content|_details|\b)|thinking_b|extra_content)",
    "no_tool_choice": r"tool_choice",
    "plain_tools": _ABOUT_TOOLS,
    "no_empty_parameters": _ABOUT_TOOLS,
    "no_empty_text": r"empty|non-whitespace|at least 1 character|must have a text",
    "no_system": r"not support .system|system (role|message|prompt)|developer instruction",
    "no_stop": r"\bstop(\b|_?sequence)",
    "no_temperature": r"temperature",
}


@lru_cache(maxsize=64)
def read_model(model: str) -> tuple[str, dict[str, Any]]:
    """Split `gpt-5,reasoning_effort=low` into the name that the provider knows, and the request's fields.

    Dots nest, and values are JSON or text. As part of the name, fields reach every place that takes a model,
    and are part of a run's identity and of its cache keys.
    """
    name, *settings = _BEFORE_FIELD.split(model)
    fields: dict[str, Any] = {}
    for setting in settings:
        key, _, text = (part.strip() for part in setting.partition("="))
        *parents, last = path = key.split(".")
        if path[0] in _OURS:
            raise OutriderError(f"outrider sets the request's {path[0]} itself: leave it out of the model")
        place = fields
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise OutriderError(f"the model sets both {parent} and {key}: leave one out")
        place[last] = _field_value(key, text)
    return name, fields


@dataclass(slots=True)
class Request:
    """`fields` are the user's own, which are sent whatever the provider says of them."""

    model: str
    fields: Mapping[str, Any]
    messages: Sequence[Message]
    tools: Sequence[Tool]
    sampling: Sampling
    must_answer: bool

    def body(self, quirks: Quirks) -> Body:
        messages = _without_system(self.messages) if "no_system" in quirks else self.messages
        body: Body = {"model": self.model, "messages": [_write_message(each, quirks) for each in messages]}
        if "no_temperature" not in quirks:
            body["temperature"] = self.sampling.temperature
        limit = self.sampling.max_tokens or (ROOMY_LIMIT if "roomy" in quirks else None)
        if limit and not self.fields.keys() & {"max_tokens", "max_completion_tokens"}:
            body["max_completion_tokens" if "completion_limit" in quirks else "max_tokens"] = limit
        if self.sampling.stop and "no_stop" not in quirks:
            body["stop"] = list(self.sampling.stop)
        if self.tools and not (self.must_answer and "no_tool_choice" in quirks):
            body["tools"] = [_write_tool(tool, quirks) for tool in self.tools]
            if self.must_answer:
                body["tool_choice"] = "none"
        if "no_thinking" in quirks:
            body["reasoning_effort"] = "none"
        if self.fields:
            body = {key: value for key, value in {**body, **self.fields}.items() if value is not None}
        return _as_responses_request(body) if "responses_api" in quirks else body

    def quirk_for(self, quirks: Quirks, complaint: str) -> Quirk | None:
        """Return the quirk that answers a complaint, if one would change the request."""
        if "no_thinking" in quirks and _says(_SIGNS["responses_api"], complaint):
            return None
        refused = self.body(quirks)
        for quirk, sign in _SIGNS.items():
            if _says(sign, complaint) and self.body(quirks | {quirk}) != refused:
                # A temperature that is only too high is the user's to mend.
                is_too_high = self.sampling.temperature > 1 and not re.match(_REFUSED, complaint, re.I | re.S)
                return None if quirk == "no_temperature" and is_too_high else quirk
        return None


@dataclass(slots=True)
class ProviderReply:
    """`reason` is the provider's word for the `finish`. A refusal is the model's own, and is its text."""

    message: Message
    finish: Finish
    reason: str = ""
    is_refusal: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_ollama: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.message.content.strip() or self.message.tool_calls)


def read_completion(body: Body, stop: Sequence[str], real_names: Mapping[str, str]) -> ProviderReply:
    """`real_names` has the tools that were offered under another name."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    reason = str(choice.get("finish_reason") or "")
    wire = choice.get("message") or ({} if reason else choice["message"])
    content, reasoning, refusal = _texts(wire)
    calls = [_read_call(call, real_names) for call in wire.get("tool_calls") or ()]
    finish = _finish(reason.lower(), str(choice.get("native_finish_reason")).lower())
    if "malformed_function_call" in reason.lower():
        calls, finish = [UNREADABLE_CALL], "whole"
    # An outage can look like a reply in which nothing was generated.
    is_blank = not (content or reasoning or refusal or calls)
    if is_blank and finish == "whole" and (not reason or usage.get("completion_tokens") == 0):
        finish, reason = "failed", "nothing was generated"
    # Some models refuse stop strings, and some ignore them.
    if ends := [at for text in stop if (at := content.find(text, len(content) - len(content.lstrip()))) >= 0]:
        content, finish = content[: min(ends)], "whole" if finish == "cut_off" else finish
    message = Message(
        role="assistant",
        content=content or refusal,
        reasoning=reasoning.strip(),
        tool_calls=tuple(calls),
        hand_back=_hand_back(wire),
    )
    prompt = int(usage.get("prompt_tokens") or 0)
    # Gemini counts thinking only in the total.
    completion = max(int(usage.get("completion_tokens") or 0), int(usage.get("total_tokens") or 0) - prompt)
    is_ollama = body.get("system_fingerprint") == "fp_ollama"
    return ProviderReply(message, finish, reason, bool(refusal), prompt, completion, is_ollama)


def as_chat_completion(response: Body) -> Body:
    def items(kind: str) -> list[Body]:
        return [item for item in response["output"] if item["type"] == kind]

    said = [item for item in items("message") if item.get("phase") == "final_answer"] or items("message")
    message = {
        "content": [part for item in said for part in item["content"]],
        "phase": said[-1].get("phase") if said else None,
        "reasoning": "\n\n".join(part["text"] for item in items("reasoning") for part in item["summary"]),
        "reasoning_items": [item for item in items("reasoning") if item.get("encrypted_content")],
        "tool_calls": [{"id": call["call_id"], "function": call} for call in items("function_call")],
    }
    reason = (response.get("incomplete_details") or {}).get("reason") or response["status"]
    usage = response.get("usage") or {}
    return {
        "choices": [{"message": message, "finish_reason": _RESPONSES_FINISHES.get(reason, reason)}],
        "usage": {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
        },
    }


def _says(sign: str, complaint: str) -> bool:
    return bool(re.search(sign, complaint, re.I | re.S))


def _field_value(key: str, text: str) -> Any:
    try:
        return from_json({"True": "true", "False": "false"}.get(text, text), allow_inf_nan=False)
    except ValueError:
        if not text or text.startswith(("{", "[", '"')):
            raise OutriderError(
                f"the model's field {key} needs a word or JSON: put the whole model in single quotes"
            ) from None
        return text


def _write_tool(tool: Tool, quirks: Quirks) -> Body:
    schema = tool.schema()
    if "plain_tools" in quirks:
        schema["function"] |= {"name": plain_name(tool.name), "parameters": plain_parameters(tool.parameters)}
    if "no_empty_parameters" in quirks and not schema["function"]["parameters"].get("properties"):
        del schema["function"]["parameters"]
    return schema


def _write_message(message: Message, quirks: Quirks) -> Body:
    wire: Body = {"role": message.role, "content": message.content}
    if "no_empty_text" in quirks and not message.content.strip():
        wire["content"] = None if message.tool_calls else "(empty)"
    if message.tool_call_id:
        wire["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        wire["tool_calls"] = calls = [_write_call(call, quirks) for call in message.tool_calls]
        if "sign_all_calls" in quirks:
            calls[0].setdefault("extra_content", _UNSIGNED)
    if "reason_in_all_turns" in quirks and message.role == "assistant":
        wire["reasoning_content"] = message.reasoning
    return _with_hand_back(wire, message, quirks)


def _write_call(call: ToolCall, quirks: Quirks) -> Body:
    name = plain_name(call.name) if "plain_tools" in quirks else call.name
    function = {"name": name, "arguments": json_text(call.arguments)}
    return _with_hand_back({"id": call.id, "type": "function", "function": function}, call, quirks)


def _with_hand_back(wire: Body, said: Message | ToolCall, quirks: Quirks) -> Body:
    return wire | json.loads(said.hand_back) if said.hand_back and "no_hand_back" not in quirks else wire


def _without_system(messages: Sequence[Message]) -> list[Message]:
    """Give instructions as the user's words, in one message with those that follow."""
    joined: list[Message] = []
    for message in messages:
        if message.role in ("system", "user"):
            before = [joined.pop().content] if joined and joined[-1].role == "user" else []
            message = Message(role="user", content="\n\n".join([*before, message.content]))
        joined.append(message)
    return joined


@lru_cache(maxsize=64)
def _finish(reason: str, upstream_reason: str) -> Finish:
    if _FILTERED.search(f"{reason} {upstream_reason}"):
        return "filtered"
    if _CUT_OFF.fullmatch(reason):
        return "cut_off"
    # Failures have too many names to list, and must never be scored.
    return "whole" if _WHOLE.fullmatch(reason) else "failed"


def _texts(wire: Body) -> tuple[str, str, str]:
    """Return the content, the reasoning and the refusal."""
    given = wire.get("content") or ""
    content, reasoning, refusal = (given, "", "") if isinstance(given, str) else _texts_of_parts(given)
    reasoning = wire.get("reasoning_content") or wire.get("reasoning") or reasoning
    if thought := _THOUGHT.match(content):
        reasoning, content = thought[2], content[thought.end() :]
    elif not reasoning and (thought := _OPENED_BY_THE_PROMPT.match(content)):
        reasoning, content = thought["text"], content[thought.end() :]
    return content, reasoning, wire.get("refusal") or refusal


def _texts_of_parts(given: Any) -> tuple[str, str, str]:
    parts = given if isinstance(given, list) else [given]
    content = _joined(parts, "text", "output_text")
    return content, _joined(parts, "thinking", "reasoning"), _joined(parts, "refusal")


def _joined(parts: Sequence[Any], *kinds: str) -> str:
    texts = []
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if (kind := part.get("type", "text")) in kinds:
            text = part.get(kind) or part.get("text") or ""
            texts.append(_joined(text, "text") if isinstance(text, list) else text)
    return "".join(texts)


def _read_call(wire: Body, real_names: Mapping[str, str]) -> ToolCall:
    function = wire.get("function") or {}
    call = call_from_json(function.get("name"), function.get("arguments") or {}, str(wire.get("id") or ""))
    if (hand_back := _hand_back(wire)) or call.name in real_names:
        return call.model_copy(update={"name": real_names.get(call.name, call.name), "hand_back": hand_back})
    return call


def _hand_back(wire: Body) -> str:
    kept = {key: wire[key] for key in _HANDED_BACK if wire.get(key)}
    return json.dumps(encodable(kept)) if kept else ""


def _as_responses_request(chat: Body) -> Body:
    """Only through the Responses API do OpenAI's newer models both reason and call tools."""
    # Unlike chat, this API keeps conversations unless it is told not to.
    body: Body = {"store": False, "include": ["reasoning.encrypted_content"]} | chat
    body["input"] = [item for message in body.pop("messages") for item in _responses_items(message)]
    body.pop("stop", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    for name, (group, member) in _RESPONSES_FIELDS.items():
        if name in body:
            body[group] = body.get(group, {}) | {member: body.pop(name)}
    if "tools" in body:
        # A strict tool, the default, has no optional arguments.
        body["tools"] = [{"type": "function", "strict": False, **tool["function"]} for tool in body["tools"]]
    return body


def _responses_items(message: Body) -> list[Body]:
    text, calls = message["content"], message.get("tool_calls", ())
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text}]
    items = list(message.get("reasoning_items", ()))
    if text or not calls:
        items.append({key: message[key] for key in ("role", "content", "phase") if key in message})
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
