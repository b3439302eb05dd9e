"""The main job on generated fictional contracts, sized for a 2-core laptop."""

from pathlib import Path
from tempfile import TemporaryDirectory

from outrider import Answer
from outrider.core.progress import Progress, no_progress
from outrider.corpus.questions import read_splits
from outrider.envs.search import write_sample
from outrider.envs.search.sample_clauses import CASUAL, MEDIATOR_TOPIC, UNANSWERABLE
from outrider.runs.store import RUN, has_work
from outrider.search.ask import Agent
from outrider.search.config import LearnConfig
from outrider.search.learn import learn
from outrider.search.report import LearnReport
from outrider.training.config import ConfigSource

SETTINGS = {
    "tuning": {"ranker_tokens": 60_000, "reader_tokens": 25_000},
    "warm_start": {"demonstrations": 200, "batch_size": 2},
    "rl": {"tasks_per_step": 4},
    "budget": {"steps": 3},
}


def demo(
    out: Path, model: str, config: ConfigSource = None, progress: Progress = no_progress
) -> tuple[LearnReport, list[Answer]]:
    """Return the report, and the answers to a few questions about held-out contracts."""
    stored = RUN.read(out) if has_work(out) else None
    # A run that was begun with the plain tools goes on with its own sample and settings.
    is_plain = stored is not None and not stored["identity"]["options"].get("assist")
    with TemporaryDirectory(prefix="outrider-") as scratch:
        documents, questions = write_sample(Path(scratch), mediators=not is_plain)
        settings = LearnConfig.load(stored["config"] if stored and is_plain else SETTINGS, config)
        report = learn(
            documents,
            questions=questions,
            out=out,
            model=model,
            semantic=not is_plain,
            config=settings,
            progress=progress,
        )
    with Agent(out) as agent:
        return report, agent.ask_all(showcase(out / "questions"))


def showcase(questions: Path) -> list[str]:
    """Choose casual questions that training never had, one that takes two steps, and two with no answer."""
    test = read_splits(questions)["test"]
    files = list(dict.fromkeys(question.documents[0] for question in test))
    # A file is named for its two parties.
    casual = [
        wording.format(*Path(file).stem.split("-")) for wording, file in zip(CASUAL, files, strict=False)
    ]
    two_steps = [question.question for question in test if question.topic == MEDIATOR_TOPIC]
    return [*casual, *two_steps[:1], *UNANSWERABLE]
