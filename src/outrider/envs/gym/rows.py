"""Gym's dataset rows and replies, which are in the form of OpenAI's Responses API."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from outrider import Message, OutriderError, ToolCall

_SERVER_ROUTES = frozenset(["seed_session", "verify", "close_session", "aggregate_metrics", "mcp", ".", ".."])


class RowTool(BaseModel):
    type: Literal["function"] = "function"
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Request(BaseModel):
    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[RowTool] | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)


class _Row(BaseModel):
    responses_create_params: _Request


class Row:
    """What the agent is given by a row of either form. `flat` is the classic form, which the server gets."""

    def __init__(self, row: dict[str, Any], place: str) -> None:
        try:
            self.flat = _flattened(row)
            request = _Row.model_validate(self.flat).responses_create_params
            self.prompt = _prompt(request)
        except ValidationError as error:
            problem = error.errors()[-1]
            field = ".".join(map(str, problem["loc"]))
            raise OutriderError(f"{place} is not a NeMo Gym row: {field}: {problem['msg']}") from None
        except (ValueError, RecursionError) as error:
            raise OutriderError(f"{place}: {error}") from None
        self.tools, self.max_reply_tokens = request.tools or [], request.max_output_tokens
        for tool in self.tools:
            if tool.name in _SERVER_ROUTES:
                raise OutriderError(f"{place}: the tool {tool.name!r} is a route of the server's: rename it")


def response(messages: Sequence[Message], *, cut_off: bool = False) -> dict[str, Any]:
    """Write what followed the prompt as one Responses object."""
    return {
        "id": "response",
        "object": "response",
        "created_at": 0,
        "model": "outrider",
        "output": [item for n, message in enumerate(messages) for item in _items(message, f"item_{n}")],
        "status": "incomplete" if cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }


def _items(message: Message, id: str) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}
        return
    if message.reasoning:
        summary = [{"type": "summary_text", "text": message.reasoning}]
        yield {"type": "reasoning", "id": f"{id}_reasoning", "summary": summary}
    if message.content or not message.tool_calls:
        content = [{"type": "output_text", "text": message.content, "annotations": []}]
        yield {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content}
    for call in message.tool_calls:
        # An unreadable call must not reach a verifier as a good one with no arguments.
        arguments = "" if call.error else json.dumps(call.arguments, ensure_ascii=False)
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments}


def _flattened(row: dict[str, Any]) -> dict[str, Any]:
    if "responses_create_params" in row or not isinstance(given := row.get("task_input"), dict):
        return row
    if not isinstance(data := given.get("task_data") or {}, dict):
        raise ValueError("its 'task_data' must be an object")
    return data | {"responses_create_params": given.get("responses_create_params")}


def _prompt(request: _Request) -> list[Message]:
    messages = [Message(role="system", content=request.instructions)] if request.instructions else []
    items = [{"role": "user", "content": request.input}] if isinstance(request.input, str) else request.input
    for item in items:
        match item:
            case {"type": "function_call", "call_id": str(id), "name": str(name), "arguments": str(text)}:
                call = ToolCall(id=id, name=name, arguments=json.loads(text or "{}"))
                said = messages.pop() if messages and messages[-1].role == "assistant" else None
                said = said or Message(role="assistant")
                messages.append(said.model_copy(update={"tool_calls": (*said.tool_calls, call)}))
            case {"type": "function_call_output", "call_id": str(id), "output": output}:
                messages.append(Message(role="tool", content=_text(output), tool_call_id=id))
            case {"role": role, "content": content}:
                speaker: Any = "system" if role == "developer" else role
                messages.append(Message(role=speaker, content=_text(content)))
            case {"type": "reasoning"}:
                pass
            case _:
                raise ValueError(
                    "an item of its 'input' is not a message, a function call or a call's output"
                )
    return messages


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError("its 'input' holds something other than text, such as an image: leave the row out")
