"""What a chat template can do, found by trying it, and the rewrites of a conversation that it would lose.

Nothing here knows a model's name.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any

from outrider.core.digest import digest
from outrider.core.errors import OutriderError, explain
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.models.chat import calls
from outrider.models.chat.replies import (
    REASONING_MARKS,
    SHORT_ID,
    SYNTAXES,
    TAGGED_JSON,
    ReplyReader,
    ShippedReader,
)

Turn = dict[str, Any]
Rewrite = Callable[[list[Turn]], list[Turn]]
_Apply = Callable[[list[Turn], list[Any] | None, bool], str]
_FILLER = "..."

_PARAMETERS = {"key": {"type": "string", "description": "A key."}, "count": {"type": "integer"}}
TOOL = Tool("probe", "LISTED", {"type": "object", "properties": _PARAMETERS, "required": ["key"]}, str)
SYSTEM, QUESTION = Message(role="system", content="XRULES"), Message(role="user", content="XQUESTION")
ANSWER, AGAIN = Message(role="assistant", content="XANSWER"), Message(role="user", content="XAGAIN")
THOUGHT = Message(role="assistant", content="XANSWER", reasoning="XREASON")
_LATER = Message(role="system", content="XLATER")


def _exchange(*ids: str, **more: str) -> list[Message]:
    calls = (
        ToolCall(id=id, name=TOOL.name, arguments={"key": f"XKEY{at}", "count": 2})
        for at, id in enumerate(ids)
    )
    results = (Message(role="tool", content=f"XRESULT{at}", tool_call_id=id) for at, id in enumerate(ids))
    return [Message(role="assistant", tool_calls=tuple(calls), **more), *results]


CALL, RESULT = _exchange("call00000")


@dataclass(frozen=True)
class Dialect:
    reader: ReplyReader
    has_own_calls: bool
    rewrites: tuple[Rewrite, ...]
    opening: str
    """What follows a question, up to the reply and short of any mark of reasoning."""
    end: str
    """The control token that ends an answer. GLM's is the header of the next turn."""
    call_end: str
    past_end: str
    """The one that ends an answer once others follow it."""


class TemplateProbe:
    """`controls` finds control tokens, and `ends` holds those that the model's settings stop at."""

    def __init__(self, apply: _Apply, controls: re.Pattern[str], ends: set[str]) -> None:
        self._apply, self._controls, self._ends = apply, controls, ends
        self._rewrites: list[Rewrite] = []

    def dialect(self, source: str, shipped: dict[str, Any] | None) -> Dialect:
        try:
            asked = self._apply([native_turn(QUESTION)], None, True)
        except Exception as error:  # A template is a program, and may raise anything.
            raise refusal(f"fails on a plain question ({explain(error)[:200]})") from None
        if QUESTION.content not in asked:
            raise refusal("leaves out a message that is plain text")
        past_end = self._control_after(self._show([QUESTION, ANSWER, AGAIN]).partition(AGAIN.content)[0])
        end = self._control_after(self._show([QUESTION, ANSWER], prompt=False)) or past_end
        if not end:
            raise refusal("puts no end token after an assistant message")
        thoughts = next((each for each in REASONING_MARKS if each.sign in source), None)
        reader = ReplyReader(
            thoughts or next((it for it in REASONING_MARKS if self._controls.fullmatch(it.sign)), None)
        )
        opening = asked.partition(QUESTION.content)[2].removesuffix(reader.prefill(asked))
        found = Dialect(reader, False, (), opening, end, end, past_end or end)
        found = self._with_own_calls(found, shipped) or found
        for sample, rewrite in (_FOR_CALLS if found.has_own_calls else []) + _FOR_ROLES:
            self._rewrite_if_lost(sample, rewrite, found.has_own_calls)
        if found.has_own_calls:
            self._rewrite_if_lost([QUESTION, CALL, RESULT, AGAIN], _reply_after_results, True)
        return replace(found, rewrites=tuple(self._rewrites))

    def _with_own_calls(self, found: Dialect, shipped: dict[str, Any] | None) -> Dialect | None:
        asked, thoughts = self._show([QUESTION], with_tools=True), found.reader.thoughts
        if TOOL.description not in asked:
            return None
        readers = [ReplyReader(thoughts, syntax) for syntax in SYNTAXES]
        if shipped:
            # Ours spare the calls beside a bad one, but only the model's own may know its reasoning.
            readers.insert(len(readers) if thoughts else 0, ShippedReader(thoughts, template=shipped))
        called = self._show([QUESTION, CALL, RESULT], with_tools=True)
        if lost_word(called, [CALL]) and TAGGED_JSON.start in asked:
            self._rewrites.append(_calls_as_text)
            called = self._show([QUESTION, CALL, RESULT], with_tools=True)
        text, has_result, _ = reply_text(called, found.opening).partition(RESULT.content)
        text = found.reader.split_blank(text)[1]
        marks = list(self._controls.finditer(text)) if has_result else []
        stops = [mark for mark in marks if mark[0] in {found.end, *self._ends}][:1]
        for mark in stops or marks:
            for reader in readers:
                if gist(reader.read("", text[: mark.start()], [TOOL])) == gist(CALL):
                    return replace(found, reader=reader, has_own_calls=True, call_end=mark[0])
        self._rewrites.clear()
        return None

    def _rewrite_if_lost(self, sample: list[Message], rewrite: Rewrite, with_tools: bool) -> None:
        if rewrite not in self._rewrites and lost_word(self._show(sample, with_tools=with_tools), sample):
            self._rewrites.append(rewrite)

    def _control_after(self, rendered: str) -> str | None:
        found = self._controls.search(rendered.partition(ANSWER.content)[2])
        return found[0] if found else None

    def _show(self, messages: list[Message], *, prompt: bool = True, with_tools: bool = False) -> str:
        shown = [native_turn(message) for message in messages]
        for rewrite in self._rewrites:
            shown = rewrite(shown)
        try:
            return self._apply(shown, [TOOL.schema()] if with_tools else None, prompt)
        except Exception:
            return ""


def refusal(reason: str) -> OutriderError:
    return OutriderError(
        f"the model's chat template {reason}: choose another model, "
        "or copy this one to a folder and mend its chat_template.jinja"
    )


def reply_text(rendered: str, opening: str) -> str:
    """Return what follows `QUESTION` and the opening, or the point where they part, but never half a tag."""
    rest = rendered.partition(QUESTION.content)[2]
    shared = rest[: sum(takewhile(bool, map(str.__eq__, opening, rest)))]
    return rest[len(shared if shared == opening else re.sub(r"<[^<>]*$", "", shared)) :]


def gist(reply: Message) -> tuple[object, ...]:
    return reply.content, reply.reasoning, [(call.name, call.arguments) for call in reply.tool_calls]


def lost_word(rendered: str, messages: Sequence[Message]) -> str | None:
    """Return the first word of these sample messages that is missing or out of its place."""
    for word in _words_of(messages):
        _, found, rendered = rendered.partition(word)
        if not found:
            return word
    return None


def _words_of(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        yield from filter(None, [message.content, *(call.arguments["key"] for call in message.tool_calls)])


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


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """SmolLM3's template asks for `<tool_call>`, and leaves it to the message's text to hold one."""
    rewritten = []
    for turn in turns:
        bodies = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        lines = [turn["content"], *(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)]
        rewritten.append({**turn, "content": "\n".join(filter(None, lines)), "tool_calls": []})
    return rewritten


def _short_ids(turns: list[Turn]) -> list[Turn]:
    """An id follows the call's content, since a demonstration is written before its calls are named."""
    rewritten, ids = [], dict[str, str]()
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
        rewritten.append(turn)
    return rewritten


def _one_system_message(turns: list[Turn]) -> list[Turn]:
    """Join those that open the conversation. The user says a later one."""
    leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = ({**turn, "role": "user"} if turn["role"] == "system" else turn for turn in turns[len(leading) :])
    return [*([_joined(leading)] if leading else []), *rest]


def _no_system_message(turns: list[Turn]) -> list[Turn]:
    if not turns or turns[0]["role"] != "system":
        return turns
    opening = turns[: 2 if turns[1:] and turns[1]["role"] == "user" else 1]
    return [{**_joined(opening), "role": "user"}, *turns[len(opening) :]]


def user_first(turns: list[Turn]) -> list[Turn]:
    at = next((at for at, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    has_user = turns[at:] and turns[at]["role"] == "user"
    return turns if has_user else [*turns[:at], {"role": "user", "content": _FILLER}, *turns[at:]]


def _users_joined(turns: list[Turn]) -> list[Turn]:
    rewritten = []
    for role, run in groupby(turns, lambda turn: turn["role"]):
        together = list(run)
        rewritten += [_joined(together)] if role == "user" else together
    return rewritten


def _no_empty_reply(turns: list[Turn]) -> list[Turn]:
    def is_empty(turn: Turn) -> bool:
        return turn["role"] == "assistant" and not (turn["content"] or turn.get("tool_calls"))

    return [{**turn, "content": _FILLER} if is_empty(turn) else turn for turn in turns]


def _reply_after_results(turns: list[Turn]) -> list[Turn]:
    rewritten: list[Turn] = []
    for turn in turns:
        if turn["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": _FILLER})
        rewritten.append(turn)
    return rewritten


def _no_prose_with_calls(turns: list[Turn]) -> list[Turn]:
    return [{**turn, "content": ""} if turn.get("tool_calls") else turn for turn in turns]


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each further call becomes a reply of its own, after the result of the one before."""
    rewritten: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if turn["role"] != "tool":
            first, *waiting = turn.get("tool_calls") or [None]
            turn = {**turn, "tool_calls": [first]} if waiting else turn
        elif waiting and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]})
        rewritten.append(turn)
    return rewritten


def _reasoning(message: Message) -> dict[str, str]:
    """Templates look for it under one name or the other."""
    return dict.fromkeys(("reasoning_content", "thinking"), message.reasoning) if message.reasoning else {}


def _joined(turns: list[Turn]) -> Turn:
    return {"role": turns[0]["role"], "content": "\n\n".join(turn["content"] for turn in turns)}


# Each rewrite, after a conversation that shows whether it is needed.
_FOR_CALLS: list[tuple[list[Message], Rewrite]] = [
    ([QUESTION, *_exchange("call_0_0")], _short_ids),
    ([QUESTION, *_exchange("call00000", content="XPROSE", reasoning="hm")], _no_prose_with_calls),
    ([QUESTION, *_exchange("call00000", "call00001")], one_call_a_turn),
]


_FOR_ROLES: list[tuple[list[Message], Rewrite]] = [
    ([SYSTEM, QUESTION, ANSWER, _LATER, AGAIN], _one_system_message),
    ([SYSTEM, _LATER, QUESTION], _one_system_message),
    ([SYSTEM, QUESTION, ANSWER, AGAIN], _no_system_message),
    ([QUESTION, AGAIN], _users_joined),
    ([QUESTION, Message(role="assistant"), AGAIN], _no_empty_reply),
    ([ANSWER, AGAIN], user_first),
]
