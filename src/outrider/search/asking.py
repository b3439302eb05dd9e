"""A trained search agent's side of a question: the task that it is given, and its answer with quotes."""

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.corpus import Index, UnknownIdError
from outrider.corpus.answering.names import Naming
from outrider.corpus.retrieval.following import Following
from outrider.envs.search import parse_answer
from outrider.envs.search.results import is_under, missing_name
from outrider.envs.search.serving import ServedSearch
from outrider.rollouts.identity import inherited_options
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.store import Run
from outrider.search.rungs import pipeline_options

logger = logging.getLogger(__name__)
NO_ANSWER = "I don't know."
NO_NAME = " The question names no document: name one, or give it as `within`."


class Citation(BaseModel):
    """A passage as the index has it. The model only names it."""

    id: str
    document: str
    section: str
    page: int | None = None
    quote: str


class Answer(BaseModel):
    """`answer` is a few words, or the sentences of the first citation that answer."""

    question: str
    answer: str
    citations: list[Citation]
    abstained: bool


class Asking:
    """In a `with` block, it closes `search` at the end."""

    def __init__(self, search: OpenEnvironment) -> None:
        assert isinstance(search.prototype, ServedSearch)
        self.search = search
        self._index: Index = search.prototype.corpus
        self._pipeline = search.prototype.helper if search.prototype.assist else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.search.__exit__(None, None, None)

    def task(self, question: str, within: str | None, number: int = 0) -> Task:
        if not question.strip():
            raise OutriderError("the question is empty")
        scope = None if within is None else self.find(within)
        return Task(id=str(number), prompt=question.strip(), hidden={"within": scope})

    def find(self, name: str) -> str:
        """Return the id that an id or a file's name stands for."""
        with suppress(UnknownIdError):
            self._index.passages(id := name.strip("[] ").lower())
            return id
        found = self._index.find_documents(name)
        if not found:
            raise OutriderError(f"the index has no file or id {name!r}: give a file's name, or an id like d7")
        if len(found) > 1:
            spellings = (filter(None, [self._index.label(document), document.id]) for document in found[:2])
            examples = ", ".join(" or ".join(names) for names in spellings)
            raise OutriderError(f"{name!r} fits {len(found)} documents: give one, such as {examples}")
        return found[0].id

    def answer(self, task: Task, episode: Episode) -> Answer:
        if episode.error:
            raise OutriderError(f"the agent failed: {episode.error}")
        if not episode.turns:
            raise OutriderError("the question is too long for the model's context: shorten it")
        question, scope = str(task.prompt), task.hidden["within"]
        parsed = parse_answer(episode.answer)
        citations = [found for id in parsed.citations if is_under(id, scope) and (found := self._cited(id))]
        naming = self._pipeline.name(question, scope) if self._pipeline else Naming((), question)
        if naming.missing or parsed.abstained or not (parsed.text or citations):
            lacks_name = self._pipeline and self._pipeline.lacks_name(naming, scope)
            reason = f" {missing_name(naming.missing)}" if naming.missing else NO_NAME if lacks_name else ""
            return Answer(question=question, answer=NO_ANSWER + reason, citations=[], abstained=True)
        words = parsed.text
        if words[:1] + words[-1:] == "“”":
            words = _as_laid_out(words[1:-1], citations[0].quote if citations else "")
        if not words:
            quote = citations[0].quote
            words = self._pipeline.sentences(naming.query, quote) if self._pipeline else quote
        return Answer(question=question, answer=words, citations=citations, abstained=False)

    def _cited(self, id: str) -> Citation | None:
        """Return None for an id that was made up, or that names more than a passage."""
        try:
            passage = self._index.passages(id)[0]
        except UnknownIdError:
            return None
        if passage.id != id:
            return None
        name = self._index.shown_name(id)
        return Citation(id=id, document=name, section=passage.section, page=passage.page, quote=passage.text)


def follow_trained_search(
    run: Run, index: str | Path | None = None, environment: type[ServedSearch] = ServedSearch
) -> Following[Asking]:
    return follow_search(environment, _trained_options(run, index))


def follow_search(environment: type[ServedSearch], options: Mapping[str, Any]) -> Following[Asking]:
    index = options["index"] and Path(options["index"]).absolute()
    return Following(index, lambda: Asking(_open(environment, {**options, "index": index})))


def _trained_options(run: Run, index: str | Path | None) -> dict[str, Any]:
    manifest = run.manifest
    if manifest["kind"] == "eval" or manifest["identity"]["environment"] != "search":
        raise OutriderError(f"{run.folder} is not a trained search agent: make one with `outrider learn`")
    options: dict[str, Any] = manifest["identity"]["options"] | {"index": index or _find_index(run)}
    options |= inherited_options("search", None, None, run.folder)
    if index:
        options["chains"] = False  # It only adds to the built-in sample.
    if kept := pipeline_options(run.folder):
        return options | kept
    if tools := manifest.get("interface", {}).get("tools"):
        options["known_tools"] = [tool["function"]["name"] for tool in tools]
    return options


def _open(environment: type[ServedSearch], options: Mapping[str, Any]) -> OpenEnvironment:
    search = OpenEnvironment(environment, options)
    if missing := set(options.get("known_tools", ())) - {tool.name for tool in search.prototype.list_tools()}:
        logger.warning("The agent was trained with %s, which needs an index with vectors.", min(missing))
    return search


def _as_laid_out(words: str, passage: str) -> str:
    """A reply is one line. Give quoted code and tables their lines back."""
    found = re.search(r"\s+".join(map(re.escape, words.split())), passage)
    return found[0] if found else words


def trained_limits(run: Run) -> Limits:
    """Return the limits that a run was trained under, less an oracle's help, which no user's question has."""
    return Limits(**run.manifest["config"]["limits"]).unaided()


def _find_index(run: Run) -> Path | None:
    """Return None for a run that was trained on the built-in sample."""
    places = [run.folder / place for place in run.manifest.get("paths", {}).get("index", ())]
    found = next((place for place in places if place.is_dir()), None)
    if places and found is None:
        raise OutriderError(f"the run's index is no longer at {places[-1]}: say where it is with --index")
    return found
