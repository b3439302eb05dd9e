"""What a trained search agent is compared with: a model at an endpoint, used in the papers' two ways."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outrider.core.progress import Progress, no_progress
from outrider.envs.search import Search
from outrider.envs.search.baselines import PlainRag, PromptedSearch
from outrider.evaluation.evaluate import EvalSettings, evaluate_into
from outrider.evaluation.summary import Summary
from outrider.inference.endpoint import Endpoint
from outrider.inference.judge import EndpointJudge
from outrider.rollouts.identity import required_tasks
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment

logger = logging.getLogger(__name__)
BASELINES: dict[str, tuple[str, type[Search]]] = {
    "rag": ("plain RAG", PlainRag),
    "prompted": ("prompted agent", PromptedSearch),
}


class Baseline(NamedTuple):
    name: str
    run: Path
    summary: Summary


def evaluate_baselines(
    folder: Path,
    endpoint: Endpoint,
    options: Mapping[str, Any],
    settings: EvalSettings,
    judge: EndpointJudge | None = None,
    progress: Progress = no_progress,
) -> list[Baseline]:
    """Write the runs `SPLIT-rag-MODEL` and `SPLIT-prompted-MODEL`. `options` are those of `search`."""
    # A small model's reply length and stop strings would cut this one short.
    limits = Limits(**settings.limits.model_dump(exclude={"max_reply_tokens", "stop"}))
    settings = settings.model_copy(update={"limits": limits})
    model = re.sub(r"[^\w.-]+", "-", endpoint.model)[-60:]
    baselines = []
    for stage, (way, source) in BASELINES.items():
        name, run = f"{endpoint.model}, {way}", folder / f"{settings.split}-{stage}-{model}"
        logger.info("Evaluating on %s: %s.", settings.split, name)
        with OpenEnvironment(source, options, judge) as environment:
            tasks = required_tasks(environment, settings.split, settings.limit)
            summary = evaluate_into(run, environment, endpoint, name, tasks, settings, progress)
        baselines.append(Baseline(name, run, summary))
    return baselines
