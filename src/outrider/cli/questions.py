"""`outrider questions`: questions about an index, or the evidence for a user's own."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import arguments
from outrider.cli.arguments import KEY_VARIABLE, model_endpoint
from outrider.cli.console import JsonFlag, print_json, say, working
from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.corpus.questions import Question
    from outrider.search.questions import LocateReport, QuestionsReport


def command(
    index: Annotated[Path, typer.Argument(metavar="INDEX", help="A folder that `index` wrote.")],
    out: Annotated[
        Path, typer.Option(help="A folder for train, dev and test. With --locate, a folder or a new file.")
    ],
    count: Annotated[int | None, typer.Option(help="Questions in all. Default: 1200.")] = None,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE-OR-FOLDER", help="Questions whose documents must not be asked about."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="A model at --base-url. Default: use no model.")] = None,
    base_url: arguments.BaseUrl = None,
    api_key_env: arguments.ApiKeyEnv = KEY_VARIABLE,
    token_budget: arguments.TokenBudget = None,
    examples: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Questions for the model to follow.")
    ] = None,
    locate: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write nothing new: propose evidence for these questions."),
    ] = None,
    seed: arguments.Seed = None,
    json: JsonFlag = False,
) -> None:
    """Generate questions about an index, or find the evidence for yours."""
    if locate and any(flag is not None for flag in (count, exclude, model, base_url, examples, seed)):
        raise OutriderError("--locate generates no questions: give it only INDEX and --out")
    if base_url is None and (model or examples):
        raise OutriderError(f"--{'model' if model else 'examples'} needs a --model at a --base-url")
    from outrider.search.questions import locate_evidence, write_questions

    report: LocateReport | QuestionsReport
    with working() as progress:
        if locate:
            report = locate_evidence(index, locate, out, progress=progress)
            lines = _located(report)
        else:
            report = write_questions(
                index,
                out,
                exclude={name for path in exclude or () for name in _documents_of(path)},
                writer=None
                if base_url is None
                else model_endpoint(model, base_url, api_key_env, token_budget),
                examples=_examples(examples) if examples else (),
                progress=progress,
                **arguments.without_unset(count=count, seed=seed),
            )
            lines = _generated(report, out)
    if json:
        print_json(report)
    else:
        say("\n".join(lines))


def _read(path: Path) -> "list[Question]":
    from outrider.corpus.questions import question_source, read_questions, read_splits

    path = question_source(path)
    return (
        [q for split in read_splits(path).values() for q in split] if path.is_dir() else read_questions(path)
    )


def _examples(path: Path) -> "list[Question]":
    from outrider.corpus.questions import read_wordings

    return _read(path) if path.is_dir() else read_wordings(path)


def _documents_of(path: Path) -> list[str]:
    names = [name for question in _read(path) for name in question.documents]
    if not names:
        raise OutriderError(f"{path} names no document to exclude: fill them in with --locate")
    return names


def _generated(report: "QuestionsReport", out: Path) -> list[str]:
    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{name} {count:,}" for name, count in counts.items())

    lines = [
        f"{out} holds generated questions about {report.documents:,} documents: {listed(report.splits)}.",
        f"Kinds: {listed(report.kinds)}. Needing two documents: {report.two_documents:,}.",
    ]
    if report.excluded_documents:
        lines.append(f"Documents left out, near-duplicates included: {report.excluded_documents:,}.")
    if report.tokens:
        lines.append(f"Tokens spent: {report.tokens:,}. Candidates dropped: {listed(report.rejected) or 0}.")
    return lines


def _located(report: "LocateReport") -> list[str]:
    return [
        *(f"No evidence found for {source}, {reason}." for source, reason in report.reasons.items()),
        f"Proposed: {report.proposed:,}. Not found: {len(report.not_found):,}. "
        f"Unchanged: {report.unchanged:,}.",
        f"Check the rows marked 'proposed' in {report.out} before you rely on them.",
    ]
