"""`outrider learn`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, show, working
from outrider.cli.results import report_failure, reporting, warn_of_diagnoses
from outrider.cli.view import leave_report


def command(
    *,
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A folder of documents, or one file.")],
    out: arguments.Out,
    questions: Annotated[
        Path | None, typer.Option(help="A question file, or a folder of splits. Default: generate some.")
    ] = None,
    feedback: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="More questions to train on, such as `serve` has collected."),
    ] = None,
    generate: Annotated[
        bool | None,
        typer.Option(
            help="Train on generated questions, and only score on yours. Default: if yours are few."
        ),
    ] = None,
    agent: Annotated[bool, typer.Option(help="Train a language model on top of the tuned pipeline.")] = True,
    model: arguments.ModelOrConfigs = None,
    preset: Annotated[str, typer.Option(help="small, or gpu for a 4B model on one card.")] = "small",
    semantic: Annotated[bool, typer.Option(help="Embed the passages for semantic search.")] = True,
    ocr: Annotated[bool, typer.Option("--ocr", help="Read scanned pages with Tesseract.")] = False,
    split: Annotated[str, typer.Option(help="Report on test, or on dev while you tune.")] = "test",
    options: arguments.Options = None,
    training: arguments.TrainingFlags,
    writer: Annotated[str | None, typer.Option(metavar="MODEL", help="A model to write questions.")] = None,
    writer_url: arguments.EndpointUrl = None,
    writer_key_env: arguments.EndpointKeyEnv = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to compare, as plain RAG and as an agent.")
    ] = None,
    baseline_url: arguments.EndpointUrl = None,
    baseline_key_env: arguments.EndpointKeyEnv = None,
    judging: arguments.JudgeFlags,
    json: JsonFlag = False,
) -> None:
    """Index documents, tune a pipeline and train an agent on them, and keep whichever answers best."""
    from outrider.search.config import LearnConfig

    settings = training.read(LearnConfig)
    with working() as progress:
        from outrider.search.learn import learn

        report = learn(
            path,
            out=out,
            questions=questions,
            feedback=feedback or (),
            model=model,
            preset=preset,
            semantic=semantic,
            ocr=ocr,
            split=split,
            generate=generate,
            agent=agent,
            writer=arguments.endpoint("writer", writer, writer_url, writer_key_env, judging.token_budget),
            judge=judging.read(),
            baseline=arguments.endpoint(
                "baseline", baseline, baseline_url, baseline_key_env, judging.token_budget
            ),
            options=arguments.pairs(options),
            config=settings,
            progress=progress,
        )
        warn_of_diagnoses(out)
    page = leave_report(out)
    with reporting(report_failure(report), json):
        if json:
            print_json(report)
            return
        show(report)
        say(f"\nThe report: {page}" if page else "")
        say(f'Try it: outrider ask {out} "your question"\nRead its episodes: outrider view {out}')
