"""A run as the pages see it: finished, going or damaged."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from outrider.core.errors import OutriderError, explain
from outrider.evaluation.intervals import Interval
from outrider.evaluation.summary import Summary
from outrider.runs.store import DATABASE, RUN
from outrider.storage import claims
from outrider.viewer.database import RunDatabase, Stamp, stamp_of
from outrider.viewer.episode_index import EpisodeIndex, Totals

REPORT = "report.json"
PHASES = {
    "eval": "Evaluation",
    "rl": "RL",
    "dev": "Dev checks",
    "warm_start": "SFT",
    "guide": "Guides",
}
_LARGEST = 1e100
"""A chart's arithmetic would overflow on more. NaN fails this test too."""
Figures = dict[str, float]


class _Identity(BaseModel, extra="allow"):
    environment: str = ""
    fingerprints: dict[str, str] = {}
    options: dict[str, Any] = {}
    samples: int = 1


class ShownManifest(BaseModel):
    """What the pages need of `run.json`."""

    kind: str = ""
    model: str = ""
    dtype: str | None = None
    identity: _Identity = _Identity()
    config: dict[str, Any] = {}
    paths: dict[str, list[str]] = {}
    packages: dict[str, str] = {}
    later_packages: dict[str, str] | None = None

    @property
    def model_name(self) -> str:
        """An endpoint's model, or the end of a path. A checkpoint's name says nothing without its run's."""
        if served := re.fullmatch(r"(.+) at https?://\S+", self.model):
            return served[1]
        parts = self.model.rstrip("/").split("/")
        return "/".join(parts[-3:]) if parts[-2:-1] == ["checkpoints"] else parts[-1]


class _Evaluations(BaseModel):
    """What `report.json` says of the evaluations under a run. The rest of it is for a panel to show."""

    class Row(BaseModel):
        evaluation: str | None = None

    rows: list[Row]
    kept_evaluation: str


@dataclass
class RunContents:
    """All of a run but its episodes. `kept` is the step and summary of its evaluation or best dev check."""

    manifest: ShownManifest
    problems: list[str]
    metrics: dict[str, list[Figures]] = field(default_factory=lambda: defaultdict(list))
    dev_intervals: dict[int, Interval] = field(default_factory=dict)
    kept: tuple[int, Summary] | None = None
    report: _Evaluations | None = None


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
        [(tasks,)] = self.run.database.select(
            "SELECT count(*) FROM tasks WHERE split = ?", self.split
        ).rows or [(0,)]
        stored = self.run.episodes.totals().get(self.phase, Totals()).steps[self.step]
        return stored, tasks * self.run.manifest.identity.samples

    @property
    def label(self) -> str:
        return f"dev at step {self.step}" if self.phase == "dev" else self.split


class ShownRun:
    def __init__(self, folder: Path, name: str, slug: str, parent: "ShownRun | None") -> None:
        self.folder, self.name, self.slug, self.parent = folder, name, slug, parent
        self.evaluations: dict[str, ShownRun] = {}
        """Those of a run of `learn`, by their path under it."""
        self.database = RunDatabase(folder / DATABASE)
        self.episodes = EpisodeIndex(self.database)
        self._contents: tuple[tuple[Stamp, ...], RunContents] | None = None

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return stamp_of(RUN.manifest_path(self.folder)), stamp_of(self.folder / REPORT), self.database.stamp()

    @property
    def contents(self) -> RunContents:
        stamps = self.stamps
        if self._contents is None or self._contents[0] != stamps:
            contents = RunContents(*_read_manifest(self.folder))
            self._read_metrics(contents)
            self._read_report(contents)
            self._contents = stamps, contents
        return self._contents[1]

    @property
    def manifest(self) -> ShownManifest:
        return self.contents.manifest

    @property
    def main_phase(self) -> str:
        present = self.episodes.totals()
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
            case "train" | "sft":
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
        is_training = contents.manifest.kind in ("train", "sft", "learn") or "dev" in contents.metrics
        if contents.kept:
            return HeldOut(self, "dev" if is_training else "eval", *contents.kept)
        return None if is_training else HeldOut(self, "eval", 0, None)

    @property
    def problems(self) -> list[str]:
        """Say what is missing."""
        contents, index = self.contents, self.episodes
        problems = list(contents.problems)
        stamp = self.database.stamp()
        is_preparing = contents.manifest.kind == "learn" and not contents.manifest.identity.environment
        if stamp is None and not is_preparing:
            problems.append(f"It has no {DATABASE}, so no episodes or metrics.")
        if stamp and not stamp[1] and not self.is_claimed:
            problems.append(f"{DATABASE} is empty, so it has no episodes or metrics.")
        if self.database.interrupted:
            problems.append("A write was cut short, so the last episodes may be wrong. Resuming mends that.")
        if index.damage:
            problems.append(f"Some episodes are lost: {DATABASE} is damaged ({index.damage}).")
        if index.unreadable:
            problems.append(f"Episodes that can't be read, and are left out: {index.unreadable:,}.")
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

    def _read_metrics(self, contents: RunContents) -> None:
        rows, damage = self.database.select("SELECT phase, step, metrics FROM metrics")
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

    def _read_report(self, contents: RunContents) -> None:
        try:
            if self.holds(REPORT):
                contents.report = _Evaluations.model_validate_json((self.folder / REPORT).read_bytes())
        except (ValueError, OSError):
            contents.problems.append(f"{REPORT} is damaged. Running `learn` again writes it anew.")


def _read_manifest(folder: Path) -> tuple[ShownManifest, list[str]]:
    """Also return what is wrong with it. A field that is damaged is named, and takes its default."""
    if RUN.manifest_path(folder).is_symlink():
        return ShownManifest(), ["run.json is a link, which is not followed."]
    try:
        fields = RUN.read(folder)
    except (OutriderError, OSError, RecursionError) as error:
        cause = explain(error).replace(f"{folder}/", "").replace(str(folder), "this")
        return ShownManifest(), [f"The run's settings are missing ({cause})."]
    try:
        return ShownManifest.model_validate(fields), []
    except ValidationError as error:
        damaged = sorted({str(problem["loc"][0]) for problem in error.errors()})
    whole = {name: value for name, value in fields.items() if name not in damaged}
    return ShownManifest.model_validate(whole), [f"run.json has a damaged {name!r}." for name in damaged]


def _figures(metrics: dict[str, Any]) -> Figures:
    return {
        name: float(value)
        for name, value in metrics.items()
        if isinstance(value, int | float) and abs(value) < _LARGEST
    }
