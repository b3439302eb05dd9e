"""`learn`'s long work: each system is measured on the same held-out questions, around the training."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider.core.episode import Episode, Reward
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.envs.search import Search
from outrider.evaluation.intervals import wilson
from outrider.evaluation.paired import Comparison, pair
from outrider.evaluation.summary import summarise
from outrider.policies.endpoint import Endpoint
from outrider.policies.engine import Engine
from outrider.policies.model import LanguageModel
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.store import Run
from outrider.storage import write_atomically
from outrider.training import checkpoint
from outrider.training.config import TrainConfig
from outrider.workflows.baselines import evaluate_baselines
from outrider.workflows.evaluate import EvalSettings, episodes_at_once, evaluate_into
from outrider.workflows.learn.report import REPORT, LearnReport, ReportRow, report_row, verdict
from outrider.workflows.train import train_into

logger = logging.getLogger(__name__)
EVALUATIONS = "evaluations"
_RETRIEVAL = {"One-shot retrieval, top passage": 1, "One-shot retrieval, top three": 3}


@dataclass
class Stages:
    run: Run
    search: OpenEnvironment
    model: LanguageModel
    config: TrainConfig
    split: str
    held_out: Sequence[Task]
    progress: Progress

    def train_and_report(
        self, tasks: Mapping[str, Sequence[Task]], notes: Sequence[str], baseline: Endpoint | None
    ) -> LearnReport:
        self._announce(tasks)
        rows = [report_row(name, summarise(self._retrieval(name))) for name in _RETRIEVAL]
        rows += self._baselines(baseline) if baseline else []
        rows.append(self._measure("Untrained", "untrained"))
        training = train_into(self.run, self.search, self.model, tasks, self.config, self.progress)
        warm = after = self._measure("Warm start", "warm-start", checkpoint.WARM_START)
        if training.updates:
            # If dev chose the warm start, the last checkpoint shows what RL did.
            adapter = checkpoint.BEST if training.kept_step else checkpoint.LAST
            after = self._measure("After RL", f"step-{training.kept_step or training.steps}", adapter)
        kept = after if training.kept_step else warm
        rows += [warm, after.model_copy(update={"name": "After RL"})]
        gain = self._lead(after, warm) if training.updates else None
        notes = [*notes, *self.search.grading_notes(self.held_out)]
        if self.split == "dev" and len(training.dev_checks) > 1:
            notes.append("Dev also chose the checkpoint, so the result may flatter it.")
        report = LearnReport(
            split=self.split,
            rows=[row.model_copy(update={"lead": self._lead(kept, row)}) for row in rows],
            rl_gain=gain,
            verdict=verdict(gain, training),
            notes=notes,
            kept_evaluation=str(kept.evaluation),
            training=training,
        )
        write_atomically(self.run.folder / REPORT, report.model_dump_json(indent=2))
        return report

    @property
    def _settings(self) -> EvalSettings:
        shared = {name: getattr(self.config, name) for name in ("seed", "limits", "precision")}
        concurrency = min(self.config.concurrency, episodes_at_once(self.model.device))
        return EvalSettings(split=self.split, concurrency=concurrency, **shared)

    def _announce(self, tasks: Mapping[str, Sequence[Task]]) -> None:
        generated = "generated " if tasks["train"][0].hidden.get("generated") else ""
        low, high = wilson(0.5, len(self.held_out))
        logger.info(
            "%d %squestions to train on, and %d to check on. With %d held out, a success rate near 50%% will "
            "have an interval of at least %.0f points either way.",
            *(len(tasks["train"]), generated, len(tasks["dev"]), len(self.held_out), 50 * (high - low)),
        )

    def _measure(self, name: str, stage: str, adapter: Path | None = None) -> ReportRow:
        if adapter:
            self.model.load_weights(self.run.folder / adapter)
        logger.info("Evaluating on the held-out questions: %s.", name)
        evaluation = f"{EVALUATIONS}/{self.split}-{stage}"
        folder, engine = self.run.folder / evaluation, Engine(self.model)
        summary = evaluate_into(
            folder, self.search, engine, name, self.held_out, self._settings, self.progress
        )
        return report_row(name, summary, evaluation)

    def _baselines(self, endpoint: Endpoint) -> list[ReportRow]:
        folder, search = self.run.folder / EVALUATIONS, self.search
        found = evaluate_baselines(
            folder, endpoint, search.given, self._settings, search.judge, self.progress
        )
        return [report_row(each.name, each.summary, f"{EVALUATIONS}/{each.run.name}") for each in found]

    def _retrieval(self, name: str) -> Iterator[Episode]:
        """Score one search with the whole question: a success if any of its top passages holds evidence."""
        assert isinstance(self.search.prototype, Search)
        for task in self.held_out:
            if (hits := self.search.prototype.retrieve_once(task)) is not None:
                found = any(hits[: _RETRIEVAL[name]])
                yield Episode(
                    task_id=task.id, cluster=task.cluster, reward=Reward(value=found, success=found)
                )

    def _lead(self, row: ReportRow, over: ReportRow) -> Comparison | None:
        if row.evaluation == over.evaluation or None in (row.success_rate, over.success_rate):
            return None
        return pair(self._episodes(over), self._episodes(row))

    def _episodes(self, row: ReportRow) -> Iterator[Episode]:
        return (
            Run(self.run.folder / row.evaluation).episodes() if row.evaluation else self._retrieval(row.name)
        )
