"""`learn`'s preparation. It indexes and settles the questions, and only then fixes what the run is."""

import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.errors import OutriderError
from outrider.core.options import resolve_options
from outrider.core.progress import Progress, no_progress
from outrider.core.task import Task
from outrider.corpus import Index, IndexReport, build_index, check_sources
from outrider.corpus.indexing.sources import list_files
from outrider.corpus.questions import SPLITS, Question, read_splits, write_splits
from outrider.corpus.store import INDEX_FORMAT, IndexManifest
from outrider.envs.search import Search
from outrider.inference.endpoint import Endpoint
from outrider.rollouts.identity import identify, inherited_options, required_tasks
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.spending import charging, open_judge
from outrider.runs.store import RUN, Run, check_same_run, has_work
from outrider.search.config import ASSISTED, ASSISTED_STEPS, LEARN_DEFAULTS, LearnConfig, Preset, find_preset
from outrider.search.learn.feedback import is_feedback, read_feedback, with_feedback
from outrider.search.learn.material import ENOUGH_TO_SPLIT, Splits, documents_of, first_material, read_given
from outrider.search.learn.revision import (
    QUESTIONS,
    earlier_results,
    has_changed,
    put_results_aside,
    revised_material,
)
from outrider.search.questions.writing import FOLDER, write_questions
from outrider.search.report import REPORT, LearnReport
from outrider.storage import PARTIAL
from outrider.training.config import Budget, ConfigSource, kept_settings

logger = logging.getLogger(__name__)
INDEX, GENERATED = "index", "generated"


def learn(
    path: str | Path,
    *,
    out: str | Path,
    questions: str | Path | None = None,
    feedback: str | Path | Sequence[str | Path] = (),
    model: str | Path | None = None,
    preset: str = "small",
    semantic: bool = True,
    ocr: bool = False,
    split: str = "test",
    generate: bool | None = None,
    agent: bool = True,
    writer: Endpoint | None = None,
    judge: Endpoint | None = None,
    baseline: Endpoint | None = None,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    progress: Progress = no_progress,
) -> LearnReport:
    """Index, tune, train, and evaluate on the held-out `split`. The same call again goes on where it stopped.

    With no `questions`, too few, or `generate`, it trains on generated ones, which a `writer` may write.
    The rows of `feedback` files join those that it trains on.
    Without an `agent` it stops at the tuned pipeline.
    """
    defaults, folder = find_preset(preset), Path(out)
    _check_arguments(folder, split, options or {}, needs_questions=generate is False and questions is None)
    options, settings = _with_defaults(defaults, inherited_options(Search, options, folder), config, folder)
    if not agent and has_work(folder):
        raise OutriderError(f"{folder} has trained an agent: leave out --no-agent, or choose another --out")
    if settings.parallel:
        raise OutriderError("learn runs in one process: leave out `parallel`, or use `outrider train search`")
    check_sources([path], ocr=ocr)
    given = read_given(None if questions is None else Path(questions), split)
    marked = [*map(Path, [feedback] if isinstance(feedback, str | Path) else feedback)]
    if marked and questions is None:
        raise OutriderError("--feedback adds to --questions: to use it alone, give it as --questions")
    added, leave_out = read_feedback(marked), [*_question_files(questions), *marked]
    build = partial(build_index, [path], ocr=ocr, leave_out=leave_out, progress=progress)
    grader = open_judge(judge, folder)
    if baseline and not RUN.holds(folder):
        baseline.check("--baseline-url")

    # Only now, since importing torch takes longer than all the checks above.
    from outrider.devices import named_device
    from outrider.search.learn.ladder import Ladder
    from outrider.training.distributed import ProcessGroup
    from outrider.training.dry_run import choose_model, require_memory
    from outrider.training.learner import load_model
    from outrider.training.plan import training_tasks
    from outrider.training.requirements import check_requirements, warn_of_idle_settings
    from outrider.training.trainer import describe_training
    from outrider.training.vllm import check_vllm

    check_requirements(settings, Search(**options))
    warn_of_idle_settings(settings, has_service=False)
    check_vllm(settings)
    model, settings = choose_model(model, settings), settings.sized_for(named_device(settings.device))
    training, language_model = settings.for_training(), None
    if agent:
        require_memory(model, training, processes=1)
        language_model = load_model(model, training, ProcessGroup())
    with ExitStack() as stack:
        settled = Path(stack.enter_context(TemporaryDirectory(prefix="outrider-")), QUESTIONS)
        with RUN.lock(folder):
            has_result = has_work(folder) or (folder / REPORT).exists() or bool(earlier_results(folder))
            index = _index(Path(path), folder, has_result, build)
            generator = _QuestionGenerator(index, folder / GENERATED, writer, settings.seed, progress)
            if is_revised := has_result and has_changed(folder, index):
                material = revised_material(folder, index, given, split, writer is not None, generator.out)
            else:
                if not has_work(folder):
                    _forget_generated(generator.out, index, writer)
                material = first_material(
                    index, questions, given, split, generate, writer is not None, generator
                )
            if added:
                saved = folder / QUESTIONS / "train.jsonl" if has_result else None
                material = with_feedback(material, added, index, saved)
            write_splits(settled, material.splits or {})
            # With no assistant, since the questions as given identify the run, and not their variations.
            plain = {**options, INDEX: index, QUESTIONS: settled, "assist": False}
            with OpenEnvironment("search", plain, grader) as search:
                tasks = training_tasks(search)
                required_tasks(search, split)
                identity = identify(search, tasks, language_model.fingerprint() if language_model else "")
            identity |= {"semantic": semantic, **training.identity()}
            if resolve_options(Search, options)["assist"]:
                identity["options"]["assist"], identity["tuning"] = True, settings.tuning.model_dump()
            if is_revised:
                put_results_aside(folder, identity)
            _check_same_data(folder, identity)
        details = {"config": training.model_dump(mode="json")}
        details |= describe_training(str(model), language_model, training) if language_model else {}
        run = stack.enter_context(Run.writing(folder, "learn", identity, details, LEARN_DEFAULTS))
        if not has_work(folder):
            shutil.rmtree(folder / QUESTIONS, ignore_errors=True)
        _copy_once(settled, folder / QUESTIONS)
        if generator.tokens and not run.metrics("spent"):
            run.add("spent", 0, [], {"tokens": generator.tokens})
        if semantic:
            build(folder / INDEX, resuming=True)
        stack.enter_context(charging(run, grader, baseline))
        trusted = [writer is not None or _are_real(tasks[part]) for part in ("train", "dev")]
        options |= {INDEX: folder / INDEX, QUESTIONS: folder / QUESTIONS}
        ladder = Ladder(run, options, grader, settings, split, trusted[0], trusted[1], progress)
        return ladder.climb(language_model, material.notes, baseline)


def _are_real(tasks: Sequence[Task]) -> bool:
    """A little feedback among generated questions does not make a set to rely on."""
    real = [task for task in tasks if not task.hidden.get("generated")]
    return len(real) >= ENOUGH_TO_SPLIT or any(not is_feedback(task.id) for task in real)


def _check_arguments(out: Path, split: str, options: Mapping[str, Any], needs_questions: bool) -> None:
    if split not in ("test", "dev"):
        raise OutriderError(f"the held-out split is test or dev, not {split!r}")
    if given := options.keys() & {INDEX, QUESTIONS, "pipeline", "no_agent"}:
        raise OutriderError(f"learn sets the option {min(given)} itself: leave it out")
    if needs_questions:
        raise OutriderError("--no-generate leaves nothing to train on: give --questions")
    Search(**options)
    RUN.check_writable(out)
    check_same_run(out, "learn", identity=None)


def _with_defaults(
    preset: Preset, options: Mapping[str, Any], config: ConfigSource, out: Path
) -> tuple[dict[str, Any], LearnConfig]:
    """Return the options of `search` and the settings. The pipeline assists by default, where it can."""
    options = {"assist": not resolve_options(Search, options)["proof_of_use"], **preset.options, **options}
    is_assisted = resolve_options(Search, options)["assist"]
    settings = LearnConfig.load(kept_settings(out), ASSISTED if is_assisted else None, preset.config, config)
    if is_assisted and settings.budget == Budget():
        settings = LearnConfig.load(settings, {"budget.steps": ASSISTED_STEPS})
    return dict(options), settings


def _check_same_data(run: Path, identity: Mapping[str, Any]) -> None:
    """A finished run with no agent may change its settings, but is not replaced by one on other questions."""
    if (run / REPORT).exists():
        before, now = RUN.read(run)["identity"]["fingerprints"], identity["fingerprints"]
        if before.get(QUESTIONS) != now[QUESTIONS]:
            raise OutriderError(f"{run} holds another run (different {QUESTIONS}): choose another --out")


def _question_files(questions: str | Path | None) -> list[Path]:
    """A sheet of questions may lie among the documents, where a search would find its answers."""
    if questions is None:
        return []
    return [Path(questions), *(file for split in SPLITS for file in Path(questions).glob(f"{split}.*"))]


def _index(path: Path, run: Path, has_result: bool, build: Callable[..., IndexReport]) -> Path:
    """Bring the run's index up to date. Until the run has a result, a mistaken path may be replaced."""
    index, is_other = run / INDEX, False
    if INDEX_FORMAT.holds(index) and IndexManifest.read(index).edition:
        with Index(index) as corpus:
            names = {PurePosixPath(document.path).name for document in corpus.documents()}
        is_other = names.isdisjoint(PurePosixPath(file.path).name for file in list_files([path]))
    if not has_result:
        RUN.write(run, {"kind": "learn", "identity": {}})
    elif is_other:
        raise OutriderError(
            f"{run} holds a run on other documents than {path}: choose another --out, "
            f"or add them with `outrider index {path} --out {index}`"
        )
    report = build(index, semantic=False, replace=is_other, resuming=has_result)
    for skipped in report.skipped:
        logger.warning("Skipped %s: %s", skipped.path, skipped.reason)
    for warning in report.warnings:
        logger.warning("%s: %s", warning.path, warning.reason)
    logger.info("Indexed %d documents in %d passages.", report.documents, report.passages)
    return index


@dataclass
class _QuestionGenerator:
    index: Path
    out: Path
    writer: Endpoint | None
    seed: int
    progress: Progress
    tokens: int = 0

    def __call__(self, held_out: Sequence[Question], examples: Sequence[Question]) -> Splits:
        with Index(self.index) as corpus:
            exclude = documents_of(corpus, held_out)
        self.tokens = write_questions(
            self.index,
            self.out,
            exclude=exclude,
            writer=self.writer,
            examples=examples,
            seed=self.seed,
            progress=self.progress,
        ).tokens
        return read_splits(self.out)


def _forget_generated(generated: Path, index: Path, writer: Endpoint | None) -> None:
    """Mended input may need other questions. Those by rule cost nothing, and a writer's replies are kept."""
    if not FOLDER.holds(generated):
        return
    record = FOLDER.read(generated)
    if writer is None and record.get("model") is None:
        shutil.rmtree(generated)
    elif writer and record.get("index") != IndexManifest.read(index).fingerprint:
        for split in SPLITS:
            (generated / f"{split}.jsonl").unlink(missing_ok=True)


def _copy_once(source: Path, target: Path) -> None:
    if not target.exists():
        unfinished = target.with_name(target.name + PARTIAL)
        shutil.rmtree(unfinished, ignore_errors=True)
        shutil.copytree(source, unfinished).rename(target)
