"""Keeps a long episode inside its context. Each rewrite starts a branch, so each makes plenty of room."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress

from outrider.core.errors import ContextFullError
from outrider.core.messages import Message
from outrider.rollouts.conversation import Conversation
from outrider.rollouts.session import EnvironmentSession

REQUEST = "Space is short. Write brief notes on what you have done and found, to go on from."
START = "Notes:"
_QUOTED_CHARS = 80


def with_user_text(messages: Sequence[Message], text: str) -> list[Message]:
    """Add text as the user's. Some templates refuse two user messages in a row."""
    if messages and messages[-1].role == "user":
        return [*messages[:-1], Message(role="user", content=f"{messages[-1].content}\n\n{text}")]
    return [*messages, Message(role="user", content=text)]


def scripted_summary(earlier: str, turns: Sequence[Message], fits: Callable[[str], bool]) -> str:
    """Quote the start of each message and call, after the earlier notes. Keep the latest lines that fit."""
    lines = [line for line in earlier.removeprefix(START).splitlines() if line]
    for message in turns:
        calls = (f"{c.name} {json.dumps(c.arguments, ensure_ascii=False)}" for c in message.tool_calls)
        if text := " ".join(" ".join([message.content, *calls]).split()):
            lines.append(("- " if message.role == "assistant" else "> ") + text[:_QUOTED_CHARS])
    kept = (f"{START}\n" + "\n".join(lines[first:]) for first in range(len(lines)))
    return next(filter(fits, kept), START)


DROPPED = "(dropped)"
Fits = Callable[[Sequence[Message]], bool]


def turn_starts(messages: Sequence[Message], opening: int = 0) -> list[int]:
    """Return the place of each reply after the `opening` messages. A turn is a reply and what answers it."""
    return [place for place in range(opening, len(messages)) if messages[place].role == "assistant"]


def drop_oldest(messages: Sequence[Message], opening: int, fits: Fits) -> list[Message]:
    """Drop the least that fits. The opening and the latest turn stay, even if they don't."""
    starts = turn_starts(messages, opening)
    older = len(starts) - 1
    if older < 1:
        return list(messages)

    def after(steps: int) -> list[Message]:
        removed, blanked = starts[max(0, steps - older)], starts[min(steps, older)]
        return [*messages[: starts[0]], *map(_blank, messages[removed:blanked]), *messages[blanked:]]

    return after(bisect_left(range(2 * older), True, key=lambda steps: fits(after(steps))))


def cut_results(messages: Sequence[Message], opening: int, fits: Fits) -> list[Message]:
    """Cut tool results to the greatest length that fits. If none would, leave them whole."""

    def cut_to(length: int) -> list[Message]:
        return [*messages[:opening], *(_cut(message, length) for message in messages[opening:])]

    if fits(messages) or not fits(cut_to(0)):
        return list(messages)
    lengths = range(1, max(len(message.content) for message in messages))
    return cut_to(bisect_left(lengths, True, key=lambda length: not fits(cut_to(length))))


def _blank(message: Message) -> Message:
    return _with_result(message, DROPPED)


def _cut(message: Message, length: int) -> Message:
    return _with_result(message, f"{message.content[:length]}\n(cut to fit)")


def _with_result(message: Message, text: str) -> Message:
    is_gain = message.role == "tool" and len(text) < len(message.content)
    return message.model_copy(update={"content": text}) if is_gain else message


_LONGEST_SUMMARY = 1024


class Context:
    """Turns the history, as the environment shows it, into what the model sees."""

    def __init__(self, conversation: Conversation, session: EnvironmentSession, *, summarises: bool) -> None:
        self._conversation, self._session, self._summarises = conversation, session, summarises
        self._window = conversation.window
        self._history: list[Message] = []
        self._opening: list[Message] = []
        self._shown: list[Message] = []
        self._summary = ""

    async def fit(self, history: Sequence[Message]) -> list[Message]:
        """Add what is new in the history to what the model saw last, and make room if it is needed."""
        known = len(self._history)
        if known and list(history[:known]) == self._history:
            self._shown = [*self._shown, *history[known:]]
        else:
            # The first view is all opening, though a prompt may hold replies.
            starts = turn_starts(history) if known else []
            self._opening = list(history[: starts[0]] if starts else history)
            self._shown, self._summary = list(history), ""
        self._history = list(history)
        budget = self._window - self._reserve()
        if self._summarises and not self._within(budget)(self._shown):
            with suppress(ContextFullError):
                await self._summarise()
        if not self._within(budget)(self._shown):
            self._drop(budget)
        return self._shown

    async def narrow(self) -> list[Message]:
        """Return less than the last view, which an endpoint found too long, or raise `ContextFullError`."""
        refused = self._conversation.size(self._shown)
        self._window = min(self._window, refused) * 7 // 8
        if self._conversation.size(await self.fit(self._history)) >= refused:
            raise ContextFullError
        return self._shown

    @property
    def _summary_tokens(self) -> int:
        return max(1, min(self._window // 8, _LONGEST_SUMMARY))

    def _reserve(self) -> int:
        """Count the tokens to keep free, for a reply or else for asking and writing a summary."""
        reply = min(self._conversation.reply_tokens, self._window // 2)
        if not self._summarises:
            return reply
        # A token holds at least a byte, which leaves enough for the template's own.
        return max(reply, min(len(REQUEST) + 32 + self._summary_tokens, self._window // 2))

    def _within(self, tokens: int) -> Fits:
        return lambda messages: self._conversation.size(messages) <= tokens

    def _drop(self, budget: int) -> None:
        opening = len(self._opening)
        halfway = (self._conversation.size(self._opening) + budget) // 2
        shorter = drop_oldest(self._shown, opening, self._within(halfway))
        self._shown = cut_results(shorter, opening, self._within(budget))

    async def _summarise(self) -> None:
        """Replace all but the latest turn. What is summarised was a prompt, so the request has room."""
        starts = turn_starts(self._shown, len(self._opening))
        if len(starts) < 2:
            return
        older, latest = self._shown[: starts[-1]], self._shown[starts[-1] :]

        def by_script(fits: Callable[[str], bool]) -> str:
            return scripted_summary(self._summary, older[starts[0] :], fits)

        with self._session.traced("model", "summary"):
            request = with_user_text(older, REQUEST)
            text = await self._conversation.aside(request, START, self._summary_tokens, by_script)
            self._session.environment.note_change(summary=text)
        self._summary = text
        self._shown = [*with_user_text(self._opening, text), *latest]
