"""The bodies that NeMo Gym sends and takes. Its conversations are those of OpenAI's Responses API."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat
from pydantic_core import from_json

from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.inference.policy import Reply
from outrider.service.schema import Split


class TaskName(BaseModel):
    """All that a row says of its task, besides what the agent sees."""

    environment: str
    split: Split
    task_id: str


class DatasetRow(BaseModel):
    outrider: TaskName


class TypedSeed(BaseModel):
    resources_session_id: str = Field(min_length=1)
    task_data: DatasetRow


class Closing(BaseModel):
    resources_session_id: str


class _ItemPart(BaseModel):
    text: str = ""


class _Item(BaseModel):
    type: str = "message"
    role: str | None = None
    content: str | list[_ItemPart] | None = None
    name: str | None = None
    arguments: Any = None
    call_id: str | None = None

    @property
    def is_agents(self) -> bool:
        return self.type in ("function_call", "reasoning") or self.role == "assistant"

    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(p.text for p in self.content or ())


class _Response(BaseModel):
    output: list[_Item]
    incomplete_details: dict[str, Any] | None = None


class Played(DatasetRow):
    """A row with a response: the whole episode for `/verify`, and one reply for `/step`."""

    response: _Response

    def last_reply(self, tool_names: Mapping[str, str]) -> Reply | None:
        """Return what the agent wrote after the last result, or None if it was stopped before that."""
        items = list(takewhile(lambda item: item.is_agents, reversed(self.response.output)))[::-1]
        if not items and self.response.output:
            return None
        calls = (
            read_call(tool_names.get(item.name, item.name), str(item.arguments), item.call_id or "")
            for item in items
            if item.type == "function_call" and item.name is not None
        )
        text = "".join(item.text() for item in items if item.type == "message")
        message = Message(role="assistant", content=text, tool_calls=tuple(calls))
        return Reply(message, cut_off=self.response.incomplete_details is not None)

    def final_answer(self) -> Reply | None:
        reply = self.last_reply({})
        return None if reply is None or reply.message.tool_calls else reply

    def calls_sent(self) -> list[str | None]:
        """Name the calls that Gym's agent posted: those that are JSON, and have a result."""
        output = self.response.output
        answered = {item.call_id for item in output if item.type == "function_call_output"}
        calls = (item for item in output if item.type == "function_call" and item.call_id in answered)
        return [call.name for call in calls if _is_json(call.arguments)]


class _Scored(BaseModel):
    reward: FiniteFloat | None = None
    mask_sample: bool | None = False


class Results(BaseModel):
    verify_responses: list[_Scored]

    def metrics(self) -> dict[str, Any]:
        rewards = [r.reward for r in self.verify_responses if r.reward is not None and not r.mask_sample]
        mean = {"mean/reward": sum(rewards) / len(rewards)} if rewards else {}
        counts = {"scored": len(rewards), "masked": len(self.verify_responses) - len(rewards)}
        return {"group_level_metrics": [], "agent_metrics": mean | counts, "key_metrics": mean}


def read_call(name: str, text: str | bytes, id: str = "") -> ToolCall:
    try:
        arguments = from_json(text or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if isinstance(arguments, dict):
        return ToolCall(name=name, arguments=arguments, id=id)
    return ToolCall(name=name, id=id, error="the arguments must be one JSON object")


def write_row(name: TaskName, prompt: Sequence[Message], tools: Sequence[Tool]) -> dict[str, Any]:
    request = {
        "input": [item for message in prompt for item in _input_items(message)],
        "tools": [{"type": "function", **tool.schema()["function"], "strict": False} for tool in tools],
    }
    return {"responses_create_params": request, "outrider": name.model_dump()}


def _input_items(message: Message) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}
    elif message.content or not message.tool_calls:
        yield {"role": message.role, "content": message.content}
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments),
        }


def _is_json(text: Any) -> bool:
    try:
        json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return False
    return True
