"""The figures of a run's page, which the report shows too."""

import math
from dataclasses import dataclass
from typing import Any

from outrider.core.settings import flattened
from outrider.evaluation.diagnoses import Diagnosis, diagnose
from outrider.evaluation.intervals import wilson
from outrider.evaluation.summary import Slice
from outrider.viewer.background import Background, BackgroundResult
from outrider.viewer.charts import Chart, curves
from outrider.viewer.episode_index import STAGES, Totals
from outrider.viewer.runs import PHASES, ShownRun


@dataclass(frozen=True)
class Overview:
    """`so_far` stands in for the summary of an evaluation that has not ended."""

    charts: list[Chart]
    diagnoses: BackgroundResult[list[Diagnosis]]
    error_causes: list[tuple[str, int]]
    totals: dict[str, Totals]
    so_far: Slice | None
    stage_seconds: dict[str, float]
    step_seconds: dict[str, float]
    trained_tokens: int
    paid_tokens: int
    settings: dict[str, Any]


def overview(run: ShownRun, background: Background) -> Overview:
    contents, found = run.contents, run.episodes.totals()
    totals = {phase: found[phase] for phase in (*PHASES, *found) if phase in found}
    rl, manifest = contents.metrics.get("rl", []), contents.manifest
    trained = [row.get("trained_tokens", 0) for row in (*contents.metrics.get("warm_start", []), *rl)]
    stages = {stage: math.fsum(each.seconds.get(stage, 0) for each in totals.values()) for stage in STAGES}
    steps = {name: sum(row.get(f"{name}_seconds", 0) for row in rl) for name in ("sampling", "training")}
    held_out = run.held_out
    return Overview(
        charts=list(curves(contents)),
        diagnoses=_diagnoses(run, background),
        error_causes=list(held_out.summary.error_causes.items()) if held_out and held_out.summary else [],
        totals=totals,
        so_far=None if contents.kept else _so_far(totals.get("eval"), manifest.identity.samples),
        stage_seconds={stage: seconds for stage, seconds in stages.items() if seconds > 0},
        step_seconds={name: seconds for name, seconds in steps.items() if seconds > 0},
        trained_tokens=int(max(trained, default=0)),
        paid_tokens=int(sum(row.get("tokens", 0) for row in contents.metrics.get("spent", []))),
        settings=flattened(
            {**manifest.config, "options": manifest.identity.options, "version": manifest.packages}
        ),
    )


def _diagnoses(run: ShownRun, background: Background) -> BackgroundResult[list[Diagnosis]]:
    if run.problems:
        # The store would stop at the damage, or would write to the run to mend it.
        return BackgroundResult(problem="part of the run is missing")
    return background.recall(("diagnoses", run.slug), run.stamps, lambda: diagnose(run.folder))


def _so_far(totals: Totals | None, samples: int) -> Slice | None:
    if totals is None or not (scored := totals.episodes - totals.outcomes["error"]):
        return None
    rate = totals.outcomes["success"] / scored
    return Slice(
        episodes=totals.episodes,
        errors=totals.outcomes["error"],
        success_rate=rate,
        interval=wilson(rate, math.ceil(scored / max(1, samples))),
        mean_reward=None,
    )
