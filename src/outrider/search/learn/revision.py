"""Going on with a run of `learn` whose documents have changed.

What it has learned stays, and so does each question's split, so that none that was trained on is scored.
What it has measured is put aside, in `earlier-N`, and measured again.
"""

import logging
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from outrider.core.digest import derive_seed
from outrider.core.errors import OutriderError
from outrider.corpus import Index
from outrider.corpus.questions import SPLITS, Question, read_splits
from outrider.corpus.questions.evidence import EvidenceLocator
from outrider.runs.store import RUN, check_same_run
from outrider.search.config import LEARN_DEFAULTS
from outrider.search.learn.material import Material, Splits, choose_material
from outrider.search.report import REPORT

logger = logging.getLogger(__name__)
QUESTIONS = "questions"
STALE_DEV_CHECKS = "has_stale_dev_checks"
"""In the manifest, until the checkpoint that training has kept is checked on the new data."""
_EARLIER = "earlier-"
_DATA = "index", QUESTIONS, "train tasks", "dev tasks"
_TENTHS = ["train"] * 7 + ["dev"] + ["test"] * 2
_NOTE = "The documents have changed since training began. Every figure was measured on the present ones."


def earlier_results(run: Path) -> list[Path]:
    return sorted(run.glob(f"{_EARLIER}[0-9]*"), key=lambda folder: (len(folder.name), folder.name))


def has_changed(run: Path, index: Path) -> bool:
    with Index(index) as corpus:
        before = RUN.read(run)["identity"]["fingerprints"]["index"]
        return bool(earlier_results(run)) or before != corpus.fingerprint


def revised_material(
    run: Path, index: Path, given: Splits, split: str, steered: bool, generated: Path
) -> Material:
    """Take the user's questions as they now are, and the generated ones that the run has."""
    has_generated = (generated / "train.jsonl").exists()
    if not (given or has_generated):
        raise OutriderError(f"{run} was trained on questions of yours: give --questions")
    material = choose_material(given, split, has_generated, steered, lambda *_: read_splits(generated))
    saved = (folder / QUESTIONS for folder in (*earlier_results(run), run))
    before = [read_splits(folder) for folder in saved if folder.is_dir()]
    with Index(index) as corpus:
        splits, left_out = _placed(
            material.splits or given, before, EvidenceLocator(corpus), not has_generated
        )
    for needed in "train", split:
        if not splits[needed]:
            raise OutriderError(
                f"none of the run's {needed} questions fits the documents as they now are. Its index is up "
                "to date, and `ask` works. To measure it, give --questions on them, or choose another --out"
            )
    notes = [*material.notes, _NOTE]
    if left_out:
        notes.append(f"Questions left out, since their document or evidence is gone: {len(left_out):,}.")
        logger.warning("%s The first is %s", notes[-1], left_out[0])
    return Material({name: part for name, part in splits.items() if part}, tuple(notes))


def put_results_aside(run: Path, identity: Mapping[str, Any]) -> None:
    """Have the run take on the new data. The manifest changes last, so after a kill this happens again."""
    manifest, now = RUN.read(run), identity["fingerprints"]
    before = manifest["identity"]["fingerprints"]
    check_same_run(
        run,
        "learn",
        {**identity, "fingerprints": now | {name: before.get(name) for name in _DATA}},
        LEARN_DEFAULTS,
    )
    if all(before.get(name) == now[name] for name in _DATA):
        return
    # At the depth of `evaluations`, whose runs know the index by a relative path.
    (aside := run / f"{_EARLIER}{len(earlier_results(run)) + 1}").mkdir()
    for result in (run / REPORT, run / "report.html", *run.glob("evaluations/*"), run / QUESTIONS):
        if result.exists():
            shutil.move(result, aside)
    before |= {name: now[name] for name in _DATA}
    RUN.write(run, manifest | {STALE_DEV_CHECKS: True})
    logger.info(
        "Going on from what the run has learned. Its results on the earlier documents are in %s.", aside
    )


def _placed(
    given: Splits, before: Sequence[Splits], locator: EvidenceLocator, may_train: bool
) -> tuple[dict[str, list[Question]], list[str]]:
    """Return the splits, and why each of the other questions was left out."""
    of_question: dict[tuple[str, tuple[str, ...]], str] = {}
    of_document: dict[str, str] = {}
    placed = [(name, question) for name in SPLITS for splits in before for question in splits.get(name, ())]
    for name, question in placed:
        of_question.setdefault((question.question, question.documents), name)
        for document in question.documents:
            of_document.setdefault(document, name)
    # A document under a new name is known by the questions that are asked of it.
    asked_of: dict[object, list[str]] = defaultdict(list)
    for question in chain.from_iterable(given.values()):
        asked_of[question.question, question.answer, question.evidence] += question.documents
    for name, question in placed:
        for document in asked_of.pop((question.question, question.answer, question.evidence), ()):
            of_document.setdefault(document, name)
    splits: dict[str, list[Question]] = {name: [] for name in SPLITS}
    left_out = []
    for stated, questions in given.items():
        for question in questions:
            try:
                locator.locate(question)
            except OutriderError as error:
                left_out.append(str(error))
                continue
            known = {of_document.get(document) for document in question.documents}
            if "train" in known and (stated not in SPLITS or not may_train):
                new = "train"
            elif stated in SPLITS:
                new = stated
            else:
                drawn = _TENTHS[
                    derive_seed(min(question.documents, default=question.question)) % len(_TENTHS)
                ]
                new = next((name for name in SPLITS if name in known), drawn)
            splits[of_question.get((question.question, question.documents), new)].append(question)
    return splits, left_out
