"""Messages as chat templates take them, and ways to put a conversation that a template would lose."""

import json
from collections.abc import Callable, Sequence
from itertools import groupby, takewhile
from typing import Any

from outrider.core.digest import digest
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.models.chat import calls
from outrider.models.chat.replies import SHORT_ID

Turn = dict[str, Any]
Mend = Callable[[list[Turn]], list[Turn]]
_FILLER = "..."


def native_turn(message: Message) -> Turn:
    turn: Turn = {"role": message.role, "content": message.content, **_reasoning(message)}
    if message.role == "tool":
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return turn


def with_listing(messages: Sequence[Message], tools: Sequence[Tool]) -> Sequence[Message]:
    if not tools:
        return messages
    leading = int(bool(messages) and messages[0].role == "system")
    listing = Message(role="system", content=calls.describe_compact(tools))
    return [*messages[:leading], listing, *messages[leading:]]


def compact_turns(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Turn]:
    """Write calls as text and results as user messages, since some templates know no other roles."""
    turns = []
    for role, run in groupby(messages, lambda message: "user" if message.role == "tool" else message.role):
        lines, turn = [], {"role": role}
        for message in run:
            if message.content or message.role == "tool":
                lines.append(("Result:\n" if message.role == "tool" else "") + message.content)
            lines += [calls.write_compact(call, tools) for call in message.tool_calls]
            turn |= _reasoning(message)
        turns.append({**turn, "content": "\n".join(lines)})
    return turns


def calls_as_text(turns: list[Turn]) -> list[Turn]:
    """SmolLM3's template asks for `<tool_call>`, and leaves it to the message's text to hold one."""
    mended = []
    for turn in turns:
        bodies = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        lines = [turn["content"], *(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)]
        mended.append({**turn, "content": "\n".join(filter(None, lines)), "tool_calls": []})
    return mended


def short_ids(turns: list[Turn]) -> list[Turn]:
    """An id follows the call's content, since a demonstration is written before its calls are named."""
    mended, ids = [], dict[str, str]()
    for turn in turns:
        if "tool_calls" in turn:
            renamed = [
                call if SHORT_ID.fullmatch(call["id"]) else {**call, "id": digest(at, call["function"])[:9]}
                for at, call in enumerate(turn["tool_calls"])
            ]
            ids = {old["id"]: new["id"] for old, new in zip(turn["tool_calls"], renamed, strict=True)}
            turn = {**turn, "tool_calls": renamed}
        elif turn["role"] == "tool":
            turn = {**turn, "tool_call_id": ids.get(turn.get("tool_call_id", ""), "0" * 9)}
        mended.append(turn)
    return mended


def one_system_message(turns: list[Turn]) -> list[Turn]:
    """Join those that open the conversation. The user says a later one."""
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = ({**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns[len(leading) :])
    return [*([_joined(leading)] if leading else []), *rest]


def no_system_message(turns: list[Turn]) -> list[Turn]:
    if not turns or turns[0]["role"] != "system":
        return turns
    opening = turns[: 2 if turns[1:] and turns[1]["role"] == "user" else 1]
    return [{**_joined(opening), "role": "user"}, *turns[len(opening) :]]


def user_first(turns: list[Turn]) -> list[Turn]:
    at = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    has_user = turns[at:] and turns[at]["role"] == "user"
    return turns if has_user else [*turns[:at], {"role": "user", "content": _FILLER}, *turns[at:]]


def users_joined(turns: list[Turn]) -> list[Turn]:
    mended = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        together = list(run)
        mended += [_joined(together)] if role == "user" else together
    return mended


def no_empty_reply(turns: list[Turn]) -> list[Turn]:
    def is_empty(turn: Turn) -> bool:
        return turn["role"] == "assistant" and not (turn["content"] or turn.get("tool_calls"))

    return [{**turn, "content": _FILLER} if is_empty(turn) else turn for turn in turns]


def reply_after_results(turns: list[Turn]) -> list[Turn]:
    mended: list[Turn] = []
    for turn in turns:
        if turn["role"] == "user" and mended and mended[-1]["role"] == "tool":
            mended.append({"role": "assistant", "content": _FILLER})
        mended.append(turn)
    return mended


def no_prose_with_calls(turns: list[Turn]) -> list[Turn]:
    return [{**turn, "content": ""} if turn.get("tool_calls") else turn for turn in turns]


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each further call becomes a reply of its own, after the result of the one before."""
    mended: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            first, *waiting = turn.get("tool_calls") or [None]
            turn = {**turn, "tool_calls": [first]} if waiting else turn
        elif waiting and mended[-1]["role"] == "tool":
            mended.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        mended.append(turn)
    return mended


def _reasoning(message: Message) -> dict[str, str]:
    """Templates look for it under one name or the other."""
    return dict.fromkeys(("reasoning_content", "thinking"), message.reasoning) if message.reasoning else {}


def _joined(turns: list[Turn]) -> Turn:
    return {"role": turns[0]["role"], "content": "\n\n".join(turn["content"] for turn in turns)}
