"""The recorder turns messages into a tree of token spans.

Sampled ids are never encoded again. While the template only adds to what the model has seen, a prompt is
the last one, the sampled ids, and the new text. When it rewrites anything, a new branch starts.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from outrider.core.episode import Span
from outrider.core.errors import ContextFullError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.policies.policy import Completion, Sampling, TokenPolicy
from outrider.policies.template import ChatFormat
from outrider.rollouts.excerpt import Excerpt


class _Draft(NamedTuple):
    """A prompt: its `new` ids follow those that the model has seen if it `continues`, or else are all."""

    excerpt: Excerpt
    forced_start: str
    forced: str
    continues: bool
    new: list[int]


class Recorder:
    """Call `prompt` and then `record` for each turn. Spans are appended to the list given."""

    def __init__(self, format: ChatFormat, tools: Sequence[Tool], window: int, spans: list[Span]) -> None:
        self._format, self._tools, self._window, self._spans = format, tools, window, spans
        self._ids: list[int] = []
        self._said: list[int] = []
        self._shown: list[Message] = []
        self._excerpt: Excerpt | None = None
        self._last_draft: _Draft | None = None
        self._forced = self._forced_start = ""
        self._tip: int | None = None
        self._prompt_span: Span | None = None

    def fork(self, tools: Sequence[Tool]) -> Self:
        """Go on from here without changing this recorder, as one of several conversations in an episode."""
        fork = copy.copy(self)
        fork._tools, fork._last_draft = tools, None
        return fork

    def leads_to(self, messages: Sequence[Message]) -> int:
        """Count the messages recorded so far, if these begin with them, or else return 0."""
        return len(self._shown) if list(messages[: len(self._shown)]) == self._shown else 0

    def prompt(self, messages: Sequence[Message], forced_start: str = "") -> Sequence[int]:
        """Return the ids to sample from, or raise `ContextFullError` if they leave no room."""
        if self.size(messages, forced_start) >= self._window:
            raise ContextFullError
        draft = self._draft(messages, forced_start)
        self._prompt_span = Span(parent=self._tip if draft.continues else None, ids=draft.new)
        # The one copy that a turn makes of the ids. Forks and the policy share it, so it is never changed.
        self._ids = self._ids + (self._said + draft.new) if draft.continues else draft.new
        self._said, self._shown, self._last_draft = [], list(messages), None
        self._excerpt, self._forced, self._forced_start = draft.excerpt.trimmed(), draft.forced, forced_start
        return self._ids

    def size(self, messages: Sequence[Message], forced_start: str = "") -> int:
        """Count the ids that `prompt` would return."""
        draft = self._draft(messages, forced_start)
        return len(draft.new) + (len(self._ids) + len(self._said) if draft.continues else 0)

    async def sample(self, policy: TokenPolicy, sampling: Sampling, default_tokens: int) -> Completion:
        """Continue the last prompt, for no longer than the window allows."""
        longest = sampling.max_tokens or default_tokens + self._format.reply_allowance
        room = min(longest, self._window - len(self._ids))
        return await policy.generate(self._ids, replace(sampling, max_tokens=room))

    def read(self, completion: Completion, stop: Sequence[str] = ()) -> Message:
        """Parse a completion of the last prompt. A stop string stays in the ids and leaves the text."""
        text = self._format.decode(completion.ids[: -1 if completion.finish == "end" else None])
        for string in stop:
            text = text.partition(string)[0]
        assert self._excerpt is not None
        return self._format.parse(self._excerpt.text + self._forced, self._forced_start + text, self._tools)

    def record(
        self,
        completion: Completion,
        message: Message,
        reward: float | None = None,
        rivals: Sequence[tuple[Completion, float | None]] = (),
    ) -> None:
        """Keep a completion's ids, and the message that stands for them in later turns.

        `rivals` are other completions of the same prompt, with their rewards. Nothing follows them.
        """
        assert self._prompt_span is not None
        parent = len(self._spans)
        self._spans.append(self._prompt_span)
        self._spans.extend(
            Span(
                parent=parent,
                ids=each.ids,
                sampled=True,
                logprobs=each.logprobs,
                version=each.version,
                reward=earned,
            )
            for each, earned in [*rivals, (completion, reward)]
        )
        self._tip = len(self._spans) - 1
        self._said, self._shown, self._last_draft = completion.ids, [*self._shown, message], None

    def write_reply(self, reply: Message) -> list[int]:
        """Return the ids that a model would have to sample to give this reply to the last prompt."""
        assert self._excerpt is not None
        before, after = self._excerpt.extend([*self._shown, reply], self._tools, prompt=False)
        return self._format.reply_ids(before.text, after.text)

    def _draft(self, messages: Sequence[Message], forced_start: str = "") -> _Draft:
        messages, format, draft = list(messages), self._format, self._last_draft
        if draft and (draft.forced_start, draft.excerpt.messages) == (forced_start, messages):
            return draft
        if self._excerpt and self.leads_to(messages):
            before, excerpt = self._excerpt.extend(messages, self._tools)
            added = self._added_text(before.text + self._forced, excerpt.text)
        else:
            excerpt, added = Excerpt.of(format, messages, self._tools), None
        forced = format.force_start(excerpt.text, forced_start) if forced_start else ""
        if added is None:
            excerpt = excerpt.whole()
            new = format.encode(excerpt.text + forced)
        else:
            closing = [] if (self._said or self._ids)[-1] in format.end_ids else [format.end_id]
            new = closing + format.encode(added + forced)
        self._last_draft = _Draft(excerpt, forced_start, forced, added is not None, new)
        return self._last_draft

    def _added_text(self, before: str, after: str) -> str | None:
        """Return the text after the last reply's end token, or None if the history was rewritten."""
        if not after.startswith(before):
            return None
        parts = self._format.split_reply(after[len(before) :])
        if parts is None or self._format.escape(self._shown[-1].reasoning) not in parts[0]:
            return None
        return parts[1]
