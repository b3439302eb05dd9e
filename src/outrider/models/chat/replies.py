"""The marks with which each family of models writes reasoning and calls.

Transformers' response parser does the reading. It first cuts a reply into parts and then reads each call
alone, so that a bad call carries its error and spares the rest.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.models.chat.calls import call_from_json, parse_compact, unreadable

SHORT_ID = re.compile("[A-Za-z0-9]{9}")
"""The only ids that Mistral's templates take. Its models write their own."""
_REASONING_FIELDS = "reasoning_content", "thinking", "reasoning"
_BAD_TEXT = ValueError, KeyError, TypeError, RecursionError
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_KINDS |= {list: "array", dict: "object"}
_MAX_SCHEMA_DEPTH = 8


class ReasoningMarks(NamedTuple):
    """Reasoning lies between `open` and `close`. A template or a vocabulary with the `sign` uses them."""

    sign: str
    open: str
    close: str
    start: str
    """A pattern for where reasoning begins in a reply."""
    headers: str = "(?!)"
    """A pattern for the marks around an answer that are no part of it."""


REASONING_MARKS = (
    ReasoningMarks(
        "<|channel|>",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        r"<\|channel\|>(?:analysis|commentary)\s*<\|message\|>",
        r"<\|start\|>assistant|<\|channel\|>final[^\n]{0,40}?<\|message\|>|<\|end\|>",
    ),
    ReasoningMarks(
        "to=self<|message|>",
        "to=self<|message|>",
        "<|eom|>",
        r"to=self<\|message\|>",
        r"<\|start\|>assistant|to=[\w.-]+<\|message\|>|<\|eom\|>",
    ),
    ReasoningMarks("<channel|>", "<|channel>thought", "<channel|>", r"<\|channel>(?:thought)?"),
    ReasoningMarks("</think>", "<think>", "</think>", r"\A\s*<think>"),
    ReasoningMarks("<think>", "<think>", "</think>", r"\A\s*<think>"),
    ReasoningMarks("[/THINK]", "[THINK]", "[/THINK]", r"\A\s*\[THINK\]"),
)


@dataclass(frozen=True)
class CallSyntax:
    """A call runs from the pattern `start` to the pattern `close`, or if there is none, to the next call.

    If `start` has the group `name`, the body holds the arguments. Otherwise it holds whole calls.
    """

    start: str
    close: str = ""
    body: dict[str, Any] = field(default_factory=lambda: {"content": "json"})
    tidy: Callable[[str], str] = str.strip
    wrapper: str = "(?!)"
    """A pattern for the marks around a group of calls."""


def _tags(pattern: str) -> dict[str, Any]:
    # Stray text matches with no key, which the parser reports. It would otherwise be skipped.
    return {"content": "xml-inline", "content_args": {"tag_pattern": rf"{pattern}|\S"}}


def _first_value(body: str) -> str:
    text = body.strip()
    return text[: json.JSONDecoder().raw_decode(text)[1]]


def _without_end(body: str) -> str:
    return body.partition("<|end|>")[0]


def _none_as_null(body: str) -> str:
    return re.sub(r'(?s)(<\|"\|>.*?<\|"\|>)|(?<=[:,\[])None(?=[,\]}])', lambda it: it[1] or "null", body)


def _lines_as_list(body: str) -> str:
    return f"[{','.join(filter(str.strip, body.split(chr(10))))}]"


_GEMMA_JSON = {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]}
_TOOL_NAMES = "TOOL_NAMES"
TAGGED_JSON = CallSyntax("<tool_call>", "</tool_call>")
SYNTAXES = (
    # Qwen2.5, Qwen3, SmolLM3 and Hermes.
    TAGGED_JSON,
    # Qwen3.5, Qwen3-Coder and Nemotron. The outer tags are often forgotten.
    CallSyntax(
        rf"<tool_call>(?:\s*<function=(?P<name>[^>\n]*)>)?|<function=(?P<name>{_TOOL_NAMES})>",
        r"(?:</function>\s*)?</tool_call>|</function>(?=\s*(?:\Z|<function=|<tool_call>))",
        _tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>(?:(?!<parameter=).)*?)\n?</parameter>"),
    ),
    # GLM and Laguna.
    CallSyntax(
        r"<tool_call>\s*(?P<name>[^<\s]*)",
        "</tool_call>",
        _tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>(?:(?!<arg_key>).)*?)</arg_value>"),
    ),
    # Llama 3 has no mark, so after prose only an object that names a tool is a call.
    CallSyntax(
        r'\A\s*(?:<\|python_tag\|>\s*)?\{(?=\s*"(?:name"|type":\s*"function").*"parameters")'
        r'|(?:<\|python_tag\|>\s*)?\{(?=\s*(?:"type":\s*"function",\s*)?'
        rf'"name":\s*"(?:{_TOOL_NAMES})",\s*"(?:parameters|arguments)")',
        tidy=lambda body: _first_value("{" + body),
    ),
    # Mistral up to Nemo, and since.
    CallSyntax(r"\[TOOL_CALLS\]", tidy=_first_value),
    CallSyntax(r"\[TOOL_CALLS\](?:\s*(?P<name>[^\[\s]*)(?:\[CALL_ID\](?P<id>\w*))?\[ARGS\])?"),
    # gpt-oss names the tool before the channel or after it.
    CallSyntax(
        r"(?:(?:\A|<\|start\|>assistant)\s*|<\|channel\|>\w+\s+)"
        r"to=(?:functions\.)?(?P<name>[^\s<]+)[^\n]{0,80}?<\|message\|>",
        tidy=_without_end,
    ),
    # Gemma 4.
    CallSyntax(
        r"<\|tool_call>(?:call:(?P<name>[^{\s]*))?",
        r"<tool_call\|>",
        {"content": "json", "content_args": _GEMMA_JSON},
        _none_as_null,
    ),
    # LFM2 and OLMo 3.
    CallSyntax(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", {"content": "python-call-list"}),
    CallSyntax("<function_calls>", "</function_calls>", {"content": "python-call-list"}, _lines_as_list),
    # DeepSeek V4, MiniCPM and Muse.
    CallSyntax(
        r'<(?:[^<>]{0,12}invoke|function) name="(?P<name>[^"]*)">',
        r"</(?:[^<>]{0,12}invoke|function)>",
        _tags(
            r'<[^<>]{0,12}param(?:eter)? name="(?P<key>[^"]+)"[^<>]*>'
            r"(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</[^<>]{0,12}param(?:eter)?>"
        ),
        wrapper=r"</?(?:｜DSML｜ ?|\w+:)(?:function_|tool_)?calls>",
    ),
)


@dataclass(frozen=True)
class ReplyReader:
    """Reads replies by these marks. With no `syntax`, calls are compact."""

    thoughts: ReasoningMarks | None = None
    syntax: CallSyntax | None = None

    @property
    def has_reasoning(self) -> bool:
        return self.thoughts is not None

    def prefill(self, prompt: str) -> str:
        """Return the marks of reasoning with which the template has itself begun the reply."""
        if self.thoughts is None:
            return ""
        open, close = re.escape(self.thoughts.open), re.escape(self.thoughts.close)
        found = re.search(rf"(?:{open}\s*(?:{close})?|{close})\s*\Z", prompt[-80:])
        return found[0] if found else ""

    def split_blank(self, text: str) -> tuple[str, str]:
        """Split a reply as a template writes it into any empty block of reasoning, and the rest."""
        marks = self.thoughts
        blank = marks and re.match(rf"\s*(?:{re.escape(marks.open)}\s*)?{re.escape(marks.close)}\s*", text)
        return (blank[0], text[blank.end() :]) if blank else ("", text)

    def is_thinking(self, prompt: str) -> bool:
        return self.thoughts is not None and self.prefill(prompt).rstrip() == self.thoughts.open

    def read(self, prompt: str, text: str, tools: Sequence[Tool]) -> Message:
        thoughts, syntax = self.thoughts, self.syntax if tools else None
        marks = f"{thoughts.headers if thoughts else '(?!)'}|{syntax.wrapper if syntax else '(?!)'}"
        fields = {"content": _text_field(close_pattern=marks)}
        if thoughts:
            text = thoughts.open * self.is_thinking(prompt) + text
            fields["reasoning"] = _text_field(open_pattern=thoughts.start, close=thoughts.close)
        if syntax:
            fields["calls"] = _calls_field(syntax, tools)
        parts: dict[str, Any] = _parse(text, fields) if thoughts or syntax else {"content": text}
        content = parts.get("content", "")
        if syntax:
            found = [call for part in parts.get("calls", ()) for call in _calls(syntax, part, tools)]
        else:
            content, found = parse_compact(content, tools) if tools else (content, [])
        return _reply(content, parts.get("reasoning", ""), found)


@dataclass(frozen=True)
class ShippedReader(ReplyReader):
    """Reads replies by the `response_template` that came with the tokenizer."""

    template: dict[str, Any] = field(default_factory=dict)

    @property
    def has_reasoning(self) -> bool:
        return any(name in self.template["fields"] for name in _REASONING_FIELDS)

    def read(self, prompt: str, text: str, tools: Sequence[Tool]) -> Message:
        from transformers.utils.chat_parsing import parse_response

        try:
            parts = parse_response(text, self.template, prefix=prompt, tools=[t.schema() for t in tools])
            found = [_whole_call(call.get("function", call)) for call in parts.get("tool_calls", ())]
            reasoning = next(filter(None, map(parts.get, _REASONING_FIELDS)), "")
            return _reply(parts.get("content", ""), reasoning, found if tools else [])
        except (*_BAD_TEXT, AttributeError):
            return _reply(
                text, "", [unreadable("the call is not written as the prompt shows")] if tools else []
            )


def _reply(content: str, reasoning: str, calls: list[ToolCall]) -> Message:
    return Message(
        role="assistant", content=content.strip(), reasoning=reasoning.strip(), tool_calls=tuple(calls)
    )


def _parse(text: str, fields: dict[str, Any]) -> dict[str, Any]:
    # Only now: a process that has no tokenizer never needs Transformers.
    from transformers.utils.chat_parsing import parse_response

    return parse_response(text, {"start_anchor": "unused", "fields": fields}, prefix="")


def _text_field(**marks: str) -> dict[str, Any]:
    return {"repeats": True, "join": "", "content_args": {"strip": False}, **marks}


def _calls_field(syntax: CallSyntax, tools: Sequence[Tool]) -> dict[str, Any]:
    start = syntax.start.replace(_TOOL_NAMES, "|".join(re.escape(tool.name) for tool in tools))
    following = re.sub(r"\?P<\w+>", "?:", start)
    return {
        # Of two groups with one name the later wins, so the empty ones are defaults.
        "open_pattern": f"(?P<name>)(?P<id>)(?P<end>)(?:{start})",
        "close_pattern": f"(?P<end>{syntax.close or '(?!)'}|(?={following}))",
        "repeats": True,
        "transform": {key: f"{{{key}}}" for key in ("name", "id", "content", "end")},
    }


def _calls(syntax: CallSyntax, part: dict[str, str], tools: Sequence[Tool]) -> Iterator[ToolCall]:
    name = part["name"]
    if syntax.close and not part["end"]:
        yield unreadable("the call was not closed")
        return
    try:
        value = _parse(syntax.tidy(part["content"]), {"body": syntax.body}).get("body", {})
        if syntax.body["content"] == "xml-inline":
            value = typed_arguments(value, next((t.parameters for t in tools if t.name == name), {}))
    except _BAD_TEXT:
        is_json = syntax.body["content"] == "json"
        yield unreadable("the call is not valid JSON" if is_json else "the call's arguments can't be read")
        return
    if "?P<name>" in syntax.start:
        yield _whole_call({"name": name, "arguments": value, "id": part["id"]})
    else:
        yield from map(_whole_call, value if value and isinstance(value, list) else [value or None])


def _whole_call(call: object) -> ToolCall:
    if not isinstance(call, dict):
        return unreadable('a call is a JSON object with "name" and "arguments"')
    id = call.get("id")
    id = id if isinstance(id, str) and SHORT_ID.fullmatch(id) else ""
    return call_from_json(call.get("name"), call.get("arguments", call.get("parameters", {})), id)


def typed_arguments(texts: dict[str, str], parameters: dict[str, Any]) -> dict[str, Any]:
    """Read arguments that were written between tags, with no quotes. Only the schema tells 5 from "5".

    Transformers' own casting leaves out Python's lists, `$ref`, and parameters of any type.
    """
    typed = {}
    for name, text in texts.items():
        kinds = set(_kinds(parameters.get("properties", {}).get(name), parameters.get("$defs", {})))
        value = _typed_value(text)
        is_meant = "string" not in kinds or _KINDS[type(value)] in kinds
        typed[name] = value if is_meant and not isinstance(value, str) else text
    return typed


def _kinds(schema: Any, definitions: dict[str, Any], depth: int = 0) -> Iterator[str]:
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return
    declared = schema.get("type", [])
    yield from [declared] if isinstance(declared, str) else declared
    yield from ["integer"] * ("number" in declared)
    yield from (_KINDS.get(type(choice), "") for choice in schema.get("enum", ()))
    named = definitions.get(schema.get("$ref", "").rpartition("/")[2])
    for option in named, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()):
        yield from _kinds(option, definitions, depth + 1)


def _typed_value(text: str) -> Any:
    """Templates write a value as JSON or as Python does, and models follow them."""
    for read in json.loads, ast.literal_eval:
        try:
            with warnings.catch_warnings(action="ignore"):
                value = read(text.strip())
            if read is json.loads or value is None or isinstance(value, bool | list | dict):
                return json.loads(json.dumps(value, allow_nan=False))
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            continue
    return text
