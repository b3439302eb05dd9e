"""The environment as a user's question meets it: held to a scope, and giving its answer with quotes."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from outrider import Answer, Citation, Episode, OutriderError, Tool
from outrider.corpus import Hit, Index, Passage, UnknownIdError
from outrider.corpus.answering.follow_ups import FollowUps
from outrider.corpus.answering.kinds import Kinds
from outrider.corpus.answering.lists import Lists
from outrider.corpus.answering.names import Names, Naming
from outrider.corpus.answering.pipeline import Pipeline
from outrider.envs.search.answers import parse_answer
from outrider.envs.search.environment import Search
from outrider.envs.search.results import is_under, missing_name, unknown_id

NO_ANSWER = "I don't know."
_NO_NAME = "The question names no document: name one, or give it as `within`."


class Shared:
    """What reads users' questions ahead of the agent. One with the plain tools has no `pipeline`."""

    def __init__(self, index: Index, pipeline: Pipeline | None) -> None:
        self._index, self._pipeline, self._kinds = index, pipeline, Kinds(index)
        self.follow_ups = FollowUps(index, pipeline.names if pipeline else Names(index), self._kinds)

    @cached_property
    def lists(self) -> Lists:
        return Lists(self._pipeline or Pipeline(self._index), self._kinds)


class ServedSearch(Search):
    """No tool shows anything outside the id in the task's `within`, whatever the model asks for."""

    known_tools: list[str] | None = None
    """Another index may have vectors, and so a tool that the model has never seen."""

    def open_resources(self) -> None:
        super().open_resources()
        self.shared = Shared(self.corpus, self.helper if self.assist else None)

    def find(self, name: str) -> str:
        """Return the id that an id or a file's name stands for."""
        with suppress(UnknownIdError):
            self.corpus.passages(id := name.strip("[] ").lower())
            return id
        found = self.corpus.find_documents(name)
        if not found:
            raise OutriderError(f"the index has no file or id {name!r}: give a file's name, or an id like d7")
        if len(found) > 1:
            spellings = (filter(None, [self.corpus.label(document), document.id]) for document in found[:2])
            examples = ", ".join(" or ".join(names) for names in spellings)
            raise OutriderError(f"{name!r} fits {len(found)} documents: give one, such as {examples}")
        return found[0].id

    def answer(self, episode: Episode) -> Answer:
        """Read the episode that this instance has played, and quote what it cites."""
        question, scope = self.question.question, self.task.hidden["within"]
        parsed = parse_answer(episode.answer)
        citations = [found for id in parsed.citations if is_under(id, scope) and (found := self._cited(id))]
        naming = self._assistant.asked.naming if self.assist else Naming((), question)
        if naming.missing or parsed.abstained or not (parsed.text or citations):
            words = f"{NO_ANSWER} {self._why_not(naming, scope)}".rstrip()
            return Answer(question=question, answer=words, citations=[], abstained=True)
        words, quote = parsed.text, citations[0].quote if citations else ""
        if words[:1] + words[-1:] == "“”":
            words = _as_laid_out(words[1:-1], quote)
        if not words:
            words = self._assistant.sentences(quote) if self.assist else quote
        return Answer(question=question, answer=words, citations=citations, abstained=False)

    def quote(self, passage: Passage) -> Citation:
        id, name = passage.id, self.corpus.shown_name(passage.id)
        return Citation(id=id, document=name, section=passage.section, page=passage.page, quote=passage.text)

    def list_tools(self) -> Sequence[Tool]:
        return [t for t in super().list_tools() if self.known_tools is None or t.name in self.known_tools]

    def _search(self, search: Callable[..., list[Hit]], query: str, within: str | None, trim: bool) -> str:
        scope = self.task.hidden.get("within")

        def scoped(query: str, within: str | None, **settings: Any) -> list[Hit]:
            return search(query, within=within if within and is_under(within, scope) else scope, **settings)

        return super()._search(scoped, query, within, trim and bool(within or not scope))

    def _passages(self, id: str) -> list[Passage]:
        scope = self.task.hidden.get("within")
        if passages := [passage for passage in super()._passages(id) if is_under(passage.id, scope)]:
            return passages
        raise unknown_id(id)

    def _why_not(self, naming: Naming, scope: str | None) -> str:
        if naming.missing and naming.is_guess:
            return f'No document has the word "{naming.missing}".'
        if naming.missing:
            return missing_name(naming.missing)
        return _NO_NAME if self.assist and self.helper.lacks_name(naming, scope) else ""

    def _cited(self, id: str) -> Citation | None:
        """Return None for an id that was made up, or that names more than a passage."""
        try:
            passage = self.corpus.passages(id)[0]
        except UnknownIdError:
            return None
        return self.quote(passage) if passage.id == id else None


def _as_laid_out(words: str, passage: str) -> str:
    """A reply is one line. Give quoted code and tables their lines back."""
    found = re.search(r"\s+".join(map(re.escape, words.split())), passage)
    return found[0] if found else words
