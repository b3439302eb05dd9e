"""`outrider repair`: tasks from a repository, and predictions from a run."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli.arguments import without_unset
from outrider.cli.console import JsonFlag, print_json, say, working
from outrider.core.errors import OutriderError


class Product(StrEnum):
    TASKS = "tasks"
    PREDICTIONS = "predictions"


_FLAGS = {Product.TASKS: {"count", "seed", "package"}, Product.PREDICTIONS: {"sample"}}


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
    count: Annotated[int | None, typer.Option(min=1, help="How many tasks to make. Default: 50.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides which bugs are tried. Default: 0.")] = None,
    package: Annotated[
        list[str] | None, typer.Option(help="An installed package that the tests need.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(min=0, help="Which sample of each task to predict with. Default: 0.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make repair tasks by planting bugs, or write a run's patches as SWE-bench predictions."""
    given = without_unset(count=count, seed=seed, package=package or None, sample=sample)
    if stray := given.keys() - _FLAGS[product]:
        raise OutriderError(f"--{min(stray)} is not for `repair {product}`: leave it out")
    with working() as progress:
        from outrider.envs.repair.planting import TASKS, plant_bugs
        from outrider.runs.predictions import write_predictions

        if product is Product.TASKS:
            written = plant_bugs(source, out, packages=given.pop("package", ()), progress=progress, **given)
            file = out / TASKS
        else:
            written, file = write_predictions(source, out, **given), out
    if as_json:
        print_json({product.value: written, "file": file})
    else:
        say(f"{file} holds {written:,} {product.value.removesuffix('s' if written == 1 else '')}.")
