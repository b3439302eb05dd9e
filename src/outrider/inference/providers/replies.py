"""Reads a chat completion, and tells what the model said from what the provider did to it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from outrider.core.messages import Message, ToolCall, encodable
from outrider.models.chat.calls import call_from_json

Body = dict[str, Any]
UNREADABLE_CALL = call_from_json(None, {}).model_copy(update={"error": "the call could not be read"})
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


class Finish(Enum):
    WHOLE = auto()
    CUT_OFF = auto()
    FILTERED = auto()
    FAILED = auto()


_FILTERED = re.compile(
    r"content.?filter|safety|recitation|refusal|prohibited|blocklist|spii|sensitive|guardrail"
)
_CUT_OFF = re.compile(r"(model_)?length|max_(output_)?tokens|model_context_window_exceeded|repetition")
_WHOLE = re.compile(
    r"stop(ped|_sequence)?|eos(_token)?|end(_turn)?|tool_(calls?|use)|function_call|completed?|normal|"
)


@dataclass(frozen=True)
class Said:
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


def read_completion(body: Body, stop: Sequence[str], real_names: Mapping[str, str]) -> Said:
    """`real_names` has the tools that were offered under another name."""
    choice, usage = body["choices"][0], body.get("usage") or {}
    reason = str(choice.get("finish_reason") or "")
    wire = choice.get("message") or ({} if reason else choice["message"])
    content, reasoning, refusal = _texts(wire)
    calls = [_call(call, real_names) for call in wire.get("tool_calls") or ()]
    finish = _finish(reason.lower(), str(choice.get("native_finish_reason")).lower())
    if "malformed_function_call" in reason.lower():
        calls, finish = [UNREADABLE_CALL], Finish.WHOLE
    # An outage can look like a reply in which nothing was generated.
    is_blank = not (content or reasoning or refusal or calls)
    if is_blank and finish is Finish.WHOLE and (not reason or usage.get("completion_tokens") == 0):
        finish, reason = Finish.FAILED, "nothing was generated"
    # Some models refuse stop strings, and some ignore them.
    if ends := [at for text in stop if (at := content.find(text, len(content) - len(content.lstrip()))) >= 0]:
        content, finish = content[: min(ends)], Finish.WHOLE if finish is Finish.CUT_OFF else finish
    prompt, completion, total = (
        int(usage.get(f"{kind}_tokens") or 0) for kind in ("prompt", "completion", "total")
    )
    message = Message(
        role="assistant",
        content=content or refusal,
        reasoning=reasoning.strip(),
        tool_calls=tuple(calls),
        hand_back=_hand_back(wire),
    )
    # Gemini counts thinking only in the total.
    completion = max(completion, total - prompt)
    is_ollama = body.get("system_fingerprint") == "fp_ollama"
    return Said(message, finish, reason, bool(refusal), prompt, completion, is_ollama)


def _finish(reason: str, upstream_reason: str) -> Finish:
    if _FILTERED.search(f"{reason} {upstream_reason}"):
        return Finish.FILTERED
    if _CUT_OFF.fullmatch(reason):
        return Finish.CUT_OFF
    # Failures have too many names to list, and must never be scored.
    return Finish.WHOLE if _WHOLE.fullmatch(reason) else Finish.FAILED


def _texts(wire: Body) -> tuple[str, str, str]:
    """Return the content, the reasoning and the refusal."""
    given = wire.get("content") or ""
    parts = given if isinstance(given, list) else [given]
    content = _joined(parts, "text", "output_text")
    reasoning = (
        wire.get("reasoning_content") or wire.get("reasoning") or _joined(parts, "thinking", "reasoning")
    )
    if thought := _THOUGHT.match(content):
        reasoning, content = thought[2], content[thought.end() :]
    elif not reasoning and (thought := _OPENED_BY_THE_PROMPT.match(content)):
        reasoning, content = thought["text"], content[thought.end() :]
    return content, reasoning, wire.get("refusal") or _joined(parts, "refusal")


def _joined(parts: Sequence[Any], *kinds: str) -> str:
    texts = []
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if (kind := part.get("type", "text")) in kinds:
            text = part.get(kind) or part.get("text") or ""
            texts.append(_joined(text, "text") if isinstance(text, list) else text)
    return "".join(texts)


def _call(wire: Body, real_names: Mapping[str, str]) -> ToolCall:
    function = wire.get("function") or {}
    call = call_from_json(function.get("name"), function.get("arguments") or {}, str(wire.get("id") or ""))
    return call.model_copy(
        update={"name": real_names.get(call.name, call.name), "hand_back": _hand_back(wire)}
    )


def _hand_back(wire: Body) -> str:
    kept = {key: wire[key] for key in _HANDED_BACK if wire.get(key)}
    return json.dumps(encodable(kept)) if kept else ""
