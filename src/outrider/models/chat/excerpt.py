"""A rendered conversation, less the turns that its template is proved to write the same whatever follows.

Two excerpts that leave out the same turns differ just as their whole renderings do. So a few turns tell
what a new one adds, or that it rewrites the past. With no proof, nothing is left out.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.models.chat.locality import Locality, prove_local
from outrider.models.chat.template import ChatFormat

# A Unicode noncharacter, after which a template is made to report its marks.
_REPORT = "\ufdd1"
_SPARE_TURNS = 12
"""Trimming costs a rendering, so it waits until it saves this many turns."""


@dataclass(frozen=True)
class PromptExcerpt:
    """`text` renders the turns at `places`. `marks` count among those, and not among all `turns`."""

    format: ChatFormat
    tools: Sequence[Tool]
    schemas: list[Any] | None
    locality: Locality | None
    template: str
    messages: list[Message]
    turns: list[Any]
    places: Sequence[int] = ()
    text: str = ""
    marks: Sequence[int] = ()
    flags: Sequence[str] = ()

    @classmethod
    def of(cls, format: ChatFormat, messages: Sequence[Message], tools: Sequence[Tool]) -> Self:
        schemas, turns = format.schemas(tools), format.turns(messages, tools)
        source = format.tokenizer.get_chat_template(format.template, schemas)
        locality = prove_local(source)
        template = _reporting(source, locality) if locality and locality.marks else source
        excerpt = cls(format, tools, schemas, locality, template, list(messages), turns)
        return excerpt._showing(range(len(turns)))

    def whole(self) -> Self:
        return self if len(self.places) == len(self.turns) else self._showing(range(len(self.turns)))

    def extend(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[Self, Self]:
        """Return excerpts of this prompt and of `messages`, which begin with it, that omit the same turns."""
        new = messages[len(self.messages) :]
        roles = [message.role for message in (*self.messages[-1:], *new[:1])]
        # Other neighbours may be merged into one turn.
        if tools != self.tools or roles not in (["user", "assistant"], ["tool", "assistant"]):
            return self.whole(), self.of(self.format, messages, tools)
        turns = self.turns + self.format.turns(new, tools, opening=False)

        def pair(before: Self) -> tuple[Self, Self]:
            places = [*before.places, *range(len(self.turns), len(turns))]
            return before, replace(self, messages=list(messages), turns=turns)._showing(places)

        # A template may refuse turns that only a gap has made neighbours.
        with suppress(Exception):
            before, after = pair(self)
            if before.flags == after.flags:
                moved = [old for old, mark in zip(self.marks, after.marks, strict=True) if old != mark]
                if moved and not set(needed := self._needed(moved)) <= set(self.places):
                    return pair(self._showing(needed))
                return before, after
        return pair(self.whole())

    def trimmed(self) -> Self:
        """Keep only what a new turn can change."""
        if self.locality and len(places := self._needed()) + _SPARE_TURNS <= len(self.places):
            with suppress(Exception):
                return self._showing(places)
        return self

    def _needed(self, moved: Sequence[int] = ()) -> list[int]:
        """Return the places near the ends and the marks, and all those after a mark that has moved."""
        assert self.locality is not None
        # What is within reach may change, and needs its own neighbours.
        margin, last = 2 * self.locality.reach, len(self.turns) - 1
        spans = [(0, 0), (last, last)]
        for mark in self.marks:
            place = self.places[min(max(mark, 0), len(self.places) - 1)]
            spans.append((place, last if mark in moved else place))
        places: list[int] = []
        for first, final in sorted(spans):
            start = max(first - margin, places[-1] + 1 if places else 0)
            # Gaps are of even length, so odd places stay odd.
            places += range(start - (start - len(places)) % 2, min(final + margin, last) + 1)
        return places

    def _showing(self, places: Sequence[int]) -> Self:
        text = self.format.apply([self.turns[place] for place in places], self.schemas, True, self.template)
        marks, flags = [], []
        if self.locality and self.locality.marks:
            text, _, report = text.rpartition(_REPORT)
            marks, flags = json.loads(report)
        return replace(self, places=places, text=text, marks=marks, flags=flags)


def _reporting(source: str, locality: Locality) -> str:
    marks, flags = ", ".join(locality.marks), ", ".join(f"{flag} | string" for flag in locality.flags)
    # Jinja drops a newline that ends a template.
    source = re.sub(r"(\r\n|\r|\n)\Z", "", source)
    return source + _REPORT + "{{ [[" + marks + "], [" + flags + "]] | tojson(ensure_ascii=true) }}"
