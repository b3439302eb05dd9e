"""Putting questions to a trained search agent."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.corpus import Index, UnknownIdError
from outrider.envs.search import parse_answer
from outrider.envs.search.results import is_under
from outrider.envs.search.serving import ServedSearch
from outrider.policies.engine import Engine
from outrider.policies.model import LanguageModel
from outrider.rollouts.batch import Player, plan_jobs
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import Run

logger = logging.getLogger(__name__)
NO_ANSWER = "I don't know."


class Citation(BaseModel):
    """A passage as the index has it. The model only names it."""

    id: str
    document: str
    section: str
    page: int | None = None
    quote: str


class Answer(BaseModel):
    """`answer` is empty where the cited passage is the whole answer."""

    question: str
    answer: str
    citations: list[Citation]
    abstained: bool


class Agent:
    """A trained search agent, loaded once, on the run's own index or another. Use it in a `with` block."""

    def __init__(self, run: str | Path, *, index: str | Path | None = None) -> None:
        stored = Run(run)
        config = stored.manifest["config"]
        with ExitStack() as resources:
            search = resources.enter_context(open_trained_search(stored, index))
            assert isinstance(search.prototype, ServedSearch)
            self._index: Index = search.prototype.corpus
            engine = Engine(LanguageModel(stored.folder, config["precision"]))
            self._player = Player(search, engine, Limits(**config["limits"]), scored=False)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def ask(self, question: str, *, within: str | None = None) -> Answer:
        """Answer a question. `within` holds every search and quote to one file, document id or section id."""
        return self.ask_all([question], within=within)[0]

    def ask_all(self, questions: Sequence[str], *, within: str | None = None) -> list[Answer]:
        """Answer questions as one batch, which is quicker than one at a time."""
        if not all(question.strip() for question in questions):
            raise OutriderError("the question is empty")
        scope = None if within is None else self.find(within)
        tasks = [
            Task(id=str(number), prompt=question.strip(), hidden={"within": scope})
            for number, question in enumerate(questions)
        ]
        episodes = self._player.play(plan_jobs(tasks, samples=1, seed=0))
        return [self._answer(*played, scope) for played in zip(questions, episodes, strict=True)]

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

    def _answer(self, question: str, episode: Episode, scope: str | None) -> Answer:
        if episode.error:
            raise OutriderError(f"the agent failed: {episode.error}")
        if not episode.turns:
            raise OutriderError("the question is too long for the model's context: shorten it")
        parsed = parse_answer(episode.answer)
        citations = [found for id in parsed.citations if is_under(id, scope) and (found := self._cited(id))]
        if parsed.abstained or not (parsed.text or citations):
            return Answer(question=question, answer=NO_ANSWER, citations=[], abstained=True)
        return Answer(question=question, answer=parsed.text, citations=citations, abstained=False)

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


def ask(
    run: str | Path, question: str, *, index: str | Path | None = None, within: str | None = None
) -> Answer:
    """Answer one question. For more, an `Agent` loads the model only once."""
    with Agent(run, index=index) as agent:
        return agent.ask(question, within=within)


def ask_all(folder: Path, questions: Sequence[str], index: str | Path | None = None) -> list[Answer]:
    with Agent(folder, index=index) as agent:
        return agent.ask_all(questions)


def open_trained_search(run: Run, index: str | Path | None = None) -> OpenEnvironment:
    """Open `search` with the options and tools that a run was trained with."""
    manifest = run.manifest
    if manifest["kind"] == "eval" or manifest["identity"]["environment"] != "search":
        raise OutriderError(f"{run.folder} is not a trained search agent: make one with `outrider learn`")
    options = manifest["identity"]["options"] | {"index": index or _find_index(run)}
    if tools := manifest.get("interface", {}).get("tools"):
        options["known_tools"] = [tool["function"]["name"] for tool in tools]
    search = OpenEnvironment(ServedSearch, options)
    if missing := set(options.get("known_tools", ())) - {tool.name for tool in search.prototype.list_tools()}:
        logger.warning("The agent was trained with %s, which needs an index with vectors.", min(missing))
    return search


def _find_index(run: Run) -> Path | None:
    """Return None for a run that was trained on the built-in sample."""
    places = [run.folder / place for place in run.manifest.get("paths", {}).get("index", ())]
    found = next((place for place in places if place.is_dir()), None)
    if places and found is None:
        raise OutriderError(f"the run's index is no longer at {places[-1]}: say where it is with --index")
    return found
