"""`outrider repair`: tasks from a repository, and predictions from a run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.console import JsonFlag, print_json, say, working


class Product(StrEnum):
    TASKS = "tasks"
    PREDICTIONS = "predictions"


def command(
    product: Annotated[Product, typer.Argument(metavar="tasks|predictions", help="What to write.")],
    source: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="For tasks: a repository, a folder or a .tar.gz. For predictions: a run of `eval repair`.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="A folder for tasks, or a .jsonl file for predictions.")],
    count: Annotated[int, typer.Option(min=1, help="How many tasks to make.")] = 50,
    seed: Annotated[int, typer.Option(help="Decides which bugs are tried.")] = 0,
    package: Annotated[
        list[str] | None, typer.Option(help="An installed package that the tests need.")
    ] = None,
    sample: Annotated[int, typer.Option(min=0, help="Which sample of each task to predict with.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Make repair tasks by planting bugs, or write a run's patches as SWE-bench predictions."""
    with working() as progress:
        from outrider.workflows.repair import TASKS, plant_bugs, write_predictions

        if product is Product.TASKS:
            written = plant_bugs(
                source, out, count=count, seed=seed, packages=package or (), progress=progress
            )
            file = out / TASKS
        else:
            written, file = write_predictions(source, out, sample=sample), out
    if as_json:
        print_json({product.value: written, "file": file})
    else:
        say(f"{file} holds {written:,} {product.value.removesuffix('s' if written == 1 else '')}.")
