"""Chat over OpenAI's Responses API, the only route on which its newer models both reason and call tools."""

from typing import Any

Body = dict[str, Any]
_MOVED = {"reasoning_effort": ("reasoning", "effort"), "verbosity": ("text", "verbosity")}
_FINISHES = {"completed": "stop", "max_output_tokens": "length"}


def as_responses_request(chat: Body) -> Body:
    # Unlike chat, this API keeps conversations unless it is told not to.
    body: Body = {"store": False, "include": ["reasoning.encrypted_content"]} | chat
    body["input"] = [item for message in body.pop("messages") for item in _items(message)]
    body.pop("stop", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    for name, (group, member) in _MOVED.items():
        if name in body:
            body[group] = body.get(group, {}) | {member: body.pop(name)}
    if "tools" in body:
        # A strict tool, the default, has no optional arguments.
        body["tools"] = [{"type": "function", "strict": False, **tool["function"]} for tool in body["tools"]]
    return body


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
        "choices": [{"message": message, "finish_reason": _FINISHES.get(reason, reason)}],
        "usage": {
            "prompt_tokens": usage.get("input_tokens"),
            "completion_tokens": usage.get("output_tokens"),
        },
    }


def _items(message: Body) -> list[Body]:
    text, calls = message["content"], message.get("tool_calls", ())
    if message["role"] == "tool":
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": text}]
    items = list(message.get("reasoning_items", ()))
    if text or not calls:
        items.append({key: message[key] for key in ("role", "content", "phase") if key in message})
    return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]
