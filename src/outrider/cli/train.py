"""`outrider train`."""

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, print_table, say, show, working
from outrider.cli.results import reporting, training_failure, warn_of_diagnoses
from outrider.core.errors import OutriderError

if TYPE_CHECKING:
    from outrider.training.dry_run import DryRun
    from outrider.training.state import TrainState

logger = logging.getLogger(__name__)


def command(
    *,
    environment: Annotated[
        list[str],
        typer.Argument(metavar="ENV...", help="An installed name, or file.py:Class. Several make a mixture."),
    ],
    out: arguments.Out,
    model: arguments.ModelOrConfigs = None,
    options: arguments.Options = None,
    training: arguments.TrainingFlags,
    judging: arguments.JudgeFlags,
    teacher: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A model to distil: a local one, or one at --teacher-url."),
    ] = None,
    teacher_url: arguments.EndpointUrl = None,
    teacher_key_env: arguments.EndpointKeyEnv = None,
    service: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Take the episodes from `outrider serve` at this address."),
    ] = None,
    cluster: arguments.RayFlags,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the settings and estimate memory, with no weights.")
    ] = False,
    processes: Annotated[int | None, typer.Option(min=1, help="For --dry-run: trainer processes.")] = None,
    card_gib: Annotated[
        float | None,
        typer.Option(min=1, max=1e6, help="For --dry-run: a GPU's memory. Default: this machine."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Train a model in an environment: SFT, then RL."""
    from outrider.training.config import TrainConfig

    settings = training.read(TrainConfig)
    if ray := cluster.read(settings.ray):
        settings = settings.load(settings, {"ray": ray})
    given = arguments.pairs(options)
    grader = judging.read()
    is_remote = bool(teacher_url or teacher_key_env)
    remote = teacher, teacher_url, teacher_key_env, judging.token_budget
    tutor = arguments.endpoint("teacher", *remote) if is_remote else teacher
    if dry_run:
        with working():
            from outrider.training.dry_run import dry_run as check

            played = None if service else environment
            found = check(
                played,
                model,
                out=out,
                options=given,
                config=settings,
                judge=grader,
                teacher=tutor,
                processes=processes or 1,
                card_gib=card_gib,
            )
        (print_json if json else _print_dry_run)(found)
        return
    if processes or card_gib:
        raise OutriderError(
            "--processes and --card-gib are for --dry-run: start several processes with torchrun"
        )
    with working() as progress, ExitStack() as resources:
        from outrider.service import Client
        from outrider.training.failures import why_nothing_was_learned
        from outrider.training.train import train

        if judging.token_budget is not None and not (grader or is_remote):
            logger.warning("--token-budget has no effect without --judge: --tokens limits the training.")
        client = resources.enter_context(Client(service, arguments.service_token())) if service else None
        state = train(
            environment,
            model,
            out=out,
            options=given,
            config=settings,
            judge=grader,
            teacher=tutor,
            service=client,
            progress=progress,
        )
        if settings.parallel and os.environ.get("RANK", "0") != "0":
            return
        warn_of_diagnoses(out)
    if nothing := why_nothing_was_learned(state):
        if json:
            print_json(state)
        else:
            say(f"Failed: {nothing}.")
            show(state)
        raise OutriderError(nothing)
    with reporting(training_failure(state), json):
        if json:
            print_json(state)
        else:
            show(state)
            say(_describe_kept(state, out, "model" if settings.full else "adapter"))


def _describe_kept(state: "TrainState", out: Path, kept: str) -> str:
    use = f"is in {out / 'adapter'}. Use it with --model {out}."
    if state.kept_step and state.updates:
        return f"The {kept} of step {state.kept_step} {use}"
    if state.demonstrations:
        why = "No RL step beat SFT on dev" if state.updates else "RL made no update"
        return f"{why}, so the {kept} from SFT {use}"
    return (
        f"No step beat the model that you began with on dev, so {out / 'adapter'} is that model unchanged. "
        f"The last step is in {out / 'checkpoints/last'}."
    )


def _print_dry_run(found: "DryRun") -> None:
    say(f"{found.model}: {found.parameters:,} weights in {found.dtype}, {found.processes} x {found.device}")
    parts = found.memory_gib | {"in all": found.needed_gib}
    print_table(["Estimated memory", "GiB"], [(part, f"{size:,.1f}") for part, size in parts.items()])
    if found.device_gib:
        say(f"The settings are valid, and should fit in {found.device_gib:,.0f} GiB.")
    else:
        say("The settings are valid. There is no such device here: give --card-gib to see if they fit one.")
