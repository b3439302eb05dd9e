"""`outrider sft`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, say, working


def command(
    *,
    chats: Annotated[
        Path, typer.Argument(metavar="FILE", help="JSON Lines of `messages`, with optional `tools`.")
    ],
    out: arguments.Out,
    model: arguments.ModelOrConfigs = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Chats for the validation loss. Default: a tenth.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the chats. Default: 1.")] = None,
    training: arguments.FittingFlags,
    json: JsonFlag = False,
) -> None:
    """Fine-tune a model on a file of chats, which may hold tool calls."""
    from outrider.training.config import TrainConfig

    settings = TrainConfig.load(training.read(TrainConfig), {"warm_start.epochs": epochs} if epochs else None)
    with working() as progress:
        from outrider.training.sft import sft

        result = sft(chats, model, out=out, validation=validation, config=settings, progress=progress)
    if settings.parallel and os.environ.get("RANK", "0") != "0":
        return
    if json:
        print_json(result)
        return
    say(
        f"Trained on {result.chats:,} chats in {result.batches:,} batches: "
        f"{result.trained_tokens:,} tokens in {result.seconds / 60:.1f} minutes."
    )
    losses = {check.step: check.loss for check in result.validation if check.loss is not None}
    if {0, result.kept_batch} <= losses.keys():
        say(
            f"The loss on {result.validation_chats:,} validation chats went from {losses[0]:.3f} "
            f"to {losses[result.kept_batch]:.3f} at its lowest."
        )
    kept = out / "adapter"
    if result.kept_batch:
        say(f"The weights after batch {result.kept_batch:,} are in {kept}. Use them with --model {out}.")
    else:
        say(
            f"No batch lowered it, so {kept} is the model unchanged. Lower "
            f"warm_start.learning_rate, or add chats. The last batch is in {out / 'checkpoints/last'}."
        )
