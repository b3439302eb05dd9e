"""The recorder turns messages into a tree of token spans.

Sampled ids are never encoded again. While the template only adds to what the model has seen, a prompt is
the last one, the sampled ids, and the new text. When it rewrites anything, a new branch starts: just before
the last reply if only that has changed, and otherwise at the root.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from outrider.core.episode import Span
from outrider.core.errors import ContextFullError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.inference.policy import Completion, Prompt
from outrider.models.chat.excerpt import PromptExcerpt
from outrider.models.chat.template import ChatFormat


class _Place(NamedTuple):
    """The end of a span, and the number of ids up to there."""

    span: int | None = None
    size: int = 0


class _Draft(NamedTuple):
    """A prompt: its `new` ids follow the place that it goes on from, or else are all."""

    excerpt: PromptExcerpt
    forced_start: str
    forced: str
    after: _Place
    new: list[int]


class Recorder:
    """Call `prompt` and then `record` for each turn. Spans are appended to the list given."""

    def __init__(self, format: ChatFormat, tools: Sequence[Tool], window: int, spans: list[Span]) -> None:
        self._format, self._tools, self._window, self._spans = format, tools, window, spans
        self._ids: list[int] = []
        self._said: list[int] = []
        self._shown: list[Message] = []
        self._excerpt: PromptExcerpt | None = None
        self._last_draft: _Draft | None = None
        self._forced = self._forced_start = ""
        self._tip = _Place()
        self._stem: _Place | None = None
        """Where the last reply began, before any mark of reasoning that its prompt held."""
        self._prompt_span: Span | None = None
        self._is_split = False
        self._prefill: list[int] = []
        self._skip: list[int] = []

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
        prefill, kept = "" if forced_start else self._format.prefill(draft.excerpt.text), draft.after.size
        ids = self._format.encode(prefill) if prefill else []
        own = len(draft.new) - len(ids)
        self._is_split = not forced_start and own >= 0 and draft.new[own:] == ids
        self._prefill, self._skip, self._stem = ids if self._is_split else [], [], None
        self._prompt_span = Span(
            parent=draft.after.span, ids=draft.new[: len(draft.new) - len(self._prefill)]
        )
        # The one copy that a turn makes of the ids. Forks and the policy share it, so it is never changed.
        self._ids = (
            self._ids + (self._said + draft.new) if kept > len(self._ids) else self._ids[:kept] + draft.new
        )
        self._said, self._shown, self._last_draft = [], list(messages), None
        self._excerpt, self._forced, self._forced_start = draft.excerpt.trimmed(), draft.forced, forced_start
        return self._ids

    def size(self, messages: Sequence[Message], forced_start: str = "") -> int:
        """Count the ids that `prompt` would return."""
        draft = self._draft(messages, forced_start)
        return draft.after.size + len(draft.new)

    def with_tokens(self, request: Prompt, default_tokens: int) -> Prompt:
        """Add the last prompt's ids, and allow a reply no longer than the window has room for."""
        sampling = request.sampling
        longest = sampling.max_tokens or default_tokens + self._format.reply_allowance
        within = replace(sampling, max_tokens=min(longest, self._window - len(self._ids)))
        return replace(request, sampling=within, ids=self._ids, read=partial(self.read, stop=sampling.stop))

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
        stem = _Place(len(self._spans), len(self._ids) - len(self._prefill))
        self._spans.append(self._prompt_span)
        if marks := self._prefill + self._skip:
            self._spans.append(Span(parent=stem.span, ids=marks))
        parent = len(self._spans) - 1
        self._spans.extend(
            Span(
                parent=parent,
                ids=each.ids,
                sampled=True,
                logprobs=each.logprobs,
                version=each.version,
                reward=earned,
                grammar=each.grammar,
            )
            for each, earned in [*rivals, (completion, reward)]
        )
        self._said, self._shown, self._last_draft = self._skip + completion.ids, [*self._shown, message], None
        self._tip = _Place(len(self._spans) - 1, len(self._ids) + len(self._said))
        self._stem = stem if self._is_split else None

    def write_reply(self, reply: Message) -> list[int]:
        """Return the ids that a model would have to sample to give this reply to the last prompt.

        If it has no reasoning, the marks that say so are added to the prompt, and carry no loss.
        """
        assert self._excerpt is not None
        self._skip, ids = self._format.write(self._excerpt.text, reply, self._tools)
        if len(self._ids) + len(self._skip) + len(ids) > self._window:
            raise ContextFullError
        return ids

    def _draft(self, messages: Sequence[Message], forced_start: str = "") -> _Draft:
        messages, format, draft = list(messages), self._format, self._last_draft
        if draft and (draft.forced_start, draft.excerpt.messages) == (forced_start, messages):
            return draft
        going_on = None
        if self._excerpt and self.leads_to(messages):
            before, excerpt = self._excerpt.extend(messages, self._tools)
            going_on = self._going_on(before.text, excerpt.text)
        else:
            excerpt = PromptExcerpt.of(format, messages, self._tools)
        forced = format.force_start(excerpt.text, forced_start) if forced_start else ""
        if going_on is None:
            excerpt = excerpt.whole()
        place, closing, text = going_on or (_Place(), [], excerpt.text)
        self._last_draft = _Draft(
            excerpt, forced_start, forced, place, closing + format.encode(text + forced)
        )
        return self._last_draft

    def _going_on(self, before: str, after: str) -> tuple[_Place, list[int], str] | None:
        """Return where the new prompt leaves the old, and its ids and text from there. None is the root."""
        format, seen = self._format, before + self._forced
        follows = self._said and after.startswith(seen)
        if follows and (parts := format.after_reply(after[len(seen) :], self._shown[-1], self._said[-1])):
            return self._tip, *parts
        stem = before.removesuffix(format.prefill(before))
        return (self._stem, [], after[len(stem) :]) if self._stem and after.startswith(stem) else None
