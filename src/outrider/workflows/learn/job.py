"""`learn`'s preparation. It indexes and settles the questions, and only then fixes what the run is."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outrider.core.errors import OutriderError
from outrider.core.progress import Progress, no_progress
from outrider.corpus import Index, build_index, check_sources
from outrider.corpus.questions import Question, read_splits, write_splits
from outrider.envs.search import Search
from outrider.policies.endpoint import Endpoint
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import RUN, Run, check_same_run, has_work
from outrider.storage import PARTIAL
from outrider.training.config import ConfigSource, TrainConfig
from outrider.workflows.describe import identify, required_tasks
from outrider.workflows.learn.material import Splits, choose_material, documents_of, read_given
from outrider.workflows.learn.presets import find_preset
from outrider.workflows.learn.report import LearnReport
from outrider.workflows.paid import charging, open_judge
from outrider.workflows.questions.writing import FOLDER, write_questions

logger = logging.getLogger(__name__)
INDEX, QUESTIONS, GENERATED = "index", "questions", "generated"


def learn(
    path: str | Path,
    *,
    out: str | Path,
    questions: str | Path | None = None,
    model: str | Path | None = None,
    preset: str = "small",
    semantic: bool = True,
    ocr: bool = False,
    split: str = "test",
    generate: bool | None = None,
    writer: Endpoint | None = None,
    judge: Endpoint | None = None,
    baseline: Endpoint | None = None,
    options: Mapping[str, Any] | None = None,
    config: ConfigSource = None,
    progress: Progress = no_progress,
) -> LearnReport:
    """Index, train, and evaluate on the held-out `split`. The same call again goes on where it stopped.

    With no `questions`, too few, or `generate`, it trains on generated ones, which a `writer` may write.
    """
    defaults, folder = find_preset(preset), Path(out)
    settings, options = TrainConfig.load(defaults.config, config), defaults.options | dict(options or {})
    if settings.parallel:
        raise OutriderError("learn runs in one process: leave out `parallel`, or use `outrider train search`")
    _check_arguments(folder, split, options, needs_questions=generate is False and questions is None)
    check_sources([path], ocr=ocr)
    given = read_given(None if questions is None else Path(questions), split)
    grader = open_judge(judge, folder)
    if baseline and not RUN.holds(folder):
        baseline.check("--baseline-url")

    # Only now, since importing torch takes longer than all the checks above.
    from outrider.policies.devices import named_device
    from outrider.training.learner import load_model
    from outrider.training.own_vllm import check_vllm
    from outrider.training.requirements import check_requirements
    from outrider.training.team import Team
    from outrider.training.trainer import describe_training
    from outrider.workflows.dry_run import choose_model, require_memory
    from outrider.workflows.learn.stages import Stages
    from outrider.workflows.train import training_tasks

    check_requirements(settings, Search(**options))
    check_vllm(settings)
    model, settings = choose_model(model, settings), settings.sized_for(named_device(settings.device))
    require_memory(model, settings, processes=1)
    language_model = load_model(model, settings, Team())
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix="outrider-")))

        def search(index: Path, questions: str | Path | None) -> OpenEnvironment:
            return OpenEnvironment("search", {**options, INDEX: index, QUESTIONS: questions}, grader)

        with RUN.lock(folder):
            index = _index(Path(path), folder, scratch, ocr, progress)
            if writer is None and not has_work(folder) and _locally_written(folder / GENERATED):
                # They cost nothing to write again, and the mended input may need others.
                shutil.rmtree(folder / GENERATED)
            generator = _Generator(index, folder / GENERATED, writer, settings.seed, progress)
            with search(index, questions) as checked:
                material = choose_material(given, split, generate, writer is not None, generator)
                if material.splits is None:
                    checked.prepare_training(scratch)
                else:
                    write_splits(scratch / QUESTIONS, material.splits)
            with search(index, scratch / QUESTIONS) as rehearsed:
                tasks, held_out = training_tasks(rehearsed), required_tasks(rehearsed, split)
                identity = identify(rehearsed, tasks, language_model.fingerprint())
        identity |= {"semantic": semantic, **settings.identity()}
        details = describe_training(str(model), language_model, settings)
        run = stack.enter_context(Run.writing(folder, "learn", identity, details))
        if not has_work(folder):
            shutil.rmtree(folder / QUESTIONS, ignore_errors=True)
        _copy_once(scratch / QUESTIONS, folder / QUESTIONS)
        if generator.tokens and not run.metrics("spent"):
            run.add("spent", 0, [], {"tokens": generator.tokens})
        if semantic:
            build_index([path], folder / INDEX, ocr=ocr, progress=progress)
        stack.enter_context(charging(run, grader, baseline))
        opened = stack.enter_context(search(folder / INDEX, folder / QUESTIONS))
        stages = Stages(run, opened, language_model, settings, split, held_out, progress)
        return stages.train_and_report(tasks, material.notes, baseline)


def _check_arguments(out: Path, split: str, options: Mapping[str, Any], needs_questions: bool) -> None:
    if split not in ("test", "dev"):
        raise OutriderError(f"the held-out split is test or dev, not {split!r}")
    if given := options.keys() & {INDEX, QUESTIONS}:
        raise OutriderError(f"learn sets the option {min(given)} itself: leave it out")
    if needs_questions:
        raise OutriderError("--no-generate leaves nothing to train on: give --questions")
    Search(**options)
    RUN.check_writable(out)
    check_same_run(out, "learn", identity=None)


def _index(path: Path, run: Path, scratch: Path, ocr: bool, progress: Progress) -> Path:
    """Index into the run until it has trained, so that mending a question file costs no reading.

    After that, update a copy: changed documents must be refused with the run's own index untouched.
    """
    index = run / INDEX
    if has_work(run):
        index = shutil.copytree(index, scratch / INDEX) if index.exists() else scratch / INDEX
    else:
        RUN.write(run, {"kind": "learn", "identity": {}})
    report = build_index([path], index, semantic=False, ocr=ocr, progress=progress)
    for skipped in report.skipped:
        logger.warning("Skipped %s: %s", skipped.path, skipped.reason)
    for warning in report.warnings:
        logger.warning("%s: %s", warning.path, warning.reason)
    logger.info("Indexed %d documents in %d passages.", report.documents, report.passages)
    return index


@dataclass
class _Generator:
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


def _locally_written(generated: Path) -> bool:
    return FOLDER.holds(generated) and FOLDER.read(generated).get("model") is None


def _copy_once(source: Path, target: Path) -> None:
    if not target.exists():
        partial = target.with_name(target.name + PARTIAL)
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(source, partial).rename(target)
