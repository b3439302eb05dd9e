"""`outrider learn`."""

from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, working
from outrider.cli.figures import print_report
from outrider.workflows import DEFAULT_MODEL


def command(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A folder of documents, or one file.")],
    questions: Annotated[
        Path, typer.Option(help="A question file, or a folder of train, dev and test files.")
    ],
    out: arguments.Out,
    model: arguments.Model = DEFAULT_MODEL,
    semantic: Annotated[bool, typer.Option(help="Embed the passages for semantic search.")] = True,
    split: Annotated[str, typer.Option(help="Report on test, or on dev while you tune.")] = "test",
    options: arguments.Options = None,
    config: arguments.ConfigFile = None,
    overrides: arguments.Overrides = None,
    steps: arguments.Steps = None,
    tokens: arguments.Tokens = None,
    minutes: arguments.Minutes = None,
    seed: arguments.Seed = None,
    json: JsonFlag = False,
) -> None:
    """Index documents, train a search agent on them, and measure it."""
    settings = arguments.train_config(config, overrides, seed, steps=steps, tokens=tokens, minutes=minutes)
    given = arguments.pairs(options)
    with working() as progress:
        from outrider.workflows.learn import learn

        report = learn(
            path,
            questions=questions,
            out=out,
            model=model,
            semantic=semantic,
            split=split,
            options=given,
            config=settings,
            progress=progress,
        )
    if json:
        print_json(report)
    else:
        print_report(report)
        say(f'\nTry it: outrider ask {out} "your question"')
