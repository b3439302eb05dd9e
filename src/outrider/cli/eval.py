"""`outrider eval`."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from outrider.cli import arguments
from outrider.cli.console import JsonFlag, print_json, print_table, say, working
from outrider.cli.figures import number, percent, percent_range, print_pass_rates
from outrider.core.errors import OutriderError
from outrider.workflows import DEFAULT_MODEL

if TYPE_CHECKING:
    from outrider.evaluation.summary import Summary
    from outrider.policies.endpoint import Endpoint


def command(
    environment: arguments.EnvironmentName,
    out: arguments.Out,
    model: Annotated[
        str | None, typer.Option(help="A hub name, a folder, a trained run, or a model at --base-url.")
    ] = None,
    options: arguments.Options = None,
    split: Annotated[str, typer.Option(help="train, dev or test.")] = "test",
    limit: Annotated[int | None, typer.Option(help="Play only the first N tasks.")] = None,
    samples: Annotated[int, typer.Option(help="Episodes for each task.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="Default: 0 for one sample, else 1.")] = None,
    max_turns: arguments.MaxTurns = None,
    max_reply_tokens: arguments.MaxReplyTokens = None,
    max_context_tokens: arguments.MaxContextTokens = None,
    tool_timeout: arguments.ToolTimeout = None,
    episode_timeout: arguments.EpisodeTimeout = None,
    concurrency: Annotated[int, typer.Option(help="Episodes in flight.")] = 32,
    seed: Annotated[int, typer.Option(help="The seed of sampling.")] = 0,
    precision: Annotated[str, typer.Option(help="auto, fp32 or bf16.")] = "auto",
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible endpoint, up to /v1.")] = None,
    api_key_env: Annotated[
        str, typer.Option(help="The variable that holds the endpoint's key.")
    ] = arguments.KEY_VARIABLE,
    judge: arguments.Judge = None,
    judge_url: arguments.JudgeUrl = None,
    judge_key_env: arguments.JudgeKeyEnv = None,
    token_budget: arguments.TokenBudget = None,
    baseline: Annotated[
        Literal["rag", "prompted"] | None,
        typer.Option(
            "--as", help="For search: use the model as plain RAG, or as an agent with a full prompt."
        ),
    ] = None,
    answers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For search: grade another system's answers and quotes."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Measure a model on an environment's tasks."""
    limits = arguments.without_unset(
        max_turns=max_turns,
        max_reply_tokens=max_reply_tokens,
        max_context_tokens=max_context_tokens,
        tool_timeout=tool_timeout,
        episode_timeout=episode_timeout,
    )
    if (answers or baseline) and environment != "search":
        raise OutriderError(
            f"{'--answers' if answers else '--as'} is for the search environment: leave it out"
        )
    if answers and (model or base_url or baseline or samples != 1):
        raise OutriderError("--answers runs no model: leave out --model, --base-url, --as and --samples")
    grader = arguments.endpoint("judge", judge, judge_url, judge_key_env, token_budget)
    policy = (
        (model or DEFAULT_MODEL)
        if base_url is None
        else arguments.model_endpoint(model, base_url, api_key_env, token_budget)
    )
    with working() as progress:
        summary = _evaluator(environment, policy, baseline, answers)(
            out,
            options=arguments.pairs(options),
            split=split,
            limit=limit,
            samples=samples,
            temperature=temperature,
            seed=seed,
            concurrency=concurrency,
            precision=precision,
            limits=limits,
            judge=grader,
            progress=progress,
        )
    if json:
        print_json(summary)
    else:
        _print_summary(summary)


def _evaluator(
    environment: str, policy: "str | Endpoint", baseline: str | None, answers: Path | None
) -> "partial[Summary]":
    from outrider.workflows.evaluate import evaluate

    if answers:
        from outrider.workflows.answers import evaluate_answers

        return partial(evaluate_answers, answers)
    if baseline:
        from outrider.workflows.baselines import BASELINES

        return partial(evaluate, BASELINES[baseline][1], policy)
    return partial(evaluate, environment, policy)


def _print_summary(summary: "Summary") -> None:
    scored = summary.episodes - summary.errors
    say(f"Success: {percent(summary.success_rate)} (95% interval {percent_range(summary.interval)})")
    say(f"Episodes: {scored} scored, on {summary.tasks} tasks. Mean reward: {number(summary.mean_reward, 3)}")
    if summary.errors:
        overall = percent(summary.overall_success_rate)
        say(f"Errors: {summary.errors}. With those as misses, success is {overall}")
    for note in summary.notes:
        say(note)
    print_pass_rates(summary)
    say(
        f"Each episode: {number(summary.mean_turns)} turns, {number(summary.mean_tool_calls)} tool calls "
        f"({number(summary.mean_bad_calls)} bad), {number(summary.mean_prompt_tokens, 0)} prompt and "
        f"{number(summary.mean_completion_tokens, 0)} completion tokens, {number(summary.mean_seconds)} s"
    )
    for title, slices in ("Topic", summary.by_topic), ("Stop reason", summary.by_stop):
        if slices:
            say()
            print_table(
                (title, "Episodes", "Success", "95% interval"),
                (
                    (name, s.episodes, percent(s.success_rate), percent_range(s.interval))
                    for name, s in slices.items()
                ),
            )
    for title, means in ("Reward part", summary.parts), ("Metric", summary.metrics):
        if means:
            say()
            print_table((title, "Mean"), ((name, number(mean, 3)) for name, mean in means.items()))
