"""Putting questions to a trained search agent."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.task import Task
from outrider.corpus import Index, UnknownIdError
from outrider.envs.search import Search, parse_answer
from outrider.policies.engine import Engine
from outrider.policies.model import LanguageModel
from outrider.rollouts.batch import Player, plan_jobs
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import Run

NO_ANSWER = "I don't know."


class Citation(BaseModel):
    """A passage as the index has it. The model only names it."""

    id: str
    document: str
    section: str
    quote: str


class Answer(BaseModel):
    """`answer` is empty where the cited passage is the whole answer."""

    question: str
    answer: str
    citations: list[Citation]
    abstained: bool


def ask(run: str | Path, question: str, *, index: str | Path | None = None) -> Answer:
    """Answer from the index that the run was trained on, or from another."""
    return ask_all(Path(run), [question], index)[0]


def ask_all(folder: Path, questions: Sequence[str], index: str | Path | None = None) -> list[Answer]:
    manifest = Run(folder).manifest
    if manifest["kind"] == "eval" or manifest["identity"]["environment"] != "search":
        raise OutriderError(f"{folder} is not a trained search agent: make one with `outrider learn`")
    if not all(question.strip() for question in questions):
        raise OutriderError("the question is empty")
    options = manifest["identity"]["options"] | {
        "index": index or _find_index(folder, manifest.get("paths", {}))
    }
    with OpenEnvironment("search", options) as search:
        assert isinstance(search.prototype, Search)
        engine = Engine(LanguageModel(folder, manifest["config"]["precision"]))
        player = Player(search, engine, Limits(**manifest["config"]["limits"]), scored=False)
        tasks = [Task(id=str(number), prompt=question.strip()) for number, question in enumerate(questions)]
        episodes = player.play(plan_jobs(tasks, samples=1, seed=0))
        return [
            _answer(question, episode, search.prototype.corpus)
            for question, episode in zip(questions, episodes, strict=True)
        ]


def _find_index(run: Path, paths: dict[str, list[str]]) -> Path | None:
    """Return None for a run that was trained on the built-in sample."""
    places = [run / place for place in paths.get("index", ())]
    found = next((place for place in places if place.is_dir()), None)
    if places and found is None:
        raise OutriderError(f"the run's index is no longer at {places[-1]}: say where it is with --index")
    return found


def _answer(question: str, episode: Episode, index: Index) -> Answer:
    if episode.error:
        raise OutriderError(f"the agent failed: {episode.error}")
    if not episode.turns:
        raise OutriderError("the question is too long for the model's context: shorten it")
    parsed = parse_answer(episode.answer or "")
    names = {document.id: document.name for document in index.documents()}
    citations = []
    for id in dict.fromkeys(parsed.citations):
        try:
            passage = index.passages(id)[0]
        except UnknownIdError:
            continue
        if passage.id == id:
            name = names[passage.document]
            citations.append(Citation(id=id, document=name, section=passage.section, quote=passage.text))
    if parsed.abstained or not (parsed.text or citations):
        return Answer(question=question, answer=NO_ANSWER, citations=[], abstained=True)
    return Answer(question=question, answer=parsed.text, citations=citations, abstained=False)
