"""Auditing an environment: in full on request, and quickly before each training."""

import logging
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import Field, ValidationError

from outrider.core.errors import OutriderError, explain, suggest
from outrider.core.progress import Progress, no_progress
from outrider.core.settings import Settings
from outrider.core.task import Task
from outrider.evaluation.audit.episode_checks import check_episodes, check_shortcuts
from outrider.evaluation.audit.relisting import list_afresh, list_splits
from outrider.evaluation.audit.report import AuditReport, Check
from outrider.evaluation.audit.stage import OutOfTimeError, Stage
from outrider.evaluation.audit.task_checks import check_repeatable, check_splits, fingerprint_splits
from outrider.inference.endpoint import Endpoint
from outrider.inference.scripted import demonstration
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import SPLITS, EnvironmentSource, OpenEnvironment
from outrider.runs.spending import open_judge

logger = logging.getLogger(__name__)
DEFAULT_LIMIT = 24
_KNOWN_TASKS, _QUICK_KNOWN_TASKS = 2000, 100
_TASKS_TO_SUSPECT, _TASKS_TO_CONFIRM = 2, 10


class AuditSettings(Settings):
    limit: int = Field(ge=1)
    concurrency: int = Field(ge=1, le=4096)
    limits: Limits


def audit(
    environment: EnvironmentSource,
    *,
    options: Mapping[str, Any] | None = None,
    limit: int | None = None,
    split: str | None = None,
    concurrency: int = 8,
    limits: Mapping[str, Any] | None = None,
    judge: Endpoint | None = None,
    progress: Progress = no_progress,
) -> AuditReport:
    """Check an environment as training would meet it, and play cheats on `limit` of its tasks.

    `split` defaults to the first of train, dev and test that has tasks.
    """
    try:
        limit = DEFAULT_LIMIT if limit is None else limit
        settings = AuditSettings(limit=limit, concurrency=concurrency, limits=Limits(**limits or {}))
    except ValidationError as error:
        raise OutriderError(explain(error)) from None
    if split not in (None, *SPLITS):
        raise OutriderError(f"there is no split {split!r}: {suggest(str(split), SPLITS)}")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory()))
        opened = stack.enter_context(OpenEnvironment(environment, options, open_judge(judge, scratch)))
        opened = stack.enter_context(opened.prepared(scratch))
        splits = list_splits(opened)
        if not (chosen := next((name for name in splits if splits[name] and split in (None, name)), None)):
            raise OutriderError(f"{opened.name} has no {f'{split} ' if split else ''}tasks: add some")
        listings = {"when listed again": fingerprint_splits(list_splits(opened))}
        checks = [check_repeatable(splits, listings | list_afresh(environment, opened)), check_splits(splits)]
        known = _sample(splits[chosen], max(limit, _KNOWN_TASKS))
        checks += check_episodes(Stage(opened, settings.limits, concurrency), known[:limit], known, progress)
    passed = all(check.passed for check in checks)
    tasks = len(known[:limit])
    return AuditReport(environment=opened.name, passed=passed, split=chosen, tasks=tasks, checks=checks)


def quick_audit(opened: OpenEnvironment, limits: Limits, seconds: float = 2.0) -> None:
    """Warn after a short look, and never raise. A judge costs tokens, so with one nothing is played."""
    try:
        for check in _quick_checks(opened, limits, seconds):
            if not check.passed:
                logger.warning("Audit failed (%s): %s. See `outrider audit`.", check.name, check.detail)
    except Exception as error:
        logger.debug("The quick audit stopped: %s", explain(error))


def _quick_checks(opened: OpenEnvironment, limits: Limits, seconds: float) -> Iterator[Check]:
    splits, again = (list_splits(opened, _QUICK_KNOWN_TASKS) for _ in range(2))
    yield check_repeatable(splits, {"when listed again": fingerprint_splits(again)})
    yield check_splits(splits)
    if opened.judge:
        return
    known = _sample(splits["train"], _QUICK_KNOWN_TASKS)
    stage, suspects = Stage(opened, limits, deadline=time.monotonic() + seconds), set()
    with suppress(OutOfTimeError):
        few = known[:_TASKS_TO_SUSPECT]
        for check in check_shortcuts(stage, few, known, stage.play(demonstration, few)):
            if check.success_rate or not check.passed:
                suspects.add(check.name)
    if suspects:
        # Two tasks prove nothing, and a reward that may be broken is worth a longer look.
        stage.deadline, more = time.monotonic() + 2 * seconds, known[:_TASKS_TO_CONFIRM]
        checks = check_shortcuts(stage, more, known, stage.play(demonstration, more), suspects.__contains__)
        # An episode that the deadline cut short is no finding, and training reports real failures itself.
        yield from (check for check in checks if check.task_id)


def _sample(tasks: Sequence[Task], count: int) -> list[Task]:
    """Files are often sorted by topic or answer, so their first tasks would mislead."""
    return random.Random(0).sample(tasks, min(count, len(tasks)))
