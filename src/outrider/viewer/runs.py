"""A run as the pages see it: finished, going or damaged."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.evaluation.intervals import Interval
from outrider.evaluation.summary import Summary
from outrider.runs.store import DATABASE, RUN
from outrider.search.report import REPORT, LearnReport
from outrider.storage import claims
from outrider.viewer.catalogue import Catalogue
from outrider.viewer.listing import Totals
from outrider.viewer.manifest import Manifest, read_manifest
from outrider.viewer.records import Records, Stamp, stamp_of

PHASES = {
    "eval": "Evaluation",
    "rl": "RL",
    "dev": "Dev checks",
    "warm_start": "Warm start",
    "guide": "Guides",
}
_LARGEST = 1e100
"""A chart's arithmetic would overflow on more. NaN fails this test too."""
Figures = dict[str, float]


@dataclass(frozen=True)
class HeldOut:
    """The episodes that a run is judged by, and their summary once it is stored."""

    run: "ShownRun"
    phase: str
    step: int
    summary: Summary | None

    @property
    def split(self) -> str:
        return "dev" if self.phase == "dev" else str(self.run.manifest.config.get("split", "test"))

    @property
    def progress(self) -> tuple[int, int]:
        """Count the episodes that are stored, and those that there will be."""
        [(tasks,)] = self.run.records.select(
            "SELECT count(*) FROM tasks WHERE split = ?", self.split
        ).rows or [(0,)]
        stored = self.run.catalogue.totals().get(self.phase, Totals()).steps[self.step]
        return stored, tasks * self.run.manifest.identity.samples

    @property
    def label(self) -> str:
        return f"dev at step {self.step}" if self.phase == "dev" else self.split


@dataclass
class Contents:
    """All of a run but its episodes. `kept` is the step and summary of its evaluation or best dev check."""

    manifest: Manifest
    problems: list[str]
    metrics: dict[str, list[Figures]] = field(default_factory=lambda: defaultdict(list))
    dev_intervals: dict[int, Interval] = field(default_factory=dict)
    kept: tuple[int, Summary] | None = None
    report: LearnReport | None = None


class ShownRun:
    def __init__(self, folder: Path, name: str, slug: str, parent: "ShownRun | None") -> None:
        self.folder, self.name, self.slug, self.parent = folder, name, slug, parent
        self.evaluations: dict[str, ShownRun] = {}
        """Those of a run of `learn`, by their path under it."""
        self.records = Records(folder / DATABASE)
        self.catalogue = Catalogue(self.records)
        self._contents: tuple[tuple[Stamp, ...], Contents] | None = None

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return stamp_of(RUN.manifest_path(self.folder)), stamp_of(self.folder / REPORT), self.records.stamp()

    @property
    def contents(self) -> Contents:
        stamps = self.stamps
        if self._contents is None or self._contents[0] != stamps:
            contents = Contents(*read_manifest(self.folder))
            self._read_metrics(contents)
            self._read_report(contents)
            self._contents = stamps, contents
        return self._contents[1]

    @property
    def manifest(self) -> Manifest:
        return self.contents.manifest

    @property
    def is_search(self) -> bool:
        """The baselines, and a user's own subclass of `search`, go by other names."""
        identity = self.manifest.identity
        return identity.environment == "search" or {"index", "questions"} <= identity.fingerprints.keys()

    @property
    def can_answer(self) -> bool:
        return self.manifest.identity.environment == "search" and (
            self.holds("adapter") or self.holds("evaluations")
        )

    @property
    def main_phase(self) -> str:
        present = self.catalogue.totals()
        return next((phase for phase in (*PHASES, *present) if phase in present), "eval")

    @property
    def is_claimed(self) -> bool:
        """A writer is at work, or was killed."""
        return any(self.folder.glob(f"*{claims.SUFFIX}"))

    @property
    def is_finished(self) -> bool:
        if self.is_claimed:
            return False
        match self.manifest.kind:
            case "learn":
                return self.contents.report is not None
            case "train":
                return self.holds("checkpoints/last")
        return self.contents.kept is not None

    @property
    def last_written(self) -> float | None:
        stamps = [stamp for run in (self, *self.evaluations.values()) for stamp in run.stamps if stamp]
        return max(stamps)[0] / 1e9 if stamps else None

    @property
    def held_out(self) -> HeldOut | None:
        contents = self.contents
        if contents.report and (kept := self.evaluations.get(contents.report.kept_evaluation)):
            return kept.held_out
        is_training = contents.manifest.kind in ("train", "learn") or "dev" in contents.metrics
        if contents.kept:
            return HeldOut(self, "dev" if is_training else "eval", *contents.kept)
        return None if is_training else HeldOut(self, "eval", 0, None)

    @property
    def problems(self) -> list[str]:
        """Say what is missing."""
        contents, catalogue = self.contents, self.catalogue
        problems = list(contents.problems)
        stamp = self.records.stamp()
        is_preparing = contents.manifest.kind == "learn" and not contents.manifest.identity.environment
        if stamp is None and not is_preparing:
            problems.append(f"It has no {DATABASE}, so no episodes or metrics.")
        if stamp and not stamp[1] and not self.is_claimed:
            problems.append(f"{DATABASE} is empty, so it has no episodes or metrics.")
        if self.records.interrupted:
            problems.append("A write was cut short, so the last episodes may be wrong. Resuming mends that.")
        if catalogue.damage:
            problems.append(f"Some episodes are lost: {DATABASE} is damaged ({catalogue.damage}).")
        if catalogue.unreadable:
            problems.append(f"Episodes that can't be read, and are left out: {catalogue.unreadable:,}.")
        named = {row.evaluation for row in contents.report.rows} if contents.report else set()
        absent = sorted(name for name in named if name and name not in self.evaluations)
        problems += [f"The evaluation {name} is missing." for name in absent]
        if contents.report and (kept := self.evaluations.get(name := contents.report.kept_evaluation)):
            problems += [f"In {name}: {problem}" for problem in kept.problems]
        return problems

    def holds(self, name: str) -> bool:
        """Say whether a path exists, and no link takes it out of the run."""
        path = self.folder / name
        return path.exists() and path.resolve().is_relative_to(self.folder)

    def _read_metrics(self, contents: Contents) -> None:
        rows, damage = self.records.select("SELECT phase, step, metrics FROM metrics")
        unreadable, kept = 0, None
        for phase, step, stored in sorted(rows, key=lambda row: row[1] if isinstance(row[1], int) else -1):
            try:
                metrics = json.loads(stored)
                contents.metrics[phase].append({**_figures(metrics), "step": int(step)})
                if phase == "dev" and metrics.get("interval"):
                    low, high = map(float, metrics["interval"])
                    contents.dev_intervals[step] = low, high
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
                unreadable += 1
            else:
                kept = (
                    (step, metrics) if phase == "eval" or (phase == "dev" and metrics.get("kept")) else kept
                )
        try:
            contents.kept = kept and (kept[0], Summary.model_validate(kept[1]))
        except ValueError:
            unreadable += 1
        if damage:
            contents.problems.append(f"Some metrics are lost: {DATABASE} is damaged ({damage}).")
        if unreadable:
            contents.problems.append(f"Rows of metrics that can't be read, and are left out: {unreadable:,}.")

    def _read_report(self, contents: Contents) -> None:
        try:
            if self.holds(REPORT):
                contents.report = LearnReport.model_validate_json((self.folder / REPORT).read_bytes())
        except (ValueError, OSError):
            contents.problems.append(f"{REPORT} is damaged. Running `learn` again writes it anew.")


def _figures(metrics: dict[str, Any]) -> Figures:
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) and abs(value) < _LARGEST
    }
