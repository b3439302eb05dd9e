"""What a chat template can do, found by trying it. Nothing here knows a model's name."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from outrider.core.errors import OutriderError, explain
from outrider.core.messages import Message, ToolCall
from outrider.core.tools import Tool
from outrider.models.chat import turns
from outrider.models.chat.replies import SYNTAXES, TAGGED_JSON, THOUGHTS, Reader, ShippedReader
from outrider.models.chat.turns import Mend, Turn, native_turn

Apply = Callable[[list[Turn], list[Any] | None, bool], str]

_PARAMETERS = {"key": {"type": "string", "description": "A key."}, "count": {"type": "integer"}}
TOOL = Tool("probe", "LISTED", {"type": "object", "properties": _PARAMETERS, "required": ["key"]}, str)
SYSTEM, QUESTION = Message(role="system", content="XRULES"), Message(role="user", content="XQUESTION")
ANSWER, AGAIN = Message(role="assistant", content="XANSWER"), Message(role="user", content="XAGAIN")
THOUGHT = Message(role="assistant", content="XANSWER", reasoning="XREASON")


def _exchange(*ids: str, **more: str) -> list[Message]:
    calls = (
        ToolCall(id=id, name=TOOL.name, arguments={"key": f"XKEY{at}", "count": 2})
        for at, id in enumerate(ids)
    )
    results = (Message(role="tool", content=f"XRESULT{at}", tool_call_id=id) for at, id in enumerate(ids))
    return [Message(role="assistant", tool_calls=tuple(calls), **more), *results]


CALL, RESULT = _exchange("call00000")
_LATER = Message(role="system", content="XLATER")
# Each mend, after a conversation that shows whether it is needed.
_FOR_CALLS: list[tuple[list[Message], Mend]] = [
    ([QUESTION, *_exchange("call_0_0")], turns.short_ids),
    ([QUESTION, *_exchange("call00000", content="XPROSE", reasoning="hm")], turns.no_prose_with_calls),
    ([QUESTION, *_exchange("call00000", "call00001")], turns.one_call_a_turn),
]
_FOR_ROLES: list[tuple[list[Message], Mend]] = [
    ([SYSTEM, QUESTION, ANSWER, _LATER, AGAIN], turns.one_system_message),
    ([SYSTEM, _LATER, QUESTION], turns.one_system_message),
    ([SYSTEM, QUESTION, ANSWER, AGAIN], turns.no_system_message),
    ([QUESTION, AGAIN], turns.users_joined),
    ([QUESTION, Message(role="assistant"), AGAIN], turns.no_empty_reply),
    ([ANSWER, AGAIN], turns.user_first),
]


@dataclass(frozen=True)
class Dialect:
    reader: Reader
    has_own_calls: bool
    mends: tuple[Mend, ...]
    opening: str
    """What follows a question, up to the reply and short of any mark of reasoning."""
    end: str
    """The control token that ends an answer. GLM's is the header of the next turn."""
    call_end: str
    past_end: str
    """The one that ends an answer once others follow it."""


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


def words_of(messages: Sequence[Message]) -> Iterator[str]:
    for message in messages:
        yield from filter(None, [message.content, *(call.arguments["key"] for call in message.tool_calls)])


def lost_word(rendered: str, messages: Sequence[Message]) -> str | None:
    """Return the first word of these sample messages that is missing or out of its place."""
    for word in words_of(messages):
        _, found, rendered = rendered.partition(word)
        if not found:
            return word
    return None


class Probe:
    """`controls` finds control tokens, and `ends` holds those that the model's settings stop at."""

    def __init__(self, apply: Apply, controls: re.Pattern[str], ends: set[str]) -> None:
        self._apply, self._controls, self._ends = apply, controls, ends
        self._mends: list[Mend] = []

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
        thoughts = next((each for each in THOUGHTS if each.sign in source), None)
        reader = Reader(thoughts or next((it for it in THOUGHTS if self._controls.fullmatch(it.sign)), None))
        opening = asked.partition(QUESTION.content)[2].removesuffix(reader.prefill(asked))
        found = Dialect(reader, False, (), opening, end, end, past_end or end)
        found = self._with_own_calls(found, shipped) or found
        for sample, mend in (_FOR_CALLS if found.has_own_calls else []) + _FOR_ROLES:
            self._mend_if_lost(sample, mend, found.has_own_calls)
        if found.has_own_calls:
            self._mend_if_lost([QUESTION, CALL, RESULT, AGAIN], turns.reply_after_results, True)
        return replace(found, mends=tuple(self._mends))

    def _with_own_calls(self, found: Dialect, shipped: dict[str, Any] | None) -> Dialect | None:
        asked, thoughts = self._show([QUESTION], with_tools=True), found.reader.thoughts
        if TOOL.description not in asked:
            return None
        readers = [Reader(thoughts, syntax) for syntax in SYNTAXES]
        if shipped:
            # Ours spare the calls beside a bad one, but only the model's own may know its reasoning.
            readers.insert(len(readers) if thoughts else 0, ShippedReader(thoughts, template=shipped))
        called = self._show([QUESTION, CALL, RESULT], with_tools=True)
        if lost_word(called, [CALL]) and TAGGED_JSON.start in asked:
            self._mends.append(turns.calls_as_text)
            called = self._show([QUESTION, CALL, RESULT], with_tools=True)
        text, has_result, _ = reply_text(called, found.opening).partition(RESULT.content)
        text = found.reader.split_blank(text)[1]
        marks = list(self._controls.finditer(text)) if has_result else []
        stops = [mark for mark in marks if mark[0] in {found.end, *self._ends}][:1]
        for mark in stops or marks:
            for reader in readers:
                if gist(reader.read("", text[: mark.start()], [TOOL])) == gist(CALL):
                    return replace(found, reader=reader, has_own_calls=True, call_end=mark[0])
        self._mends.clear()
        return None

    def _mend_if_lost(self, sample: list[Message], mend: Mend, with_tools: bool) -> None:
        if mend not in self._mends and lost_word(self._show(sample, with_tools=with_tools), sample):
            self._mends.append(mend)

    def _control_after(self, rendered: str) -> str | None:
        found = self._controls.search(rendered.partition(ANSWER.content)[2])
        return found[0] if found else None

    def _show(self, messages: list[Message], *, prompt: bool = True, with_tools: bool = False) -> str:
        shown = [native_turn(message) for message in messages]
        for mend in self._mends:
            shown = mend(shown)
        try:
            return self._apply(shown, [TOOL.schema()] if with_tools else None, prompt)
        except Exception:
            return ""
