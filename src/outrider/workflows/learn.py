"""The main job: documents and questions in; a trained search agent and its held-out result out."""

import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.core.task import Task
from outrider.corpus import build_index, check_sources
from outrider.corpus.questions import read_questions, read_splits
from outrider.envs.search import Search
from outrider.evaluation.paired import pair
from outrider.evaluation.summary import summarise
from outrider.policies.engine import Engine
from outrider.policies.model import LanguageModel
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import RUN, Run
from outrider.storage import PARTIAL, write_atomically
from outrider.training import checkpoint
from outrider.training.config import ConfigSource, TrainConfig
from outrider.workflows import DEFAULT_MODEL
from outrider.workflows.compare import REPORT
from outrider.workflows.describe import identify, required_tasks
from outrider.workflows.evaluate import EvalSettings, evaluate_into
from outrider.workflows.report import LearnReport, ReportRow, report_row, retrieval_episodes, verdict
from outrider.workflows.train import describe_training, train_into, training_tasks

logger = logging.getLogger(__name__)
INDEX, QUESTIONS = "index", "questions"


def learn(
    path: str | Path,
    *,
    questions: str | Path,
    out: str | Path,
    model: str | Path = DEFAULT_MODEL,
    semantic: bool = True,
    split: str = "test",
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    progress: Progress = no_progress,
) -> LearnReport:
    """Index, train, and evaluate on the held-out `split`. The same call again goes on where it stopped."""
    settings, folder, options = TrainConfig.load(config), Path(out), dict(options or {})
    _check_arguments(Path(path), Path(questions), folder, split, options)
    language_model = LanguageModel(model, settings.precision)
    with TemporaryDirectory(prefix="outrider-") as temporary:
        # Bad input, and input that differs from a resumed run's, must be found before the run is touched.
        scratch = Path(temporary)
        _index(Path(path), scratch / INDEX, progress)
        with OpenEnvironment("search", {**options, INDEX: scratch / INDEX, QUESTIONS: questions}) as given:
            given.prepare_training(scratch)
        with _search_in(scratch, options) as rehearsed:
            tasks, held_out = training_tasks(rehearsed), required_tasks(rehearsed, split)
            identity = identify(rehearsed, tasks, language_model.fingerprint())
        identity |= {"semantic": semantic, **settings.identity()}
        details = describe_training(str(model), language_model, settings)
        with Run.writing(folder, "learn", identity, details) as run:
            for name in INDEX, QUESTIONS:
                _copy_once(scratch / name, folder / name)
            if semantic:
                build_index([path], folder / INDEX, progress=progress)
            counts = len(tasks["train"]), len(tasks["dev"]), len(held_out), split
            logger.info("%d questions to train on, %d to check on, and %d (%s) to report on.", *counts)
            with _search_in(folder, options) as search:
                return _train_and_report(
                    run, search, language_model, tasks, held_out, split, settings, progress
                )


def _check_arguments(path: Path, questions: Path, out: Path, split: str, options: Mapping[str, Any]) -> None:
    if split not in ("test", "dev"):
        raise OutriderError(f"the held-out split is test or dev, not {split!r}")
    if given := options.keys() & {INDEX, QUESTIONS}:
        raise OutriderError(f"learn sets the option {min(given)} itself: leave it out")
    Search(**options)
    RUN.check_writable(out)
    check_sources([path])
    (read_splits if questions.is_dir() else read_questions)(questions)


def _index(path: Path, index: Path, progress: Progress) -> None:
    report = build_index([path], index, semantic=False, progress=progress)
    for skipped in report.skipped:
        logger.warning("Skipped %s: %s", skipped.path, skipped.reason)
    logger.info("Indexed %d documents in %d passages.", report.documents, report.passages)


@contextmanager
def _search_in(folder: Path, options: Mapping[str, Any]) -> Iterator[OpenEnvironment]:
    with OpenEnvironment(
        "search", {**options, INDEX: folder / INDEX, QUESTIONS: folder / QUESTIONS}
    ) as search:
        yield search


def _copy_once(source: Path, target: Path) -> None:
    if not target.exists():
        partial = target.with_name(target.name + PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(source, partial).rename(target)


def _train_and_report(
    run: Run,
    search: OpenEnvironment,
    model: LanguageModel,
    tasks: Mapping[str, Sequence[Task]],
    held_out: Sequence[Task],
    split: str,
    config: TrainConfig,
    progress: Progress,
) -> LearnReport:
    settings = EvalSettings(split=split, seed=config.seed, limits=config.limits, precision=config.precision)

    def measure(name: str, stage: str, adapter: Path | None = None) -> ReportRow:
        if adapter:
            model.load_adapter(run.folder / adapter)
        logger.info("Evaluating on %s: %s.", split, name)
        evaluation = f"evaluations/{split}-{stage}"
        summary = evaluate_into(
            run.folder / evaluation, search, Engine(model), name, held_out, settings, progress
        )
        return report_row(name, summary, evaluation)

    def episodes(row: ReportRow) -> Any:
        return Run(run.folder / str(row.evaluation)).episodes()

    assert isinstance(search.prototype, Search)
    top_one, top_three = (retrieval_episodes(search.prototype, held_out, top) for top in (1, 3))
    rows = [
        report_row("One-shot retrieval, top passage", summarise(top_one)),
        report_row("One-shot retrieval, top three", summarise(top_three)),
        measure("Untrained", "untrained"),
    ]
    training = train_into(run, search, model, tasks, config, progress)
    warm = after = measure("Warm start", "warm-start", checkpoint.WARM_START)
    if training.updates:
        # If dev chose the warm start, the last checkpoint shows what RL did.
        adapter = checkpoint.BEST if training.kept_step else checkpoint.LAST
        after = measure("After RL", f"step-{training.kept_step or training.steps}", adapter)
    kept = after if training.kept_step else warm
    gain = pair(episodes(warm), episodes(after)) if training.updates else None
    report = LearnReport(
        split=split,
        rows=[*rows, warm, after.model_copy(update={"name": "After RL"})],
        rl_gain=gain,
        retrieval_gain=pair(top_one, episodes(kept)) if top_one else None,
        verdict=verdict(gain, training),
        kept_evaluation=str(kept.evaluation),
        training=training,
    )
    write_atomically(run.folder / REPORT, report.model_dump_json(indent=2))
    return report
