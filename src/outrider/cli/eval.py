"""`outrider eval`."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, show, working
from outrider.cli.results import REPLAYED, reporting, reporting_summary
from outrider.core.errors import OutriderError, suggest
from outrider.models import DEFAULT_MODEL

if TYPE_CHECKING:
    from outrider.inference.endpoint import Endpoint
    from outrider.rollouts.application import Baseline

logger = logging.getLogger(__name__)


def command(
    *,
    environment: arguments.EnvironmentName,
    out: arguments.Out,
    model: arguments.ModelOrEndpoints = None,
    options: arguments.Options = None,
    split: Annotated[str, typer.Option(help="train, dev or test.")] = "test",
    limit: Annotated[int | None, typer.Option(help="Play only the first N tasks.")] = None,
    samples: Annotated[int, typer.Option(help="Episodes for each task.")] = 1,
    temperature: Annotated[
        float | None, typer.Option(help="For sampling. Default: 0 for one sample, else 1.")
    ] = None,
    max_turns: Annotated[
        str | None,
        typer.Option(
            metavar="N[,N...]",
            help="The replies that the agent gets. A list gives accuracy against turns, with 0 as naive RAG.",
        ),
    ] = None,
    limit_flags: arguments.LimitFlags,
    concurrency: Annotated[int | None, typer.Option(help="Episodes in flight: 32, or 256 on a GPU.")] = None,
    seed: Annotated[int, typer.Option(help="The seed of sampling.")] = 0,
    precision: arguments.Precision = "auto",
    template: arguments.Template = None,
    base_url: arguments.BaseUrl = None,
    api_key_env: arguments.ApiKeyEnv = arguments.KEY_VARIABLE,
    cluster: arguments.RayFlags,
    judging: arguments.JudgeFlags,
    baseline_name: Annotated[
        str | None,
        typer.Option(
            "--as",
            metavar="NAME",
            help="One of the environment's baselines, such as pipeline, rag or prompted.",
        ),
    ] = None,
    answers: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Grade another system's answers and quotes.")
    ] = None,
    blank_evidence: Annotated[
        bool, typer.Option("--blank-evidence", help="Blank what is retrieved, to see if the agent needs it.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Measure a model on an environment's tasks."""
    turns = _turn_limits(max_turns)
    is_study = len(turns) > 1
    limits = limit_flags.read(turns[0] if len(turns) == 1 else None)
    baseline = _baseline(environment, baseline_name, answers)
    flag = "--answers" if answers else f"--as {baseline_name}"
    if baseline and is_study and not baseline.has_turns:
        raise OutriderError(f"{flag} takes no turns: give --max-turns no list")
    if baseline and baseline.policy and (model or base_url or samples != 1):
        raise OutriderError(f"{flag} runs no language model: leave out --model, --base-url and --samples")
    ray = cluster.read()
    grader = judging.read()
    policy = (
        (model or DEFAULT_MODEL)
        if base_url is None
        else arguments.model_endpoint(model, base_url, api_key_env, judging.token_budget)
    )
    with working() as progress:
        if base_url is None and api_key_env != arguments.KEY_VARIABLE:
            logger.warning("--api-key-env has no effect without --base-url.")
        if judging.token_budget is not None and not (base_url or grader):
            logger.warning("--token-budget has no effect without --base-url or --judge.")
        result = _evaluator(environment, policy, baseline, turns if is_study else None)(
            out,
            options=arguments.pairs(options)
            | (_blanking(environment) if blank_evidence else {})
            | dict(baseline.options if baseline else {}),
            split=split,
            limit=limit,
            samples=samples,
            temperature=temperature,
            seed=seed,
            concurrency=concurrency,
            precision=precision,
            template=arguments.pairs(template, "--template"),
            limits=limits,
            judge=grader,
            ray=ray,
            progress=progress,
        )
    if not is_study:
        with reporting_summary(result, json, REPLAYED):
            show(result, json)
        return
    errors, episodes = (
        sum(getattr(point, name) for point in result.points) for name in ("errors", "episodes")
    )
    with reporting(f"{errors} of {episodes} episodes failed. {REPLAYED}" if errors else "", json):
        show(result, json)


def _turn_limits(flag: str | None) -> list[int]:
    try:
        turns = [] if flag is None else [int(part) for part in flag.split(",")]
    except ValueError:
        raise OutriderError(
            f"--max-turns takes a number, or a list such as 0,1,2,4,8, not {flag!r}"
        ) from None
    if turns == [0]:
        raise OutriderError("max_turns must be 1 or more: for naive RAG give --as rag, or a list such as 0,4")
    return turns


def _blanking(environment: str) -> dict[str, str]:
    from outrider.core.options import option_types
    from outrider.rollouts.loading import find_environment

    if "blank_evidence" not in option_types(find_environment(environment)):
        raise OutriderError(
            f"--blank-evidence needs an environment with the option `blank_evidence`, and {environment} "
            "has none: leave it out"
        )
    return {"blank_evidence": "true"}


def _baseline(environment: str, name: str | None, answers: Path | None) -> "Baseline | None":
    from outrider.rollouts.application import find_application

    if answers and name:
        raise OutriderError("--answers runs no model: leave out --as")
    if answers:
        if (given := find_application(environment).given_answers(answers)) is None:
            raise OutriderError(f"{environment} can't grade a file of answers: leave out --answers")
        return given
    if name is None:
        return None
    if name not in (baselines := find_application(environment).baselines):
        mend = suggest(name, baselines) if baselines else "leave out --as"
        raise OutriderError(f"{environment} has no baseline {name!r}: {mend}")
    return baselines[name]


def _evaluator(
    environment: str, policy: "str | Endpoint", baseline: "Baseline | None", turns: list[int] | None
) -> "partial[Any]":
    from outrider.evaluation.evaluate import evaluate
    from outrider.evaluation.turn_study import study_turns

    if turns:
        return partial(
            study_turns, environment, policy, turns=turns, agent=baseline.environment if baseline else None
        )
    if baseline:
        return partial(evaluate, baseline.environment, baseline.policy or policy)
    return partial(evaluate, environment, policy)
