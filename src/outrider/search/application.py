"""What the document application adds to the general commands."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from outrider.core.display import describe_rate
from outrider.core.errors import OutriderError
from outrider.corpus.answering.pipeline import PIPELINE
from outrider.corpus.store import INDEX_FORMAT
from outrider.envs.search.baselines import PlainRag, PromptedSearch
from outrider.envs.search.given_answers import GivenAnswers
from outrider.rollouts.answering import Answerer, trained_limits
from outrider.rollouts.application import Application, Baseline, ExportExtras, NoModel
from outrider.rollouts.identity import inherited_options
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import EnvironmentSource
from outrider.runs.store import Run
from outrider.search.answerer import SearchAnswerer, trained_options
from outrider.search.report import (
    PIPELINE_FOLDER,
    PIPELINE_POLICY,
    REPORT,
    LearnReport,
    pipeline_options,
    read_report,
)

_PLAIN_USAGE = """
`outrider mcp INDEX --small` serves the tools. A final answer looks like `Answer: New York [d12:9:2]`, where
the id names the cited passage, or is `I don't know`.
"""
_ASSISTED_USAGE = """
The agent expects the question to be followed by the results of the tuned pipeline in `pipeline/`, and its
tools to be ranked by it. That folder has the ranker and the reader as Transformers models, and the thresholds
in `pipeline.json`. `outrider ask INDEX QUESTION -o pipeline=pipeline` answers with it alone.
"""


class SearchApplication(Application):
    baselines: ClassVar[Mapping[str, Baseline]] = {
        "pipeline": Baseline("search", {"no_agent": True}, PIPELINE_POLICY),
        "rag": Baseline(PlainRag),
        "prompted": Baseline(PromptedSearch, has_turns=True),
    }
    zero_turns = Baseline(PlainRag, {"assist": False})

    def given_answers(self, file: Path) -> Baseline:
        return Baseline(GivenAnswers, {"answers": file}, NoModel("a file of answers"))

    def in_place_of(self, model: Path) -> Baseline | None:
        options = pipeline_options(model)
        return Baseline("search", options, PIPELINE_POLICY) if options else None

    def evaluation_of(self, run: Run) -> Path | None:
        report = _report_of(run)
        return run.folder / report.kept_evaluation if report else None

    def export_extras(self, run: Run) -> ExportExtras:
        options, report = inherited_options("search", None, None, run.folder), _report_of(run)
        pipeline = options.pop("pipeline") or run.folder / PIPELINE_FOLDER
        folders = {"pipeline": pipeline} if PIPELINE.holds(pipeline) else {}
        return ExportExtras(
            options,
            folders,
            fingerprints={name: PIPELINE.read(folder).get("fingerprint") for name, folder in folders.items()},
            result=_as_markdown(report) if report else "",
            usage=_ASSISTED_USAGE if options["assist"] else _PLAIN_USAGE,
        )

    def answers_from(self, folder: Path) -> bool:
        return INDEX_FORMAT.holds(folder)

    def answerer(
        self,
        folder: Path,
        index: Path | None,
        options: Mapping[str, Any] | None,
        environment: EnvironmentSource | None,
    ) -> Answerer:
        if environment not in (None, "search"):
            raise OutriderError(f"{folder} answers from documents: leave out --env")
        if self.answers_from(folder):
            return SearchAnswerer({**(options or {}), "index": index or folder, "no_agent": True}, Limits())
        if options:
            raise OutriderError("a run answers as it was trained: options are for a bare index")
        return SearchAnswerer(trained_options(run := Run(folder), index), trained_limits(run))


def _report_of(run: Run) -> LearnReport | None:
    return read_report(run.folder) if (run.folder / REPORT).is_file() else None


def _as_markdown(report: LearnReport) -> str:
    kept = next((row for row in report.rows if row.evaluation == report.kept_evaluation), None)
    lines = [f"| System | Success on `{report.split}` | Questions | Errors |", "| --- | --- | --- | --- |"]
    for row in report.rows:
        name, rate = row.name + " (kept)" * (row is kept), describe_rate(row.success_rate, row.interval)
        lines.append(f"| {name} | {rate} | {row.questions} | {row.errors} |")
    return "\n\n".join(["\n".join(lines), *(report.ladder or [report.verdict]), *report.notes])
