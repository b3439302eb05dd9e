"""`learn`'s long work: it climbs from the stock pipeline to an agent after RL, and keeps the best on dev."""

import logging
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outrider.core.episode import Episode
from outrider.core.errors import OutriderError
from outrider.core.progress import Progress
from outrider.core.task import Task
from outrider.corpus import Index
from outrider.corpus.answering.pipeline import Pipeline
from outrider.corpus.questions import read_splits
from outrider.envs.search.baselines import PlainRag, PromptedSearch
from outrider.evaluation.compare import Comparison, pair
from outrider.evaluation.evaluate import (
    EVAL_DEFAULTS,
    EvalSettings,
    episodes_at_once,
    evaluate_into,
    evaluation_identity,
)
from outrider.evaluation.intervals import wilson
from outrider.evaluation.summary import Summary, describe_errors
from outrider.inference.endpoint import Endpoint
from outrider.inference.engine import Engine
from outrider.inference.judge import EndpointJudge
from outrider.inference.policy import Policy
from outrider.models.model import LanguageModel
from outrider.rollouts.identity import locate, required_tasks
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.runs.store import RUN, Run, changes_since
from outrider.search.config import LearnConfig
from outrider.search.learn.material import find_gaps
from outrider.search.learn.revision import STALE_DEV_CHECKS, earlier_results
from outrider.search.report import (
    ALONE,
    PIPELINE_FOLDER,
    PIPELINE_POLICY,
    REPORT,
    LearnReport,
    ReportRow,
    Rung,
    cost,
    finding,
    report_row,
    verdict,
)
from outrider.search.tuning import tune_pipeline
from outrider.storage import write_atomically
from outrider.training import checkpoint
from outrider.training.dev_checks import restart_dev_checks
from outrider.training.distributed import ProcessGroup
from outrider.training.learner import Learner
from outrider.training.plan import plan_here
from outrider.training.state import TrainState, is_trustworthy
from outrider.training.task_samplers import shuffled
from outrider.training.trainer import run_training

logger = logging.getLogger(__name__)
EVALUATIONS = "evaluations"
STOCK, TUNED, SFT, RL = "Stock pipeline", "Tuned pipeline", "Agent after SFT", "Agent after RL"


@dataclass
class Ladder:
    run: Run
    options: Mapping[str, Any]
    """Those of `search`."""
    judge: EndpointJudge | None
    config: LearnConfig
    split: str
    trusts_training: bool
    trusts_dev: bool
    """Questions that were made by rule say too little about real ones to choose a rung."""
    progress: Progress
    rungs: list[ReportRow] = field(default_factory=list, init=False)
    _kept_step: int = field(default=0, init=False)
    _cited: dict[str, float] = field(default_factory=dict, init=False)
    """How often each rung cited the evidence on dev. With no judge, every rung may fail on prose."""

    def climb(
        self, model: LanguageModel | None, notes: Sequence[str], baseline: Endpoint | None
    ) -> LearnReport:
        """With no `model`, stop at the tuned pipeline."""
        folder, tuned = self.run.folder, self.run.folder / PIPELINE_FOLDER
        with self._open(**ALONE) as search:
            notes = [*notes, *self._announce(search)]
            paths = locate(search.plain_options(paths=True), folder)
            self.run.update_manifest(paths=self.run.manifest.get("paths") or paths)
            self._add_pipeline(STOCK, "stock", search)
            tokens, seconds = self._tune(search)
        with self._open(**ALONE, pipeline=tuned) as search:
            self._add_pipeline(TUNED, "tuned", search, trained_tokens=tokens, seconds=seconds)
        others = self._baselines(baseline) if baseline else []
        training = self._add_agents(model) if model else None
        kept = self._keep()
        rl_gain = self.rungs[-1].gain if training and training.updates else None
        if self.split == "dev":
            notes.append("Dev also set the thresholds and chose the system, so the result may flatter them.")
        rows = [*self.rungs[:2], *others, *self.rungs[2:]]
        said = verdict(rl_gain, training) if training else "No agent was trained."
        report = LearnReport(
            split=self.split,
            rows=[row.model_copy(update={"lead": self._lead(kept, row)}) for row in rows],
            rl_gain=rl_gain,
            verdict=said,
            ladder=list(self._account(kept, said)),
            notes=notes,
            kept_evaluation=str(kept.evaluation),
            training=training or TrainState(),
        )
        write_atomically(folder / REPORT, report.model_dump_json(indent=2))
        return report

    @property
    def _is_assisted(self) -> bool:
        return bool(self.run.manifest["identity"]["options"].get("assist"))

    @property
    def _is_revised(self) -> bool:
        return bool(earlier_results(self.run.folder))

    def _open(self, **options: Any) -> OpenEnvironment:
        return OpenEnvironment("search", {**self.options, **options}, self.judge)

    def _announce(self, search: OpenEnvironment) -> list[str]:
        """Say before any training what the result can show, and return the notes on it."""
        splits, held_out = read_splits(search.options["questions"]), required_tasks(search, self.split)
        low, high = wilson(0.5, len(held_out))
        logger.info(
            "%d %squestions to train on, and %d to check on. With %d held out, a success rate near 50%% will "
            "have an interval of at least %.0f points either way.",
            *(len(splits["train"]), "generated " * splits["train"][0].generated, len(splits.get("dev", ()))),
            *(len(held_out), 50 * (high - low)),
        )
        for gap in (gaps := find_gaps(splits["train"], splits[self.split])):
            logger.warning("%s", gap)
        if self._is_assisted and not (self.trusts_dev or self.trusts_training):
            logger.warning(
                "With no dev questions of yours, `ask` will use the stock pipeline, which needs no training."
            )
        return [*gaps, *search.grading_notes(held_out)]

    def _tune(self, search: OpenEnvironment) -> tuple[int, float]:
        options, config = search.options, self.config
        splits = read_splits(options["questions"])
        with Index(options["index"]) as index:
            stock = Pipeline(index, ranker=options["ranker"], reader=options["reader"])
            train, dev, folder = splits["train"], splits.get("dev", []), self.run.folder / PIPELINE_FOLDER
            terms = config.tuning, config.seed, self.progress
            return tune_pipeline(stock, train, dev, folder, *terms, any_data=self._is_revised)

    def _check(self, name: str, stage: str, search: OpenEnvironment, policy: Policy) -> float | None:
        """Return a rung's success rate on dev, if that may choose among rungs."""
        if not (self.trusts_dev and (checked := self._evaluate_on_dev(name, stage, search, policy))):
            return None
        self._cited[name] = checked.metrics.get("evidence_cited", 0.0)
        return checked.success_rate

    def _evaluate_on_dev(
        self, name: str, stage: str, search: OpenEnvironment, policy: Policy
    ) -> Summary | None:
        # The same tasks as the training's checks, so that all can be compared.
        if not (dev := shuffled(search.tasks("dev"), self.config.seed, "dev")[: self.config.dev.tasks]):
            return None
        logger.info("Checking on dev: %s.", name)
        checked = self._evaluate(f"{EVALUATIONS}/check-{stage}", search, policy, name, "dev", dev)
        if not is_trustworthy(checked.errors, checked.episodes):
            raise OutriderError(f"on dev, {describe_errors(checked)}: mend it, and repeat the command")
        return checked

    def _add_pipeline(self, name: str, stage: str, search: OpenEnvironment, **spent: float) -> None:
        dev_rate = self._check(name, stage, search, PIPELINE_POLICY)
        self._add(self._measure(name, stage, search, PIPELINE_POLICY), dev_rate, **spent)
        # An earlier call may have climbed higher.
        if not (self.run.folder / checkpoint.BEST).exists():
            self._keep()

    def _add_agents(self, model: LanguageModel) -> TrainState:
        assistant = {"pipeline": self.run.folder / PIPELINE_FOLDER}
        with self._open(**assistant if self._is_assisted else {}) as search:
            state = self._train(model, search)
            sound = [c for c in state.dev_checks if self.trusts_dev and is_trustworthy(c.errors, c.episodes)]
            checks: dict[int, float | None] = {check.step: check.success_rate for check in sound}

            def measure(name: str, stage: str, adapter: Path, step: int) -> ReportRow:
                model.load_weights(self.run.folder / adapter)
                if self._is_revised:  # The training's own checks may be of earlier documents.
                    checks[step] = self._check(name, stage, search, Engine(model))
                return self._measure(name, stage, search, Engine(model))

            sft = after = measure(SFT, "warm-start", checkpoint.WARM_START, 0)
            self._add(
                sft, checks.get(0), trained_tokens=state.warm_start_tokens, seconds=state.warm_start_seconds
            )
            # If dev chose SFT, the last checkpoint shows what RL did.
            step = state.kept_step or state.steps
            if state.updates:
                adapter = checkpoint.BEST if state.kept_step else checkpoint.LAST
                after = measure(RL, f"step-{step}", adapter, step)
            elif self._is_revised:
                checks[step] = checks.get(0)
        self._add(
            after.model_copy(update={"name": RL}),
            checks.get(step),
            trained_tokens=state.trained_tokens - state.warm_start_tokens,
            seconds=state.seconds - state.warm_start_seconds,
        )
        self._kept_step = state.kept_step
        return state

    def _train(self, model: LanguageModel, search: OpenEnvironment) -> TrainState:
        config = self.config.for_training()
        plan = plan_here(lambda _: nullcontext(search), config, self.run.folder)
        learner = Learner(model, config, ProcessGroup())
        if self.run.manifest.get(STALE_DEV_CHECKS):
            restart_dev_checks(
                self.run,
                learner,
                lambda: self._evaluate_on_dev("Kept checkpoint", "kept", search, Engine(model)),
            )
            self.run.update_manifest(**{STALE_DEV_CHECKS: False})
        return run_training(self.run, plan, learner, self.progress)

    def _add(self, row: ReportRow, dev_rate: float | None, **spent: float) -> None:
        gain = self._lead(row, self.rungs[-1]) if self.rungs else None
        self.rungs.append(row.model_copy(update={"dev_rate": dev_rate, "gain": gain, **spent}))

    def _keep(self) -> ReportRow:
        """Of equals, keep the one that cites better, and then the cheaper."""
        pipelines, agents = self.rungs[:2], self.rungs[2:]
        rivals = [*pipelines, *([agents[bool(self._kept_step)]] if agents else [])]
        kept = max(rivals, key=lambda row: (row.dev_rate or 0, self._cited.get(row.name, 0)))
        if kept.dev_rate is None:
            # With nothing to choose by, an agent with the plain tools is what the user asked for.
            is_plain = agents and not self._is_assisted
            kept = rivals[-1] if is_plain else pipelines[-1] if self.trusts_training else pipelines[0]
        names: dict[str, Rung] = {STOCK: "stock", TUNED: "tuned"}
        self.run.update_manifest(kept=names.get(kept.name, "agent"))
        return kept

    def _account(self, kept: ReportRow, rl_verdict: str) -> Iterator[str]:
        steps = {TUNED: "Tuning the pipeline", SFT: "An agent on top of it, after SFT,"}
        for row in self.rungs[1:]:
            said = rl_verdict if row.name == RL else row.gain and finding(steps[row.name], row.gain)
            if said:
                yield f"{said} {cost(row)}" if row.trained_tokens else said
        why = f"it was best on dev ({kept.dev_rate or 0:.1%})"
        why = "no dev questions of yours show that another is better" if kept.dev_rate is None else why
        yield f"The run keeps the {kept.name[0].lower()}{kept.name[1:]}: {why}."

    def _settings(self, split: str, policy: Policy) -> EvalSettings:
        shared = {name: getattr(self.config, name) for name in ("seed", "limits", "precision")}
        at_once = episodes_at_once(policy.model.device if isinstance(policy, Engine) else policy)
        return EvalSettings(split=split, concurrency=min(self.config.concurrency, at_once), **shared)

    def _measure(self, name: str, stage: str, search: OpenEnvironment, policy: Policy) -> ReportRow:
        logger.info("Evaluating on the held-out questions: %s.", name)
        evaluation, tasks = f"{EVALUATIONS}/{self.split}-{stage}", required_tasks(search, self.split)
        return report_row(
            name, self._evaluate(evaluation, search, policy, name, self.split, tasks), evaluation
        )

    def _evaluate(
        self,
        evaluation: str,
        search: OpenEnvironment,
        policy: Policy,
        name: str,
        split: str,
        tasks: Sequence[Task],
    ) -> Summary:
        folder = self.run.folder / evaluation
        settings = self._settings(split, policy)
        if policy is PIPELINE_POLICY and RUN.holds(folder):
            # Until an agent has trained, the run's settings may change.
            now = evaluation_identity(search, policy, tasks, settings)
            if changes_since(folder, now, EVAL_DEFAULTS):
                shutil.rmtree(folder)
        return evaluate_into(folder, search, policy, name, tasks, settings, self.progress)

    def _baselines(self, endpoint: Endpoint) -> list[ReportRow]:
        """Evaluate a model at an endpoint in the papers' two ways, as `SPLIT-rag-MODEL` and so on."""
        # A small model's reply length and stop strings would cut this one short.
        limits = Limits(**self.config.limits.model_dump(exclude={"max_reply_tokens", "stop"}))
        settings = self._settings(self.split, endpoint).model_copy(update={"limits": limits})
        model, rows = re.sub(r"[^\w.-]+", "-", endpoint.model)[-60:], []
        for stage, way, cls in ("rag", "plain RAG", PlainRag), ("prompted", "prompted agent", PromptedSearch):
            name, evaluation = f"{endpoint.model}, {way}", f"{EVALUATIONS}/{self.split}-{stage}-{model}"
            logger.info("Evaluating on %s: %s.", self.split, name)
            with OpenEnvironment(cls, {**self.options, "assist": False}, self.judge) as search:
                folder, tasks = self.run.folder / evaluation, required_tasks(search, self.split)
                summary = evaluate_into(folder, search, endpoint, name, tasks, settings, self.progress)
            rows.append(report_row(name, summary, evaluation))
        return rows

    def _lead(self, row: ReportRow, over: ReportRow) -> Comparison | None:
        if row.evaluation == over.evaluation or None in (row.success_rate, over.success_rate):
            return None
        return pair(self._episodes(over), self._episodes(row))

    def _episodes(self, row: ReportRow) -> Iterator[Episode]:
        return Run(self.run.folder / str(row.evaluation)).episodes()
